"""Gathers and scatters with one index for each entry, along one axis.

The other axes become batch or window axes of one `lax` call, so neither the array nor the indices
are broadcast in memory. `positions` count from the front; those out of range fill or are dropped.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.results import broadcasts
from prim.ops._arguments import Shape


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def selection_shape(op: str, shape: Shape, index_shape: Shape, axis: int, broadcast: bool) -> Shape:
    """The shape of what the indices select from an array of `shape`."""
    came = f"{op}: indices has shape {index_shape}, but arr has shape {shape}."
    if len(index_shape) != len(shape):
        raise ValueError(f"{came} Give them the same number of axes.")
    lines = with_size(shape, axis, index_shape[axis])
    if not broadcast:
        if any(a != b and a > b for a, b in zip(index_shape, lines)):
            raise ValueError(f"{came} Make indices no larger than arr, except on axis {axis}.")
        return index_shape
    selected = tuple(b if a == 1 else a for a, b in zip(index_shape, lines))
    if not broadcasts(lines, selected):
        raise ValueError(
            f"{came} Make them broadcast on every axis but axis {axis}, or pass broadcast=False."
        )
    return selected


def corner(x: Array, shape: Shape) -> Array:
    """The first entries of x along each axis."""
    return x if x.shape == shape else lax.slice(x, (0,) * x.ndim, shape)


def _reached(x: Array, positions: Array, axis: int, broadcast: bool) -> Array:
    return x if broadcast else corner(x, with_size(positions.shape, axis, x.shape[axis]))


def _layout(shape: Shape, positions: Array, axis: int) -> tuple[Array, tuple[Shape, ...]]:
    """The indices and the dimension numbers, which a gather and a scatter list in one order."""
    windows = tuple(a for a, size in enumerate(positions.shape) if size == 1 and a != axis)
    indexed = [a for a in range(len(shape)) if a not in windows]
    collapsed = tuple(a for a in indexed if a == axis or shape[a] == 1)
    batch = tuple(a for a in indexed if a not in collapsed)
    starts = jnp.reshape(positions, [*(positions.shape[a] for a in indexed), 1])
    return starts, (windows, collapsed, (axis,), batch, tuple(map(indexed.index, batch)))


def take(x: Array, positions: Array, axis: int, broadcast: bool, fill_value: Any) -> Array:
    shape = selection_shape("take_along_axis", x.shape, positions.shape, axis, broadcast)
    if x.size == 0 or 0 in shape:  # JAX refuses to gather from an empty axis
        fill = jnp.zeros(1, x.dtype).at[jnp.ones((), int)].get(mode="fill", fill_value=fill_value)
        return jnp.broadcast_to(fill, shape)
    x = _reached(x, positions, axis, broadcast)
    starts, numbers = _layout(x.shape, positions, axis)
    sizes = [size if a in numbers[0] else 1 for a, size in enumerate(x.shape)]
    gather_numbers = lax.GatherDimensionNumbers(*numbers)
    return lax.gather(x, starts, gather_numbers, sizes, mode="fill", fill_value=fill_value)


def put(
    scatter: Callable[..., Array],
    x: Array,
    positions: Array,
    values: Any,
    axis: int,
    broadcast: bool,
    distinct: bool = False,
) -> Array:
    """x with the values combined into it by one of `lax`'s scatters."""
    shape = selection_shape("put_along_axis", x.shape, positions.shape, axis, broadcast)
    if x.size == 0 or 0 in shape:
        return x
    part = _reached(x, positions, axis, broadcast)
    starts, numbers = _layout(part.shape, positions, axis)
    updates = jnp.broadcast_to(jnp.asarray(values).astype(x.dtype), shape)
    scatter_numbers = lax.ScatterDimensionNumbers(*numbers)
    part = scatter(part, starts, updates, scatter_numbers, mode="drop", unique_indices=distinct)
    return part if part.shape == x.shape else lax.dynamic_update_slice(x, part, (0,) * x.ndim)
