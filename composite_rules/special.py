"""Rules for special functions: each has its derivative of any order in closed form."""

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from numpy.polynomial import Polynomial

from composite_rules._bessel import bessel_derivative, scaled_bessel_derivative
from composite_rules._formulas import horner, partial_rules, times_power, with_parity
from composite_rules._incomplete_gamma import gammainc_length, gammainc_partial
from composite_rules._kinds import elementwise_rules
from prim.ops._precision import bounded
from prim.ops.special import (
    digamma,
    digamma_derivative,
    erfinv,
    gammainc,
    gammaincc,
    half_turns,
    i0,
    i0e,
    i1,
    i1e,
    lgamma,
    log_ndtr,
    normal_tail,
    polygamma,
    sinc,
)


def _sinc_series(order: int, reach: float, eps: float) -> list[float]:
    """Taylor coefficients of a derivative of `sin(z) / z`, enough for `abs(z) < reach`."""
    coefficients: list[float] = []
    while (
        (k := len(coefficients)) < 2 or reach**k / math.factorial(k) > eps or (k + order) % 2 == 0
    ):
        sign = (1, 0, -1, 0)[(k + order) % 4]
        coefficients.append(sign / (math.factorial(k) * (k + order + 1)))
    return coefficients


def _half_turns(x: Array) -> tuple[Array, Array]:
    """`half_turns` by two short series, since a sine call keeps a CPU loop from vectorising.

    They are as accurate, but their own derivatives are not, so they suit formulas and not ops.
    """
    if jnp.iscomplexobj(x):
        return half_turns(x)
    x = bounded(x)
    turn = x - 2 * jnp.round(0.5 * x)
    quarters = jnp.round(2 * turn)
    rest = turn - 0.5 * quarters  # exact, and at most 1/4
    powers = range(18 if x.dtype == jnp.float64 else 11)
    series = [(-1) ** (k // 2) * math.pi**k / math.factorial(k) for k in powers]
    sin, cos = rest * horner(series[1::2], rest * rest), horner(series[::2], rest * rest)
    odd, sign = jnp.abs(quarters) == 1, 1 - jnp.abs(quarters)
    return jnp.where(odd, quarters * cos, sign * sin), jnp.where(odd, -quarters * sin, sign * cos)


def sinc_derivative(x: Array, order: int) -> Array:
    """Leibniz's rule on `z g(z) = sin(z)` gives each order from the last, but cancels near 0."""
    reach = 1 + max(order, 4) / 4
    near = jnp.abs(x) < reach / math.pi
    coefficients = _sinc_series(order, reach, float(jnp.finfo(x.dtype).eps))
    series = with_parity(coefficients, math.pi * jnp.where(near, x, 0))
    sin, cos = _half_turns(x)
    inverse = (1 / math.pi) / jnp.where(near, 1, x)
    value = sin * inverse
    for n in range(1, order + 1):
        value = ((sin, cos, -sin, -cos)[n % 4] - n * value) * inverse
    return math.pi**order * jnp.where(near, series, value)


@cache
def _erfinv_polynomial(order: int) -> Polynomial:
    """P such that the derivative is `P(y) * slope ** order`, as slope' = 2 y slope ** 2."""
    if order == 1:
        return Polynomial([1])
    last = _erfinv_polynomial(order - 1)
    return last.deriv() + Polynomial([0, 2 * (order - 1)]) * last


def erfinv_derivative(x: Array, order: int) -> Array:
    y = lax.erf_inv(x)
    slope = math.sqrt(math.pi) / 2 * jnp.exp(y * y)
    return times_power(with_parity(list(_erfinv_polynomial(order).coef), y), slope, order)


def polygamma_derivative(x: Array, order: int, n: int) -> Array:
    return digamma_derivative(x, int(n) + order)


def lgamma_derivative(x: Array, order: int) -> Array:
    return digamma_derivative(x, order - 1) if order > 1 else digamma(x)


def _log_ndtr_by_slope(x: Array, order: int) -> Array:
    """The slope r = pdf / cdf obeys `r' = -r (x + r)`, which gives each order from those below."""
    tail = normal_tail(x)
    density = jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    r: list[Any] = [density / jnp.where(x > 0, 1 - tail, tail)]
    for n in range(order - 1):
        gap = [x + r[0], *(1 + d for d in r[1:2]), *r[2:]]
        r.append(-sum(float(math.comb(n, k)) * r[k] * gap[n - k] for k in range(n + 1)))
    return r[-1]


def _log_ndtr_by_moments(t: Array, order: int, depth: int) -> Array:
    """At x = -t, `log_ndtr + x * x / 2` generates the cumulants of `exp(-t u - u * u / 2)`, u > 0.

    The k-th moment is `k! a[k] / (t ** k a[0])`, and `a[k - 1] = a[k] + (k + 1) a[k + 1] / t ** 2`.
    Run downward, that adds only positive terms and forgets the error in its start.
    """
    inverse = 1 / t
    w = inverse * inverse
    a: list[Any] = [0.5 + jnp.sqrt(0.25 + (depth + 1.5) * w), 1.0]
    for k in range(depth, 0, -1):
        a.insert(0, a[0] + (k + 1) * w * a[1])
    norm = 1 / a[0]
    moments = [term * norm for term in a[: order + 1]]
    logs: list[Any] = []  # n times the n-th coefficient of the log of that series
    for n in range(1, order + 1):
        logs.append(n * moments[n] - sum(logs[k - 1] * moments[n - k] for k in range(1, n)))
    cumulant = times_power(float(math.factorial(order - 1)) * logs[-1], inverse, order)
    return cumulant + t if order == 1 else cumulant - 1 if order == 2 else cumulant


def log_ndtr_derivative(x: Array, order: int) -> Array:
    """`x + r` cancels to the left, and sooner at high orders. Moments converge slowly near 0."""
    if x.dtype == jnp.float64:
        edge, depth = (3.0, 28) if order <= 4 else (1.5, 88 + order)
    else:
        edge, depth = (1.5, 14) if order <= 4 else (1.5, 20 + order)
    right = _log_ndtr_by_slope(jnp.clip(x, -edge, 40), order)
    return jnp.where(x < -edge, _log_ndtr_by_moments(jnp.maximum(-x, edge), order, depth), right)


def i0_derivative(x: Array, order: int) -> Array:
    return bessel_derivative(x, order)


def i1_derivative(x: Array, order: int) -> Array:
    return bessel_derivative(x, order + 1)


def i0e_derivative(x: Array, order: int) -> Array:
    return scaled_bessel_derivative(x, order, 0)


def i1e_derivative(x: Array, order: int) -> Array:
    return scaled_bessel_derivative(x, order, 1)


def _gammaincc_partial(x: Array, y: Array, i: int, j: int, unit: Array | float = 1.0) -> Array:
    return -gammainc_partial(x, y, i, j, unit)


sinc_grad, sinc_double_grad = elementwise_rules(sinc, sinc_derivative)
erfinv_grad, erfinv_double_grad = elementwise_rules(erfinv, erfinv_derivative)
lgamma_grad, lgamma_double_grad = elementwise_rules(lgamma, lgamma_derivative)
digamma_grad, digamma_double_grad = elementwise_rules(digamma, digamma_derivative)
log_ndtr_grad, log_ndtr_double_grad = elementwise_rules(log_ndtr, log_ndtr_derivative)
polygamma_grad, polygamma_double_grad = elementwise_rules(polygamma, polygamma_derivative)
i0_grad, i0_double_grad = elementwise_rules(i0, i0_derivative)
i1_grad, i1_double_grad = elementwise_rules(i1, i1_derivative)
i0e_grad, i0e_double_grad = elementwise_rules(i0e, i0e_derivative)
i1e_grad, i1e_double_grad = elementwise_rules(i1e, i1e_derivative)
gammainc_grad, gammainc_double_grad = partial_rules(
    gammainc, gammainc_partial, length=gammainc_length, parameter=True
)
gammaincc_grad, gammaincc_double_grad = partial_rules(
    gammaincc, _gammaincc_partial, length=gammainc_length, parameter=True
)
