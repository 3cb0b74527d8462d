"""Arithmetic, entry by entry."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.ops._arguments import common_shape, is_traced
from prim.ops._precision import require_real, rounded_once

__all__ = [
    "abs",
    "add",
    "add_n",
    "clip",
    "divide",
    "fmax",
    "fmin",
    "hypot",
    "increment",
    "lerp",
    "logaddexp",
    "maximum",
    "minimum",
    "multiply",
    "pow",
    "reciprocal",
    "rsqrt",
    "scale",
    "sign",
    "sqrt",
    "square",
    "subtract",
]


@builtin(attrs="alpha", kind="linear")
def add(x: Array, y: Array, *, alpha: Any = 1) -> Array:
    """`x + alpha * y`, broadcast.

    >>> import prim
    >>> print(prim.add([1.0, 2.0], 0.5))
    [1.5 2.5]
    """
    common_shape("add", x=x, y=y)
    return x + (y if alpha == 1 else alpha * y)


@builtin(attrs="alpha", kind="linear")
def subtract(x: Array, y: Array, *, alpha: Any = 1) -> Array:
    """`x - alpha * y`, broadcast.

    >>> import prim
    >>> print(prim.subtract([1.0, 2.0], 0.5))
    [0.5 1.5]
    """
    common_shape("subtract", x=x, y=y)
    return x - (y if alpha == 1 else alpha * y)


@builtin(kind="linear")
def add_n(inputs: Sequence[Array]) -> Array:
    """The sum of one or more arrays of one shape.

    >>> import prim
    >>> print(prim.add_n([[1.0, 2.0], [3.0, 4.0]]))
    [4. 6.]
    """
    terms: list[Any] = list(inputs) if isinstance(inputs, (list, tuple)) else [inputs]
    if len({term.shape for term in terms}) != 1:
        raise ValueError(
            f"add_n: inputs is {describe(terms)}, but must be one or more arrays of one shape. "
            "Use add to broadcast."
        )
    return sum(terms[1:], terms[0])


@builtin(kind="bilinear")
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


@builtin(wrt="x", attrs=("scale", "bias", "bias_after_scale"), kind="linear")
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


@builtin(wrt="x", attrs="value", kind="linear")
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


@builtin(kind="elementwise")
def sqrt(x: Array) -> Array:
    """The square root.

    >>> import prim
    >>> print(prim.sqrt(4.0))
    2.0
    """
    return jnp.sqrt(x)


@builtin(attrs="rounding_mode", kind="elementwise")
def divide(x: Array, y: Array, *, rounding_mode: str | None = None) -> Array:
    """`x / y`, broadcast. Integers give floats.

    A `rounding_mode` of "floor" or "trunc" gives a whole quotient, whose derivative is zero.

    >>> import prim
    >>> print(prim.divide([1.0, 3.0], 2.0))
    [0.5 1.5]
    """
    common_shape("divide", x=x, y=y)
    if rounding_mode is None:
        return x / y
    if rounding_mode not in ("floor", "trunc"):
        raise ValueError(
            f"divide: rounding_mode is {rounding_mode!r}. Choose from: None, 'floor', 'trunc'."
        )
    require_real("divide", x=x, y=y)
    if rounding_mode == "floor":
        return x // y
    if jnp.issubdtype(jnp.result_type(x, y), jnp.integer):
        return (x - jnp.fmod(x, y)) // y
    return jnp.trunc(x / y)


@dataclass(frozen=True)
class Whole:
    """An exponent that stays known while tracing, so that its power is a few products."""

    value: int


@builtin(kind="elementwise")
def pow(x: Array, y: Array) -> Array:
    """`x ** y`, broadcast. At x = 0, a whole power has the derivatives of its polynomial.

    >>> import prim
    >>> print(prim.pow([2.0, 3.0], 2))
    [4. 9.]
    """
    if isinstance(y, Whole):
        return x**y.value
    common_shape("pow", x=x, y=y)
    return x**y


@front(pow)
def _pow(run: Callable[..., Any], x: Any, y: Any) -> Any:
    return run(x, Whole(y) if type(y) is int else y)


@builtin(kind="elementwise")
def reciprocal(x: Array) -> Array:
    """`1 / x`.

    >>> import prim
    >>> print(prim.reciprocal(4.0))
    0.25
    """
    return jnp.reciprocal(x)


@builtin(kind="elementwise")
def square(x: Array) -> Array:
    """`x * x`.

    >>> import prim
    >>> print(prim.square(3.0))
    9.0
    """
    return jnp.square(x)


@builtin(kind="elementwise")
def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`.

    >>> import prim
    >>> print(f"{prim.rsqrt(4.0):.3f}")
    0.500
    """
    return rounded_once(jax.lax.rsqrt, x)


@builtin(kind="elementwise")
def abs(x: Array) -> Array:
    """The absolute value. Its derivative at 0 is 1 for real x, and 0 for complex x.

    >>> import prim
    >>> print(prim.abs([-2.0, 3.0]))
    [2. 3.]
    """
    return jnp.abs(x)


@builtin(kind="elementwise")
def sign(x: Array) -> Array:
    """`x / abs(x)`, and 0 at 0. Its derivative is zero for real x.

    >>> import prim
    >>> print(prim.sign([-2.0, 0.0, 3.0]))
    [-1.  0.  1.]
    """
    return jnp.sign(x)


@front(sign)
def _sign(run: Callable[..., Any], x: Any) -> Any:
    if not np.iscomplexobj(x):
        return run(x)
    safe = jnp.where(x == 0, 1, x)  # a complex sign is smooth away from 0
    return jnp.where(x == 0, 0, divide(safe, abs(safe).astype(safe.dtype)))


@builtin(kind="elementwise")
def maximum(x: Array, y: Array) -> Array:
    """The larger of x and y, broadcast. NaN wins, and a tie shares the gradient equally.

    >>> import prim
    >>> print(prim.maximum([1.0, 3.0], 2.0))
    [2. 3.]
    """
    common_shape("maximum", x=x, y=y)
    return jnp.maximum(x, y)


@builtin(kind="elementwise")
def minimum(x: Array, y: Array) -> Array:
    """The smaller of x and y, broadcast. NaN wins, and a tie shares the gradient equally.

    >>> import prim
    >>> print(prim.minimum([1.0, 3.0], 2.0))
    [1. 2.]
    """
    common_shape("minimum", x=x, y=y)
    return jnp.minimum(x, y)


@builtin(kind="elementwise")
def fmax(x: Array, y: Array) -> Array:
    """The larger of x and y, broadcast. NaN loses, and a tie gives y the gradient.

    >>> import prim
    >>> print(prim.fmax([float("nan"), 3.0], 2.0))
    [2. 3.]
    """
    common_shape("fmax", x=x, y=y)
    return jnp.fmax(x, y)


@builtin(kind="elementwise")
def fmin(x: Array, y: Array) -> Array:
    """The smaller of x and y, broadcast. NaN loses, and a tie gives y the gradient.

    >>> import prim
    >>> print(prim.fmin([float("nan"), 1.0], 2.0))
    [2. 1.]
    """
    common_shape("fmin", x=x, y=y)
    return jnp.fmin(x, y)


@builtin(kind="elementwise")
def clip(x: Array, min: Array | None = None, max: Array | None = None) -> Array:
    """`minimum(maximum(x, min), max)`, broadcast. On a bound, x and it share the gradient.

    >>> import prim
    >>> print(prim.clip([-2.0, 0.5, 3.0], 0.0, 1.0))
    [0.  0.5 1. ]
    """
    given = {name: a for name, a in dict(x=x, min=min, max=max).items() if a is not None}
    common_shape("clip", **given)
    require_real("clip", **given)
    return jnp.clip(x, min, max)


@front(clip)
def _clip(run: Callable[..., Any], x: Any, min: Any, max: Any) -> Any:
    if isinstance(min, (int, float)) and isinstance(max, (int, float)) and min > max:
        raise ValueError(f"clip: min is {min}, which is above max, {max}. Swap them.")
    return run(x, min, max)


@builtin(kind="composite")
def lerp(x: Array, y: Array, weight: Array) -> Array:
    """`x + weight * (y - x)`, broadcast.

    >>> import prim
    >>> print(prim.lerp([0.0, 2.0], 4.0, 0.25))
    [1.  2.5]
    """
    common_shape("lerp", x=x, y=y, weight=weight)
    return x + multiply(weight, y - x)


@builtin(kind="elementwise")
def hypot(x: Array, y: Array) -> Array:
    """`sqrt(x ** 2 + y ** 2)`, broadcast, with no overflow on the way.

    At the origin its gradient is 0 and its higher derivatives are not finite, as for a norm.

    >>> import prim
    >>> print(prim.hypot(3.0, 4.0))
    5.0
    """
    common_shape("hypot", x=x, y=y)
    require_real("hypot", x=x, y=y)
    return jnp.hypot(x, y)


@builtin(kind="elementwise")
def logaddexp(x: Array, y: Array) -> Array:
    """`log(exp(x) + exp(y))`, broadcast. Equal infinities share the gradient equally.

    >>> import prim
    >>> print(f"{prim.logaddexp(1000.0, 1000.0):.2f}")
    1000.69
    """
    common_shape("logaddexp", x=x, y=y)
    return jnp.logaddexp(x, y)
