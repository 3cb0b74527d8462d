"""Rules for activation functions."""

import jax
from jax import Array

from composite_rules._kinds import elementwise_rules
from composite_rules.elementary import tanh_derivative
from prim.ops.activations import sigmoid, silu


def sigmoid_derivative(x: Array, order: int) -> Array:
    """sigmoid(x) = (1 + tanh(x / 2)) / 2."""
    return tanh_derivative(x / 2, order) / 2 ** (order + 1) if order else jax.nn.sigmoid(x)


def silu_derivative(x: Array, order: int) -> Array:
    return x * sigmoid_derivative(x, order) + order * sigmoid_derivative(x, order - 1)


sigmoid_grad, sigmoid_double_grad = elementwise_rules(sigmoid, sigmoid_derivative)
silu_grad, silu_double_grad = elementwise_rules(silu, silu_derivative)
