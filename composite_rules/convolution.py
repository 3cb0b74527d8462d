"""Rules for convolutions. Of an image, a kernel and a result, any two give the third's gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, Rule, _declare, through, total
from prim.core.op import Op
from prim.ops._precision import summable
from prim.ops.convolution import (
    Geometry,
    _convolve,
    _convolve_back,
    _correlate,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    convolution_geometry,
    on_channels,
    transposed_geometry,
)

Pair = tuple[Array, Array]


@_convolve.grad
def _convolve_grad(image: Array, kernel: Array, out_grad: Array, geometry: Geometry) -> Pair:
    return _convolve_back(out_grad, kernel, geometry), _correlate(image, out_grad, geometry)


@_convolve_back.grad
def _convolve_back_grad(result: Array, kernel: Array, out_grad: Array, geometry: Geometry) -> Pair:
    return _convolve(out_grad, kernel, geometry), _correlate(out_grad, result, geometry)


@_correlate.grad
def _correlate_grad(image: Array, result: Array, out_grad: Array, geometry: Geometry) -> Pair:
    return _convolve_back(result, out_grad, geometry), _convolve(image, out_grad, geometry)


def _layer_rules(
    of: Op, product: Op, product_grad: Rule, geometry_of: Callable[..., Geometry], *attrs: str
) -> tuple[Rule, Rule]:
    """For `product(x, weight) + bias`. `geometry_of` takes two shapes and these attributes."""

    def geometry(x: Array, weight: Array, given: dict[str, Any]) -> Geometry:
        return geometry_of(x.shape, weight.shape, *(given[name] for name in attrs))

    def grad(x: Array, weight: Array, bias: Array | None, out_grad: Array, **given: Any) -> Any:
        at = geometry(x, weight, given)
        bias_grad = None if bias is None else summable(out_grad).sum((0, *at.layout.spatial))
        return *product_grad(x, weight, out_grad, at), bias_grad

    def double_grad(
        x: Array,
        weight: Array,
        out_grad: Array,
        grad_x_grad: Cotangent,
        grad_weight_grad: Cotangent,
        grad_bias_grad: Cotangent,
        **given: Any,
    ) -> tuple[Cotangent, ...]:
        at = geometry(x, weight, given)
        moved = total(
            through(lambda dx: product(dx, weight, at), grad_x_grad),
            through(lambda dw: product(x, dw, at), grad_weight_grad),
            through(
                lambda db: jnp.broadcast_to(on_channels(db, at.layout), out_grad.shape),
                grad_bias_grad,
            ),
        )
        return (
            through(lambda dw: product_grad(x, dw, out_grad, at)[0], grad_weight_grad),
            through(lambda dx: product_grad(dx, weight, out_grad, at)[1], grad_x_grad),
            None,
            moved,
        )

    return _declare(of, grad, ["x", "weight", "bias", "out_grad", *attrs], double_grad, attrs)


def _convolution_rules(of: Op, rank: int) -> tuple[Rule, Rule]:
    geometry_of = partial(convolution_geometry, rank)
    return _layer_rules(of, _convolve, _convolve_grad, geometry_of, *of.attrs)


conv1d_grad, conv1d_double_grad = _convolution_rules(conv1d, 1)
conv2d_grad, conv2d_double_grad = _convolution_rules(conv2d, 2)
conv3d_grad, conv3d_double_grad = _convolution_rules(conv3d, 3)
conv2d_transpose_grad, conv2d_transpose_double_grad = _layer_rules(
    conv2d_transpose,
    _convolve_back,
    _convolve_back_grad,
    transposed_geometry,
    "output_padding",
    "output_size",
    *conv2d.attrs,
)
