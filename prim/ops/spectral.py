"""Eigenvalues, singular values and their vectors."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin, front
from prim.ops._matrices import from_triangle, matrices
from prim.ops._precision import rounded
from prim.ops.shape import concat

__all__ = ["eigh", "eigvalsh", "svd"]

Triplets = tuple[Array, Array, Array]  # left vectors, singular values, right vectors as rows


def _eigh(op: str, x: Array, triangle: str) -> tuple[Array, Array]:
    if triangle not in ("L", "U"):
        raise ValueError(f"{op}: UPLO is {triangle!r}. Give 'L' or 'U', the triangle to read.")
    a = from_triangle(matrices(op, "x", x, square=True), triangle == "L")
    vectors, values = lax.linalg.eigh(a, lower=triangle == "L", symmetrize_input=False)
    return rounded(values, x.real), rounded(vectors, x)


@builtin(attrs="UPLO")
def eigh(x: Array, UPLO: str = "L") -> tuple[Array, Array]:
    """The ascending eigenvalues of a symmetric or Hermitian x, and its eigenvectors as columns.

    x has shape `(..., n, n)`. Only its lower ("L") or upper ("U") triangle is read, and the
    gradient is 0 in the other. A complex vector's phase is arbitrary, and derivatives keep it from
    turning. Where eigenvalues repeat, the vectors have no derivative: use `spectral_map`.

    >>> import prim
    >>> print(prim.eigh([[3.0, 0.0], [0.0, 1.0]])[0])
    [1. 3.]
    """
    return _eigh("eigh", x, UPLO)


@builtin(attrs="UPLO")
def eigvalsh(x: Array, UPLO: str = "L") -> Array:
    """The eigenvalues alone, as `eigh` gives them.

    Where they repeat they have a kink. A sum of a function over them is smooth there, and has the
    right derivatives under `rewrite` and in the high-order operators.

    >>> import prim
    >>> print(prim.eigvalsh([[3.0, 0.0], [0.0, 1.0]]))
    [1. 3.]
    """
    return _eigh("eigvalsh", x, UPLO)[0]


def _svd(x: Array, full_matrices: bool) -> Triplets:
    u, values, vh = lax.linalg.svd(matrices("svd", "x", x), full_matrices=full_matrices)
    return rounded(u, x), rounded(values, x.real), rounded(vh, x)


@builtin(attrs="full_matrices")
def svd(x: Array, full_matrices: bool = False) -> Triplets:
    """`u, s, vh` with `x == u * s[..., None, :] @ vh`, for x of shape `(..., m, n)`. s descends.

    u has `min(m, n)` columns and vh as many rows. With `full_matrices` both are square. The further
    vectors and the phases of complex ones are arbitrary, and derivatives turn them as little as
    they can. Where singular values repeat, the vectors have no derivative: use `polar`.

    >>> import prim
    >>> print(prim.svd([[0.0, 2.0], [-3.0, 0.0]])[1])
    [3. 2.]
    """
    return _svd(x, False)


@builtin(wrt=())
def _full_svd(x: Array) -> Triplets:
    return _svd(x, True)


@builtin(wrt="x")
def _thin_svd(x: Array, full: Triplets) -> Triplets:
    """`svd`, read off the full factors so that it agrees with their further vectors."""
    u, values, vh = full
    return u[..., : values.shape[-1]], values, vh[..., : values.shape[-1], :]


@builtin(wrt="u")
def _complement(u: Array, others: Array) -> Array:
    """The other columns, which move only so as to stay orthogonal to u's."""
    return others


@front(svd)
def _svd_of_any_size(run: Callable[..., Triplets], x: Array, full_matrices: bool) -> Triplets:
    """The rules are for the thin factors."""
    if not full_matrices or len(set(jnp.shape(x)[-2:])) < 2:
        return run(x, False)
    full = _full_svd(x)
    (u, values, vh), k = _thin_svd(x, full), full[1].shape[-1]
    if u.shape[-2] > k:
        return concat([u, _complement(u, full[0][..., k:])], -1), values, vh
    return u, values, concat([vh, _complement(vh.mT, full[2][..., k:, :].mT).mT], -2)
