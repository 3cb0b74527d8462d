"""Special functions."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import common_shape, integer
from prim.ops._polynomials import horner, tan_polynomial, times_power, with_parity
from prim.ops._precision import as_dtype, bounded, require_real, rounded, rounded_once, widened

__all__ = [
    "digamma",
    "erfinv",
    "gammainc",
    "gammaincc",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "lgamma",
    "log_ndtr",
    "polygamma",
    "sinc",
]

# i0 and i1 are infinite from here on, in every dtype.
OVERFLOWN = 1000.0

# B2, B4, ..., B16
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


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


def positive_polygamma(x: Array, order: int) -> Array:
    """`order!` times the sum of `(x + k) ** -(order + 1)`: some terms, then Euler-Maclaurin."""
    terms, corrections = (10, 8) if x.dtype == jnp.float64 else (4, 4)
    # A large factorial would overflow by itself, so each factor of a power takes a part of it.
    part = 2 ** (math.factorial(order).bit_length() // (order + 1))
    size, w = math.factorial(order) / part**order, 1 / (x + terms)
    coefficients = [
        size * b * math.comb(2 * k + order, order) / (2 * k + order)
        for k, b in enumerate(BERNOULLI[:corrections], 1)
    ]
    tail = size / order + w * (size / 2 + w * horner(coefficients, w * w))
    value = times_power(tail, float(part) * w, order)
    for k in reversed(range(terms)):
        value = value + size / part * (float(part) / (x + k)) ** (order + 1)
    return value


def digamma_derivative(x: Array, order: int) -> Array:
    """Below 0, `digamma(x) = digamma(1 - x) - pi * cot(pi * x)`."""
    left = x < 0
    positive = positive_polygamma(jnp.where(left, 1 - x, x), order)
    sin, cos = half_turns(jnp.where(left, x, 0.5))
    with np.errstate(over="ignore"):  # where a coefficient overflows, so does the function
        poles = math.pi ** (order + 1) * with_parity(tan_polynomial(order), cos / sin)
    sign = 1 if order % 2 else -1
    return jnp.where(left, sign * poles - positive, sign * positive)


@builtin(attrs="n", kind="elementwise")
def polygamma(x: Array, n: int) -> Array:
    """The n-th derivative of `digamma`.

    >>> import prim
    >>> print(f"{prim.polygamma(1.0, 1):.4f}")
    1.6449
    """
    require_real("polygamma", x=x)
    if (n := integer("polygamma", "n", n)) < 0:
        raise ValueError(f"polygamma: n is {n}, but counts derivatives. Use 0 or more.")
    return rounded_once(lambda x: digamma_derivative(x, n), x) if n else digamma(x)


def _incomplete_gamma(op: str, part: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    common_shape(op, x=x, y=y)
    require_real(op, x=x, y=y)
    return rounded(part(*jnp.broadcast_arrays(*widened(x, y))), x, y)


@builtin(kind="elementwise")
def gammainc(x: Array, y: Array) -> Array:
    """The integral of `t ** (x - 1) * exp(-t) / gamma(x)` from 0 to y, broadcast.

    It has every derivative in both the shape x and the limit y. At y = 0 they are the limits from
    above, which may be infinite. A negative x or y gives NaN.

    >>> import jax, prim
    >>> print(f"{prim.gammainc(1.0, 1.0):.4f} {jax.hessian(prim.gammainc, 1)(2.0, 0.0):.4f}")
    0.6321 1.0000
    """
    return _incomplete_gamma("gammainc", lax.igamma, x, y)


@builtin(kind="elementwise")
def gammaincc(x: Array, y: Array) -> Array:
    """`1 - gammainc(x, y)`, accurate where that is small.

    >>> import prim
    >>> print(f"{prim.gammaincc(1.0, 30.0):.3e}")
    9.358e-14
    """
    return _incomplete_gamma("gammaincc", lax.igammac, x, y)


def unscaled(scaled: Array, x: Array) -> Array:
    """`scaled * exp(abs(x))`, in two halves since the exponential overflows before the product."""
    half = jnp.exp(0.5 * jnp.abs(x))
    return scaled * half * half


def _bessel(scaled: Callable[[Array], Array], x: Array) -> Array:
    return rounded_once(lambda x: unscaled(scaled(bounded(x, OVERFLOWN)), x), x)


@builtin(kind="elementwise")
def i0(x: Array) -> Array:
    """The modified Bessel function of order 0: the mean of `exp(x cos(t))` over all angles t.

    >>> import prim
    >>> print(f"{prim.i0(1.0):.4f}")
    1.2661
    """
    require_real("i0", x=x)
    return _bessel(lax.bessel_i0e, x)


@builtin(kind="elementwise")
def i1(x: Array) -> Array:
    """The modified Bessel function of order 1, which is the derivative of `i0`.

    >>> import prim
    >>> print(f"{prim.i1(1.0):.4f}")
    0.5652
    """
    require_real("i1", x=x)
    return _bessel(lax.bessel_i1e, x)


@builtin(kind="elementwise")
def i0e(x: Array) -> Array:
    """`exp(-abs(x)) * i0(x)`.

    At its kink at 0 it has the derivatives of `i0`, as in JAX. So `i1e(x) / i0e(x)` is right there.

    >>> import prim
    >>> print(f"{prim.i0e(1000.0):.4f}")
    0.0126
    """
    require_real("i0e", x=x)
    return rounded_once(lax.bessel_i0e, x)


@builtin(kind="elementwise")
def i1e(x: Array) -> Array:
    """`exp(-abs(x)) * i1(x)`. At 0 it has the derivatives of `i1`, as in JAX.

    >>> import prim
    >>> print(f"{prim.i1e(1.0):.4f}")
    0.2079
    """
    require_real("i1e", x=x)
    return rounded_once(lax.bessel_i1e, x)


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
