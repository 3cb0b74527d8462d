"""Rules for making arrays and changing their shapes."""

from typing import Any

from jax import Array

from prim.core.results import unbroadcast
from prim.ops._arguments import Shape
from prim.ops.shape import full, reshape


@full.grad
def full_grad(fill_value_shape: Shape, out_grad: Array) -> Array:
    return unbroadcast(out_grad, fill_value_shape)


@full.double_grad
def full_double_grad(shape: Any, grad_fill_value_grad: Array) -> Array:
    return full(shape, grad_fill_value_grad)


@reshape.grad
def reshape_grad(x_shape: Shape, out_grad: Array) -> Array:
    return reshape(out_grad, x_shape)


@reshape.double_grad
def reshape_double_grad(grad_x_grad: Array, shape: Any) -> Array:
    return reshape(grad_x_grad, shape)
