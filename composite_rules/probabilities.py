"""Rules for softmax and its kin. None loses digits where one probability is close to 1."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._reducing import axes_of, inner, less_mean, with_axes
from prim.ops._arguments import Shape
from prim.ops._precision import summable, wide, widened
from prim.ops.probabilities import _class_axes, _logits, _shares, log_softmax, logsumexp, softmax


@softmax.grad
def softmax_grad(out: Array, out_grad: Array, axis: int) -> Array:
    p, g = widened(out, out_grad)
    return p * less_mean(p, g, _class_axes("softmax", axis, p.ndim))


@softmax.double_grad
def softmax_double_grad(
    out: Array, out_grad: Array, grad_x_grad: Array, axis: int
) -> tuple[Array, Array]:
    axes = _class_axes("softmax", axis, out.ndim)
    p, g = widened(out, out_grad)
    moved = less_mean(p, grad_x_grad.astype(p.dtype), axes)
    # The first is right up to a shift, which softmax ignores. Its dominant entry is negligible.
    return moved * (g - inner(p, g, axes)), p * moved


def _probabilities(x: Array, axis: int, dtype: Any) -> tuple[Array, Shape]:
    """From x, since `exp(out)` magnifies the rounding of a half-precision result."""
    axes = _class_axes("log_softmax", axis, x.ndim)
    return softmax(wide(_logits("log_softmax", x, dtype)), axis), axes


@log_softmax.grad
def log_softmax_grad(x: Array, out_grad: Array, axis: int, dtype: Any = None) -> Array:
    p, axes = _probabilities(x, axis, dtype)
    g = out_grad.astype(p.dtype)
    g = g - p * jnp.sum(g, axes, keepdims=True)
    return g - p * jnp.sum(g, axes, keepdims=True)  # the transpose of `less_mean`


@log_softmax.double_grad
def log_softmax_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, axis: int, dtype: Any = None
) -> tuple[Array, Array]:
    p, axes = _probabilities(x, axis, dtype)
    moved = less_mean(p, grad_x_grad.astype(p.dtype), axes)
    return -jnp.sum(out_grad.astype(p.dtype), axes, keepdims=True) * p * moved, moved


@_shares.grad
def _shares_grad(out: Array, out_grad: Array, axes: Shape) -> Array:
    return out * less_mean(out, out_grad, axes)


@logsumexp.grad
def logsumexp_grad(x: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    axes = axes_of(axis, x.shape)
    return with_axes(summable(out_grad), axes, keepdim) * _shares(summable(x), axes)


@logsumexp.double_grad
def logsumexp_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, axis: Any, keepdim: bool
) -> tuple[Array, Array]:
    axes = axes_of(axis, x.shape)
    shares, v = _shares(summable(x), axes), summable(grad_x_grad)
    x_grad = with_axes(summable(out_grad), axes, keepdim) * _shares_grad(shares, v, axes)
    return x_grad, inner(shares, v, axes, keepdim)
