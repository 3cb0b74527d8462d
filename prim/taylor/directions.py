"""Each operator as a weighted sum of derivatives along directions.

None is a difference of directional derivatives, in which a large partial would swamp a small one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph.types import Array, Value
from prim.taylor.seeds import Directions

_GROWTH = 64  # how much larger than a weight the terms that add up to it may be


class Stencil(NamedTuple):
    """The sum of `weight * v H w`, over the directions v and their partners w. By default w is v.

    Attributes:
        weights: one for each direction.
        partners: in the layout of `directions.values`.
    """

    directions: Directions
    weights: Value
    partners: Value = None


def for_laplacian(weights: Value, spanning: bool = False) -> Stencil:
    """From a vector or a matrix. If `spanning`, the directions are all the axes."""
    weights = _as_diagonal(weights)
    axes = np.arange(len(weights))
    if weights.ndim == 1:
        kept = axes if spanning else _nonzero(weights)
        return Stencil(
            Directions.axes(kept), weights[kept] if len(kept) < len(weights) else weights
        )
    if not isinstance(weights, np.ndarray):
        return Stencil(Directions(len(axes), np.eye(len(axes))), np.ones(len(axes)), weights)
    if not spanning and (roots := _square_root((weights + weights.T) / 2)) is not None:
        return Stencil(Directions.of(roots), np.ones(len(roots)))
    upper = np.triu(weights + weights.T, 1) + np.diag(np.diag(weights))
    kept = axes if spanning else _nonzero(upper.any(1))
    rows, columns = np.nonzero((upper[kept] != 0) | (kept[:, None] == axes))
    directions = Directions(len(kept), 1.0 * (kept[rows] == columns), rows, columns)
    return Stencil(directions, np.ones(len(kept)), upper[kept[rows], columns])


def _as_diagonal(weights: Value) -> Value:
    is_known = isinstance(weights, np.ndarray) and weights.ndim == 2
    is_diagonal = is_known and np.count_nonzero(weights) == np.count_nonzero(np.diag(weights))
    return np.diag(weights) if is_diagonal else weights


def _nonzero(weights: Value) -> np.ndarray:
    """The places of the weights that may count. There is always one."""
    if not isinstance(weights, np.ndarray):
        return np.arange(len(weights))
    return np.flatnonzero(weights) if weights.any() else np.arange(1)


def _square_root(weights: np.ndarray) -> np.ndarray | None:
    """The rows of a pivoted Cholesky factor, if their products make each weight with no
    cancellation. They need no partners, so they take half the time or less."""
    from scipy.linalg.lapack import dpstrf  # slow to import

    if np.iscomplexobj(weights) or not np.isfinite(weights).all() or not weights.any():
        return None
    units = np.sqrt(np.where(np.diag(weights) > 0, np.diag(weights), 1), dtype=float)
    factor, pivots, rank, _ = dpstrf(weights / units / units[:, None])
    roots = np.triu(factor)[:rank, np.argsort(pivots)] * units
    is_exact = abs(roots.T @ roots - weights) <= _GROWTH * np.finfo(float).eps * abs(weights)
    return (
        roots if (is_exact & (abs(roots.T) @ abs(roots) <= _GROWTH * abs(weights))).all() else None
    )


def sampled_laplacian(weights: Value, samples: int, key: Array) -> Stencil:
    """The entries are dealt into `samples` groups, and one is drawn from each to stand for it.

    The groups are known while tracing, so each entry has one slot however many samples there are.
    """
    weights = _as_diagonal(weights)
    entries = _nonzero(weights) if weights.ndim == 1 else np.arange(len(weights))
    if samples >= len(entries):
        return for_laplacian(weights)
    turns, groups = np.divmod(np.arange(len(entries)), samples)
    sizes = np.bincount(groups)
    drawn = jax.random.randint(key, (samples,), 0, sizes)
    chosen = drawn * samples + np.arange(samples)
    if weights.ndim == 2:
        axes = jax.nn.one_hot(chosen, len(weights))
        return Stencil(Directions(samples, axes), sizes, jnp.asarray(weights)[chosen])
    is_drawn = (drawn == np.arange(turns[-1] + 1)[:, None]).ravel()[: len(entries)]
    weights = weights[entries] if len(entries) < len(weights) else weights
    is_uniform = isinstance(weights, np.ndarray) and (weights == weights[0]).all()
    factors = weights[0] if is_uniform else jnp.asarray(weights)[chosen]
    return Stencil(Directions(samples, is_drawn, groups, entries), sizes * factors)


def probe(weights: Value, key: Array) -> Stencil:
    """One random direction, whose second derivative has the Laplacian as its mean.

    It is scaled by the weights, so that its variance does not depend on the units.
    """
    signs = jax.random.rademacher(key, (1, len(weights)), float)
    if isinstance(weights, np.ndarray) and weights.ndim == 1 and (weights >= 0).all():
        return Stencil(Directions(1, signs * np.sqrt(weights)), np.ones(1))
    sizes = jnp.abs(jax.lax.stop_gradient(weights))
    units = _units(sizes + sizes.T) if sizes.ndim == 2 else jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    partner = (
        jnp.dot(signs / units, weights, precision="highest")
        if weights.ndim == 2
        else signs / units * weights
    )
    return Stencil(Directions(1, signs * units), np.ones(1), partner)


def _units(sizes: Array) -> Array:
    """A scale for each variable, in which the largest size in each row is about 2 (Ruiz)."""
    units = jnp.ones(len(sizes))
    for _ in range(10):  # each round halves the exponent of what is left
        largest = (sizes / units / units[:, None]).max(1) / 2
        units = units * jnp.sqrt(jnp.where(largest > 0, largest, 1))
    return units


def for_plane_biharmonic() -> Stencil:
    """The fourth derivatives along a hexagon's 3 diagonals add up to 9 / 8 of the biharmonic.

    Two are (1, ±√3) / 2. They are carried as their even part and their odd part, in a `mirrored`
    space, so that f_xxxy and f_xyyy are never added in to cancel later.
    """
    return Stencil(Directions(3, np.array([[1, 0], [1, 0], [0, 3**0.5]])), np.array([8, 1, 0]) / 9)


def sampled_biharmonic(size: int, samples: int, key: Array) -> Stencil:
    """Averaged over the unit sphere, a fourth derivative is 3 / (n (n + 2)) of the biharmonic."""
    rows = jax.random.normal(key, (samples, size))
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    directions = Directions(samples, rows / jnp.where(lengths > 0, lengths, 1))
    return Stencil(directions, np.full(samples, size * (size + 2) / (3 * samples)))
