"""Rules for the elementary functions: each has its derivative of any order in closed form.

The orders of one function write their transcendental parts alike, so those are computed once.
"""

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from numpy.polynomial import Polynomial

from composite_rules._formulas import (
    beyond_one,
    falling,
    horner,
    larger,
    log_derivative,
    partial_rules,
    polar,
    rescaled,
    size_of_y,
    times_power,
    with_parity,
)
from composite_rules._kinds import elementwise_rules
from prim.ops._polynomials import tan_polynomial
from prim.ops._precision import bounded
from prim.ops.elementary import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    log,
    log1p,
    log2,
    log10,
    logit,
    sin,
    sinh,
    tan,
    tanh,
    xlogy,
)


@exp.grad
def exp_grad(out: Array, out_grad: Array) -> Array:
    return out_grad * out


@exp.double_grad
def exp_double_grad(out: Array, out_grad: Array, grad_x_grad: Array) -> tuple[Array, Array]:
    return grad_x_grad * out_grad, grad_x_grad * out


@cache
def _tanh_polynomial(order: int) -> Polynomial:
    """P such that the derivative is s P(s) at odd orders and t s P(s) at even ones.

    Here t is tanh and s is sech squared, so that t' = s, s' = -2 t s and t t = 1 - s.
    """
    s = Polynomial([0, 1])
    if order == 1:
        return Polynomial([1])
    last = _tanh_polynomial(order - 1)
    chain = -2 * (s * last).deriv()
    return chain if order % 2 == 0 else s * last + (1 - s) * chain


def tanh_derivative(x: Array, order: int) -> Array:
    """`1 - tanh(x) ** 2` has no digits left in the tails, so sech squared comes from exp."""
    e = jnp.exp(-2 * jnp.where(x.real < 0, -x, x))
    s = 4 * e / (1 + e) ** 2
    value = s * horner(list(_tanh_polynomial(order).coef), s)
    return value if order % 2 else jnp.tanh(x) * value


def expm1_derivative(x: Array, order: int) -> Array:
    return jnp.exp(x)


def log1p_derivative(x: Array, order: int, unit: Any = None) -> Array:
    return log_derivative(1 + x, order, unit)


def log2_derivative(x: Array, order: int, unit: Any = None) -> Array:
    return log_derivative(x, order, unit) * (1 / math.log(2))


def log10_derivative(x: Array, order: int, unit: Any = None) -> Array:
    return log_derivative(x, order, unit) * (1 / math.log(10))


def sin_derivative(x: Array, order: int) -> Array:
    value = jnp.cos(x) if order % 2 else jnp.sin(x)
    return value if order % 4 < 2 else -value


def cos_derivative(x: Array, order: int) -> Array:
    return sin_derivative(x, order + 1)


def sinh_derivative(x: Array, order: int) -> Array:
    return jnp.cosh(x) if order % 2 else jnp.sinh(x)


def cosh_derivative(x: Array, order: int) -> Array:
    return sinh_derivative(x, order + 1)


def tan_derivative(x: Array, order: int) -> Array:
    if jnp.iscomplexobj(x):  # 1 + tan(x) ** 2 cancels far from the real axis
        return 1j ** (order - 1) * tanh_derivative(1j * x, order)
    return with_parity(tan_polynomial(order), jnp.tan(x))


@cache
def _legendre(n: int) -> tuple[float, ...]:
    """`(-1) ** n * n!` times Legendre's polynomial of degree n."""
    coefficients = [0.0] * (n + 1)
    for k in range(n // 2 + 1):
        size = math.comb(n, k) * math.comb(2 * n - 2 * k, n) * math.factorial(n) / 2**n
        coefficients[n - 2 * k] = (-1) ** (n + k) * size
    return tuple(coefficients)


def asin_derivative(x: Array, order: int, unit: Any = None) -> Array:
    """The first derivative q generates Legendre's polynomials in `x * q`, as do the next two."""
    q = lax.rsqrt((1 - x) * (1 + x))
    return times_power(with_parity([abs(c) for c in _legendre(order - 1)], x * q), q, order, unit)


def asinh_derivative(x: Array, order: int, unit: Any = None) -> Array:
    if jnp.iscomplexobj(x):
        return 1j ** (order - 1) * asin_derivative(1j * x, order, unit)
    xq, _, q = polar(x, jnp.ones((), x.dtype))
    return times_power(with_parity(_legendre(order - 1), xq), q, order, unit)


def acosh_derivative(x: Array, order: int, unit: Any = None) -> Array:
    q = lax.rsqrt(x - 1) * lax.rsqrt(x + 1)
    return times_power(with_parity(_legendre(order - 1), bounded(x) * q), q, order, unit)


def acos_derivative(x: Array, order: int) -> Array:
    return -asin_derivative(x, order)


def _two_poles(
    x: Array, inverse: Array, order: int, factor: float = 1.0, unit: Any = None
) -> Array:
    """A derivative of atanh, given `1 / (1 - x * x)`. On one denominator, no terms cancel."""
    size = factor * math.factorial(order - 1)
    numerator = with_parity([size * math.comb(order, k) for k in range(order)], x)
    return times_power(numerator, inverse, order, unit)


def atanh_derivative(x: Array, order: int) -> Array:
    return _two_poles(x, 1 / ((1 - x) * (1 + x)), order)


def logit_derivative(x: Array, order: int, eps: float | None = None, unit: Any = None) -> Array:
    """logit(x) = 2 atanh(2 x - 1)."""
    near = jnp.where(x < 0.5, x, 1 - x)
    kept = jnp.maximum(near, eps) if eps else near
    centred = jnp.where(x < 0.5, 2 * kept - 1, 1 - 2 * kept)
    value = _two_poles(centred, 0.5 / (kept * (1 - kept)), order, 2.0, unit)
    if not eps:
        return value
    return jnp.where(near < eps, 0, jnp.where(near == eps, 0.5**order * value, value))


def _logit_length(x: Array, eps: float | None) -> Array:
    return jnp.maximum(jnp.abs(x), eps or 0)


def _complex_power(re: Array, im: Array, difference: Array, n: int) -> tuple[Any, Any]:
    """The two parts of `(re + i im) ** n`, given `re * re - im * im`."""
    if n <= 2:
        return (re, im) if n == 1 else (difference, 2 * re * im)
    a, b = _complex_power(re, im, difference, n - 2)
    return a * difference - b * (2 * re * im), a * (2 * re * im) + b * difference


def atan_derivative(x: Array, order: int, unit: Any = None) -> Array:
    """The first derivative is the imaginary part of `1 / (x - i)`."""
    im = 1 / (1 + x * x)
    re = bounded(x) * im
    re, im = (re, im) if unit is None else (re * unit, im * unit)
    value = falling(-1.0, order - 1) * _complex_power(re, im, (re - im) * (re + im), order)[1]
    return value if unit is None else value / unit


def _atan2_partial(x: Array, y: Array, i: int, j: int, unit: Any = None) -> Array:
    """atan2(x, y) is the imaginary part of `log(y + i x)`."""
    x, y, k = rescaled(x, y)
    q = lax.rsqrt(x * x + y * y)
    re, im = _complex_power(y * q, -x * q, ((y - x) * q) * ((y + x) * q), i + j)
    size = falling(-1.0, i + j - 1) * (1 if i % 4 < 2 else -1)
    return times_power(size * (re if i % 2 else im), k * q, i + j, unit)


@cache
def _erf_polynomial(order: int) -> Polynomial:
    """The derivative over `exp(-x * x)`: a Hermite polynomial."""
    if order == 1:
        return Polynomial([2 / math.sqrt(math.pi)])
    last = _erf_polynomial(order - 1)
    return last.deriv() - Polynomial([0, 2]) * last


def erf_derivative(x: Array, order: int) -> Array:
    x = bounded(x, 28.0 if x.dtype == jnp.float64 else 11.0)  # exp gives 0 from there on
    return with_parity(list(_erf_polynomial(order).coef), x) * jnp.exp(-x * x)


def _xlogy_partial(x: Array, y: Array, i: int, j: int, unit: Any = None) -> Array:
    if i:
        return times_power(falling(-1.0, j - 1), unit / y, j) if j else jnp.log(y)
    inverse = jnp.where((x == 0) & (y == 0), 0, 1 / y)
    return times_power(falling(-1.0, j - 1) * x, inverse, j, unit)


acos_grad, acos_double_grad = elementwise_rules(acos, acos_derivative)
acosh_grad, acosh_double_grad = elementwise_rules(acosh, acosh_derivative, jnp.abs)
asin_grad, asin_double_grad = elementwise_rules(asin, asin_derivative)
asinh_grad, asinh_double_grad = elementwise_rules(asinh, asinh_derivative, beyond_one)
atan_grad, atan_double_grad = elementwise_rules(atan, atan_derivative, beyond_one)
atanh_grad, atanh_double_grad = elementwise_rules(atanh, atanh_derivative)
cos_grad, cos_double_grad = elementwise_rules(cos, cos_derivative)
cosh_grad, cosh_double_grad = elementwise_rules(cosh, cosh_derivative)
erf_grad, erf_double_grad = elementwise_rules(erf, erf_derivative)
expm1_grad, expm1_double_grad = elementwise_rules(expm1, expm1_derivative)
log_grad, log_double_grad = elementwise_rules(log, log_derivative, jnp.abs)
log1p_grad, log1p_double_grad = elementwise_rules(log1p, log1p_derivative, beyond_one)
log2_grad, log2_double_grad = elementwise_rules(log2, log2_derivative, jnp.abs)
log10_grad, log10_double_grad = elementwise_rules(log10, log10_derivative, jnp.abs)
logit_grad, logit_double_grad = elementwise_rules(logit, logit_derivative, _logit_length)
sin_grad, sin_double_grad = elementwise_rules(sin, sin_derivative)
sinh_grad, sinh_double_grad = elementwise_rules(sinh, sinh_derivative)
tan_grad, tan_double_grad = elementwise_rules(tan, tan_derivative)
tanh_grad, tanh_double_grad = elementwise_rules(tanh, tanh_derivative)
atan2_grad, atan2_double_grad = partial_rules(atan2, _atan2_partial, length=larger)
xlogy_grad, xlogy_double_grad = partial_rules(xlogy, _xlogy_partial, affine=True, length=size_of_y)
