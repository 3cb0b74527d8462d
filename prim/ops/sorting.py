"""Sort, and choose entries by rank. NaN ranks above every number."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import integer, one_axis
from prim.ops._precision import require_order

__all__ = ["argsort", "kthvalue", "sort", "topk"]

Pair = tuple[Array, Array]


def ranked_axis(name: str, x: Array, axis: Any) -> tuple[Array, int]:
    """x and the axis to rank along. None is the last, and a scalar counts as one entry."""
    require_order(name, x)
    x = jnp.atleast_1d(x)
    return x, one_axis(name, -1 if axis is None else axis, x.ndim)


def _rank(name: str, k: Any, lowest: int, size: int) -> int:
    k = integer(name, "k", k)
    if k < lowest or k > size:
        raise ValueError(
            f"{name}: k is {k}, but the axis has {size} entries. Use a k from {lowest} to {size}."
        )
    return k


@builtin(wrt="x", attrs="axis")
def _sorted(x: Array, axis: int) -> Pair:
    """The sorted entries and where each was, so that the rule does not sort again."""
    return lax.sort_key_val(x, lax.broadcasted_iota(jnp.int32, x.shape, axis), axis)


@builtin(wrt="x", attrs=("axis", "descending", "stable"), kind="composite")
def sort(x: Array, axis: int = -1, descending: bool = False, stable: bool = False) -> Array:
    """x's entries in order along `axis`. Tied entries take the places that `jnp.sort` gives them.

    >>> import prim
    >>> print(prim.sort([2.0, 3.0, 1.0], descending=True))
    [3. 2. 1.]
    """
    rows, axis = ranked_axis("sort", x, axis)
    values, _ = _sorted(rows, axis)
    return (jnp.flip(values, axis) if descending else values).reshape(x.shape)


@builtin(wrt=(), attrs=("axis", "descending", "stable"))
def argsort(x: Array, axis: int = -1, descending: bool = False, stable: bool = False) -> Array:
    """The indices that sort x along `axis`. It has no derivative.

    Tied entries keep their order, whatever `stable` says.

    >>> import prim
    >>> print(prim.argsort([2.0, 3.0, 1.0]))
    [2 0 1]
    """
    rows, axis = ranked_axis("argsort", x, axis)
    return jnp.argsort(rows, axis, descending=bool(descending)).astype(int).reshape(x.shape)


@builtin(wrt="x", attrs=("k", "axis", "largest", "sorted"))
def topk(
    x: Array, k: int, axis: int | None = None, largest: bool = True, sorted: bool = True
) -> Pair:
    """The k largest (or smallest) entries along `axis`, and their indices.

    They come in order, whatever `sorted` says. Of tied entries the earlier comes first.

    >>> import prim
    >>> print(*prim.topk([2.0, 3.0, 1.0], 2))
    [3. 2.] [1 0]
    """
    rows, axis = ranked_axis("topk", x, axis)
    k = _rank("topk", k, 0, rows.shape[axis])
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if is_float:  # lax.top_k ranks a NaN by its sign bit
        rows = jnp.where(jnp.isnan(rows), jnp.abs(rows), rows)
    mirror = (lambda y: y) if largest else jnp.negative if is_float else jnp.invert
    values, indices = lax.top_k(jnp.moveaxis(mirror(rows), axis, -1), k)
    back = lambda y: y[0] if x.ndim == 0 and k else jnp.moveaxis(y, -1, axis)
    return back(mirror(values)), back(indices.astype(int))


@builtin(wrt="x", attrs=("k", "axis", "keepdim"))
def kthvalue(x: Array, k: int, axis: int | None = None, keepdim: bool = False) -> Pair:
    """The k-th smallest entry along `axis`, counting from 1, and its index.

    Tied entries rank in their order in x, and only the one chosen has a derivative.

    >>> import prim
    >>> print(*prim.kthvalue([2.0, 3.0, 1.0], 2))
    2.0 0
    """
    rows, axis = ranked_axis("kthvalue", x, axis)
    k = _rank("kthvalue", k, 1, rows.shape[axis])
    keep = bool(keepdim and x.ndim)
    value, index = (lax.index_in_dim(y, k - 1, axis, keep) for y in _sorted(rows, axis))
    return value, index.astype(int)
