"""Rules for sorting and ranking: each result is one entry of x, found by its index."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import decomposed_rules
from prim.ops._arguments import Shape
from prim.ops.sorting import _sorted, kthvalue, sort, topk

Pair = tuple[Array, Array]


def _places(indices: Array, axis: Any, shape: Shape) -> tuple[Array, int, Shape]:
    """The indices with the ranked axis present, that axis, and x's shape with at least one."""
    shape = shape or (1,)
    axis = int(-1 if axis is None else axis) % len(shape)
    return indices if indices.ndim == len(shape) else jnp.expand_dims(indices, axis), axis, shape


def _put(values: Array, indices: Array, axis: Any, x_shape: Shape) -> Array:
    """Zeros of x's shape with the values at their indices, which are distinct and in range."""
    indices, axis, shape = _places(indices, axis, x_shape)
    others = tuple(a for a in range(len(shape)) if a != axis)
    return lax.scatter_add(
        jnp.zeros_like(values, shape=shape),
        indices[..., None],
        values.reshape(indices.shape),
        lax.ScatterDimensionNumbers((), (axis,), (axis,), others, others),
        unique_indices=True,
        mode="promise_in_bounds",
    ).reshape(x_shape)


def _take(x: Array, indices: Array, axis: Any) -> Array:
    places, axis, shape = _places(indices, axis, x.shape)
    taken = jnp.take_along_axis(x.reshape(shape), places, axis, mode="promise_in_bounds")
    return taken.reshape(indices.shape)


@_sorted.grad
def _sorted_grad(x_shape: Shape, out: Pair, out_grad: Pair, axis: int) -> Array:
    return _put(out_grad[0], out[1], axis, x_shape)


@_sorted.double_grad
def _sorted_double_grad(out: Pair, grad_x_grad: Array, axis: int) -> Any:
    return None, (_take(grad_x_grad, out[1], axis), None)


sort_grad, sort_double_grad = decomposed_rules(sort)


@topk.grad
def topk_grad(x_shape: Shape, out: Pair, out_grad: Pair, axis: Any) -> Array:
    return _put(out_grad[0], out[1], axis, x_shape)


@topk.double_grad
def topk_double_grad(out: Pair, grad_x_grad: Array, axis: Any) -> Any:
    return None, (_take(grad_x_grad, out[1], axis), None)


@kthvalue.grad
def kthvalue_grad(x_shape: Shape, out: Pair, out_grad: Pair, axis: Any) -> Array:
    return _put(out_grad[0], out[1], axis, x_shape)


@kthvalue.double_grad
def kthvalue_double_grad(out: Pair, grad_x_grad: Array, axis: Any) -> Any:
    return None, (_take(grad_x_grad, out[1], axis), None)
