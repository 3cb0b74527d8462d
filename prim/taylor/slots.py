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
from jax import lax

from prim.graph.index_maps import narrowest
from prim.graph.types import Array, Shape, Value
from prim.graph.values import add_all
from prim.taylor.jet import Jet, Space

Slots = np.ndarray | None

_FEW = 6  # directions; up to this many each have their own slot
_DENSE_SHARE = 0.6  # with more slots than this share of the directions, moving them costs more
_SELECTED = 6  # up to this many slots are spread by selection, which fuses, and more by a gather

MAX_NUMBERS = 2**30  # in one coefficient of one array


class TooLarge(MemoryError):
    """A coefficient would pass the limit."""


def require_room(size: int, shape: Shape) -> None:
    """For this many slots of an array."""
    if isinstance(numbers := size * math.prod(shape), int) and numbers > max(
        MAX_NUMBERS, numbers // size
    ):
        raise TooLarge(f"{size:,} directions for each entry of an array of shape {tuple(shape)}")


def explicit(slots: Slots, count: int, ndim: int) -> np.ndarray:
    """The slots of an array, for broadcasting among arrays of `ndim` axes."""
    slots = np.arange(count, dtype=np.int32) if slots is None else slots
    return slots.reshape(len(slots), *[1] * (ndim + 1 - slots.ndim), *slots.shape[1:])


def are_few(slots: Slots, count: int) -> bool:
    """Whether there are fewer slots than directions."""
    return slots is not None and len(slots) < count


def are_worth_it(size: int, count: int) -> bool:
    """Whether so few slots save enough over one for each direction."""
    return count > _FEW and size <= _DENSE_SHARE * count


def tidied(slots: np.ndarray, count: int) -> Slots:
    """With size 1 on each axis that they do not vary along, or None if that says as much."""
    is_full = len(slots) == count and (slots < count).all()
    return None if is_full else narrowest(slots, 1)


def _one_for_each(slots: np.ndarray, count: int) -> np.ndarray:
    """The same directions, with a slot for every one."""
    require_room(count, slots.shape[1:])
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
    if len(merged) == count and (merged < count).all():
        return None
    return tidied(
        merged if are_worth_it(len(merged), count) else _one_for_each(merged, count), count
    )


def union(several: Sequence[Slots], count: int, ndim: int) -> Slots:
    """Slots that hold every direction of the given ones."""
    if any(slots is None for slots in several):
        return None
    arrays = [explicit(slots, count, ndim) for slots in several]
    if all(np.array_equal(array, arrays[0]) for array in arrays):
        return arrays[0]
    shape = np.broadcast_shapes(*(array.shape[1:] for array in arrays))
    require_room(sum(map(len, arrays)), shape)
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
    if len(within) == count:
        return wanted
    shape = np.broadcast_shapes(wanted.shape[1:], within.shape[1:])
    require_room(len(wanted), shape)
    if not within.size:
        return np.zeros((len(wanted), *shape), np.int32)
    entries = np.arange(within[0].size, dtype=np.int64).reshape(within.shape[1:]) * (count + 1)
    keys, sought = (within + entries).ravel(), wanted + entries
    order = np.argsort(keys)
    found = order[np.minimum(np.searchsorted(keys, sought, sorter=order), len(keys) - 1)]
    is_there = (keys[found] == sought) & (wanted < count)
    return narrowest(np.where(is_there, found // entries.size, len(within)).astype(np.int32), 1)


def realigned(x: Jet, slots: Slots, count: int) -> Jet:
    """The same jet in other slots, less any direction that they lack. It may be broadcast."""
    slots = slots if are_few(slots, count) else None
    if slots is None and not are_few(x.slots, count):
        return x
    shape = jnp.shape(x.value)
    ndim = len(shape) if slots is None else slots.ndim - 1
    old, new = explicit(x.slots, count, ndim), explicit(slots, count, ndim)
    if np.array_equal(old, new):
        return x
    require_room(len(new), shape)

    def move(coefficient: Array) -> Value:
        coefficient = coefficient.reshape(len(old), *[1] * (ndim - len(shape)), *shape)
        is_small = isinstance(coefficient, np.ndarray) and len(new) * coefficient.size <= 2**16
        if is_small:
            padded = np.concatenate([coefficient, np.zeros_like(coefficient[:1])])
            return np.take_along_axis(padded, _places(new, old, count), 0)
        if slots is None and len(old) <= _SELECTED:
            directions = lax.broadcasted_iota(np.int32, new.shape, 0)
            return add_all(jnp.where(directions == s, c, 0) for s, c in zip(old, coefficient))
        places = _places(new, old, count)
        if len(old) <= _SELECTED and places.shape[-1] > 1:  # a gather would go entry by entry
            narrow = jnp.asarray(places, np.int8)
            return add_all(jnp.where(narrow == s, c, 0) for s, c in enumerate(coefficient))
        return jnp.take_along_axis(coefficient, places, 0, mode="fill", fill_value=0)

    return x.map_along(move, slots)


def holds(slots: Slots, others: Slots, count: int) -> bool:
    """Whether each entry has every direction that it has in `others`."""
    if slots is None or others is None:
        return slots is None
    used = lambda slots: (explicit(slots, count, others.ndim - 1) < count).sum(0)
    return bool((used(union([slots, others], count, others.ndim - 1)) == used(slots)).all())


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
    target = explicit(slots if are_few(slots, count) else None, count, len(shape) - len(axes))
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
