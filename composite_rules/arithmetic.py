"""Rules for arithmetic. The binding undoes broadcasting."""

from typing import Any

from jax import Array

from composite_rules._kinds import Cotangent, times, total
from prim.ops import arithmetic
from prim.ops.arithmetic import add, increment, multiply, sqrt


@add.grad
def add_grad(out_grad: Array) -> tuple[Array, Array]:
    return out_grad, out_grad


@add.double_grad
def add_double_grad(grad_x_grad: Cotangent, grad_y_grad: Cotangent) -> Cotangent:
    return total(grad_x_grad, grad_y_grad)


@multiply.grad
def multiply_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return out_grad * y, out_grad * x


@multiply.double_grad
def multiply_double_grad(
    x: Array, y: Array, out_grad: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    moved = total(times(grad_x_grad, y), times(grad_y_grad, x))
    return times(grad_y_grad, out_grad), times(grad_x_grad, out_grad), moved


@arithmetic.scale.grad
def scale_grad(out_grad: Array, scale: Any) -> Array:
    return arithmetic.scale(out_grad, scale)


@arithmetic.scale.double_grad
def scale_double_grad(grad_x_grad: Array, scale: Any) -> Array:
    return arithmetic.scale(grad_x_grad, scale)


@increment.grad
def increment_grad(out_grad: Array) -> Array:
    return arithmetic.scale(out_grad)


@increment.double_grad
def increment_double_grad(grad_x_grad: Array) -> Array:
    return arithmetic.scale(grad_x_grad)


@sqrt.grad
def sqrt_grad(out: Array, out_grad: Array) -> Array:
    return out_grad * (0.5 / out)


@sqrt.double_grad
def sqrt_double_grad(out: Array, out_grad: Array, grad_x_grad: Array) -> tuple[Array, Array]:
    moved = grad_x_grad * (0.5 / out)
    return -moved * out_grad / out, moved
