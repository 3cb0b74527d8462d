"""Solves, determinants and inverses of a square sparse matrix. `prim.factorize` is their front.

The matrix has `data[k]` at the row and the column `indices[k]`. Repeated entries add up, and those
out of range are dropped. Ops on the same matrix share its factorisation.
"""

import importlib
from collections.abc import Sequence
from functools import cache, partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import builtin
from prim.host.callback import Function, on_host

__all__ = ["sparse_inverse", "sparse_logdet", "sparse_solve"]


@cache
def hosted(name: str, **options: object) -> Function:
    """One of `prim.host.functions`. They need SciPy's solvers, which are slow to import."""
    return partial(getattr(importlib.import_module("prim.host.functions"), name), **options)


def _floats(op: str, data: Array, indices: Array, *others: Array) -> tuple[np.dtype, list[Array]]:
    """The result's dtype, and the operands in one that the host reads."""
    if data.ndim != 1 or indices.shape != (len(data), 2) or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{op}: data is {describe(data)} and indices is {describe(indices)}. Give a vector, "
            "and a row and a column of integers for each of its entries."
        )
    if jnp.iscomplexobj(data) or any(map(jnp.iscomplexobj, others)):
        raise TypeError(
            f"{op}: it got {describe([data, *others])}. Give real numbers: write a complex system "
            "as its two parts."
        )
    dtype = jnp.result_type(data, *others, float)
    wide = lambda x: x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)
    floats = [
        wide(x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float))
        for x in (data, *others)
    ]
    return dtype, [floats[0], indices.astype(np.int32), *floats[1:]]


@builtin(wrt=("data", "b"), attrs=("positive_definite", "transpose"))
def sparse_solve(
    data: Array, indices: Array, b: Array, positive_definite: bool = False, transpose: bool = False
) -> Array:
    """The x with `A @ x = b`, or with `A.T @ x = b`, for a vector b or for each of its columns.

    >>> import prim
    >>> print(prim.sparse_solve([2.0, 1.0, 4.0], [[0, 0], [0, 1], [1, 1]], [4.0, 8.0]))
    [1. 2.]
    """
    if b.ndim not in (1, 2):
        raise ValueError(
            f"sparse_solve: b has shape {b.shape}. Give a vector, or one in each column."
        )
    dtype, xs = _floats("sparse_solve", data, indices, b)
    solve = hosted("solve", positive_definite=bool(positive_definite), transpose=bool(transpose))
    return on_host(solve, b.shape, dtype, *xs, vector=2)


@builtin(wrt="data", attrs=("size", "positive_definite"))
def sparse_logdet(data: Array, indices: Array, size: int, positive_definite: bool = False) -> Array:
    """`log |det A|`, for a matrix of `size` rows.

    >>> import prim
    >>> print(prim.sparse_logdet([2.0, 1.0, -0.5], [[0, 0], [0, 1], [1, 1]], 2))
    0.0
    """
    dtype, xs = _floats("sparse_logdet", data, indices)
    logdet = hosted("logdet", size=size, positive_definite=bool(positive_definite))
    return on_host(logdet, (), dtype, *xs)


@builtin(wrt="data", attrs=("size", "positive_definite", "transpose"))
def sparse_inverse(
    data: Array, indices: Array, size: int, positive_definite: bool = False, transpose: bool = False
) -> Array:
    """The entries at `indices` of the inverse of A, or of `A.T`: its selected inverse.

    >>> import prim
    >>> print(prim.sparse_inverse([2.0, 1.0, 4.0], [[0, 0], [0, 1], [1, 1]], 2))
    [ 0.5   -0.125  0.25 ]
    """
    return _of_the_inverse(data, indices, [], size, positive_definite, (bool(transpose),))


@builtin(wrt=("data", "directions"), attrs=("size", "positive_definite", "transposes"))
def _inverse_derivative(
    data: Array,
    indices: Array,
    directions: Sequence[Array],
    size: int,
    positive_definite: bool,
    transposes: tuple[bool, ...],
) -> Array:
    """The derivative of `sparse_inverse` along each direction in turn.

    `transposes` says which directions are transposed, and then whether the result is.
    """
    return _of_the_inverse(data, indices, directions, size, positive_definite, transposes)


def _of_the_inverse(
    data: Array,
    indices: Array,
    directions: Sequence[Array],
    size: int,
    positive_definite: bool,
    transposes: tuple[bool, ...],
) -> Array:
    dtype, xs = _floats("sparse_inverse", data, indices, *directions)
    options = dict(size=size, positive_definite=bool(positive_definite), transposes=transposes)
    return on_host(hosted("inverse", **options), data.shape, dtype, *xs)


def at_rows(x: Array, index: Array) -> Array:
    """`x[index]`, with 0 for an index out of range."""
    return x.at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def sparse_product(data: Array, rows: Array, columns: Array, x: Array) -> Array:
    """The square matrix with these entries, times x."""
    terms = jnp.expand_dims(data, range(1, x.ndim)) * at_rows(x, columns)
    zeros = jnp.zeros(x.shape, terms.dtype)
    return zeros.at[rows].add(terms, mode="drop", wrap_negative_indices=False)
