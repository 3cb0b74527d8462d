"""Carry only the directions that an entry depends on (the Forward Laplacian, arXiv 2307.08214).

A feature of one pair of particles depends on six coordinates, however many particles there are. A
jet's `slots`, of shape (K, *shape), says which direction each of its K slots holds for each entry.
It is a NumPy array, known while tracing, with size 1 on each axis it does not vary along. An
unused slot holds the number of directions, and zero coefficients.

With a slot for every direction, slot d holds direction d or is unused: a direction that leaves t
alone must give `sqrt(t)` zero coefficients, even where its slope is infinite. That is known while
tracing, so no zero that was computed wins over an infinity. None means that all of them are used.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from prim.graph.places import narrowest
from prim.graph.types import Array, Shape, Value
from prim.taylor.jet import Jet, Space

Slots = np.ndarray | None

_FEW = 6  # directions; up to this many each have their own slot
_DENSE_SHARE = 0.6  # with more slots than this share of the directions, moving them costs more


def _explicit(slots: Slots, count: int, ndim: int) -> np.ndarray:
    """The slots of an array, for broadcasting among arrays of `ndim` axes."""
    slots = np.arange(count, dtype=np.int32) if slots is None else slots
    return slots.reshape(len(slots), *[1] * (ndim + 1 - slots.ndim), *slots.shape[1:])


def are_few(slots: Slots, count: int) -> bool:
    """Whether there are fewer slots than directions."""
    return slots is not None and len(slots) < count


def tidied(slots: np.ndarray, count: int) -> Slots:
    """With size 1 on each axis that they do not vary along, or None if that says as much."""
    is_full = len(slots) == count and (slots < count).all()
    return None if is_full else narrowest(slots, 1)


def _one_for_each(slots: np.ndarray, count: int) -> np.ndarray:
    """The same directions, with a slot for every one."""
    spread = np.full((count + 1, *slots.shape[1:]), count, np.int32)
    np.put_along_axis(spread, slots, slots, 0)
    return spread[:count]


def _distinct(directions: np.ndarray, count: int) -> Slots:
    """Slots for the directions along the first axis: just those, if that saves enough."""
    if not directions.size:
        return None
    merged = np.sort(directions, 0)
    merged[1:][merged[1:] == merged[:-1]] = count
    merged = np.sort(merged, 0)[: max(1, (merged < count).sum(0).max())]
    is_worth_it = count > _FEW and len(merged) <= _DENSE_SHARE * count
    return tidied(merged if is_worth_it else _one_for_each(merged, count), count)


def union(several: Sequence[Slots], count: int, ndim: int) -> Slots:
    """Slots that hold every direction of the given ones."""
    if any(slots is None for slots in several):
        return None
    arrays = [_explicit(slots, count, ndim) for slots in several]
    if all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    return _distinct(np.concatenate([np.broadcast_to(a, (len(a), *shape)) for a in arrays]), count)


def along(slots: np.ndarray, count: int, axes: Sequence[int]) -> Slots:
    """Slots with only these axes, which hold every direction found along the others."""
    sizes = [slots.shape[axis + 1] for axis in axes]
    rows = np.moveaxis(slots, [axis + 1 for axis in axes], range(-len(axes), 0))
    rows = rows.reshape(math.prod(rows.shape[: rows.ndim - len(axes)]), *sizes)
    return rows if len(rows) == len(slots) else _distinct(rows, count)


def in_use(space: Space, slots: Slots) -> np.ndarray | None:
    """Which slots are in use, if an unused one could spoil a result that is finite."""
    if slots is None:
        return None
    counts = np.ones(space.count or 1, bool)
    if isinstance(space.weights, np.ndarray):
        counts = space.weights != 0
    is_harmless = are_few(slots, len(counts)) and np.append(counts, False)[slots].any(0).all()
    return None if is_harmless else slots < len(counts)


def _places(wanted: np.ndarray, within: np.ndarray, count: int) -> np.ndarray:
    """For each slot of `wanted`, the slot of `within` that holds its direction, or one past all."""
    shape = np.broadcast_shapes(wanted.shape[1:], within.shape[1:])
    places = np.full((len(wanted), *shape), len(within), np.int32)
    for place, direction in enumerate(within):
        places[np.broadcast_to((wanted == direction) & (direction < count), places.shape)] = place
    return narrowest(places, 1)


def realigned(x: Jet, slots: Slots, count: int) -> Jet:
    """The same jet in other slots, which must hold all its directions. It may be broadcast."""
    if not are_few(x.slots, count):
        return x
    slots = slots if are_few(slots, count) else None
    ndim = jnp.ndim(x.value) if slots is None else slots.ndim - 1
    old, new = _explicit(x.slots, count, ndim), _explicit(slots, count, ndim)
    if np.array_equal(old, new):
        return x
    places = _places(new, old, count)

    def move(coefficient: Array) -> Value:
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
    if size == count:
        return replace(realigned(x, None, count), slots=_one_for_each(x.slots, count))
    widths = [(0, size - len(x.slots))] + [(0, 0)] * (x.slots.ndim - 1)
    return x.map_along(lambda c: jnp.pad(c, widths), np.pad(x.slots, widths, constant_values=count))


def summed(x: Jet, axes: Sequence[int], count: int) -> tuple[tuple[Value, ...], Slots]:
    """The coefficients and slots of a sum over `axes`, each term added straight into its slot."""
    assert x.slots is not None
    shape = jnp.shape(x.value)
    constant = [axis for axis in axes if x.slots.shape[axis + 1] == 1]
    slots = along(x.slots, count, [axis for axis in range(len(shape)) if axis not in axes])
    target = _explicit(slots if are_few(slots, count) else None, count, len(shape) - len(axes))
    target = np.expand_dims(target, tuple(axis + 1 for axis in axes))
    places = np.broadcast_to(_places(x.slots, target, count), x.slots.shape)
    varying = [axis for axis in range(len(shape)) if x.slots.shape[axis + 1] > 1]
    places = places.reshape(len(places), *(shape[axis] for axis in varying))
    kept = [axis for axis in varying if axis not in axes]
    whole = [axis for axis in range(len(shape)) if axis not in varying and axis not in axes]
    grid = np.indices(places.shape, np.int32)[1:]
    index = (places, *(grid[varying.index(axis)] for axis in kept))

    def add_up(coefficient: Array) -> Array:
        order = [0, *(axis + 1 for axis in (*varying, *whole, *constant))]
        terms = jnp.transpose(coefficient, order).sum(tuple(range(-len(constant), 0)))
        zeros = jnp.zeros_like(
            terms, shape=(len(target), *(shape[axis] for axis in (*kept, *whole)))
        )
        total = zeros.at[index].add(terms, mode="drop")
        return total.transpose(0, *(np.argsort([*kept, *whole]) + 1))

    return x.map_along(add_up, None).along, slots


def for_directions(directions: np.ndarray, shape: Shape) -> tuple[np.ndarray, Slots]:
    """The input's first coefficient and its slots, from one row for each direction."""
    count = len(directions)
    moved = np.where(directions != 0, np.arange(count, dtype=np.int32)[:, None], np.int32(count))
    slots = _distinct(moved.reshape(count, *shape), count)
    if slots is None or not are_few(slots, count):
        return directions, slots
    used = np.broadcast_to(slots, (len(slots), *shape)).reshape(len(slots), -1)
    return np.take_along_axis(np.pad(directions, [(0, 1), (0, 0)]), used, 0), slots
