"""Rules for the normalisations.

With y the standardised x and r its scale, dy/dx is the symmetric map r P, where
P(v) = v - mean(v) - y mean(v y). The rules derive y and r from x again: saved ones would be
constants to the next derivative, which makes order 3 wrong. Under `jit` they are computed once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules, through, times, total
from prim.core.results import unbroadcast
from prim.ops._arguments import Shape
from prim.ops._precision import widened
from prim.ops.normalization import (
    _batch_normalize,
    _Layout,
    _per_channel,
    _per_group,
    _trailing,
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    rms_norm,
)

Cotangents = tuple[Cotangent, ...]


def _projected(layout: _Layout, y: Array, v: Array) -> Array:
    return layout.center(v) - y * layout.mean(v * y)


def _as_parameter(layout: _Layout, grad: Cotangent, shape: Shape | None) -> Cotangent:
    if grad is None or shape is None:
        return None
    return unbroadcast(grad, layout.parameters).reshape(shape)


def _viewed(shape: Shape, *arrays: Cotangent) -> list[Any]:
    return [None if a is None else a.reshape(shape) for a in arrays]


def _grad(
    layout: _Layout,
    epsilon: float,
    x: Array,
    weight: Array | None,
    bias_shape: Shape | None,
    out_grad: Array,
) -> Cotangents:
    """The cotangents of x, weight and bias."""
    shape, weight_shape = x.shape, None if weight is None else weight.shape
    x, g, w = widened(x, out_grad, weight)
    (x, g), (w,) = _viewed(layout.view, x, g), _viewed(layout.parameters, w)
    y, r = layout.standardize(x, epsilon)
    x_grad = r * _projected(layout, y, g if w is None else g * w)
    return (
        x_grad.reshape(shape),
        _as_parameter(layout, g * y, weight_shape),
        _as_parameter(layout, g, bias_shape),
    )


def _double_grad(
    layout: _Layout,
    epsilon: float,
    x: Array,
    weight: Array | None,
    out_grad: Array,
    seeds: Cotangents,
) -> Cotangents:
    """The cotangents of x, weight and out_grad, from those of `_grad`'s three results."""
    shape, weight_shape = x.shape, None if weight is None else weight.shape
    x, g, w, v, w_seed, b_seed = widened(x, out_grad, weight, *seeds)
    x, g, v = _viewed(layout.view, x, g, v)
    w, w_seed, b_seed = _viewed(layout.parameters, w, w_seed, b_seed)
    y, r = layout.standardize(x, epsilon)
    jacobian = lambda a: r * _projected(layout, y, a)
    h = g if w is None else g * w
    moved = through(jacobian, v)

    def curvature(v: Array) -> Array:
        """The gradient of `sum(v * jacobian(h))`, from dr = -r r y / n and dy = r P."""
        a, b, hc, vc = layout.mean(h * y), layout.mean(v * y), layout.center(h), layout.center(v)
        return r * r * (y * (3 * a * b - layout.mean(v * hc)) - b * hc - a * vc)

    x_grad = total(through(curvature, v), through(jacobian, times(w_seed, g)))
    shift = through(lambda b: jnp.broadcast_to(b, layout.view), b_seed)
    g_grad = total(moved if w is None else times(moved, w), times(w_seed, y), shift)
    x_grad, g_grad = _viewed(shape, x_grad, g_grad)
    return x_grad, _as_parameter(layout, times(moved, g), weight_shape), g_grad


@layer_norm.grad
def layer_norm_grad(
    x: Array,
    weight: Array | None,
    bias_shape: Shape | None,
    out_grad: Array,
    normalized_shape: Any,
    epsilon: float,
) -> Cotangents:
    layout = _trailing("layer_norm", x.shape, normalized_shape)
    return _grad(layout, epsilon, x, weight, bias_shape, out_grad)


@layer_norm.double_grad
def layer_norm_double_grad(
    x: Array,
    weight: Array | None,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_weight_grad: Cotangent,
    grad_bias_grad: Cotangent,
    normalized_shape: Any,
    epsilon: float,
) -> Cotangents:
    layout = _trailing("layer_norm", x.shape, normalized_shape)
    seeds = grad_x_grad, grad_weight_grad, grad_bias_grad
    return _double_grad(layout, epsilon, x, weight, out_grad, seeds)


@rms_norm.grad
def rms_norm_grad(
    input: Array, weight: Array | None, out_grad: Array, normalized_shape: Any, eps: float
) -> Cotangents:
    layout = _trailing("rms_norm", input.shape, normalized_shape, centered=False)
    return _grad(layout, eps, input, weight, None, out_grad)[:2]


@rms_norm.double_grad
def rms_norm_double_grad(
    input: Array,
    weight: Array | None,
    out_grad: Array,
    grad_input_grad: Cotangent,
    grad_weight_grad: Cotangent,
    normalized_shape: Any,
    eps: float,
) -> Cotangents:
    layout = _trailing("rms_norm", input.shape, normalized_shape, centered=False)
    seeds = grad_input_grad, grad_weight_grad, None
    return _double_grad(layout, eps, input, weight, out_grad, seeds)


@group_norm.grad
def group_norm_grad(
    x: Array,
    weight: Array | None,
    bias_shape: Shape | None,
    out_grad: Array,
    num_groups: int,
    epsilon: float,
    data_format: str,
) -> Cotangents:
    layout = _per_group(x.shape, num_groups, data_format)
    return _grad(layout, epsilon, x, weight, bias_shape, out_grad)


@group_norm.double_grad
def group_norm_double_grad(
    x: Array,
    weight: Array | None,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_weight_grad: Cotangent,
    grad_bias_grad: Cotangent,
    num_groups: int,
    epsilon: float,
    data_format: str,
) -> Cotangents:
    layout = _per_group(x.shape, num_groups, data_format)
    seeds = grad_x_grad, grad_weight_grad, grad_bias_grad
    return _double_grad(layout, epsilon, x, weight, out_grad, seeds)


@instance_norm.grad
def instance_norm_grad(
    x: Array,
    weight: Array | None,
    bias_shape: Shape | None,
    out_grad: Array,
    eps: float,
    data_format: str,
) -> Cotangents:
    layout = _per_channel("instance_norm", x.shape, data_format)
    return _grad(layout, eps, x, weight, bias_shape, out_grad)


@instance_norm.double_grad
def instance_norm_double_grad(
    x: Array,
    weight: Array | None,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_weight_grad: Cotangent,
    grad_bias_grad: Cotangent,
    eps: float,
    data_format: str,
) -> Cotangents:
    layout = _per_channel("instance_norm", x.shape, data_format)
    seeds = grad_x_grad, grad_weight_grad, grad_bias_grad
    return _double_grad(layout, eps, x, weight, out_grad, seeds)


@_batch_normalize.grad
def _batch_normalize_grad(
    x: Array,
    weight: Array | None,
    bias_shape: Shape | None,
    out_grad: Array,
    epsilon: float,
    data_format: str,
) -> Cotangents:
    layout = _per_channel("batch_norm", x.shape, data_format, over_batch=True)
    return _grad(layout, epsilon, x, weight, bias_shape, out_grad)


@_batch_normalize.double_grad
def _batch_normalize_double_grad(
    x: Array,
    weight: Array | None,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_weight_grad: Cotangent,
    grad_bias_grad: Cotangent,
    epsilon: float,
    data_format: str,
) -> Cotangents:
    layout = _per_channel("batch_norm", x.shape, data_format, over_batch=True)
    seeds = grad_x_grad, grad_weight_grad, grad_bias_grad
    return _double_grad(layout, epsilon, x, weight, out_grad, seeds)


batch_norm_grad, batch_norm_double_grad = decomposed_rules(batch_norm)
