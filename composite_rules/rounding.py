"""Rules for functions with jumps."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, step_rules, through, times, total
from prim.ops import rounding
from prim.ops.rounding import ceil, floor, heaviside, remainder, trunc

floor_grad, floor_double_grad = step_rules(floor)
ceil_grad, ceil_double_grad = step_rules(ceil)
trunc_grad, trunc_double_grad = step_rules(trunc)
round_grad, round_double_grad = step_rules(rounding.round)


def _quotient(x: Array, y: Array) -> Array:
    """How many times y was taken away. `floor(x / y)` is one too many where x / y rounds up."""
    return rounding.round((x - jnp.remainder(x, y)) / y)


@remainder.grad
def remainder_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return out_grad, out_grad * -_quotient(x, y)


@remainder.double_grad
def remainder_double_grad(
    x: Array, y: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return None, None, total(grad_x_grad, times(grad_y_grad, -_quotient(x, y)))


@heaviside.grad
def heaviside_grad(x: Array, out_grad: Array) -> tuple[None, Array]:
    return None, jnp.where(x == 0, out_grad, 0)


@heaviside.double_grad
def heaviside_double_grad(x: Array, grad_y_grad: Cotangent) -> tuple[None, Cotangent]:
    return None, through(lambda seed: jnp.where(x == 0, seed, 0), grad_y_grad)
