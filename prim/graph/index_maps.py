"""Where a move takes each entry from, and where a write puts it.

Both are given as one array of coordinates for each axis. Each has size 1 along the axes that it
does not vary along, so a gather of whole rows takes no more room than its indices. They are NumPy
arrays unless an index is traced.
"""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph.axes import indexing_of
from prim.graph.linearity import data_places
from prim.graph.types import Eqn, Reader, Shape, Value


class IndexMap(NamedTuple):
    coordinates: list[Value]  # in range, even where they are not valid
    valid: Value  # False where an entry has no such place


def numpy_for(*arrays: Value) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def has_plain_shapes(eqn: Eqn) -> bool:
    """Whether no size is symbolic or 0."""
    sizes = [n for atom in (*eqn.invars, *eqn.outvars) for n in atom.aval.shape]
    return all(isinstance(n, int) and n for n in sizes)


def grid(shape: Shape) -> list[np.ndarray]:
    """Each entry's own coordinates."""
    return list(np.indices(shape, np.int32, sparse=True))


def raveled(coordinates: Sequence[Value], shape: Shape) -> Value:
    """Flat indices, from coordinates."""
    wide = math.prod(shape) >= 2**31 and numpy_for(*coordinates) is np
    flat: Value = np.int64(0) if wide else np.int32(0)
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate if size != 1 else flat
    return flat


def unraveled(flat: Value, shape: Shape) -> list[Value]:
    """The inverse of `raveled`."""
    coordinates = []
    for axis, size in enumerate(shape):
        stride, is_first = math.prod(shape[axis + 1 :]), math.prod(shape[:axis]) == 1
        step = flat if stride == 1 else flat // stride
        coordinates.append(np.int32(0) if size == 1 else step if is_first else step % size)
    return coordinates


def narrowest(array: np.ndarray, first: int = 0) -> np.ndarray:
    """With size 1 on each axis, from `first` on, that it does not vary along."""
    for axis in range(first, array.ndim):
        start = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == start).all():
            array = start
    return array


def _all(conditions: Iterable[Value]) -> Value:
    flags = (c if numpy_for(c) is jnp else narrowest(np.asarray(c)) for c in conditions)
    return reduce(operator.and_, flags, np.True_)


def _within(coordinates: Sequence[Value], shape: Shape, *conditions: Value) -> IndexMap:
    valid = _all([*conditions, *((c >= 0) & (c < n) for c, n in zip(coordinates, shape))])
    clipped = [numpy_for(c).clip(c, 0, n - 1) for c, n in zip(coordinates, shape)]
    return IndexMap(clipped, valid)


def origins(eqn: Eqn, i: int, read: Reader, result: int = 0) -> IndexMap:
    """For each entry of a move's result, the entry of its i-th operand that it is a copy of."""
    primitive, params = eqn.primitive, eqn.params
    x, out = eqn.invars[i].aval.shape, eqn.outvars[result].aval.shape
    at = grid(out)
    if primitive is lax.gather_p:
        return _indexed(eqn, read(eqn.invars[1]), out, params["slice_sizes"])
    if primitive is lax.pad_p:
        inner, config = eqn.invars[0].aval.shape, params["padding_config"]
        steps = [np.divmod(c - low, gap + 1) for c, (low, _, gap) in zip(at, config)]
        places = _within([q for q, _ in steps], inner, *(r == 0 for _, r in steps))
        return IndexMap([], ~places.valid) if i else places
    if primitive is lax.dynamic_update_slice_p:
        update = eqn.invars[1].aval.shape
        starts = _starts(eqn, read, out, update)
        places = _within([c - start for c, start in zip(at, starts)], update)
        return places if i else IndexMap(at, ~places.valid)
    if primitive is lax.concatenate_p:
        axis = params["dimension"]
        at[axis] = at[axis] - sum(atom.aval.shape[axis] for atom in eqn.invars[:i])
        return _within(at, x)
    if primitive is lax.stack_p:
        return IndexMap(at, at.pop(params["axis"]) == i)
    return IndexMap(_of_one_operand(eqn, read, result, at), np.True_)


def _of_one_operand(eqn: Eqn, read: Reader, result: int, at: list[Value]) -> list[Value]:
    x, out = eqn.invars[0].aval.shape, eqn.outvars[result].aval.shape
    params, zero = eqn.params, np.int32(0)
    match eqn.primitive:
        case lax.broadcast_in_dim_p:
            return [at[b] if n != 1 else zero for b, n in zip(params["broadcast_dimensions"], x)]
        case lax.transpose_p:
            return [at[b] for b in np.argsort(params["permutation"])]
        case lax.rev_p:
            return [
                n - 1 - c if a in params["dimensions"] else c for a, (c, n) in enumerate(zip(at, x))
            ]
        case lax.slice_p:
            steps = zip(at, params["start_indices"], params["strides"] or [1] * len(x))
            return [c * int(stride) + int(start) for c, start, stride in steps]
        case lax.dynamic_slice_p:
            return [c + start for c, start in zip(at, _starts(eqn, read, x, out))]
        case lax.split_p:
            at[params["axis"]] = at[params["axis"]] + int(sum(params["sizes"][:result]))
            return at
        case lax.unstack_p:
            return [*at[: params["axis"]], np.int32(result), *at[params["axis"] :]]
        case lax.tile_p:
            return [c % n if n != 1 else zero for c, n in zip(at, x)]
    order = params["dimensions"] if eqn.primitive is lax.reshape_p else None
    order = order or range(len(x))
    found = reshaped(at, out, tuple(x[a] for a in order))
    return [found[b] for b in np.argsort(order)]


def reshaped(at: list[Value], old: Shape, new: Shape) -> list[Value]:
    """Coordinates in one shape as those in another. Only the axes that are regrouped meet."""
    ends = lambda shape: {math.prod(shape[:a]): a for a in range(len(shape) + 1)} | {1: 0}
    firsts, seconds = ends(old), ends(new)
    cuts = [(firsts[n], seconds[n]) for n in sorted(firsts.keys() & seconds.keys())]
    found: list[Value] = []
    for (a, b), (c, d) in zip(cuts, cuts[1:]):
        found += unraveled(raveled(at[a:c], old[a:c]), new[b:d])
    return found or [np.int32(0)] * len(new)


def _starts(eqn: Eqn, read: Reader, whole: Shape, part: Shape) -> list[Value]:
    starts = (numpy_for(x).asarray(x) for x in map(read, eqn.invars[len(data_places(eqn)) :]))
    return [_clipped(start, n - k) for start, n, k in zip(starts, whole, part)]


def _clipped(index: Value, last: int) -> Value:
    """From 0 to `last`, which may be past the range of the index's own dtype."""
    xp, last = numpy_for(index), min(last, jnp.iinfo(index.dtype).max)
    return xp.clip(index, *(np.array(end, index.dtype) for end in (0, last))).astype(np.int32)


def targets(eqn: Eqn, read: Reader) -> IndexMap:
    """For each entry of a write's updates, the entry of its result that it goes to."""
    windows, updates = indexing_of(eqn).windows, eqn.invars[2].aval.shape
    sizes = {axis: updates[b] for b, axis in windows.items()}
    extents = [sizes.get(axis, 1) for axis in range(eqn.invars[0].aval.ndim)]
    return _indexed(eqn, read(eqn.invars[1]), updates, extents)


def written_on(eqn: Eqn, chosen: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The entries of a write's result that its chosen updates go to."""
    coordinates, valid = targets(eqn, lambda _: indices)
    chosen, *at = np.broadcast_arrays(valid & chosen, *coordinates)
    found = np.zeros(eqn.outvars[0].aval.shape, bool)
    found[*(c[chosen] for c in at)] = chosen.any()
    return found


def skips_out_of_range(eqn: Eqn) -> bool:
    """Otherwise it clips."""
    mode = eqn.params["mode"]
    if eqn.primitive is lax.gather_p:
        return mode == lax.GatherScatterMode.FILL_OR_DROP
    return mode != lax.GatherScatterMode.CLIP


def with_mode(eqn: Eqn, clips: bool) -> Eqn:
    """A gather or a scatter that promises to be in range, with a mode for where it is not.

    There XLA's gather clips and its scatter skips, although each is the other's transpose.
    """
    modes = lax.GatherScatterMode
    if eqn.params.get("mode") != modes.PROMISE_IN_BOUNDS:
        return eqn
    fill = {"fill_value": 0} if eqn.primitive is lax.gather_p and not clips else {}
    return eqn.replace(
        params=eqn.params | fill | {"mode": modes.CLIP if clips else modes.FILL_OR_DROP}
    )


def as_its_transpose(eqn: Eqn) -> Eqn:
    """With the mode in which `jax.grad` passes derivatives through it."""
    return with_mode(eqn, clips=eqn.primitive is not lax.gather_p)


def _indexed(eqn: Eqn, indices: Value, shape: Shape, extents: Sequence[int]) -> IndexMap:
    windows, positions, batches, indexed = indexing_of(eqn)
    whole, at, valid = eqn.invars[0].aval.shape, grid(shape), np.True_
    found: list[Value] = [np.int32(0)] * len(whole)
    for b, axis in windows.items():
        found[axis] = at[b]
    for axis, k in batches.items():
        found[axis] = at[list(positions)[k]]
    for k, axis in enumerate(indexed):
        start = indices[..., k].reshape([n if b in positions else 1 for b, n in enumerate(shape)])
        last = whole[axis] - extents[axis]
        inside = _clipped(start, last)
        if skips_out_of_range(eqn):
            valid = _all([valid, inside.astype(start.dtype) == start])
        if last:
            found[axis] = found[axis] + inside
    return IndexMap(found, valid)


def moved(eqn: Eqn, arrays: Sequence[Value], read: Reader, fill: Value) -> list[np.ndarray]:
    """A move's results, in NumPy, for each row of arrays that broadcast to its data operands.

    An operand may be None, which stands for `fill`, as an index out of range does.
    """
    outs, dtype = [], np.result_type(*(array for array in arrays if array is not None))
    for result, var in enumerate(eqn.outvars):
        out = np.full([1] * (1 + var.aval.ndim), fill, dtype)
        for i, array in enumerate(arrays):
            if array is not None and math.prod(eqn.invars[i].aval.shape):
                coordinates, valid = origins(eqn, i, read, result)
                rows = np.arange(len(array)).reshape(-1, *[1] * var.aval.ndim)
                index = [c if n != 1 else 0 for c, n in zip(coordinates, array.shape[1:])]
                out = np.where(valid, array[rows, *index], out)
        outs.append(out)
    return outs
