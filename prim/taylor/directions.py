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

from prim.graph.types import Value

Direction = tuple[int, ...]


class Stencil(NamedTuple):
    directions: Value  # (count, size)
    weights: Value  # (count,)
    to_gradient: Value = None  # (size, count), unless the directions are the axes


def for_laplacian(size: int, weights: Value, is_matrix: bool, spanning: bool) -> Stencil:
    """If `spanning`, the directions must also give the gradient."""
    traced = isinstance(weights, jax.core.Tracer)
    if not is_matrix or (not traced and np.array_equal(weights, np.diag(np.diag(weights)))):
        stencil = Stencil(np.eye(size), np.diag(weights) if is_matrix else weights)
    elif traced:
        # An eigendecomposition has no derivative at the identity. Instead, with r a row of the
        # weights, e H r = ((e + r) H (e + r) - (e - r) H (e - r)) / 4.
        units = _units(jax.lax.stop_gradient(weights), jnp)
        axes, rows, ones = jnp.diag(units), weights / units[:, None], jnp.ones(size)
        both = lambda a, b, axis=0: jnp.concatenate([a, b], axis)
        back = jnp.diag(0.5 / units)
        return Stencil(both(axes + rows, axes - rows), both(ones, -ones) / 4, both(back, back, 1))
    else:
        directions, values = _as_squares((weights + weights.T) / 2)
        stencil = Stencil(directions, values, np.linalg.inv(directions) if spanning else None)
    if traced or spanning or not stencil.weights.any():
        return stencil
    return Stencil(stencil.directions[stencil.weights != 0], stencil.weights[stencil.weights != 0])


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

    A hexagon's 3 diagonals give that average exactly, and so do an icosahedron's 6.
    """
    if size == 2:
        angles = np.arange(3) * np.pi / 3
        return Stencil(np.stack([np.cos(angles), np.sin(angles)], 1), np.full(3, 8 / 9))
    if size == 3:
        golden = (1 + 5**0.5) / 2
        corners = [np.roll([0, sign, golden], shift) for shift in range(3) for sign in (1, -1)]
        return Stencil(np.array(corners) / math.hypot(1, golden), np.full(6, 5 / 6))
    eye = np.eye(size)
    pairs = [a + sign * b for a, b in itertools.combinations(eye, 2) for sign in (1, -1)]
    weights = np.array([(4 - size) / 3] * size + [1 / 6] * len(pairs))
    return Stencil(
        np.array([*eye, *pairs]).reshape(len(weights), size)[weights != 0], weights[weights != 0]
    )


def for_partial(index: Sequence[int], size: int) -> dict[Direction, float]:
    """The weight of each direction's Taylor coefficient in a mixed partial.

    This is the central difference of that order, which is exact for the Taylor term of the same
    order. Directions are reduced to lowest terms, so that different partials share them.
    """
    counts, order = Counter(index), len(index)
    weights: dict[Direction, float] = Counter()  # type: ignore[assignment]
    for backwards in itertools.product(*(range(n + 1) for n in counts.values())):
        step = np.zeros(size, int)
        step[list(counts)] = [n - 2 * b for n, b in zip(counts.values(), backwards)]
        if step.any():
            length = math.gcd(*step) * int(np.sign(step[step != 0][0]))
            ways = math.prod(map(math.comb, counts.values(), backwards)) * (-1) ** sum(backwards)
            weights[tuple((step // length).tolist())] += ways * length**order
    return {direction: weight / 2**order for direction, weight in weights.items() if weight}
