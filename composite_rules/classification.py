"""Rules for cross-entropy."""

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import decomposed_rules
from composite_rules._reducing import (
    dominant,
    less_mean,
)
from prim.ops.classification import _padded, _picked, _surprisal, cross_entropy
from prim.ops.probabilities import softmax


@_surprisal.grad
def _surprisal_grad(x: Array, index: Array, counted: Array, out_grad: Array, axis: int) -> Array:
    """The probabilities, less 1 at the label. A dominant one's deficit is the sum of the others."""
    p = softmax(_padded(x, counted), axis)
    own, others = _picked(p, index, axis), jnp.sum(p - p * dominant(p), axis, keepdims=True)
    at_label = out_grad * jnp.where(dominant(own) > 0, -others, own - 1)
    # jnp.put_along_axis would do, but it refuses symbolic sizes.
    places = tuple(
        index if a == axis else lax.broadcasted_iota(index.dtype, index.shape, a)
        for a in range(x.ndim)
    )
    return (out_grad * p).at[places].set(at_label, mode="promise_in_bounds", unique_indices=True)


@_surprisal.double_grad
def _surprisal_double_grad(
    x: Array, index: Array, counted: Array, out_grad: Array, grad_x_grad: Array, axis: int
) -> tuple[Array, Array]:
    p = softmax(_padded(x, counted), axis)
    moved = less_mean(p, grad_x_grad, (axis,))
    return out_grad * p * moved, -_picked(moved, index, axis)


cross_entropy_grad, cross_entropy_double_grad = decomposed_rules(cross_entropy)
