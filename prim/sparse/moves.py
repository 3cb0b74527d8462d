"""A Jacobian's part after a move or a write, from the coordinates that `graph.index_maps` gives."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from prim.graph.index_maps import IndexMap, grid, narrowest, numpy_for, raveled, unraveled
from prim.graph.types import Eqn, Shape, Value
from prim.sparse import limits
from prim.sparse.indices import is_known, join, sampled, take
from prim.sparse.parts import Part

# Where no more than this share of a long dense axis is other than 0, it is made sparse.
_THIN, _LONG = 1 / 8, 16


def _varying(array: Value) -> list[int]:
    return [axis for axis, n in enumerate(np.shape(array)) if n != 1]


def _own_axis(coordinate: Value, size: int) -> int | None:
    """The axis whose own coordinate this is, if it is one."""
    axes = _varying(coordinate)
    is_own = len(axes) == 1 and is_known(coordinate) and coordinate.size == size
    return axes[0] if is_own and np.array_equal(coordinate.ravel(), np.arange(size)) else None


def is_thin(mask: np.ndarray) -> bool:
    return mask.size > _LONG and int(np.count_nonzero(mask)) <= _THIN * mask.size


def _any_but(mask: Value, axes: list[int]) -> Value:
    return mask.any(tuple(a for a in range(mask.ndim) if a not in axes), keepdims=True)


def masked(part: Part, mask: Value, zeroes: bool = True) -> Part:
    """The part where a mask of the value's rank is true. What is known to be false is dropped.

    If `zeroes` is false, the caller sees to it that the rest of the masked entries are 0.
    """
    rank = len(part.shape)
    if is_known(mask):
        if (mask := narrowest(np.asarray(mask))).all():
            return part
        dense = [axis for axis in _varying(mask) if axis not in part.at]
        if is_thin(mask):
            part = part.with_sparse(dense)
        if is_known(rows := sampled(mask, rank, part.at)):
            part = part.where(rows.reshape(len(rows), -1).any(1))
            rows = sampled(mask, rank, part.at)
            part = replace(part, support=part.support & rows.any(0))
            zeroes = zeroes and not rows.all()
    if not zeroes:
        return part
    return replace(part, data=jnp.where(sampled(mask, rank, part.at)[:, None], part.data, 0))


def broadcast(part: Part, shape: Shape) -> Part:
    if part.shape == shape:
        return part
    own = grid(shape)[len(shape) - len(part.shape) :]
    coordinates = [c if n != 1 else np.int32(0) for c, n in zip(own, part.shape)]
    return moved(part, IndexMap(coordinates, np.True_), shape)


def moved(part: Part, origins: IndexMap, shape: Shape) -> Part:
    """For a value of `shape` whose entries are copies of those of the part's value."""
    (coordinates, valid), rank = origins, len(shape)
    valid = valid.reshape((1,) * (rank - valid.ndim) + valid.shape)
    axes = sorted({b for axis in part.at for b in _varying(coordinates[axis])})
    by_record = [a for a in part.dense if not {*axes}.isdisjoint(_varying(coordinates[a]))]
    if (ready := part.ready_for(a for a in by_record if is_known(coordinates[a]))) is not part:
        return moved(ready, origins, shape)
    if is_known(valid) and is_thin(_any_but(valid, [b for b in range(rank) if b not in axes])):
        axes = sorted({*axes, *_varying(valid)})
    dense, old = [b for b in range(rank) if b not in axes], part
    width = part.inputs[0].width * math.prod(shape[b] for b in dense)
    own = {_own_axis(coordinates[axis], part.shape[axis]): index for axis, index in part.at.items()}
    if set(own) == set(axes) and len(own) == len(part.at):
        at = {b: own[b] for b in axes}
        limits.spend(len(part), width, is_new=False)
    else:
        sizes = tuple(shape[b] for b in axes)
        full = [n if b in axes else 1 for b, n in enumerate(shape)]
        rows = raveled([coordinates[axis] for axis in part.axes], part.sizes)
        rows, kept = numpy_for(rows).broadcast_to(rows, full).ravel(), None
        if is_known(valid) and not (rows_valid := _any_but(valid, axes)).all():
            kept = np.flatnonzero(np.broadcast_to(rows_valid, full)).astype(np.int32)
            rows = take(rows, kept)
        places, records, real = join(rows, part.rows(), math.prod(part.sizes), width)
        at = dict(zip(axes, unraveled(places if kept is None else take(kept, places), sizes)))
        part = replace(part, at={}).picked(records, real)
    inner = [sampled(coordinates[axis], rank, at) for axis in old.dense]
    data, support = _within_records(part, inner, valid, dense, tuple(shape[b] for b in dense))
    return masked(replace(part, shape=shape, at=at, data=data, support=support), valid)


def _within_records(
    part: Part, coordinates: list[Value], valid: Value, dense: list[int], shape: Shape
) -> tuple[Value, np.ndarray]:
    """The data and the support, moved along the dense axes."""
    (count, width), sizes = part.data.shape[:2], part.data.shape[2:]
    if any(len(c) != 1 or not is_known(c) for c in coordinates):  # each record in its own way
        flat = raveled(coordinates, sizes)
        flat = (
            numpy_for(flat).broadcast_to(flat, (count, *shape)).reshape(count, 1, math.prod(shape))
        )
        data = jnp.take_along_axis(part.data.reshape(count, width, math.prod(sizes)), flat, 2)
        support = part.support.reshape(width, -1).any(1).reshape(width, *[1] * len(shape))
        return data.reshape(count, width, *shape), np.broadcast_to(support, (width, *shape))
    box = [slice(0, n) for n in shape]  # a concatenation's operand fills only this, and is padded
    for k, b in enumerate(dense):
        if is_known(valid) and valid.shape[b] != 1 and valid.any():
            used = np.flatnonzero(_any_but(valid, [b]))
            box[k] = slice(int(used[0]), int(used[-1]) + 1)
    coordinates = [
        c[0][tuple(s if n != 1 else slice(None) for s, n in zip(box, c.shape[1:]))]
        for c in coordinates
    ]
    edges = [(s.start, n - s.stop) for s, n in zip(box, shape)]
    inside = tuple(s.stop - s.start for s in box)

    def move(x: Value) -> Value:
        xp, lead = np if isinstance(x, np.ndarray) else jnp, x.shape[: x.ndim - len(sizes)]
        x = xp.broadcast_to(_reindexed(x, coordinates, len(shape)), (*lead, *inside))
        return xp.pad(x, [(0, 0)] * len(lead) + edges) if inside != shape else x

    return move(part.data), move(part.support)


def _reindexed(x: Value, coordinates: list[np.ndarray], rank: int) -> Value:
    """`x[..., *coordinates]`, as slices and a transpose where each has an axis of its own."""
    lead, axes = x.ndim - len(coordinates), list(map(_varying, coordinates))
    shape = np.broadcast_shapes((1,) * rank, *(c.shape for c in coordinates))
    used = [b for own in axes for b in own]
    if all(len(own) <= 1 for own in axes) and len(set(used)) == len(used):
        for axis, coordinate in enumerate(coordinates, lead):
            x = take(x, coordinate.ravel(), axis)
        order = np.argsort([own[0] if own else -1 for own in axes], kind="stable")
        return x.transpose(*range(lead), *(order + lead).tolist()).reshape(*x.shape[:lead], *shape)
    flat = np.broadcast_to(raveled(coordinates, x.shape[lead:]), shape).ravel()
    rows = x.reshape(*x.shape[:lead], math.prod(x.shape[lead:]))
    return take(rows, flat, lead).reshape(*x.shape[:lead], *shape)


def written(part: Part, targets: IndexMap, shape: Shape, eqn: Eqn) -> Part:
    """For a value of `shape` that the part's value is added into."""
    (coordinates, valid), rank = targets, len(part.shape)
    own = {axis: _own_axis(c, n) for axis, (c, n) in enumerate(zip(coordinates, shape)) if n != 1}
    used = [*part.at, *(b for c in coordinates for b in _varying(c))]
    dense = {a: b for a, b in own.items() if b is not None and used.count(b) == 1}
    if (ready := part.ready_for(set(range(rank)) - set(dense.values()))) is not part:
        return written(ready, targets, shape, eqn)
    is_shuffled = lambda c: not is_known(c) and not {*part.dense}.isdisjoint(_varying(c))
    short = [a for a, c in enumerate(coordinates) if is_shuffled(c) and shape[a] <= _LONG]
    part = part.with_sparse(set(range(rank)) - set(dense.values()))
    part = masked(part, valid.reshape((1,) * (rank - valid.ndim) + valid.shape))
    at = {}
    for axis in own.keys() - dense.keys():
        index = sampled(coordinates[axis], rank, part.at)
        at[axis] = numpy_for(index).broadcast_to(index.reshape(len(index)), (len(part),))
    inner = [part.inputs[0].width, *(n for axis, n in enumerate(shape) if axis not in at)]
    order = [0, *(part.place_of(dense[axis]) for axis in sorted(dense))]
    order += [place for place in range(part.support.ndim) if place not in order]
    data = part.data.transpose(0, *(place + 1 for place in order)).reshape(len(part), *inner)
    support = part.support.transpose(order).reshape(inner)
    part = replace(part, shape=shape, at=at, data=data, support=support)
    return replace(part.with_dense(short), summed_at=eqn, is_sum=True)
