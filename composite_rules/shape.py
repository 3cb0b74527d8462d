"""Rules for making arrays and changing their shapes."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from composite_rules._kinds import Cotangent
from prim.core.results import unbroadcast
from prim.ops._arguments import Shape
from prim.ops.shape import (
    cast,
    concat,
    expand,
    flatten,
    full,
    reshape,
    section_sizes,
    split,
    squeeze,
    stack,
    tile,
    tiling,
    transpose,
    unbind,
    unsqueeze,
    unstack,
)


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


@transpose.grad
def transpose_grad(out_grad: Array, perm: Sequence[int]) -> Array:
    axes = [axis % out_grad.ndim for axis in perm]
    return transpose(out_grad, [axes.index(axis) for axis in range(out_grad.ndim)])


@transpose.double_grad
def transpose_double_grad(grad_x_grad: Array, perm: Sequence[int]) -> Array:
    return transpose(grad_x_grad, perm)


@flatten.grad
def flatten_grad(x_shape: Shape, out_grad: Array) -> Array:
    return reshape(out_grad, x_shape)


@flatten.double_grad
def flatten_double_grad(grad_x_grad: Array, start_axis: int, stop_axis: int) -> Array:
    return flatten(grad_x_grad, start_axis, stop_axis)


@squeeze.grad
def squeeze_grad(x_shape: Shape, out_grad: Array) -> Array:
    return reshape(out_grad, x_shape)


@squeeze.double_grad
def squeeze_double_grad(grad_x_grad: Array, axis: Any) -> Array:
    return squeeze(grad_x_grad, axis)


@unsqueeze.grad
def unsqueeze_grad(x_shape: Shape, out_grad: Array) -> Array:
    return reshape(out_grad, x_shape)


@unsqueeze.double_grad
def unsqueeze_double_grad(grad_x_grad: Array, axis: Any) -> Array:
    return unsqueeze(grad_x_grad, axis)


@expand.grad
def expand_grad(x_shape: Shape, out_grad: Array) -> Array:
    return unbroadcast(out_grad, x_shape)


@expand.double_grad
def expand_double_grad(grad_x_grad: Array, shape: Any) -> Array:
    return expand(grad_x_grad, shape)


@tile.grad
def tile_grad(x_shape: Shape, out_grad: Array, repeat_times: Any) -> Array:
    pairs = tiling(x_shape, repeat_times)
    copies = reshape(out_grad, [n for pair in pairs for n in pair])
    return reshape(unbroadcast(copies, tuple(n for _, size in pairs for n in (1, size))), x_shape)


@tile.double_grad
def tile_double_grad(grad_x_grad: Array, repeat_times: Any) -> Array:
    return tile(grad_x_grad, repeat_times)


def _filled(cotangents: Sequence[Cotangent], shapes: Sequence[Shape]) -> list[Array]:
    """The parts of a whole, with zeros for those that are absent."""
    like = next(c for c in cotangents if c is not None)
    return [full(s, 0, like.dtype) if c is None else c for c, s in zip(cotangents, shapes)]


@concat.grad
def concat_grad(x_shape: Sequence[Shape], out_grad: Array, axis: int) -> list[Array]:
    return split(out_grad, [shape[axis] for shape in x_shape], axis)


@concat.double_grad
def concat_double_grad(
    x_shape: Sequence[Shape], grad_x_grad: Sequence[Cotangent], axis: int
) -> Array:
    return concat(_filled(grad_x_grad, x_shape), axis)


@stack.grad
def stack_grad(out_grad: Array, axis: int) -> list[Array]:
    return unstack(out_grad, axis)


@stack.double_grad
def stack_double_grad(
    x_shape: Sequence[Shape], grad_x_grad: Sequence[Cotangent], axis: int
) -> Array:
    return stack(_filled(grad_x_grad, x_shape), axis)


@split.grad
def split_grad(
    x_shape: Shape, out_grad: Sequence[Cotangent], num_or_sections: Any, axis: int
) -> Array:
    axis %= len(x_shape)
    sizes = section_sizes(x_shape[axis], num_or_sections)
    shapes = [(*x_shape[:axis], size, *x_shape[axis + 1 :]) for size in sizes]
    return concat(_filled(out_grad, shapes), axis)


@split.double_grad
def split_double_grad(grad_x_grad: Array, num_or_sections: Any, axis: int) -> list[Array]:
    return split(grad_x_grad, num_or_sections, axis)


def _restacked(layers: Sequence[Cotangent], axis: int) -> Array:
    shape = next(layer.shape for layer in layers if layer is not None)
    return stack(_filled(layers, [shape] * len(layers)), axis)


@unbind.grad
def unbind_grad(out_grad: Sequence[Cotangent], axis: int) -> Array:
    return _restacked(out_grad, axis)


@unbind.double_grad
def unbind_double_grad(grad_input_grad: Array, axis: int) -> list[Array]:
    return unbind(grad_input_grad, axis)


@unstack.grad
def unstack_grad(out_grad: Sequence[Cotangent], axis: int) -> Array:
    return _restacked(out_grad, axis)


@unstack.double_grad
def unstack_double_grad(grad_x_grad: Array, axis: int) -> list[Array]:
    return unstack(grad_x_grad, axis)


@cast.grad
def cast_grad(out_grad: Array) -> Array:
    return out_grad  # the binding casts it to x's dtype, so x need not be kept


@cast.double_grad
def cast_double_grad(grad_x_grad: Array, dtype: Any) -> Array:
    return cast(grad_x_grad, dtype)
