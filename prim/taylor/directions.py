"""Each operator as a weighted sum of derivatives along directions."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph.types import Array, Value
from prim.taylor.seeds import Directions

Direction = tuple[tuple[int, int], ...]  # (an entry, the step in it)


class Stencil(NamedTuple):
    directions: Directions
    weights: Value  # one for each direction
    to_gradient: Value = None  # (size, directions), unless the directions are the axes


def for_laplacian(weights: Value, spanning: bool = False) -> Stencil:
    """From a vector or a matrix. If `spanning`, the directions must also give the gradient."""
    weights = _as_diagonal(weights)
    if not isinstance(weights, np.ndarray) and weights.ndim == 2:
        units = _units(jax.lax.stop_gradient(weights), jnp)
        back = jnp.diag(0.5 / units)
        stencil = _for_pairs(jnp.diag(units), weights / units[:, None])
        return stencil._replace(to_gradient=jnp.concatenate([back, back], 1))
    if weights.ndim == 1:
        kept = np.arange(len(weights)) if spanning else _nonzero(weights)
        return Stencil(
            Directions.axes(kept), weights[kept] if len(kept) < len(weights) else weights
        )
    directions, values = _as_squares((weights + weights.T) / 2)
    if spanning:
        return Stencil(Directions.of(directions), values, np.linalg.inv(directions))
    return Stencil(Directions.of(directions[_nonzero(values)]), values[_nonzero(values)])


def _as_diagonal(weights: Value) -> Value:
    is_known = isinstance(weights, np.ndarray) and weights.ndim == 2
    is_diagonal = is_known and np.count_nonzero(weights) == np.count_nonzero(np.diag(weights))
    return np.diag(weights) if is_diagonal else weights


def _nonzero(weights: Value) -> np.ndarray:
    """The places of the weights that may count. There is always one."""
    if not isinstance(weights, np.ndarray):
        return np.arange(len(weights))
    return np.flatnonzero(weights) if weights.any() else np.arange(1)


def _for_pairs(firsts: Array, seconds: Array) -> Stencil:
    """For the sum of a H b over pairs of rows: 4 a H b = (a + b) H (a + b) - (a - b) H (a - b).

    Traced matrices go this way, since an eigendecomposition has no derivative at the identity.
    """
    directions = jnp.concatenate([firsts + seconds, firsts - seconds])
    return Stencil(Directions.of(directions), np.repeat([0.25, -0.25], len(firsts)))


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
        units = _units(jax.lax.stop_gradient(weights), jnp)[chosen, None]
        axes = jax.nn.one_hot(chosen, len(weights)) * units
        stencil = _for_pairs(axes, jnp.asarray(weights)[chosen] / units)
        return stencil._replace(weights=stencil.weights * np.tile(sizes, 2))
    is_drawn = (drawn == np.arange(turns[-1] + 1)[:, None]).ravel()[: len(entries)]
    weights = weights[entries] if len(entries) < len(weights) else weights
    is_uniform = isinstance(weights, np.ndarray) and (weights == weights[0]).all()
    factors = weights[0] if is_uniform else jnp.asarray(weights)[chosen]
    return Stencil(Directions(samples, is_drawn, groups, entries), sizes * factors)


def probe(weights: Value, key: Array) -> Stencil:
    """One random direction, or one pair, whose second derivative has the Laplacian as its mean."""
    signs = jax.random.rademacher(key, (1, len(weights)), float)
    if isinstance(weights, np.ndarray) and weights.ndim == 1 and (weights >= 0).all():
        return Stencil(Directions.of(signs * np.sqrt(weights)), np.ones(1))
    sizes = jnp.abs(jax.lax.stop_gradient(weights))
    units = _units(sizes, jnp) if weights.ndim == 2 else jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    partner = (
        jnp.dot(signs / units, weights, precision="highest")
        if weights.ndim == 2
        else signs / units * weights
    )
    return _for_pairs(signs * units, partner)


def _units(weights: Value, xp: ModuleType) -> Value:
    """A scale for each variable, in which the largest weight of each row is about 1 (Ruiz)."""
    sizes, units = xp.abs(weights) + xp.abs(weights.T), xp.ones(len(weights))
    for _ in range(10):  # each round halves the exponent of what is left
        largest = (sizes / units / units[:, None]).max(1) / 2
        units = units * xp.sqrt(xp.where(largest > 0, largest, 1))
    return units


def _as_squares(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Directions v and numbers w whose terms w v v' add up to a symmetric matrix.

    Elimination errs in each entry relative to that entry's own terms. An eigendecomposition errs
    relative to the largest eigenvalue, and loses the small ones.
    """
    units: np.ndarray = np.exp2(np.round(np.log2(_units(weights, np))))
    scaled, size = weights / units / units[:, None], len(weights)
    found, values, left = np.eye(size), np.zeros(size), np.ones(size, bool)
    sizes = np.eye(size)

    def column(k: int) -> np.ndarray:
        """Of what is still to be taken apart. What rounding leaves of a zero is 0."""
        factors = values * found[:, k]
        entries, terms = scaled[k] - factors @ found, np.abs(factors) @ sizes
        return np.where(
            left & (np.abs(entries) > 4 * size * np.finfo(float).eps * terms), entries, 0
        )

    for first in np.argsort(
        -units, kind="stable"
    ):  # so that no gradient is divided by a small unit
        while left[first] and column(first).any():
            i, j = _pivot(column, first)
            if i != j:
                both = column(i) + column(j)
                found[j], values[j] = both, 1 / (both[i] + both[j])
            rest = column(i)
            found[i], values[i], left[[i, j]] = rest, 1 / rest[i], False
            sizes[[i, j]] = np.abs(found[[i, j]])
        left[first] = False
    directions = found * units
    lengths = np.abs(directions).max(1)
    return directions / lengths[:, None], values * lengths**2


def _pivot(column: Callable[[int], np.ndarray], i: int) -> tuple[int, int]:
    """An entry that is not small for its row or its column: on the diagonal, if one will do."""
    sizes = np.abs(column(i))
    while 2 * sizes[i] < sizes[j := int(sizes.argmax())]:
        others = np.abs(column(j))
        if others.max() <= others[i] and 2 * others[j] < others[i]:
            return i, j
        i, sizes = j, others
    return i, i


def for_biharmonic(size: int) -> Stencil:
    """Averaged over the unit sphere, a fourth derivative is 3 / (n (n + 2)) of the biharmonic.

    A hexagon's 3 diagonals give that average exactly, and so do an icosahedron's 6. In more
    dimensions, one Laplacian of another carries fewer coefficients than any such set.
    """
    if size == 3:
        golden = (1 + 5**0.5) / 2
        corners = [np.roll([0, sign, golden], shift) for shift in range(3) for sign in (1, -1)]
        return _on_the_sphere(np.array(corners) / math.hypot(1, golden))
    angles = np.arange(3) * np.pi / 3
    hexagon = np.stack([np.cos(angles), np.sin(angles)], 1)
    return _on_the_sphere(hexagon if size == 2 else np.ones((1, 1)))


def sampled_biharmonic(size: int, samples: int, key: Array) -> Stencil:
    rows = jax.random.normal(key, (samples, size))
    lengths = jnp.linalg.norm(rows, axis=1, keepdims=True)
    return _on_the_sphere(rows / jnp.where(lengths > 0, lengths, 1))


def _on_the_sphere(rows: Value) -> Stencil:
    count, size = rows.shape
    return Stencil(Directions.of(rows), np.full(count, size * (size + 2) / (3 * count)))


def for_partial(index: Sequence[int]) -> dict[Direction, float]:
    """The weight of each direction's Taylor coefficient in a mixed partial.

    This is the central difference of that order, which is exact for the Taylor term of the same
    order. Directions are reduced to lowest terms, so that different partials share them.
    """
    counts, order = Counter(sorted(index)), len(index)
    weights: dict[Direction, float] = Counter()  # type: ignore[assignment]
    for backwards in itertools.product(*(range(n + 1) for n in counts.values())):
        step = np.array([n - 2 * b for n, b in zip(counts.values(), backwards)], int)
        if step.any():
            length = math.gcd(*step) * int(np.sign(step[step != 0][0]))
            ways = math.prod(map(math.comb, counts.values(), backwards)) * (-1) ** sum(backwards)
            steps = zip(counts, (step // length).tolist())
            weights[tuple(pair for pair in steps if pair[1])] += ways * length**order
    return {direction: weight / 2**order for direction, weight in weights.items() if weight}
