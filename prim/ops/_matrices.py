"""What the ops on matrices share."""

from functools import partial, reduce

import jax.numpy as jnp
from jax import Array, lax

from prim.ops._precision import wide


def product(*factors: Array) -> Array:
    """In full precision, as the factorisations are."""
    return reduce(partial(jnp.matmul, precision=lax.Precision.HIGHEST), factors)


def adjoint(x: Array) -> Array:
    return x.mT.conj()


def hermitian_part(x: Array) -> Array:
    return x / 2 + adjoint(x) / 2


def diagonal_matrix(w: Array) -> Array:
    return jnp.where(jnp.eye(w.shape[-1], dtype=bool), w[..., None, :], 0)


def from_triangle(x: Array, lower: bool) -> Array:
    """The Hermitian matrix that one triangle of x stands for."""
    is_read = jnp.tri(x.shape[-1], dtype=bool)
    full = jnp.where(is_read if lower else is_read.T, x, adjoint(x))
    return hermitian_part(full) if jnp.iscomplexobj(x) else full


def matrices(op: str, name: str, x: Array, square: bool = False) -> Array:
    """x in float32 or wider, once it is known to be a matrix or a batch of them."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind, rows = ("square matrix", "n") if square else ("matrix", "m")
        raise ValueError(
            f"{op}: {name} has shape {x.shape}. Give a {kind}, or a batch of shape "
            f"(..., {rows}, n)."
        )
    return wide(x)


def lower_half(x: Array) -> Array:
    """The lower triangle, with half the diagonal."""
    n = x.shape[-1]
    return jnp.where(jnp.tri(n, k=-1, dtype=bool), x, jnp.where(jnp.eye(n, dtype=bool), x / 2, 0))


def plus_adjoint(x: Array) -> Array:
    return x + adjoint(x)
