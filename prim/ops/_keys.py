"""NumPy's index keys: integers, slices, None, `...`, masks and integer arrays.

An op's front turns a key into a tuple in which integers are static and masks have become integer
arrays. The op's body and its rules then work on that form alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.results import broadcasts
from prim.core.signature import as_array
from prim.ops._arguments import Shape, common_shape, is_traced
from prim.ops._bounds import READ, WRITE, concrete_index, from_front, position

_PAIRWISE_LIMIT = 64  # up to this many writes, comparing all pairs beats a second scatter


class Fixed(int):
    """An integer in a key. Its type keeps it from being traced, so it compiles to a slice."""


@dataclass(frozen=True)
class Flag:
    """A lone boolean in a key, which adds an axis of size 1 or 0."""

    value: bool


class Distinct(NamedTuple):
    """A key that addresses no entry twice."""

    parts: tuple[Any, ...]


def parts_of(key: Any) -> tuple[Any, ...]:
    if isinstance(key, Distinct):
        return key.parts
    return key if isinstance(key, tuple) else (key,)


def is_array(part: Any) -> bool:
    return isinstance(part, (jax.Array, np.ndarray))


def is_mask(part: Any) -> bool:
    return is_array(part) and part.dtype == bool


def _width(part: Any) -> int:
    """How many axes a part of a key consumes."""
    if part is None or part is Ellipsis or isinstance(part, Flag):
        return 0
    return part.ndim if is_mask(part) else 1


def with_axes(parts: tuple[Any, ...], ndim: int) -> Iterator[tuple[Any, int]]:
    """Each part, with the first axis it applies to."""
    axis = 0
    for part in parts:
        yield part, axis
        axis += ndim - sum(map(_width, parts)) if part is Ellipsis else _width(part)


def _typed(op: str, name: str, part: Any) -> Any:
    part = as_array(part)
    if isinstance(part, (bool, np.bool_)) or (
        is_mask(part) and not part.ndim and not is_traced(part)
    ):
        return Flag(bool(part))
    if isinstance(part, (int, np.integer)):
        return Fixed(part)
    if part is None or part is Ellipsis or isinstance(part, (slice, Flag)) or is_array(part):
        return part
    raise TypeError(
        f"{op}: {name} holds {describe(part)}. "
        "Index with integers, slices, None, ..., masks and integer arrays."
    )


def parse(op: str, name: str, key: Any, shape: Shape) -> tuple[Any, ...]:
    """The parts of a key, checked for their types, their number and the shapes of masks."""
    parts = tuple(_typed(op, name, part) for part in parts_of(key))
    if sum(part is Ellipsis for part in parts) > 1:
        raise IndexError(f"{op}: {name} holds more than one `...`. Keep only one.")
    if (used := sum(map(_width, parts))) > len(shape):
        raise IndexError(
            f"{op}: {name} indexes {used} axes, but x has shape {shape}. Give fewer indices."
        )
    for part, axis in with_axes(parts, len(shape)):
        if is_mask(part) and part.shape != (covered := shape[axis : axis + part.ndim]):
            raise IndexError(
                f"{op}: a mask in {name} has shape {part.shape}, but the axes of x that it covers "
                f"have shape {covered}. Give the mask that shape."
            )
    return parts


def resolve(
    op: str, name: str, parts: tuple[Any, ...], shape: Shape, legal: bool, remedy: str
) -> tuple[Any, ...]:
    """Parsed parts with their indices checked, and with integer arrays for masks."""
    resolved: list[Any] = []
    for part, axis in with_axes(parts, len(shape)):
        if is_mask(part) and is_traced(part):
            raise TypeError(
                f"{op}: {name} holds a traced mask, so the number of entries it selects is not "
                "known. Use prim.where, or compute the mask outside jit and vmap."
            )
        if is_mask(part):
            resolved += np.nonzero(np.asarray(part))
        elif isinstance(part, Fixed):
            index = concrete_index(op, name, int(part), shape[axis], legal, remedy)
            inside = not isinstance(shape[axis], int) or -shape[axis] <= part < shape[axis]
            resolved.append(part if inside else np.asarray(index))
        elif is_array(part):
            resolved.append(concrete_index(op, name, part, shape[axis], legal, remedy))
        else:
            resolved.append(part)
    try:
        common_shape(op, **{f"{name}[{i}]": p for i, p in enumerate(resolved) if is_array(p)})
    except ValueError as error:
        raise IndexError(*error.args) from None
    return tuple(resolved)


def for_reading(op: str, name: str, key: Any, shape: Shape, legal: bool) -> tuple[Any, ...]:
    return resolve(op, name, parse(op, name, key, shape), shape, legal, READ)


def for_writing(
    op: str, name: str, parts: tuple[Any, ...], shape: Shape, value_shape: Shape, legal: bool
) -> tuple[Any, ...]:
    """As `resolve`, but one traced mask is allowed if all that it selects get the same value."""
    masks = [i for i, part in enumerate(parts) if is_mask(part) and is_traced(part) and part.ndim]
    if len(masks) != 1 or any(
        is_array(p) and p.size != 1 for p in parts if p is not parts[masks[0]]
    ):
        return resolve(op, name, parts, shape, legal, WRITE)
    place = masks[0]
    mask, axis = list(with_axes(parts, len(shape)))[place]
    one = (*parts[:place], *[np.zeros(1, np.int32)] * mask.ndim, *parts[place + 1 :])
    one = resolve(op, name, one, shape, legal, WRITE)
    if not fits(value_shape, selection_shape(one, shape)):
        return resolve(op, name, parts, shape, legal, WRITE)
    chosen = jnp.nonzero(mask, size=mask.size, fill_value=shape[axis : axis + mask.ndim])
    return Distinct((*one[:place], *chosen, *one[place + mask.ndim :]))


def fits(value_shape: Shape, target: Shape) -> bool:
    """Whether NumPy would assign a value of this shape to the target. It drops leading 1s."""
    return broadcasts(value_shape, (1,) * (len(value_shape) - len(target)) + tuple(target))


def selection_shape(parts: tuple[Any, ...], shape: Shape) -> Shape:
    """The shape of x[parts]."""
    return jax.eval_shape(lambda: jnp.zeros(shape, bool)[plain(parts)]).shape


def plain(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """Parts as `jax.numpy` takes them."""
    unwrap = lambda p: int(p) if isinstance(p, Fixed) else p.value if isinstance(p, Flag) else p
    return tuple(map(unwrap, parts))


def positions(op: str, name: str, key: Any, shape: Shape, legal: bool, remedy: str) -> Any:
    """For an op's body: the key, with its arrays counted from the front."""
    if isinstance(key, Distinct):
        return key
    return tuple(
        position(op, name, part, shape[axis], legal, remedy) if is_array(part) else part
        for part, axis in with_axes(key, len(shape))
    )


def last_writes(key: Any, shape: Shape) -> Distinct:
    """The key, with each write that a later one overwrites sent out of range.

    What a device does with two writes to one entry is not defined, so it is never given any.
    """
    if isinstance(key, Distinct):
        return key
    parts = list(key)
    sizes = {i: shape[a] for i, (p, a) in enumerate(with_axes(key, len(shape))) if is_array(p)}
    for i, size in sizes.items():
        parts[i] = from_front(parts[i], size)
    arrays = [parts[i] for i in sizes]
    if any(array.size != 1 for array in arrays):
        xp = jnp if any(map(is_traced, arrays)) else np
        arrays = xp.broadcast_arrays(*arrays)
        last = _is_last([array.ravel() for array in arrays], tuple(sizes.values()))
        first, size = next(iter(sizes.items()))
        parts[first] = xp.where(last.reshape(arrays[0].shape), arrays[0], size)
    return Distinct(tuple(parts))


def _is_last(indices: list[Any], sizes: Shape) -> Any:
    """For each write, whether no later one goes to the same entry."""
    count = indices[0].size
    if not any(map(is_traced, indices)):
        order = np.lexsort(indices)  # stable, so the last of a run of equals is the last write
        last = np.ones(count, bool)
        last[order[:-1]] = np.any([np.diff(index[order]) != 0 for index in indices], axis=0)
        return last
    turn = jnp.arange(count, dtype=np.int32)
    if isinstance(count, int) and count <= _PAIRWISE_LIMIT:
        later = turn[:, None] < turn[None, :]
        for index in indices:
            later &= index[:, None] == index[None, :]
        return ~later.any(axis=1)
    if math.prod(sizes) == 0:
        return jnp.zeros(count, bool)
    owner = jnp.full(sizes, -1, np.int32).at[tuple(indices)].max(turn, mode="drop")
    return owner.at[tuple(indices)].get(mode="clip") == turn


def is_basic(parts: tuple[Any, ...]) -> bool:
    """Whether the key selects a regular grid, which needs no gather or scatter."""
    return not any(is_array(part) or isinstance(part, Flag) for part in parts)


def grid(parts: tuple[Any, ...], shape: Shape) -> list[range] | None:
    """The positions that a basic key selects on each axis, if the sizes are plain integers."""
    if not is_basic(parts) or not all(isinstance(size, int) for size in shape):
        return None
    ranges = [range(size) for size in shape]
    for part, axis in with_axes(parts, len(shape)):
        if isinstance(part, Fixed):
            ranges[axis] = range(part % shape[axis], part % shape[axis] + 1)
        elif isinstance(part, slice):
            ranges[axis] = ranges[axis][part]
    return ranges


def in_grid_order(value: Array, ranges: list[range]) -> Array:
    """A value for x[key], with x's axes, each running forwards."""
    value = value.reshape([len(r) for r in ranges])
    backwards = [axis for axis, r in enumerate(ranges) if r.step < 0]
    return jax.lax.rev(value, backwards) if backwards else value
