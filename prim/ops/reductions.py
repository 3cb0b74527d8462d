"""Reductions over axes. In each, `axis` is one axis, several, or None for all."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, integer, one_axis, some_axes
from prim.ops._precision import require_order

__all__ = [
    "amax",
    "amin",
    "any",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
    "trace",
]


@builtin(wrt="x", attrs=("axis", "dtype", "keepdim"), kind="linear")
def sum(x: Array, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Array:
    """The sum over `axis`, which is one axis, several, or None for all.

    >>> import prim
    >>> print(prim.sum([[1.0, 2.0], [3.0, 4.0]], axis=1))
    [3. 7.]
    """
    axes = some_axes("sum", axis, x.ndim)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return jnp.sum(x.astype(dtype), axes, keepdims=keepdim)  # halves accumulate in float32
    return jnp.sum(x, axes, dtype, keepdims=keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim", "dtype"), kind="linear")
def mean(x: Array, axis: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    """The mean over `axis`, after a cast to `dtype` if one is given. Integers give floats.

    >>> import prim
    >>> print(prim.mean([[1.0, 2.0], [3.0, 4.0]], axis=1))
    [1.5 3.5]
    """
    x = x if dtype is None else x.astype(dtype)
    return jnp.mean(x, some_axes("mean", axis, x.ndim), keepdims=keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim", "dtype"))
def prod(x: Array, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    """The product over `axis`. Its rules never divide, so zeros are right at every order.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.prod)(jnp.array([2.0, 0.0, 3.0])))
    [0. 6. 0.]
    """
    return jnp.prod(x, some_axes("prod", axis, x.ndim), dtype, keepdims=keepdim)


def _extreme(name: str, reduce: Any, x: Array, axis: Any, keepdim: bool) -> Array:
    require_order(name, x)
    axes = some_axes(name, axis, x.ndim)
    if 0 in (x.shape[a] for a in axes):
        raise ValueError(
            f"{name}: x has shape {x.shape}, so it has no entry to choose along axes {axes}. "
            "Reduce only axes that are not empty."
        )
    return reduce(x, axes, keepdims=keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim"))
def max(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The largest entry over `axis`. Tied entries share the derivative equally.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.max)(jnp.array([3.0, 1.0, 3.0])))
    [0.5 0.  0.5]
    """
    return _extreme("max", jnp.max, x, axis, keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim"))
def min(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The smallest entry over `axis`. Tied entries share the derivative equally.

    >>> import prim
    >>> print(prim.min([[1.0, 2.0], [4.0, 3.0]], axis=1))
    [1. 3.]
    """
    return _extreme("min", jnp.min, x, axis, keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim"))
def amax(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The largest entry over `axis`: the same as `max`, in its derivatives too.

    >>> import prim
    >>> print(prim.amax([3.0, 1.0, 3.0]))
    3.0
    """
    return _extreme("amax", jnp.max, x, axis, keepdim)


@builtin(wrt="x", attrs=("axis", "keepdim"))
def amin(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The smallest entry over `axis`: the same as `min`, in its derivatives too.

    >>> import prim
    >>> print(prim.amin([3.0, 1.0, 3.0]))
    1.0
    """
    return _extreme("amin", jnp.min, x, axis, keepdim)


@builtin(wrt=(), attrs=("axis", "keepdim"))
def any(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """Whether any entry over `axis` is not zero. It has no derivative.

    >>> import prim
    >>> print(prim.any([[True, False], [False, False]], axis=1))
    [ True False]
    """
    return jnp.any(x.astype(bool), some_axes("any", axis, x.ndim), keepdims=keepdim)


@builtin(wrt="x", attrs=("offset", "axis1", "axis2"), kind="linear")
def trace(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum of `x[i, i + offset]`, with i along `axis1` and `i + offset` along `axis2`.

    >>> import prim
    >>> print(prim.trace([[1.0, 2.0], [3.0, 4.0]]))
    5.0
    """
    first = one_axis("trace", axis1, x.ndim, "axis1")
    second = one_axis("trace", axis2, x.ndim, "axis2")
    if first == second:
        raise ValueError(
            f"trace: axis1 and axis2 are both axis {first} of x, whose shape is {x.shape}. "
            "Name two different axes."
        )
    on_diagonal = diagonal_mask(x.shape, integer("trace", "offset", offset), first, second)
    return jnp.sum(jnp.where(on_diagonal, x, jnp.zeros_like(x)), (first, second))


def diagonal_mask(shape: Shape, offset: int, axis1: int, axis2: int) -> Array:
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, a % len(shape)) for a in (axis1, axis2))
    return columns - rows == int(offset)
