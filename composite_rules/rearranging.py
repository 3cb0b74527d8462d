"""Rules for rolling, flipping and padding."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import Cotangent
from composite_rules.gathering import or_zero
from prim.core.results import unbroadcast
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape, integers
from prim.ops._precision import summable
from prim.ops.rearranging import flip, pad, pad_widths, roll
from prim.ops.shape import full

_pad = pad  # the rules have a parameter of this name


@roll.grad
def roll_grad(out_grad: Array, shifts: Any, axis: Any) -> Array:
    return roll(out_grad, [-shift for shift in integers("roll", "shifts", shifts)], axis)


@roll.double_grad
def roll_double_grad(grad_x_grad: Array, shifts: Any, axis: Any) -> Array:
    return roll(grad_x_grad, shifts, axis)


@flip.grad
def flip_grad(out_grad: Array, axis: Any) -> Array:
    return flip(out_grad, axis)


@flip.double_grad
def flip_double_grad(grad_x_grad: Array, axis: Any) -> Array:
    return flip(grad_x_grad, axis)


def _zero_padded(x: Array, axis: int, before: int, after: int) -> Array:
    widths = [(before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths) if before != 0 or after != 0 else x


def _folded(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    """The transpose of padding one axis: each copy is added to the entry it was a copy of."""
    left, right = max(before, 0), max(after, 0)
    x = _zero_padded(x, axis, left - before, right - after)
    size = x.shape[axis] - left - right
    head, total, tail = lax.split(x, [left, size, right], axis)
    if left:
        total += _image(head, axis, size, mode, is_head=True)
    if right:
        total += _image(tail, axis, size, mode, is_head=False)
    return total


def _image(margin: Array, axis: int, size: int, mode: str, is_head: bool) -> Array:
    """One margin, moved onto the entries that it copies."""
    width = margin.shape[axis]

    def placed(x: Array, near: int, far: int) -> Array:
        return _zero_padded(x, axis, *((near, far) if is_head else (far, near)))

    if mode == "reflect":
        return placed(jnp.flip(margin, axis), 1, size - 1 - width)
    if mode == "replicate":
        return placed(margin.sum(axis, keepdims=True), 0, size - 1)
    turns = -(-width // size)
    wrapped = placed(margin, turns * size - width, 0)
    shape = with_size(margin.shape, axis, size)
    return wrapped if turns == 1 else wrapped.reshape(*shape[:axis], turns, *shape[axis:]).sum(axis)


@_pad.grad
def pad_grad(
    x_shape: Shape,
    value_shape: Shape,
    out_grad: Array,
    pad: Any,
    mode: str,
    data_format: str | None,
    pad_from_left_axis: bool,
) -> tuple[Array, Cotangent]:
    widths = pad_widths(x_shape, pad, data_format, pad_from_left_axis)
    if mode == "constant":
        x_grad = _pad(out_grad, [-width for pair in widths for width in pair], value=0)
        is_margin = lax.pad(jnp.zeros(x_shape, bool), True, [(*pair, 0) for pair in widths])
        return x_grad, unbroadcast(jnp.where(is_margin, out_grad, 0), ()).reshape(value_shape)
    x_grad = summable(out_grad)
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x_grad = _folded(x_grad, axis, before, after, mode)
    return x_grad.astype(out_grad.dtype), None


@_pad.double_grad
def pad_double_grad(
    x_shape: Shape,
    grad_x_grad: Cotangent,
    grad_value_grad: Any,
    pad: Any,
    mode: str,
    data_format: str | None,
    pad_from_left_axis: bool,
) -> Array:
    x = full(x_shape, 0, grad_value_grad.dtype) if grad_x_grad is None else grad_x_grad
    return _pad(x, pad, mode, or_zero(grad_value_grad), data_format, pad_from_left_axis)
