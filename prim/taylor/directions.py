"""Each operator as a weighted sum of derivatives along directions."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Direction = tuple[int, ...]


class Stencil(NamedTuple):
    directions: Any  # (count, size)
    weights: Any  # (count,)
    to_gradient: Any = None  # (size, count), unless the directions are the axes


def for_laplacian(size: int, weights: Any, is_matrix: bool, spanning: bool) -> Stencil:
    """If `spanning`, the directions must also give the gradient."""
    traced = isinstance(weights, jax.core.Tracer)
    if not is_matrix or (not traced and np.array_equal(weights, np.diag(np.diag(weights)))):
        stencil = Stencil(np.eye(size), np.diag(weights) if is_matrix else weights)
    elif traced:
        # An eigendecomposition has no derivative at the identity. Instead, with r a row of the
        # weights, e H r = ((e + r) H (e + r) - (e - r) H (e - r)) / 4.
        scale = jax.lax.stop_gradient(jnp.abs(weights).max(axis=1))
        scale = jnp.where(scale > 0, scale, 1)
        rows, eye = weights / scale[:, None], np.eye(size)
        both = lambda a, b, axis=0: jnp.concatenate([a, b], axis)
        return Stencil(both(eye + rows, eye - rows), both(scale, -scale) / 4, both(eye, eye, 1) / 2)
    else:
        values, vectors = np.linalg.eigh((weights + weights.T) / 2)
        values[np.abs(values) <= size * np.finfo(float).eps * np.abs(values).max()] = 0
        stencil = Stencil(vectors.T, values, vectors)
    if traced or spanning or not stencil.weights.any():
        return stencil
    return Stencil(stencil.directions[stencil.weights != 0], stencil.weights[stencil.weights != 0])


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
