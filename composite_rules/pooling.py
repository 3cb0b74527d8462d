"""Rules for pooling. They use no traced index, so which entries depend on which stays plain."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from composite_rules._kinds import total
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape
from prim.ops._precision import wide
from prim.ops.pooling import Windows, avg_pool2d, max_pool2d, picked, shares, windows_of, winners


def _spread(values: Array, w: Windows, takes: Callable[[np.ndarray], Any]) -> Array:
    """Add each window's value to its entries at the offsets that `takes` it.

    A window is cut into blocks of one stride. Like blocks of all the windows lie end to end.
    """
    values, length = jnp.expand_dims(values, w.axis + 1), w.number * w.stride
    terms = []
    for first in range(0, w.width, w.stride):
        offsets = np.arange(first, first + w.stride, dtype=np.int32)
        blocks = jnp.where(takes(offsets.reshape(with_size((1,) * 5, w.axis + 1, -1))), values, 0)
        line = blocks.reshape(*values.shape[: w.axis], length, *values.shape[w.axis + 2 :])
        start = first - w.before
        terms.append(w.padded(line, 0, start, w.size - start - length))
    return total(*terms)  # type: ignore[return-value]


@max_pool2d.grad
def max_pool2d_grad(
    x: Array,
    out_grad: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    return_mask: bool,
    ceil_mode: bool,
    data_format: str,
) -> Array:
    attrs = kernel_size, stride, padding, ceil_mode, data_format
    windows = windows_of("max_pool2d", x.shape, *attrs)
    grad = wide(out_grad[0] if return_mask else out_grad)
    for w, offset in zip(windows, winners(x, windows)):
        grad = _spread(grad, w, jnp.expand_dims(offset, w.axis + 1).__eq__)
    return grad


@max_pool2d.double_grad
def max_pool2d_double_grad(
    x: Array,
    grad_x_grad: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    return_mask: bool,
    ceil_mode: bool,
    data_format: str,
) -> tuple[None, Any]:
    attrs = kernel_size, stride, padding, ceil_mode, data_format
    rows, columns = windows = windows_of("max_pool2d", x.shape, *attrs)
    down, across = winners(x, windows)
    moved = picked(picked(grad_x_grad, across, columns), down, rows)
    return None, (moved, None) if return_mask else moved


@avg_pool2d.grad
def avg_pool2d_grad(
    x_shape: Shape,
    out_grad: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    divisor_override: float | None,
    data_format: str,
) -> Array:
    attrs = kernel_size, stride, padding, ceil_mode, data_format
    windows, grad = windows_of("avg_pool2d", x_shape, *attrs), wide(out_grad)
    grad = grad * shares(windows, exclusive, divisor_override, grad.dtype)
    for w in windows:
        grad = _spread(grad, w, lambda offsets, w=w: offsets < w.width)  # type: ignore[misc]
    return grad


@avg_pool2d.double_grad
def avg_pool2d_double_grad(
    grad_x_grad: Array,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    divisor_override: float | None,
    data_format: str,
) -> Array:
    attrs = kernel_size, stride, padding, ceil_mode, exclusive, divisor_override, data_format
    return avg_pool2d(grad_x_grad, *attrs)
