"""Special functions."""

import math

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._precision import as_dtype, bounded, require_real, rounded_once

__all__ = ["digamma", "erfinv", "lgamma", "log_ndtr", "sinc"]


def half_turns(x: Array) -> tuple[Array, Array]:
    """`sin(pi * x)` and `cos(pi * x)`. Whole turns go before pi comes in, so zeros are exact."""
    x = bounded(x)
    whole = jnp.round(x.real)
    rest = x - as_dtype(whole, x.dtype)
    sign = jnp.where(jnp.floor(whole / 2) * 2 == whole, jnp.ones_like(x), -1)
    to_zero = 0.5 - jnp.where(rest.real < 0, -rest, rest)
    return sign * jnp.sin(math.pi * rest), sign * jnp.sin(math.pi * to_zero)


def normal_tail(x: Array) -> Array:
    """The probability that a standard normal variable is above `abs(x)`."""
    return 0.5 * lax.erfc(jnp.abs(x) * math.sqrt(0.5))


@builtin(kind="elementwise")
def sinc(x: Array) -> Array:
    """`sin(pi * x) / (pi * x)`, and 1 at 0.

    >>> import prim
    >>> print(f"{prim.sinc(0.5):.4f}")
    0.6366
    """

    def ratio(x: Array) -> Array:
        near = jnp.abs(x) < jnp.finfo(x.dtype).eps ** 0.25 / 2
        z = math.pi * jnp.where(near, x, 0)
        series = 1 - z * z / 6 * (1 - z * z / 20)
        return jnp.where(near, series, half_turns(x)[0] / (math.pi * jnp.where(near, 1, x)))

    return rounded_once(ratio, x)


@builtin(kind="elementwise")
def erfinv(x: Array) -> Array:
    """The inverse of `erf`, on [-1, 1].

    >>> import prim
    >>> print(f"{prim.erfinv(0.5):.4f}")
    0.4769
    """
    require_real("erfinv", x=x)
    return rounded_once(lax.erf_inv, x)


@builtin(kind="elementwise")
def lgamma(x: Array) -> Array:
    """`log(abs(gamma(x)))`.

    >>> import prim
    >>> print(f"{prim.lgamma(4.0):.4f}")
    1.7918
    """
    require_real("lgamma", x=x)
    return rounded_once(lax.lgamma, x)


@builtin(kind="elementwise")
def digamma(x: Array) -> Array:
    """The derivative of `lgamma`. At 0 it is the limit from the zero's own side.

    >>> import prim
    >>> print(f"{prim.digamma(1.0):.4f}")
    -0.5772
    """
    require_real("digamma", x=x)
    return rounded_once(lambda x: jnp.where(x == 0, -1 / x, lax.digamma(x)), x)


@builtin(kind="elementwise")
def log_ndtr(x: Array) -> Array:
    """The log of the probability that a standard normal variable is below x.

    >>> import prim
    >>> print(f"{prim.log_ndtr(-100.0):.1f}")
    -5005.5
    """
    require_real("log_ndtr", x=x)
    return rounded_once(_log_ndtr, x)


def _log_ndtr(x: Array) -> Array:
    edge = 30.0 if x.dtype == jnp.float64 else 10.0  # a little before erfc underflows
    far, tail = x < -edge, normal_tail(x)
    t = jnp.where(far, -x, edge)
    w, series = 1 / (t * t), jnp.ones_like(x)
    for k in range(15, 0, -2):  # Mills' ratio is (1 - w + 3 w^2 - 15 w^3 + ...) / t
        series = 1 - k * w * series
    scaled = jnp.where(far, series / t, tail)
    left = jnp.log(jnp.where(x > 0, 1, scaled))
    left = jnp.where(far, left - math.log(2 * math.pi) / 2 - t * (t / 2), left)
    return jnp.where(x > 0, jnp.log1p(-tail), left)
