"""The inverse of a sparse matrix plus one of low rank, from that of a sparse one."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.ops._matrices import product
from prim.ops.sparse_linalg import sparse_solve

_SHIFT = 1e-9  # of the diagonal, so that a singular matrix shows its null vectors


class Woodbury(NamedTuple):
    """The inverse of `S + left @ right.T` is that of S less `first @ second.T`.

    Attributes:
        logdet: what it adds to that of S. It is NaN if the sum is singular.
    """

    left: Array
    right: Array
    first: Array
    second: Array
    logdet: Array


def woodbury(
    data: Array, indices: Array, left: Array, right: Array, is_symmetric: bool
) -> tuple[Array, Array, Woodbury]:
    """The data and the indices of an S that has an inverse, and the rest."""
    data, indices, left, right = _regular(data, indices, left, right, is_symmetric)
    x = sparse_solve(data, indices, left)
    second = sparse_solve(data, indices, right, transpose=True)
    identity = jnp.eye(left.shape[1], dtype=x.dtype)
    capacitance = identity + product(right.T, x)
    sizes = lax.stop_gradient(identity + product(abs(right.T), abs(x)))
    rows = sizes.max(1, keepdims=True)
    scaled = lax.stop_gradient(capacitance) / rows / (sizes / rows).max(0)
    is_regular = jnp.linalg.svdvals(jnp.nan_to_num(scaled))[-1] > 16 * jnp.finfo(x.dtype).eps
    first = jnp.linalg.solve(capacitance.T, x.T).T
    logdet = jnp.linalg.slogdet(capacitance)[1] * jnp.where(is_regular, 1, np.nan)
    return data, indices, Woodbury(left, right, first, second, logdet)


def _regular(
    data: Array, indices: Array, left: Array, right: Array, is_symmetric: bool
) -> tuple[Array, Array, Array, Array]:
    """The same sum, with a few entries added to the sparse part and taken from the other.

    The sparse part has at most as many null vectors as the other has columns. One step of inverse
    iteration finds them, and the new entries go where they are largest.
    """
    (size, rank), (rows, columns) = left.shape, indices.T
    fixed, u, v = lax.stop_gradient((data, left, right))
    totals = lambda x: jnp.zeros(size, x.dtype).at[rows].add(x, mode="drop")
    units = jnp.ones(size, data.dtype)
    for x in abs(u * v).sum(1), totals(abs(fixed)), abs(totals(fixed * (rows == columns))):
        units = jnp.where(x > 0, x, units)
    diagonal, roots = np.arange(size, dtype=np.int32), jnp.sqrt(units)
    indices = jnp.concatenate([indices, np.stack([diagonal, diagonal], 1)])
    shifted = jnp.concatenate([fixed, _SHIFT * units])

    def largest(b: Array, transpose: bool) -> Array:
        x = sparse_solve(shifted, indices, b, transpose=transpose)
        return lax.linalg.lu(roots[:, None] * x)[2][:rank]

    across = largest(u, False)
    down = across if is_symmetric else largest(v, True)
    ones = lambda at: (diagonal[:, None] == at) * roots[at] * 2**-0.25  # no round number cancels it
    if is_symmetric:
        data = jnp.concatenate([data, (ones(down) ** 2).sum(1)])
    else:
        data = jnp.concatenate([data, 0 * units, ones(down).sum(0) * ones(across).sum(0)])
        indices = jnp.concatenate([indices, jnp.stack([down, across], 1)])
    return data, indices, jnp.hstack([left, -ones(down)]), jnp.hstack([right, ones(across)])
