"""Factorisations with a triangular factor, and triangular systems."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin, front
from prim.ops._arguments import common_shape
from prim.ops._matrices import from_triangle, matrices
from prim.ops._precision import rounded, widened
from prim.ops.shape import concat

__all__ = ["cholesky", "qr", "triangular_solve"]


@builtin(attrs="upper")
def cholesky(x: Array, upper: bool = False) -> Array:
    """The lower triangular L with `L @ L.conj().mT == x`, or `L.conj().mT` if `upper`.

    x has shape `(..., n, n)`. Only its triangle on the result's side is read, and the gradient is 0
    in the other. If x is not positive definite, the result is NaN.

    >>> import prim
    >>> print(prim.cholesky([[4.0, 2.0], [2.0, 10.0]]))
    [[2. 0.]
     [1. 3.]]
    """
    a = matrices("cholesky", "x", x, square=True)
    # JAX's kernel reads one triangle, but in 0.10 its derivative reads both.
    full = from_triangle(a.mT if upper else a, lower=True)
    factor = lax.linalg.cholesky(full, symmetrize_input=False)
    return rounded(factor.mT if upper else factor, x)


@builtin(wrt=("x", "y"), attrs=("upper", "transpose", "unitriangular"))
def triangular_solve(
    x: Array, y: Array, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Array:
    """The z for which `x @ z == y`, or `x.mT @ z == y` if `transpose`.

    The shapes are `(..., n, n)` and `(..., n, k)`, and their batch axes broadcast. Only one
    triangle of x is read. If `unitriangular`, its diagonal is taken to be 1.

    >>> import prim
    >>> print(prim.triangular_solve([[2.0, 1.0], [0.0, 4.0]], [[4.0], [8.0]]))
    [[1.]
     [2.]]
    """
    n = matrices("triangular_solve", "x", x, square=True).shape[-1]
    if y.ndim < 2 or y.shape[-2] != n:
        raise ValueError(
            f"triangular_solve: x has shape {x.shape} and y has shape {y.shape}. Give a y of shape "
            f"(..., {n}, k), which for a vector is y[..., None]."
        )
    common_shape("triangular_solve", x=x[..., :1, :1], y=y[..., :1, :1])
    solve = partial(
        lax.linalg.triangular_solve,
        left_side=True,
        lower=not upper,
        transpose_a=bool(transpose),
        unit_diagonal=bool(unitriangular),
    )
    if x.shape[:-2] != y.shape[:-2]:  # vmap turns the batch axes that x lacks into more columns
        solve = jnp.vectorize(solve, signature="(n,n),(n,k)->(n,k)")  # type: ignore[assignment]
    return rounded(solve(*widened(x, y)), x, y)


@builtin(attrs="mode")
def qr(x: Array, mode: str = "reduced") -> tuple[Array, Array] | Array:
    """The pair `q, r` with `q @ r == x`, where q has orthonormal columns and r is upper triangular.

    For x of shape `(..., m, n)`, q has `min(m, n)` columns if `mode` is "reduced", and m if it is
    "complete". If it is "r", the result is the reduced r alone. Derivatives need x's first
    `min(m, n)` columns to be independent.

    >>> import prim
    >>> print(prim.qr([[3.0], [4.0]], mode="r"))
    [[-5.]]
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode is {mode!r}. Choose from: 'reduced', 'complete', 'r'.")
    q, r = lax.linalg.qr(matrices("qr", "x", x), full_matrices=False)
    return rounded(q, x), rounded(r, x)


@builtin(wrt="q")
def _other_columns(q: Array, x: Array) -> Array:
    """Those that complete x's reduced q. The reflections that make both follow from q."""
    return rounded(lax.linalg.qr(matrices("qr", "x", x))[0][..., q.shape[-1] :], x)


@front(qr)
def _qr_in_any_mode(
    run: Callable[..., tuple[Array, Array]], x: Array, mode: str
) -> tuple[Array, Array] | Array:
    """Each mode is made from the reduced factors, which the rules need."""
    q, r = run(x, "reduced" if mode in ("complete", "r") else mode)
    m, k = q.shape[-2:]
    if mode != "complete" or m == k:
        return r if mode == "r" else (q, r)
    zeros = jnp.zeros_like(r, shape=(*r.shape[:-2], m - k, k))
    return concat([q, _other_columns(q, x)], -1), concat([r, zeros], -2)
