"""Arithmetic, entry by entry."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.op import front, op
from prim.ops._arguments import common_shape, is_traced

__all__ = ["add", "increment", "multiply", "scale", "sqrt"]


@op(kind="linear")
def add(x: Array, y: Array) -> Array:
    """`x + y`, broadcast.

    >>> import prim
    >>> print(prim.add([1.0, 2.0], 0.5))
    [1.5 2.5]
    """
    common_shape("add", x=x, y=y)
    return x + y


@op(kind="bilinear")
def multiply(x: Array, y: Array) -> Array:
    """`x * y`, broadcast.

    >>> import prim
    >>> print(prim.multiply([1.0, 2.0], 0.5))
    [0.5 1. ]
    """
    common_shape("multiply", x=x, y=y)
    return x * y


def _as_dtype_of(x: Array, factor: Any) -> Any:
    """A factor or an offset that leaves x's dtype as it is, and integers exact where it can."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.asarray(factor).astype(x.dtype)
    return int(factor) if isinstance(factor, float) and factor.is_integer() else factor


@op(wrt="x", attrs=("scale", "bias", "bias_after_scale"), kind="linear")
def scale(x: Array, scale: Any = 1.0, bias: Any = 0.0, bias_after_scale: bool = True) -> Array:
    """`scale * x + bias`, or `scale * (x + bias)` if not `bias_after_scale`, in x's dtype.

    >>> import prim
    >>> print(prim.scale([1.0, 2.0], 3.0, 1.0))
    [4. 7.]
    """
    with jax.numpy_dtype_promotion("standard"):
        times = lambda y: y if scale == 1 else y * _as_dtype_of(x, scale)
        plus = lambda y: y if bias == 0 else y + _as_dtype_of(x, bias)
        return (plus(times(x)) if bias_after_scale else times(plus(x))).astype(x.dtype)


@front(scale)
def _scale(run: Callable[..., Any], x: Any, scale: Any, bias: Any, after: Any) -> Any:
    if not any(is_traced(value) or not np.isscalar(value) for value in (scale, bias)):
        return run(x, scale, bias, after)
    with jax.numpy_dtype_promotion("standard"):  # they are arrays, and may need gradients
        out = add(multiply(x, scale), bias) if after else multiply(add(x, bias), scale)
        return out.astype(jnp.result_type(x))


@op(wrt="x", attrs="value", kind="linear")
def increment(x: Array, value: Any = 1.0) -> Array:
    """`x + value`, in x's dtype.

    >>> import prim
    >>> print(prim.increment([1]))
    [2]
    """
    with jax.numpy_dtype_promotion("standard"):
        return x + jnp.asarray(_as_dtype_of(x, value)).astype(x.dtype)


@front(increment)
def _increment(run: Callable[..., Any], x: Any, value: Any) -> Any:
    return run(x, value) if np.isscalar(value) else scale(x, 1, value)


@op(kind="elementwise")
def sqrt(x: Array) -> Array:
    """The square root.

    >>> import prim
    >>> print(prim.sqrt(4.0))
    2.0
    """
    return jnp.sqrt(x)
