"""Rules for slices, diagonals, triangles and repeats."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent
from composite_rules.gathering import or_zero
from prim.core.results import unbroadcast
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape
from prim.ops.gathering import where
from prim.ops.indexing import _embed, index_add
from prim.ops.shape import full, reshape
from prim.ops.slicing import (
    diag,
    diagonal,
    diagonal_key,
    offsets,
    repeat_interleave,
    slice,
    slice_key,
    sources,
    strided_slice,
    tril,
    triu,
)


@slice.grad
def slice_grad(input_shape: Shape, out_grad: Array, axes: Any, starts: Any, ends: Any) -> Array:
    return _embed(out_grad, slice_key("slice", len(input_shape), axes, starts, ends), input_shape)


@slice.double_grad
def slice_double_grad(grad_input_grad: Array, axes: Any, starts: Any, ends: Any) -> Array:
    return slice(grad_input_grad, axes, starts, ends)


@strided_slice.grad
def strided_slice_grad(
    x_shape: Shape, out_grad: Array, axes: Any, starts: Any, ends: Any, strides: Any
) -> Array:
    key = slice_key("strided_slice", len(x_shape), axes, starts, ends, strides)
    return _embed(out_grad, key, x_shape)


@strided_slice.double_grad
def strided_slice_double_grad(
    grad_x_grad: Array, axes: Any, starts: Any, ends: Any, strides: Any
) -> Array:
    return strided_slice(grad_x_grad, axes, starts, ends, strides)


@repeat_interleave.grad
def repeat_interleave_grad(
    x_shape: Shape, repeats: Any, out_grad: Array, axis: int | None
) -> Array:
    shape, axis = ((math.prod(x_shape),), 0) if axis is None else (x_shape, axis % len(x_shape))
    if isinstance(repeats, int):
        one = (*shape[: axis + 1], 1, *shape[axis + 1 :])
        sums = unbroadcast(reshape(out_grad, with_size(one, axis + 1, int(repeats))), one)
    else:
        index = sources(repeats, shape[axis], out_grad.shape[axis])
        sums = index_add(full(shape, 0, out_grad.dtype), index, axis, out_grad, drop=True)
    return reshape(sums, x_shape)


@repeat_interleave.double_grad
def repeat_interleave_double_grad(
    repeats: Any, grad_x_grad: Array, axis: int | None, output_size: int | None
) -> Array:
    return repeat_interleave(grad_x_grad, repeats, axis, output_size=output_size, fill_value=0)


@diag.grad
def diag_grad(x_shape: Shape, out_grad: Array, offset: int) -> tuple[Array, Cotangent]:
    if len(x_shape) == 2:
        return diagonal_grad(x_shape, out_grad, offset, 0, 1), None
    padding = where(offsets(*out_grad.shape) == offset, 0, out_grad)
    return diag(out_grad, offset), unbroadcast(padding, ())


@diag.double_grad
def diag_double_grad(
    x_shape: Shape, grad_x_grad: Cotangent, grad_padding_value_grad: Any, offset: int
) -> Array:
    if grad_x_grad is None:
        grad_x_grad = full(x_shape, 0, grad_padding_value_grad.dtype)
    return diag(grad_x_grad, offset, or_zero(grad_padding_value_grad))


@diagonal.grad
def diagonal_grad(x_shape: Shape, out_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    shape = (*out_grad.shape[:-1], x_shape[axis1], x_shape[axis2])
    matrices = _embed(out_grad, diagonal_key(offset, out_grad.shape[-1]), shape)
    return jnp.moveaxis(matrices, (-2, -1), (axis1, axis2))


@diagonal.double_grad
def diagonal_double_grad(grad_x_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    return diagonal(grad_x_grad, offset, axis1, axis2)


@tril.grad
def tril_grad(out_grad: Array, diagonal: int) -> Array:
    return tril(out_grad, diagonal)


@tril.double_grad
def tril_double_grad(grad_x_grad: Array, diagonal: int) -> Array:
    return tril(grad_x_grad, diagonal)


@triu.grad
def triu_grad(out_grad: Array, diagonal: int) -> Array:
    return triu(out_grad, diagonal)


@triu.double_grad
def triu_double_grad(grad_x_grad: Array, diagonal: int) -> Array:
    return triu(grad_x_grad, diagonal)
