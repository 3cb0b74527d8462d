"""Rules for cross-entropy."""

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import decomposed_rules
from composite_rules._reducing import less_mean
from prim.ops.classification import _padded, _picked, _surprisal, cross_entropy
from prim.ops.probabilities import softmax


@_surprisal.grad
def _surprisal_grad(x: Array, index: Array, counted: Array, out_grad: Array, axis: int) -> Array:
    """The probabilities, less 1 at the label. There the others' sum keeps every digit."""
    peak = lax.stop_gradient(jnp.max(x, axis, keepdims=True))
    exponential = lambda x: jnp.exp(jnp.where(counted, x - peak, 0))
    is_label = lax.broadcasted_iota(index.dtype, x.shape, axis) == index
    others = jnp.where(is_label, 0, exponential(x))
    rest = jnp.sum(others, axis, keepdims=True)
    total = rest + exponential(_picked(x, index, axis))
    return jnp.where(is_label, -rest, others) * (out_grad / total)


@_surprisal.double_grad
def _surprisal_double_grad(
    x: Array, index: Array, counted: Array, out_grad: Array, grad_x_grad: Array, axis: int
) -> tuple[Array, Array]:
    p = softmax(_padded(x, counted), axis)
    moved = less_mean(p, grad_x_grad, (axis,))
    return out_grad * p * moved, -_picked(moved, index, axis)


cross_entropy_grad, cross_entropy_double_grad = decomposed_rules(cross_entropy)
