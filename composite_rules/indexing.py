"""Rules for reading and writing by index. A read and an add are each other's transposes.

An index out of range has no derivative, so every rule reads 0 there and drops its writes.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent
from prim.core.results import unbroadcast
from prim.ops import _keys
from prim.ops._arguments import Shape
from prim.ops.indexing import _embed, getitem, index_add, index_put, index_select, setitem
from prim.ops.shape import full


def _zeros_like(x: Array) -> Array:
    return full(x.shape, 0, x.dtype)


@index_add.grad
def index_add_grad(index: Array, out_grad: Array, axis: int) -> tuple[Array, Array]:
    return out_grad, index_select(out_grad, index, axis, fill_value=0)


@index_add.double_grad
def index_add_double_grad(
    index: Array, out_grad: Array, grad_x_grad: Cotangent, grad_value_grad: Cotangent, axis: int
) -> Array:
    base = _zeros_like(out_grad) if grad_x_grad is None else grad_x_grad
    if grad_value_grad is None:
        return base
    return index_add(base, index, axis, grad_value_grad, drop=True)


@index_select.grad
def index_select_grad(x_shape: Shape, index: Array, out_grad: Array, axis: int) -> Array:
    return index_add(full(x_shape, 0, out_grad.dtype), index, axis, out_grad, drop=True)


@index_select.double_grad
def index_select_double_grad(index: Array, grad_x_grad: Array, axis: int) -> Array:
    return index_select(grad_x_grad, index, axis, fill_value=0)


@getitem.grad
def getitem_grad(x_shape: Shape, key: Any, out_grad: Array) -> Array:
    return _embed(out_grad, key, x_shape)


@getitem.double_grad
def getitem_double_grad(key: Any, grad_x_grad: Array) -> Array:
    return getitem(grad_x_grad, key, fill_value=0)


@_embed.grad
def _embed_grad(key: Any, out_grad: Array) -> Array:
    return getitem(out_grad, key, fill_value=0)


def _winners(key: Any, shape: Shape) -> _keys.Distinct:
    """Of several writes to one entry, only the last reaches the result."""
    if not isinstance(key, _keys.Distinct):
        key = _keys.for_reading("setitem", "key", key, shape, legal=True)
    return _keys.last_writes(key, shape)


@setitem.grad
def setitem_grad(key: Any, value_shape: Shape, out_grad: Array) -> tuple[Array, Array]:
    key = _winners(key, out_grad.shape)
    written = getitem(out_grad, key, fill_value=0)
    return setitem(out_grad, key, 0, drop=True), unbroadcast(written, value_shape)


@setitem.double_grad
def setitem_double_grad(
    key: Any, out_grad: Array, grad_x_grad: Cotangent, grad_value_grad: Cotangent
) -> Array:
    base = _zeros_like(out_grad) if grad_x_grad is None else grad_x_grad
    return setitem(base, key, 0 if grad_value_grad is None else grad_value_grad, drop=True)


@index_put.grad
def index_put_grad(
    indices: Any, value_shape: Shape, out_grad: Array, accumulate: bool
) -> tuple[Array, Array]:
    if not accumulate:
        indices = _winners(indices, out_grad.shape)
    x_grad = out_grad if accumulate else index_put(out_grad, indices, 0, drop=True)
    return x_grad, unbroadcast(getitem(out_grad, indices, fill_value=0), value_shape)


@index_put.double_grad
def index_put_double_grad(
    indices: Any,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_value_grad: Cotangent,
    accumulate: bool,
) -> Array:
    base = _zeros_like(out_grad) if grad_x_grad is None else grad_x_grad
    if grad_value_grad is None and accumulate:
        return base
    value = jnp.zeros((), base.dtype) if grad_value_grad is None else grad_value_grad
    return index_put(base, indices, value, accumulate, drop=True)
