"""Rules for copies, fills and grids. A broadcast and a sum are each other's transposes."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from composite_rules._kinds import Cotangent
from prim.core.results import unbroadcast
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape
from prim.ops.creation import assign, full_like, grid_axes, meshgrid, reduce_as
from prim.ops.shape import expand, full, reshape


@assign.grad
def assign_grad(out_grad: Array) -> Array:
    return out_grad


@assign.double_grad
def assign_double_grad(grad_x_grad: Array) -> Array:
    return grad_x_grad


@full_like.grad
def full_like_grad(fill_value_shape: Shape, out_grad: Array) -> Array:
    return unbroadcast(out_grad, fill_value_shape)


@full_like.double_grad
def full_like_double_grad(x_shape: Shape, grad_fill_value_grad: Array) -> Array:
    return full(x_shape, grad_fill_value_grad)


@reduce_as.grad
def reduce_as_grad(x_shape: Shape, out_grad: Array) -> Array:
    return expand(out_grad, x_shape)


@reduce_as.double_grad
def reduce_as_double_grad(target_shape: Shape, grad_x_grad: Array) -> Array:
    return unbroadcast(grad_x_grad, target_shape)


@meshgrid.grad
def meshgrid_grad(
    args_shape: Sequence[Shape], out_grad: Sequence[Cotangent], indexing: Any
) -> tuple[Cotangent, ...]:
    def summed(grid: Array, axis: int, shape: Shape) -> Array:
        line = with_size((1,) * grid.ndim, axis, grid.shape[axis])
        return reshape(unbroadcast(grid, line), shape)

    parts = zip(out_grad, grid_axes(len(args_shape), indexing), args_shape)
    return tuple(None if grid is None else summed(grid, axis, shape) for grid, axis, shape in parts)


@meshgrid.double_grad
def meshgrid_double_grad(
    args_shape: Sequence[Shape], grad_args_grad: Sequence[Cotangent], indexing: Any
) -> list[Cotangent]:
    vectors = [full(s, 0) if c is None else c for c, s in zip(grad_args_grad, args_shape)]
    grids = meshgrid(vectors, indexing=indexing)
    return [None if c is None else grid for c, grid in zip(grad_args_grad, grids)]
