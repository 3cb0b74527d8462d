"""Functions with jumps."""

import jax.numpy as jnp
from jax import Array

from prim.core.op import builtin
from prim.ops._arguments import common_shape, integer
from prim.ops._precision import require_real, rounded_once

__all__ = ["ceil", "floor", "heaviside", "remainder", "round", "trunc"]


@builtin(kind="elementwise")
def floor(x: Array) -> Array:
    """Round down to a whole number. Its derivative is zero.

    >>> import prim
    >>> print(prim.floor([-1.5, 1.5]))
    [-2.  1.]
    """
    require_real("floor", x=x)
    return jnp.floor(x)


@builtin(kind="elementwise")
def ceil(x: Array) -> Array:
    """Round up to a whole number. Its derivative is zero.

    >>> import prim
    >>> print(prim.ceil([-1.5, 1.5]))
    [-1.  2.]
    """
    require_real("ceil", x=x)
    return jnp.ceil(x)


@builtin(kind="elementwise")
def trunc(input: Array) -> Array:
    """Round toward 0 to a whole number. Its derivative is zero.

    >>> import prim
    >>> print(prim.trunc([-1.5, 1.5]))
    [-1.  1.]
    """
    require_real("trunc", input=input)
    return jnp.trunc(input)


@builtin(attrs="decimals", kind="elementwise")
def round(x: Array, decimals: int = 0) -> Array:
    """Round to `decimals` places, with halves going to the even side. Its derivative is zero.

    Integers stay as they are.

    >>> import prim
    >>> print(prim.round([0.5, 1.5, 2.6]))
    [0. 2. 3.]
    """
    decimals = integer("round", "decimals", decimals)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    if decimals == 0:
        return jnp.round(x)
    rounded = rounded_once(lambda x: jnp.round(x, decimals), x)
    # Scaling overflows only where x has no digits that far down.
    return jnp.where(jnp.isfinite(rounded), rounded, x) if decimals > 0 else rounded


@builtin(kind="elementwise")
def remainder(x: Array, y: Array) -> Array:
    """`x - floor(x / y) * y`, broadcast. It has the sign of y.

    >>> import prim
    >>> print(prim.remainder([-3.0, 3.5], 2.0))
    [1.  1.5]
    """
    common_shape("remainder", x=x, y=y)
    require_real("remainder", x=x, y=y)
    return jnp.remainder(x, y)


@builtin(kind="elementwise")
def heaviside(x: Array, y: Array) -> Array:
    """0 where x < 0, y where x = 0 and 1 where x > 0, broadcast. Its derivative in x is zero.

    >>> import prim
    >>> print(prim.heaviside([-1.0, 0.0, 2.0], 0.5))
    [0.  0.5 1. ]
    """
    common_shape("heaviside", x=x, y=y)
    require_real("heaviside", x=x, y=y)
    return jnp.heaviside(x, y)
