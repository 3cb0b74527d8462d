"""Rules for exponentials, logarithms, and trigonometric and special functions."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from composite_rules._kinds import elementwise_rules
from prim.ops.elementary import exp, tanh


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
    *lower, value = map(float, np.asarray(_tanh_polynomial(order).coef))
    for coefficient in reversed(lower):
        value = value * s + coefficient
    return s * value if order % 2 else jnp.tanh(x) * s * value


tanh_grad, tanh_double_grad = elementwise_rules(tanh, tanh_derivative)
