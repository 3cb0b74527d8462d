"""Rules for reading by index arrays and by masks. The transpose of a read adds into zeros.

An index out of range has no derivative, so every rule reads 0 there and drops its writes.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent
from prim.core.results import unbroadcast
from prim.ops._arguments import Shape
from prim.ops._bounds import from_front
from prim.ops.gathering import (
    _add_along_axis,
    embedding,
    gather,
    gather_nd,
    index_list,
    index_sample,
    masked_fill,
    masked_select,
    selected,
    take_along_axis,
    where,
)
from prim.ops.indexing import _embed, index_add, index_select
from prim.ops.scattering import scatter_nd
from prim.ops.shape import expand, full, reshape


def or_zero(cotangent: Cotangent) -> Any:
    """An absent cotangent as a scalar, for an op that broadcasts it."""
    return 0 if cotangent is None else cotangent


@where.grad
def where_grad(
    condition: Array, x_shape: Shape, y_shape: Shape, out_grad: Array
) -> tuple[Array, Array]:
    x_grad, y_grad = where(condition, out_grad, 0), where(condition, 0, out_grad)
    return unbroadcast(x_grad, x_shape), unbroadcast(y_grad, y_shape)


@where.double_grad
def where_double_grad(
    condition: Array, x_shape: Shape, y_shape: Shape, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> Array:
    chosen = where(condition, or_zero(grad_x_grad), or_zero(grad_y_grad))
    shape = jnp.broadcast_shapes(chosen.shape, x_shape, y_shape)
    return chosen if chosen.shape == shape else expand(chosen, shape)


@masked_fill.grad
def masked_fill_grad(
    x_shape: Shape, mask: Array, value_shape: Shape, out_grad: Array
) -> tuple[Array, Array]:
    value_grad, x_grad = where_grad(mask, value_shape, x_shape, out_grad)
    return x_grad, value_grad


@masked_fill.double_grad
def masked_fill_double_grad(
    x_shape: Shape,
    mask: Array,
    value_shape: Shape,
    grad_x_grad: Cotangent,
    grad_value_grad: Cotangent,
) -> Array:
    if grad_x_grad is not None and grad_value_grad is not None:
        grad_value_grad = grad_value_grad.astype(grad_x_grad.dtype)
    return where_double_grad(mask, value_shape, x_shape, grad_value_grad, grad_x_grad)


@masked_select.grad
def masked_select_grad(x_shape: Shape, mask: Array, out_grad: Array) -> Array:
    zeros = full(math.prod(x_shape), 0, out_grad.dtype)
    return reshape(index_add(zeros, selected(x_shape, mask), 0, out_grad, drop=True), x_shape)


@masked_select.double_grad
def masked_select_double_grad(mask: Array, grad_x_grad: Array) -> Array:
    return index_select(grad_x_grad.ravel(), selected(grad_x_grad.shape, mask), fill_value=0)


@gather.grad
def gather_grad(x_shape: Shape, index: Array, out_grad: Array, axis: int | None) -> Array:
    zeros = full(x_shape, 0, out_grad.dtype)
    return index_add(zeros, index_list("gather", index), axis or 0, out_grad, drop=True)


@gather.double_grad
def gather_double_grad(index: Array, grad_x_grad: Array, axis: int | None) -> Array:
    return gather(grad_x_grad, index, axis, fill_value=0)


@gather_nd.grad
def gather_nd_grad(x_shape: Shape, index: Array, out_grad: Array) -> Array:
    return scatter_nd(index, out_grad, x_shape, drop=True)


@gather_nd.double_grad
def gather_nd_double_grad(index: Array, grad_x_grad: Array) -> Array:
    return gather_nd(grad_x_grad, index, fill_value=0)


@take_along_axis.grad
def take_along_axis_grad(
    arr_shape: Shape, indices: Array, out_grad: Array, axis: int, broadcast: bool
) -> Array:
    return _add_along_axis(full(arr_shape, 0, out_grad.dtype), indices, out_grad, axis, broadcast)


@take_along_axis.double_grad
def take_along_axis_double_grad(
    indices: Array, grad_arr_grad: Array, axis: int, broadcast: bool
) -> Array:
    return take_along_axis(grad_arr_grad, indices, axis, broadcast, fill_value=0)


@_add_along_axis.grad
def _add_along_axis_grad(
    indices: Array, out_grad: Array, axis: int, broadcast: bool
) -> tuple[Array, Array]:
    return out_grad, take_along_axis(out_grad, indices, axis, broadcast, fill_value=0)


@index_sample.grad
def index_sample_grad(x_shape: Shape, index: Array, out_grad: Array) -> Array:
    return take_along_axis_grad(x_shape, index, out_grad, 1, True)


@index_sample.double_grad
def index_sample_double_grad(index: Array, grad_x_grad: Array) -> Array:
    return index_sample(grad_x_grad, index, fill_value=0)


@embedding.grad
def embedding_grad(
    x: Array, weight_shape: Shape, out_grad: Array, padding_idx: int | None
) -> Array:
    size = weight_shape[0]
    if padding_idx is not None:
        x = from_front(x, size)
        x = jnp.where(x == padding_idx % size, size, x)
    return _embed(out_grad, (x,), weight_shape)


@embedding.double_grad
def embedding_double_grad(x: Array, grad_weight_grad: Array, padding_idx: int | None) -> Array:
    return embedding(x, grad_weight_grad, padding_idx, fill_value=0)
