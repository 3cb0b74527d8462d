"""Rules for resampling."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, through, total
from prim.ops._arguments import Shape
from prim.ops._precision import wide
from prim.ops._taps import resized
from prim.ops.resampling import blended, cells_of, grid_sample, interpolate, resizing_taps


@interpolate.grad
def interpolate_grad(
    x_shape: Shape,
    out_grad: Array,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool,
    align_mode: int,
    data_format: str | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> Array:
    """The transpose of a few taps for each pixel is again a few taps, and needs no scatter."""
    how = mode, align_corners, align_mode, data_format, recompute_scale_factor, antialias
    each = resizing_taps(x_shape, size, scale_factor, *how)
    return resized(wide(out_grad), [taps.transposed() for taps in each])


@interpolate.double_grad
def interpolate_double_grad(
    grad_x_grad: Array,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool,
    align_mode: int,
    data_format: str | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> Array:
    how = mode, align_corners, align_mode, data_format, recompute_scale_factor, antialias
    return interpolate(grad_x_grad, size, scale_factor, *how)


def _as_grid(slopes: Sequence[Any], out_grad: Array, grid: Array) -> Array:
    """The grid's gradient, from the samples' slopes in each coordinate."""
    return jnp.stack([(slope * out_grad).sum(-1) for slope in slopes], -1).reshape(grid.shape)


@grid_sample.grad
def grid_sample_grad(
    x: Array, grid: Array, out_grad: Array, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Array, Cotangent]:
    cells = cells_of(x.shape, grid, mode, padding_mode, align_corners)
    g = cells.rows(out_grad)
    x_grad = cells.written([g * weight for weight in cells.weights()])
    if not cells.is_smooth:
        return x_grad, None
    corners = cells.read(x)
    slopes = [blended(corners, cells.weights(a)) for a in range(grid.shape[-1])]
    return x_grad, _as_grid(slopes, g, grid)


@grid_sample.double_grad
def grid_sample_double_grad(
    x: Array,
    grid: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_grid_grad: Cotangent,
    mode: str,
    padding_mode: str,
    align_corners: bool,
) -> tuple[Cotangent, ...]:
    cells = cells_of(x.shape, grid, mode, padding_mode, align_corners)
    g, corners, moved = cells.rows(out_grad), cells.read(x), through(cells.read, grad_x_grad)
    steps = through(cells.coordinates, grad_grid_grad if cells.is_smooth else None)

    def weights_moved(*taken: int) -> list[Array]:
        """The change along the steps in `cells.weights(*taken)`."""
        others = [a for a in range(len(steps)) if a not in taken]
        slopes = zip(*(cells.weights(*taken, a) for a in others))
        return [blended([steps[a] for a in others], corner) for corner in slopes]

    def change(*taken: int) -> Cotangent:
        """The change in the samples, or in their slope in one coordinate."""
        return total(
            moved and blended(moved, cells.weights(*taken)),
            steps and blended(corners, weights_moved(*taken)),
        )

    return (
        steps and cells.written([g * weight for weight in weights_moved()]),
        _as_grid([change(a) for a in range(grid.shape[-1])], g, grid) if cells.is_smooth else None,
        through(lambda rows: cells.image(rows, grid.shape[1:-1]), change()),
    )
