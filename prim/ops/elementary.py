"""Exponentials, logarithms, trigonometric and hyperbolic functions, and the error function."""

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import common_shape
from prim.ops._precision import require_real, rounded_once

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "logit",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "xlogy",
]


@builtin(kind="elementwise")
def exp(x: Array) -> Array:
    """`e ** x`.

    >>> import prim
    >>> print(prim.exp(0.0))
    1.0
    """
    return jnp.exp(x)


@builtin(kind="elementwise")
def tanh(x: Array) -> Array:
    """The hyperbolic tangent.

    >>> import jax, prim
    >>> print(f"{jax.grad(prim.tanh)(10.0):.3e}")
    8.245e-09
    """
    return jnp.tanh(x)


@builtin(kind="elementwise")
def expm1(x: Array) -> Array:
    """`exp(x) - 1`, accurate near 0.

    >>> import prim
    >>> print(f"{prim.expm1(1.0):.4f}")
    1.7183
    """
    return jnp.expm1(x)


@builtin(kind="elementwise")
def log(x: Array) -> Array:
    """The natural logarithm.

    >>> import prim
    >>> print(f"{prim.log(2.0):.4f}")
    0.6931
    """
    return jnp.log(x)


@builtin(kind="elementwise")
def log1p(x: Array) -> Array:
    """`log(1 + x)`, accurate near 0.

    >>> import prim
    >>> print(f"{prim.log1p(1.0):.4f}")
    0.6931
    """
    return jnp.log1p(x)


@builtin(kind="elementwise")
def log2(x: Array) -> Array:
    """The logarithm to base 2.

    >>> import prim
    >>> print(f"{prim.log2(8.0):.4f}")
    3.0000
    """
    return rounded_once(jnp.log2, x)


@builtin(kind="elementwise")
def log10(x: Array) -> Array:
    """The logarithm to base 10.

    >>> import prim
    >>> print(f"{prim.log10(2.0):.4f}")
    0.3010
    """
    return rounded_once(jnp.log10, x)


@builtin(kind="elementwise")
def sin(x: Array) -> Array:
    """The sine.

    >>> import prim
    >>> print(f"{prim.sin(1.0):.4f}")
    0.8415
    """
    return jnp.sin(x)


@builtin(kind="elementwise")
def cos(x: Array) -> Array:
    """The cosine.

    >>> import prim
    >>> print(f"{prim.cos(1.0):.4f}")
    0.5403
    """
    return jnp.cos(x)


@builtin(kind="elementwise")
def tan(x: Array) -> Array:
    """The tangent.

    >>> import prim
    >>> print(f"{prim.tan(1.0):.4f}")
    1.5574
    """
    return jnp.tan(x)


@builtin(kind="elementwise")
def asin(x: Array) -> Array:
    """The inverse sine, real on [-1, 1].

    >>> import prim
    >>> print(f"{prim.asin(0.5):.4f}")
    0.5236
    """
    return jnp.arcsin(x)


@builtin(kind="elementwise")
def acos(x: Array) -> Array:
    """The inverse cosine, real on [-1, 1].

    >>> import prim
    >>> print(f"{prim.acos(0.5):.4f}")
    1.0472
    """
    return jnp.arccos(x)


@builtin(kind="elementwise")
def atan(x: Array) -> Array:
    """The inverse tangent.

    >>> import prim
    >>> print(f"{prim.atan(1.0):.4f}")
    0.7854
    """
    return jnp.arctan(x)


@builtin(kind="elementwise")
def sinh(x: Array) -> Array:
    """The hyperbolic sine.

    >>> import prim
    >>> print(f"{prim.sinh(1.0):.4f}")
    1.1752
    """
    return jnp.sinh(x)


@builtin(kind="elementwise")
def cosh(x: Array) -> Array:
    """The hyperbolic cosine.

    >>> import prim
    >>> print(f"{prim.cosh(1.0):.4f}")
    1.5431
    """
    return jnp.cosh(x)


@builtin(kind="elementwise")
def asinh(x: Array) -> Array:
    """The inverse hyperbolic sine.

    >>> import prim
    >>> print(f"{prim.asinh(1.0):.4f}")
    0.8814
    """
    return jnp.arcsinh(x)


@builtin(kind="elementwise")
def acosh(x: Array) -> Array:
    """The inverse hyperbolic cosine, real from 1 up.

    >>> import prim
    >>> print(f"{prim.acosh(2.0):.4f}")
    1.3170
    """
    return jnp.arccosh(x)


@builtin(kind="elementwise")
def atanh(x: Array) -> Array:
    """The inverse hyperbolic tangent, real on [-1, 1].

    >>> import prim
    >>> print(f"{prim.atanh(0.5):.4f}")
    0.5493
    """
    return jnp.arctanh(x)


@builtin(kind="elementwise")
def atan2(x: Array, y: Array) -> Array:
    """The angle of the point (y, x), broadcast: `atan(x / y)` in the right quadrant.

    >>> import prim
    >>> print(f"{prim.atan2(1.0, -1.0):.4f}")
    2.3562
    """
    common_shape("atan2", x=x, y=y)
    require_real("atan2", x=x, y=y)
    return jnp.arctan2(x, y)


@builtin(kind="elementwise")
def erf(x: Array) -> Array:
    """The error function: `2 / sqrt(pi)` times the integral of `exp(-t ** 2)` from 0 to x.

    >>> import prim
    >>> print(f"{prim.erf(1.0):.4f}")
    0.8427
    """
    require_real("erf", x=x)
    return rounded_once(lax.erf, x)


@builtin(attrs="eps", kind="elementwise")
def logit(x: Array, eps: float | None = None) -> Array:
    """`log(x / (1 - x))`. With `eps`, x is first clipped to [eps, 1 - eps].

    >>> import prim
    >>> print(f"{prim.logit(0.75):.4f}")
    1.0986
    """
    require_real("logit", x=x)
    if eps is not None and not eps <= 0.5:
        raise ValueError(f"logit: eps is {eps}, so [eps, 1 - eps] is empty. Use at most 0.5.")

    def by_symmetry(x: Array) -> Array:  # the log of a ratio near 1 would lose digits near 1/2
        near = jnp.where(x < 0.5, x, 1 - x)
        near = jnp.maximum(near, eps) if eps else near
        size = jnp.log1p((1 - 2 * near) / near)
        return jnp.where(x < 0.5, -size, size)

    return rounded_once(by_symmetry, x)


@builtin(kind="elementwise")
def xlogy(x: Array, y: Array) -> Array:
    """`x * log(y)`, broadcast. Where x is 0, it and its derivatives in y alone are 0.

    >>> import prim
    >>> print(prim.xlogy([0.0, 2.0], [0.0, 1.0]))
    [0. 0.]
    """
    common_shape("xlogy", x=x, y=y)
    x, y = jnp.where(True, x, y), jnp.where(True, y, x)  # one shape and dtype, still weak if so
    no_log = (y == 0) | jnp.isinf(y) if jnp.iscomplexobj(y) else (y <= 0) | jnp.isinf(y)
    log_y = jnp.log(jnp.where((x == 0) & no_log, 1, y))
    return (x if x.dtype == log_y.dtype else x.astype(log_y.dtype)) * log_y
