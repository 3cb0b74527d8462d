"""Rules for reductions."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from prim.ops._arguments import Shape, some_axes
from prim.ops.reductions import sum


@sum.grad
def sum_grad(x_shape: Shape, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    axes = () if keepdim else some_axes("sum", axis, len(x_shape))
    return jnp.broadcast_to(jnp.expand_dims(out_grad, axes), x_shape)


@sum.double_grad
def sum_double_grad(grad_x_grad: Array, axis: Any, dtype: Any, keepdim: bool) -> Array:
    return sum(grad_x_grad, axis, dtype, keepdim)
