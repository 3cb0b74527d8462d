"""Rules for activation functions.

Each smooth activation has one closed form for all orders: polynomials, with tables built on first
use, in a few quantities that every order and the op itself compute alike.
"""

import math
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial, hermite_e

from composite_rules._formulas import beyond_one, horner, with_parity
from composite_rules._kinds import Cotangent, decomposed_rules, elementwise_rules, through, total
from prim.core.results import unbroadcast
from prim.ops._precision import bounded, widened
from prim.ops.activations import (
    GELU_CUBIC,
    GELU_LINEAR,
    SATURATED,
    _erfc_argument,
    _gelu_logit,
    _mish_parts,
    _normal_cdf,
    _on_ramp,
    _sigmoid,
    _sigmoid_tail,
    _slopes_shape,
    _softsign_side,
    _uses_tanh,
    celu,
    dropout,
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
    swiglu,
    swish,
)


def _is_double(x: Array) -> bool:
    return jnp.finfo(x.dtype).bits > 32


@relu.grad
def relu_grad(x: Array, out_grad: Array) -> Array:
    return jnp.where(x > 0, out_grad, 0)


@relu.double_grad
def relu_double_grad(x: Array, grad_x_grad: Array) -> tuple[None, Array]:
    return None, relu_grad(x, grad_x_grad)


@relu6.grad
def relu6_grad(x: Array, out_grad: Array) -> Array:
    return jnp.where((x > 0) & (x < 6), out_grad, 0)


@relu6.double_grad
def relu6_double_grad(x: Array, grad_x_grad: Array) -> tuple[None, Array]:
    return None, relu6_grad(x, grad_x_grad)


@leaky_relu.grad
def leaky_relu_grad(x: Array, out_grad: Array, negative_slope: float) -> Array:
    return jnp.where(x >= 0, out_grad, float(negative_slope) * out_grad)


@leaky_relu.double_grad
def leaky_relu_double_grad(
    x: Array, grad_x_grad: Array, negative_slope: float
) -> tuple[None, Array]:
    return None, leaky_relu_grad(x, grad_x_grad, negative_slope)


def _slopes(x: Array, weight: Array, data_format: str) -> Array:
    return weight.reshape(_slopes_shape(x.shape, weight.shape, data_format))


@prelu.grad
def prelu_grad(x: Array, weight: Array, out_grad: Array, data_format: str) -> tuple[Array, Array]:
    x, slopes, g = widened(x, _slopes(x, weight, data_format), out_grad)
    weight_grad = unbroadcast(jnp.where(x > 0, 0, x * g), slopes.shape)
    return jnp.where(x > 0, g, slopes * g), weight_grad.reshape(weight.shape)


@prelu.double_grad
def prelu_double_grad(
    x: Array,
    weight: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_weight_grad: Cotangent,
    data_format: str,
) -> tuple[Cotangent, Cotangent, Cotangent]:
    """Left of 0 it is the product of x and the weight, so only the mixed derivative is left."""
    seed = through(lambda c: _slopes(x, c, data_format), grad_weight_grad)
    x, slopes, g, v, seed = widened(x, _slopes(x, weight, data_format), out_grad, grad_x_grad, seed)
    left = lambda a: jnp.where(x > 0, 0, a)
    return (
        through(lambda c: left(c * g), seed),
        through(lambda c: unbroadcast(left(c * g), slopes.shape).reshape(weight.shape), v),
        total(
            through(lambda c: jnp.where(x > 0, c, slopes * c), v),
            through(lambda c: left(c * x), seed),
        ),
    )


@hardsigmoid.grad
def hardsigmoid_grad(x: Array, out_grad: Array, slope: float, offset: float) -> Array:
    return jnp.where(_on_ramp(x, slope, offset), float(slope) * out_grad, 0)


@hardsigmoid.double_grad
def hardsigmoid_double_grad(
    x: Array, grad_x_grad: Array, slope: float, offset: float
) -> tuple[None, Array]:
    return None, hardsigmoid_grad(x, grad_x_grad, slope, offset)


def hardswish_derivative(x: Array, order: int) -> Array:
    if order == 1:
        return jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) * (1 / 3)))
    return jnp.where(jnp.abs(x) < 3, 1 / 3, jnp.zeros_like(x)) if order == 2 else jnp.zeros_like(x)


def elu_derivative(x: Array, order: int, alpha: float) -> Array:
    return jnp.where(x > 0, float(order == 1), float(alpha) * jnp.exp(jnp.where(x > 0, 0, x)))


def celu_derivative(x: Array, order: int, alpha: float) -> Array:
    left = jnp.exp(jnp.where(x > 0, 0, x) / float(alpha)) * float(alpha) ** (1 - order)
    return jnp.where(x > 0, float(order == 1), left)


def selu_derivative(x: Array, order: int, scale: float, alpha: float) -> Array:
    return float(scale) * elu_derivative(x, order, alpha)


def softsign_derivative(x: Array, order: int, unit: Any = 1) -> Array:
    r = 1 / (1 + jnp.abs(x))
    return r * r * float(math.factorial(order)) * (-_softsign_side(x) * r * unit) ** (order - 1)


@cache
def _sigmoid_polynomial(order: int) -> Polynomial:
    """P such that sigmoid's derivative is P(s) at odd orders and t P(s) at even ones.

    Here s is the first derivative and t = 1 - 2 sigmoid, so s' = t s, t' = -2 s and t t = 1 - 4 s.
    """
    s = Polynomial([0, 1])
    if order == 1:
        return s
    last = _sigmoid_polynomial(order - 1)
    return s * last.deriv() if order % 2 == 0 else s * ((1 - 4 * s) * last.deriv() - 2 * last)


# The series of 1 - 2 sigmoid(x), over x, in powers of x * x.
_SKEW_SERIES = (-1 / 2, 1 / 24, -1 / 240, 17 / 40320, -31 / 725760, 691 / 159667200)


def _skew(x: Array, tail: Array) -> Array:
    """`1 - 2 sigmoid(x)`. It cancels near 0, where a short series is cheaper than a tanh."""
    near = x * horner(_SKEW_SERIES[: 6 if _is_double(x) else 3], x * x)
    far = 1 - 2 * tail
    return jnp.where(jnp.abs(x) < 0.125, near, jnp.where(x.real < 0, far, -far))


def sigmoid_derivative(x: Array, order: int) -> Array:
    if order == 0:
        return _sigmoid(x)
    tail = _sigmoid_tail(x)
    value = horner(_sigmoid_polynomial(order).coef, tail * (1 - tail))
    return value if order % 2 else _skew(x, tail) * value


def log_sigmoid_derivative(x: Array, order: int) -> Array:
    if order > 1:
        return -sigmoid_derivative(x, order - 1)
    tail = _sigmoid_tail(x)
    return jnp.where(x.real < 0, 1 - tail, tail)


def softplus_derivative(
    x: Array, order: int, beta: float = 1, threshold: float = math.inf
) -> Array:
    z = x if beta == 1 else float(beta) * x
    smooth = sigmoid_derivative(z, order - 1) * float(beta) ** (order - 1)
    if threshold == math.inf:
        return smooth
    return jnp.where(z.real > threshold, float(order == 1), smooth)


def silu_derivative(x: Array, order: int) -> Array:
    rising = bounded(x, SATURATED) * sigmoid_derivative(x, order)
    return rising + order * sigmoid_derivative(x, order - 1)


@cache
def _tanh_gelu_polynomials(order: int) -> list[Polynomial]:
    """The k-th is the factor of sigmoid's k-th derivative at the logit, by the chain rule."""
    if order == 0:
        return [Polynomial([0, 1])]
    last, zero = _tanh_gelu_polynomials(order - 1), Polynomial([0])
    slope = Polynomial([GELU_LINEAR, 0, 3 * GELU_CUBIC])
    return [same.deriv() + slope * lower for same, lower in zip([*last, zero], [zero, *last])]


@cache
def _gelu_polynomial(order: int) -> np.ndarray:
    """The factor of exp(-x x / 2) from order 2 on: a difference of two Hermite polynomials."""
    series = [0] * (order - 2) + [1, 0, -1]
    return hermite_e.herme2poly(series) * (-1) ** order / math.sqrt(math.tau)


def gelu_derivative(x: Array, order: int, approximate: bool | str = False) -> Array:
    within = bounded(x, 40.0 if _is_double(x) else 15.0)
    if _uses_tanh(approximate):
        logit = _gelu_logit(x)
        terms = [
            with_parity(factor.coef, within) * sigmoid_derivative(logit, k)
            for k, factor in enumerate(_tanh_gelu_polynomials(order))
            if factor.coef.any()
        ]
        return sum(terms[1:], terms[0])
    z = _erfc_argument(x)
    bell = jnp.exp(-(z * z))  # as erfc computes it
    if order == 1:
        return _normal_cdf(x) + within * (1 / math.sqrt(math.tau)) * bell
    return with_parity(_gelu_polynomial(order), within) * bell


@cache
def _mish_numerator(order: int) -> list[int]:
    """N such that the gate's derivative is N(u) / D(u) ** (order + 1), where u is exp(x).

    D is u u + 2 u + 2, and the next N is u (N' D - (order + 1) N D'). Whole numbers keep the
    vanishing leading terms exactly 0, on which the upper tail depends.
    """
    if order == 0:
        return [0, 2, 1]
    numerator = [0] * (2 * order + 3)
    for k, c in enumerate(_mish_numerator(order - 1)):
        for shift, factor in enumerate((2 * k, 2 * (k - order), k - 2 * order)):
            numerator[k + shift] += factor * c
    return numerator


def mish_derivative(x: Array, order: int) -> Array:
    e, reciprocal, gate = _mish_parts(x)

    def of_gate(n: int) -> Array:
        rising = _mish_numerator(n)
        below, above = (horner(np.trim_zeros(c, "b"), e) for c in (rising, rising[::-1]))
        return jnp.where(x.real < 0, below, above) * reciprocal ** (n + 1)

    lower = gate if order == 1 else of_gate(order - 1)
    return bounded(x, SATURATED) * of_gate(order) + order * lower


celu_grad, celu_double_grad = elementwise_rules(celu, celu_derivative)
elu_grad, elu_double_grad = elementwise_rules(elu, elu_derivative)
gelu_grad, gelu_double_grad = elementwise_rules(gelu, gelu_derivative)
hardswish_grad, hardswish_double_grad = elementwise_rules(hardswish, hardswish_derivative)
log_sigmoid_grad, log_sigmoid_double_grad = elementwise_rules(log_sigmoid, log_sigmoid_derivative)
mish_grad, mish_double_grad = elementwise_rules(mish, mish_derivative)
selu_grad, selu_double_grad = elementwise_rules(selu, selu_derivative)
sigmoid_grad, sigmoid_double_grad = elementwise_rules(sigmoid, sigmoid_derivative)
silu_grad, silu_double_grad = elementwise_rules(silu, silu_derivative)
softplus_grad, softplus_double_grad = elementwise_rules(softplus, softplus_derivative)
softsign_grad, softsign_double_grad = elementwise_rules(softsign, softsign_derivative, beyond_one)
swish_grad, swish_double_grad = elementwise_rules(swish, silu_derivative)
swiglu_grad, swiglu_double_grad = decomposed_rules(swiglu)


@dropout.grad
def dropout_grad(
    out_grad: Array, p: float, axis: Any, training: bool, mode: str, key: Array | None
) -> Array:
    return dropout(out_grad, p, axis, training, mode=mode, key=key)


@dropout.double_grad
def dropout_double_grad(
    grad_x_grad: Array, p: float, axis: Any, training: bool, mode: str, key: Array | None
) -> Array:
    return dropout(grad_x_grad, p, axis, training, mode=mode, key=key)
