"""Resampling of images: on a regular grid of another size, or at given points."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.op import builtin
from prim.graph.values import add_all
from prim.ops import _along_axis, _taps
from prim.ops._arguments import Shape
from prim.ops._precision import require_real, rounded, wide
from prim.ops._taps import Taps, resized
from prim.ops._windows import per_axis

__all__ = ["grid_sample", "interpolate"]

# The formats of each number of axes, with the channels first and then last.
_FORMATS = {3: ("NCW", "NWC", "NCL", "NLC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}
_MODES = {
    3: ("nearest", "area", "linear"),
    4: ("nearest", "area", "bilinear", "bicubic"),
    5: ("nearest", "area", "trilinear"),
}


def _one_of(op: str, name: str, value: Any, choices: Sequence[Any], where: str = "") -> Any:
    for choice in choices:
        if value == choice or (isinstance(value, str) and value.lower() == str(choice).lower()):
            return choice
    raise ValueError(
        f"{op}: {name} is {value!r}.{where} Use one of {', '.join(map(repr, choices))}."
    )


def _new_sizes(
    sizes: Shape, size: Any, scale_factor: Any, recompute: bool | None
) -> tuple[Shape, list[float]]:
    """The new size of each axis, and how many old pixels a new one spans."""
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise ValueError(
            f"interpolate: size is {size!r}, scale_factor is {scale_factor!r} and "
            f"recompute_scale_factor is {recompute!r}. Give either size alone, or scale_factor."
        )
    if size is not None:
        counts = per_axis("interpolate", "size", size, len(sizes))
        return counts, [n / m for n, m in zip(sizes, counts)]
    scales = np.ravel(scale_factor).astype(float).tolist()
    scales = scales * len(sizes) if len(scales) == 1 else scales
    if len(scales) != len(sizes) or not all(1 <= n * s < math.inf for n, s in zip(sizes, scales)):
        raise ValueError(
            f"interpolate: scale_factor is {scale_factor!r}, but the image has size {sizes}. "
            "Give one factor, or one for each of those axes, that leaves at least one pixel."
        )
    counts = tuple(int(n * s) for n, s in zip(sizes, scales))
    return counts, [n / m if recompute else 1 / s for n, m, s in zip(sizes, counts, scales)]


def resizing_taps(
    shape: Shape,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool,
    align_mode: int,
    data_format: str | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> list[Taps]:
    op, ndim = "interpolate", len(shape)
    if ndim not in _FORMATS:
        raise ValueError(
            f"{op}: x has shape {shape}. Give it a batch axis, a channel axis and 1 to 3 others."
        )
    where = f" x has {ndim} axes."
    format = _one_of(op, "data_format", data_format or _FORMATS[ndim][0], _FORMATS[ndim], where)
    mode = _one_of(op, "mode", mode, _MODES[ndim], where)
    _one_of(op, "align_mode", align_mode, (0, 1))
    if align_corners and mode == "nearest":
        raise ValueError(f"{op}: align_corners is set, but mode is 'nearest'. Leave it False.")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ValueError(f"{op}: antialias is set, but mode is {mode!r}. Use bilinear or bicubic.")
    axes = range(2, ndim) if format[1] == "C" else range(1, ndim - 1)
    sizes, cubic = tuple(shape[axis] for axis in axes), mode == "bicubic"
    if 0 in sizes:
        raise ValueError(f"{op}: x has shape {shape}. Give it at least one pixel.")
    counts, steps = _new_sizes(sizes, size, scale_factor, recompute_scale_factor)

    def table(n: int, count: int, step: float) -> tuple[np.ndarray, np.ndarray]:
        if mode == "area":
            return _taps.area(n, count)
        if mode == "nearest":
            return _taps.nearest(n, count, step)
        step = (
            (n - 1) / (count - 1) if align_corners and count > 1 else 0 if align_corners else step
        )
        if antialias:
            return _taps.filtered(n, count, step, cubic)
        centre = 0 if align_corners or (align_mode and not cubic) else 0.5
        step = 0 if count == 1 and ndim == 4 else step  # as Paddle's kernels have it
        positions = step * (np.arange(count) + centre) - centre
        return _taps.interpolated(n, positions, cubic)

    each = zip(axes, sizes, counts, steps)
    return [Taps(a, n, *table(n, m, step)).merged() for a, n, m, step in each if counts != sizes]


@builtin(
    attrs=(
        "size",
        "scale_factor",
        "mode",
        "align_corners",
        "align_mode",
        "data_format",
        "recompute_scale_factor",
        "antialias",
    ),
    kind="linear",
)
def interpolate(
    x: Array,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Array:
    """x, with its 1 to 3 spatial axes resized to `size`, or by `scale_factor` and rounded down.

    With `step` old pixels to a new one, pixel i is read at `step * (i + 0.5) - 0.5`. As in Paddle,
    a new axis of size 1 has a step of 0 in the "bilinear" and "bicubic" modes, unless
    `antialias` is set.

    Args:
        mode: "linear", "bilinear" or "trilinear" for 1, 2 or 3 axes; "bicubic" for 2; "nearest",
            which reads at `floor(step * i)`; or "area", the mean of the pixels that it touches.
        align_corners: put the first and last pixels at the old first and last.
        align_mode: if 1, the linear modes read at `step * i`.
        data_format: "NCW", "NCHW" or "NCDHW" by default; or "NWC", "NHWC" or "NDHWC".
        recompute_scale_factor: take the step from the rounded size, and not from `scale_factor`.
        antialias: in the "bilinear" and "bicubic" modes, average over the step when shrinking.

    >>> import prim
    >>> print(prim.interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear"))
    [[[0. 1. 3. 4.]]]
    """
    how = mode, align_corners, align_mode, data_format, recompute_scale_factor, antialias
    taps = resizing_taps(x.shape, size, scale_factor, *how)
    return resized(x, taps) if mode.lower() == "nearest" else rounded(resized(wide(x), taps), x)


def _position(g: Array, size: int, padding_mode: str, align_corners: bool) -> tuple[Array, Array]:
    """A coordinate in pixels, and its slope in the grid's coordinate."""
    span, first = (size - 1, 0.0) if align_corners else (size, -0.5)
    along, slope = (g + 1) * (span / 2), jnp.full_like(g, span / 2)
    if padding_mode == "reflection" and span:
        along = along - 2 * span * jnp.floor(along / (2 * span))
        is_mirrored = along > span
        along = jnp.where(is_mirrored, 2 * span - along, along)
        slope = jnp.where(is_mirrored, -slope, slope)
    position = along + first
    low, high = (-2, size + 1) if padding_mode == "zeros" else (0, size - 1)
    below, above = position <= low, position >= high
    position = jnp.where(below, low, jnp.where(above, high, position))
    return position, jnp.where(below | above, 0, slope)


class Cells:
    """The pixels round each point of a grid. Arrays here have the axes (batch, place, channel).

    The interpolant is a sum over a cell's corners, whose weights are products of one factor for
    each coordinate. A factor is linear, so a derivative swaps it for its slope, and a second one
    in the same coordinate is zero.
    """

    def __init__(
        self, shape: Shape, grid: Array, mode: str, padding_mode: str, align_corners: bool
    ) -> None:
        self.shape = shape
        self.pixels, self.is_smooth = math.prod(shape[2:]), mode == "bilinear"
        sides, spacing = [], 1  # for each coordinate: (index, whether inside, factor, its slope)
        for g, size in zip(self.coordinates(grid), shape[:1:-1]):
            position, slope = _position(g, size, padding_mode, align_corners)
            if self.is_smooth:
                low = jnp.floor(position)
                ends = [(low, 1 - (position - low), -slope), (low + 1, position - low, slope)]
            else:
                factor = jnp.where(jnp.isnan(position), jnp.nan, jnp.ones_like(position))
                ends = [(jnp.round(position), factor, jnp.zeros_like(slope))]
            sides.append([(i.astype(int) * spacing, (i >= 0) & (i < size), *f) for i, *f in ends])
            spacing *= size
        self.indices, self._factors = [], []
        for corner in itertools.product(*sides):
            indices, inside, *factors = zip(*corner)
            is_inside = jnp.stack(inside).all(0)
            self.indices.append(jnp.where(is_inside, add_all(indices), self.pixels))
            self._factors.append(factors)

    def coordinates(self, grid: Array) -> list[Array]:
        flat = wide(grid).reshape(grid.shape[0], math.prod(grid.shape[1:-1]), grid.shape[-1])
        return [flat[..., a : a + 1] for a in range(grid.shape[-1])]

    def weights(self, *coordinates: int) -> list[Array]:
        """Each corner's weight, differentiated in these distinct coordinates."""
        chosen = lambda fs: [fs[a in coordinates][a] for a in range(len(self.shape) - 2)]
        return [math.prod(rest, start=first) for first, *rest in map(chosen, self._factors)]

    def rows(self, image: Array) -> Array:
        return wide(image).reshape(*image.shape[:2], math.prod(image.shape[2:])).mT

    def image(self, rows: Array, sizes: Shape) -> Array:
        return rows.mT.reshape(*self.shape[:2], *sizes)

    def read(self, x: Array) -> list[Array]:
        """x at each corner, and 0 outside it."""
        rows = self.rows(x)
        return [_along_axis.take(rows, index, 1, True, 0) for index in self.indices]

    def written(self, values: Sequence[Array]) -> Array:
        """The transpose of `read`."""
        rows = jnp.zeros_like(values[0], shape=(self.shape[0], self.pixels, self.shape[1]))
        for index, value in zip(self.indices, values):
            rows = _along_axis.put(lax.scatter_add, rows, index, value, 1, True)
        return self.image(rows, self.shape[2:])


def blended(values: Sequence[Array], weights: Sequence[Array]) -> Array:
    return add_all(value * weight for value, weight in zip(values, weights))


def cells_of(shape: Shape, grid: Array, mode: str, padding_mode: str, align_corners: bool) -> Cells:
    op = "grid_sample"
    mode = _one_of(op, "mode", mode, ("bilinear", "nearest"))
    padding_mode = _one_of(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_real(op, grid=grid)
    fits = grid.ndim == len(shape) in (4, 5) and 0 not in shape[2:]
    if not fits or (grid.shape[0], grid.shape[-1]) != (shape[0], len(shape) - 2):
        raise ValueError(
            f"{op}: x has shape {shape} and grid has shape {grid.shape}. Give shapes (n, c, h, w) "
            "and (n, *, *, 2), or (n, c, d, h, w) and (n, *, *, *, 3), with at least one pixel."
        )
    return Cells(shape, grid, mode, padding_mode, align_corners)


@builtin(attrs=("mode", "padding_mode", "align_corners"))
def grid_sample(
    x: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Array:
    """x at the grid's points: shapes `(n, c, h, w)` and `(n, p, q, 2)` give `(n, c, p, q)`.

    Volumes have one more axis and a third coordinate. On a pixel's centre, the derivative in the
    grid is that of the cell after it. At a border and beyond it, that derivative is 0.

    Args:
        grid: each point's coordinates, the width's first. -1 and 1 are the image's two ends.
        mode: "bilinear" or "nearest".
        padding_mode: what lies outside: "zeros", the "border" pixel, or the image's "reflection".
        align_corners: whether the ends are the centres of the end pixels, or their outer edges.

    >>> import prim
    >>> print(prim.grid_sample([[[[0.0, 4.0], [8.0, 12.0]]]], [[[[0.0, -1.0], [0.5, 0.0]]]]))
    [[[[2. 7.]]]]
    """
    cells = cells_of(x.shape, grid, mode, padding_mode, align_corners)
    return rounded(cells.image(blended(cells.read(x), cells.weights()), grid.shape[1:-1]), x, grid)
