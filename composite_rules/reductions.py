"""Rules for reductions."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent
from composite_rules._reducing import (
    axes_of,
    inner,
    tied,
    with_axes,
)
from prim.ops import reductions
from prim.ops._arguments import Shape
from prim.ops._precision import summable
from prim.ops._reducing import count
from prim.ops.reductions import (
    diagonal_mask,
    mean,
    prod,
    trace,
)


@reductions.sum.grad
def sum_grad(x_shape: Shape, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    return jnp.broadcast_to(with_axes(out_grad, axes_of(axis, x_shape), keepdim), x_shape)


@reductions.sum.double_grad
def sum_double_grad(grad_x_grad: Array, axis: Any, dtype: Any, keepdim: bool) -> Array:
    return reductions.sum(grad_x_grad, axis, dtype, keepdim)


@mean.grad
def mean_grad(x_shape: Shape, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    g = summable(out_grad)
    n = count(x_shape, axes_of(axis, x_shape), g.dtype)
    return sum_grad(x_shape, g / jnp.where(n == 0, 1, n), axis, keepdim)


@mean.double_grad
def mean_double_grad(grad_x_grad: Array, axis: Any, keepdim: bool, dtype: Any) -> Array:
    return mean(grad_x_grad, axis, keepdim, dtype=dtype)


def _as_rows(x: Array, axes: Shape) -> Array:
    """x with the reduced axes as one last axis."""
    moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes))


def _from_rows(rows: Array, axes: Shape, shape: Shape) -> Array:
    moved = rows.reshape(rows.shape[:-1] + tuple(shape[a] for a in axes))
    return jnp.moveaxis(moved, range(-len(axes), 0), axes)


def _halves(x: Array, fill: int) -> tuple[Array, Array]:
    half, odd = divmod(x.shape[-1], 2)
    last = jnp.pad(x[..., half + odd :], [(0, 0)] * (x.ndim - 1) + [(0, odd)], constant_values=fill)
    return x[..., : half + odd], last


def _joined(first: Array, last: Array, like: Array) -> Array:
    return jnp.concatenate([first, last[..., : like.shape[-1] // 2]], -1)


def _times_the_others(x: Array, g: Array) -> Array:
    """For each entry of a row, g times the product of the other entries: a tree of products."""
    if x.shape[-1] <= 1:
        return jnp.broadcast_to(g, x.shape)
    a, b = _halves(x, 1)
    rest = _times_the_others(a * b, g)
    return _joined(rest * b, rest * a, x)


def _moved_products(x: Array, v: Array, g: Array) -> tuple[Cotangent, Array]:
    """The derivatives along v of `_times_the_others(x, g)` and of each row's product."""
    if x.shape[-1] <= 1:
        return None, jnp.sum(v, -1)
    (a, b), (da, db) = _halves(x, 1), _halves(v, 0)
    rest, (moved, product) = _times_the_others(a * b, g), _moved_products(a * b, da * b + a * db, g)
    first, last = rest * db, rest * da
    if moved is not None:
        first, last = first + moved * b, last + moved * a
    return _joined(first, last, x), product


def _product_rows(x: Array, out_grad: Array, axes: Shape, keepdim: bool) -> tuple[Array, Array]:
    g = _as_rows(summable(with_axes(out_grad, axes, keepdim)), axes)
    return _as_rows(x.astype(g.dtype), axes), g


@prod.grad
def prod_grad(x: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    axes = axes_of(axis, x.shape)
    return _from_rows(_times_the_others(*_product_rows(x, out_grad, axes, keepdim)), axes, x.shape)


@prod.double_grad
def prod_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, axis: Any, keepdim: bool
) -> tuple[Cotangent, Array]:
    axes = axes_of(axis, x.shape)
    rows, g = _product_rows(x, out_grad, axes, keepdim)
    others, product = _moved_products(rows, _as_rows(grad_x_grad.astype(g.dtype), axes), g)
    x_grad = None if others is None else _from_rows(others, axes, x.shape)
    return x_grad, product.reshape(out_grad.shape)


def _extreme_rules(of: Any) -> tuple[Any, Any]:
    def grad(x: Array, out: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
        axes = axes_of(axis, x.shape)
        chosen, ties = tied(x, out, axes, keepdim)
        return chosen * with_axes(summable(out_grad) / ties, axes, keepdim)

    def double_grad(x: Array, out: Array, grad_x_grad: Array, axis: Any, keepdim: bool) -> Any:
        axes = axes_of(axis, x.shape)
        chosen, ties = tied(x, out, axes, keepdim)
        return None, None, inner(chosen, summable(grad_x_grad), axes, keepdim) / ties

    for rule in (grad, double_grad):
        rule.__name__ = rule.__qualname__ = f"{of.name}_{rule.__name__}"
    return of.grad(grad), of.double_grad(double_grad)


max_grad, max_double_grad = _extreme_rules(reductions.max)
min_grad, min_double_grad = _extreme_rules(reductions.min)
amax_grad, amax_double_grad = _extreme_rules(reductions.amax)
amin_grad, amin_double_grad = _extreme_rules(reductions.amin)


@trace.grad
def trace_grad(x_shape: Shape, out_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    spread = jnp.expand_dims(out_grad, (axis1, axis2))
    return jnp.where(diagonal_mask(x_shape, offset, axis1, axis2), spread, 0)


@trace.double_grad
def trace_double_grad(grad_x_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    return trace(grad_x_grad, offset, axis1, axis2)
