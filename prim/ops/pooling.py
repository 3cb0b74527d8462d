"""Pooling. A window is a rectangle, so the work is done along one axis and then the other."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.op import builtin
from prim.graph.values import add_all
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape
from prim.ops._precision import require_order, rounded, wide
from prim.ops._windows import is_named, layout_of, padding_of, per_axis, window_counts

__all__ = ["avg_pool2d", "max_pool2d"]


class Windows(NamedTuple):
    """The windows along one axis."""

    axis: int
    size: int  # of the axis
    width: int
    stride: int
    before: int  # the padding in front
    number: int

    def starts(self) -> np.ndarray:
        return np.arange(self.number) * self.stride - self.before

    def margins(self) -> tuple[int, int]:
        """The padding that the windows reach. It is negative where they stop short of the edge."""
        return self.before, (self.number - 1) * self.stride + self.width - self.size - self.before

    def along(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(with_size((1,) * 4, self.axis, -1))

    def padded(self, x: Array, fill: Any, before: int, after: int) -> Array:
        amounts = [(before, after, 0) if a == self.axis else (0, 0, 0) for a in range(x.ndim)]
        return lax.pad(x, np.array(fill, x.dtype), amounts)

    def entries(self, x: Array, fill: Any) -> list[Array]:
        """For each offset, the entry there of every window."""
        x, length = self.padded(x, fill, *self.margins()), (self.number - 1) * self.stride + 1
        return [
            lax.slice_in_dim(x, k, k + length, self.stride, self.axis) for k in range(self.width)
        ]


def windows_of(
    op: str, shape: Shape, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool, format: str
) -> tuple[Windows, ...]:
    """Along the height, and along the width."""
    layout = layout_of(op, shape, format, 2)
    sizes, window = layout.sizes(shape), per_axis(op, "kernel_size", kernel_size, 2)
    stride = window if stride is None else per_axis(op, "stride", stride, 2)
    if ceil_mode and is_named(padding, "VALID"):
        raise ValueError(f"{op}: padding is 'VALID', but ceil_mode pads. Use padding=0 with it.")
    padding = padding_of(op, padding, layout, sizes, window, stride)
    counts = window_counts(op, sizes, window, stride, padding, ceil_mode)
    befores = [before for before, _ in padding]
    return tuple(map(Windows, layout.spatial, sizes, window, stride, befores, counts))


def _reduced(x: Array, start: Any, combine: Any, windows: Sequence[Windows]) -> Array:
    widths, strides, margins = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
    for w in windows:
        before, after = w.margins()
        widths[w.axis], strides[w.axis], margins[w.axis] = (
            w.width,
            w.stride,
            (before, max(after, 0)),
        )
    return lax.reduce_window(x, np.array(start, x.dtype), combine, widths, strides, margins)


def _totals(x: Array, windows: Sequence[Windows]) -> Array:
    """Small windows are quicker as a sum of slices."""
    if math.prod(w.width for w in windows) > 4:
        return _reduced(x, 0, lax.add, windows)
    for w in windows:
        x = add_all(w.entries(x, 0))
    return x


def _lowest(x: Array) -> Any:
    if jnp.issubdtype(x.dtype, jnp.floating):
        return -np.inf
    return False if x.dtype == bool else jnp.iinfo(x.dtype).min


def winners(x: Array, windows: Sequence[Windows]) -> list[Array]:
    """For each axis, the offset in each window of its first NaN, or else of its first maximum."""
    x, offsets = lax.stop_gradient(x), []
    for w in reversed(windows):
        entries = w.entries(x, _lowest(x))
        x = entries[0]
        inside = np.clip(-w.starts(), 0, w.width - 1).astype(np.int32)  # padding never wins a tie
        offset = jnp.broadcast_to(w.along(inside), x.shape)
        for k, entry in enumerate(entries[1:], 1):
            offset = jnp.where((x >= entry) | (x != x), offset, k)
            x = lax.max(x, entry)
        if w.width > 2:  # XLA would search a window again for each entry that reads the result
            x, offset = map(lax.optimization_barrier, (x, offset))
        offsets.append(offset)
    return offsets[::-1]


def picked(x: Array, offset: Array, w: Windows) -> Array:
    """The entry at this offset in each window."""
    out, *others = w.entries(x, 0)
    for k, entry in enumerate(others, 1):
        out = jnp.where(offset == k, entry, out)
    return out


def _places(x: Array, windows: Sequence[Windows]) -> Array:
    (rows, columns), (down, across) = windows, winners(x, windows)
    start = lambda w: w.along(w.starts().astype(np.int32))
    row, column = start(rows) + down, start(columns) + picked(across, down, rows)
    inside = (row >= 0) & (row < rows.size) & (column >= 0) & (column < columns.size)
    return jnp.where(inside, row * columns.size + column, -1)


@builtin(attrs=("kernel_size", "stride", "padding", "return_mask", "ceil_mode", "data_format"))
def max_pool2d(
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
) -> Any:
    """The greatest entry of each window. Of tied entries, only the first has a derivative.

    Args:
        x: in "NCHW" or "NHWC". A window with a NaN gives NaN.
        stride: by default, `kernel_size`.
        padding: in any of `conv2d`'s forms. A window of nothing but padding gives `-inf`.
        return_mask: also return each maximum's place, `row * width + column`, or -1 for none.
        ceil_mode: keep a last window that overhangs the padded image.

    >>> import prim
    >>> x = [[[[1.0, 2.0, 7.0, 0.0], [3.0, 4.0, 5.0, 6.0]]]]
    >>> print(*prim.max_pool2d(x, 2, return_mask=True))
    [[[[4. 7.]]]] [[[[5 2]]]]
    """
    require_order("max_pool2d", x)
    attrs = kernel_size, stride, padding, ceil_mode, data_format
    windows = windows_of("max_pool2d", x.shape, *attrs)
    out = _reduced(x, _lowest(x), lax.max, windows)
    return (out, _places(x, windows)) if return_mask else out


def shares(
    windows: Sequence[Windows], exclusive: bool, divisor_override: float | None, dtype: Any
) -> np.ndarray:
    """What each window's total is multiplied by."""

    def counted(w: Windows) -> np.ndarray:
        margin = 0 if exclusive else w.before
        inside = np.minimum(w.starts() + w.width, w.size + margin) - np.maximum(w.starts(), -margin)
        counts = np.where(inside > 0, inside, np.nan if exclusive else 1)
        return w.along(counts[:1] if (counts == counts[0]).all() else counts)

    area = math.prod(w.width for w in windows)
    if divisor_override is not None and not divisor_override > 0:
        raise ValueError(
            f"avg_pool2d: divisor_override is {divisor_override!r}. Give a positive number or None."
        )
    factor = 1 if divisor_override is None else area / divisor_override
    return np.asarray(factor / math.prod(map(counted, windows)), dtype)


@builtin(
    attrs=(
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "exclusive",
        "divisor_override",
        "data_format",
    ),
    kind="linear",
)
def avg_pool2d(
    x: Array,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: float | None = None,
    data_format: str = "NCHW",
) -> Array:
    """The mean of each window. The windows are those of `max_pool2d`.

    Args:
        exclusive: leave padding out of the count, so that a window of nothing else gives NaN.
            Otherwise padding counts, on both sides up to the amount in front, as in Paddle.
        divisor_override: multiply the mean by the kernel's area over this. For a whole window,
            that gives its total over `divisor_override`.

    >>> import prim
    >>> print(prim.avg_pool2d([[[[1.0, 2.0, 7.0], [3.0, 4.0, 5.0]]]], 2, ceil_mode=True))
    [[[[2.5 6. ]]]]
    """
    attrs = kernel_size, stride, padding, ceil_mode, data_format
    windows = windows_of("avg_pool2d", x.shape, *attrs)
    totals = _totals(wide(x), windows)
    return rounded(totals * shares(windows, exclusive, divisor_override, totals.dtype), x)
