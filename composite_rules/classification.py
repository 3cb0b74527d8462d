"""Rules for cross-entropy."""

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import decomposed_rules
from composite_rules._reducing import less_mean
from prim.ops.classification import _padded, _picked, _surprisal, cross_entropy
from prim.ops.probabilities import _peak_and_others, softmax


@_surprisal.grad
def _surprisal_grad(x: Array, index: Array, counted: Array, out_grad: Array, axis: int) -> Array:
    """The probabilities, less 1 at the label. A lone peak's deficit is the sum of the others."""
    _, e, total, others = _peak_and_others(_padded(x, counted), (axis,))
    own = _picked(e, index, axis)
    deficit = jnp.where(own == 1, others, total - own)
    is_label = lax.broadcasted_iota(index.dtype, x.shape, axis) == index
    return jnp.where(is_label, -deficit, e) * (out_grad / total)


@_surprisal.double_grad
def _surprisal_double_grad(
    x: Array, index: Array, counted: Array, out_grad: Array, grad_x_grad: Array, axis: int
) -> tuple[Array, Array]:
    p = softmax(_padded(x, counted), axis)
    moved = less_mean(p, grad_x_grad, (axis,))
    return out_grad * p * moved, -_picked(moved, index, axis)


cross_entropy_grad, cross_entropy_double_grad = decomposed_rules(cross_entropy)
