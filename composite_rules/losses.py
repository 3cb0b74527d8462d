"""Rules for the losses, which are those of the ops they are made of."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import decomposed_rules, elementwise_rules
from prim.ops.losses import (
    _binary_loss,
    _expected,
    _huber,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    kl_div,
    log_loss,
    mse_loss,
    smooth_l1_loss,
)


@_expected.grad
def _expected_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return out_grad * y, out_grad * x


@_binary_loss.grad
def _binary_loss_grad(p: Array, y: Array, out_grad: Array, order: int) -> tuple[Array, Array]:
    hit, miss = (_binary_loss(p, jnp.full((), end, p.dtype), order) for end in (1, 0))
    return out_grad * _binary_loss(p, y, order + 1), out_grad * (hit - miss)


def _huber_derivative(x: Array, order: int, delta: float) -> Array:
    if order == 1:
        return jnp.clip(x, -delta, delta)
    return (jnp.abs(x) <= delta).astype(x.dtype) if order == 2 else jnp.zeros_like(x)


elementwise_rules(_huber, _huber_derivative)

binary_cross_entropy_grad, binary_cross_entropy_double_grad = decomposed_rules(binary_cross_entropy)
binary_cross_entropy_with_logits_grad, binary_cross_entropy_with_logits_double_grad = (
    decomposed_rules(binary_cross_entropy_with_logits)
)
kl_div_grad, kl_div_double_grad = decomposed_rules(kl_div)
log_loss_grad, log_loss_double_grad = decomposed_rules(log_loss)
mse_loss_grad, mse_loss_double_grad = decomposed_rules(mse_loss)
smooth_l1_loss_grad, smooth_l1_loss_double_grad = decomposed_rules(smooth_l1_loss)
