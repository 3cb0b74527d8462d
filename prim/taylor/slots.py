"""Carry only the directions that an entry depends on (the Forward Laplacian, arXiv 2307.08214).

A feature of one pair of particles depends on six coordinates, however many particles there are. A
jet's `slots`, of shape (K, *shape), says which direction each of its K slots holds for each entry.
It is a NumPy array, known while tracing, with size 1 on each axis it does not vary along. An
unused slot holds the number of directions, and zero coefficients.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from prim.taylor.jet import Jet

Slots = np.ndarray | None

_DENSE_SHARE = 0.6  # with more slots than this share of the directions, moving them costs more


def _explicit(slots: Slots, count: int, ndim: int) -> np.ndarray:
    """The slots of an array, for broadcasting among arrays of `ndim` axes."""
    slots = np.arange(count, dtype=np.int32) if slots is None else slots
    return slots.reshape(len(slots), *[1] * (ndim + 1 - slots.ndim), *slots.shape[1:])


def _squeezed(slots: np.ndarray) -> np.ndarray:
    """With size 1 on each axis that they do not vary along."""
    for axis in range(1, slots.ndim):
        first = slots[(slice(None),) * axis + (slice(1),)]
        if slots.strides[axis] == 0 or (slots == first).all():
            slots = first
    return slots


def union(several: Sequence[Slots], count: int, ndim: int, axes: Sequence[int] = ()) -> Slots:
    """Slots that hold every direction of the given ones, and that do not vary along `axes`."""
    if any(slots is None for slots in several):
        return None
    arrays = [_explicit(slots, count, ndim) for slots in several]
    if all(np.array_equal(a, arrays[0]) for a in arrays) and not vary_along(arrays[0], axes):
        return arrays[0]
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    stacked = np.concatenate([np.broadcast_to(array, (len(array), *shape)) for array in arrays])
    if 0 in shape:
        return None
    stacked = np.moveaxis(stacked, [axis + 1 for axis in axes], range(1, len(axes) + 1))
    merged = np.sort(stacked.reshape(-1, *[1 if a in axes else n for a, n in enumerate(shape)]), 0)
    merged[1:][merged[1:] == merged[:-1]] = count
    return if_sparse(np.sort(merged, axis=0)[: max(1, (merged < count).sum(0).max())], count)


def if_sparse(slots: np.ndarray, count: int) -> Slots:
    return _squeezed(slots) if len(slots) <= _DENSE_SHARE * count and slots.size else None


def _places(wanted: np.ndarray, within: np.ndarray, count: int) -> np.ndarray:
    """For each slot of `wanted`, the slot of `within` that holds its direction, or one past all."""
    shape = np.broadcast_shapes(wanted.shape[1:], within.shape[1:])
    places = np.full((len(wanted), *shape), len(within), np.int32)
    for place, direction in enumerate(within):
        places[np.broadcast_to((wanted == direction) & (direction < count), places.shape)] = place
    return _squeezed(places)


def realigned(x: Jet, slots: Slots, count: int) -> Jet:
    """The same jet in other slots, which must hold all its directions. It may be broadcast."""
    if x.slots is None:
        return x
    ndim = jnp.ndim(x.value) if slots is None else slots.ndim - 1
    old, new = _explicit(x.slots, count, ndim), _explicit(slots, count, ndim)
    if np.array_equal(old, new):
        return x
    places = _places(new, old, count)

    def move(coefficient: Any) -> Any:
        coefficient = coefficient.reshape(
            len(old), *[1] * (ndim - jnp.ndim(x.value)), *jnp.shape(x.value)
        )
        if isinstance(coefficient, np.ndarray):
            padded = np.concatenate([coefficient, np.zeros_like(coefficient[:1])])
            return np.take_along_axis(padded, places, 0)
        return jnp.take_along_axis(coefficient, places, 0, mode="fill", fill_value=0)

    return x.map_along(move, slots)


def padded(x: Jet, size: int, count: int) -> Jet:
    """The same jet with unused slots added, up to `size`."""
    assert x.slots is not None
    if len(x.slots) == size:
        return x
    widths = [(0, size - len(x.slots))] + [(0, 0)] * (x.slots.ndim - 1)
    return x.map_along(lambda c: jnp.pad(c, widths), np.pad(x.slots, widths, constant_values=count))


def summed(x: Jet, axes: Sequence[int], count: int) -> tuple[tuple[Any, ...], Slots]:
    """The coefficients and slots of a sum over `axes`, each term added straight into its slot."""
    assert x.slots is not None
    shape = jnp.shape(x.value)
    constant = [axis for axis in axes if x.slots.shape[axis + 1] == 1]
    slots = union([x.slots], count, len(shape), axes)
    target = _explicit(slots, count, len(shape))
    places = np.broadcast_to(_places(x.slots, target, count), x.slots.shape)
    varying = [axis for axis in range(len(shape)) if x.slots.shape[axis + 1] > 1]
    places = places.reshape(len(places), *(shape[axis] for axis in varying))
    kept = [axis for axis in varying if axis not in axes]
    whole = [axis for axis in range(len(shape)) if axis not in varying and axis not in axes]
    grid = np.indices(places.shape, np.int32)[1:]
    index = (places, *(grid[varying.index(axis)] for axis in kept))

    def add_up(coefficient: Any) -> Any:
        order = [0, *(axis + 1 for axis in (*varying, *whole, *constant))]
        terms = jnp.transpose(coefficient, order).sum(tuple(range(-len(constant), 0)))
        zeros = jnp.zeros_like(
            terms, shape=(len(target), *(shape[axis] for axis in (*kept, *whole)))
        )
        total = zeros.at[index].add(terms, mode="drop")
        return total.transpose(0, *(np.argsort([*kept, *whole]) + 1))

    along = tuple(c if c is None else add_up(c) for c in x.along)
    return along, without(slots, axes)


def vary_along(slots: Slots, axes: Sequence[int]) -> bool:
    return slots is not None and any(slots.shape[axis + 1] > 1 for axis in axes)


def without(slots: Slots, axes: Sequence[int]) -> Slots:
    """The slots of a reduction over axes that they do not vary along."""
    return None if slots is None else slots.squeeze(tuple(axis + 1 for axis in axes))


def for_directions(directions: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, Slots]:
    """The input's first coefficient and its slots, from one row for each direction."""
    count, moves = len(directions), directions != 0
    used = np.sort(np.where(moves, np.arange(count)[:, None], count), 0).astype(np.int32)
    used = used[: max(1, moves.sum(0).max())]
    slots = if_sparse(used.reshape(len(used), *shape), count)
    if slots is None:
        return directions, None
    return np.take_along_axis(np.pad(directions, [(0, 1), (0, 0)]), used, 0), slots
