"""A Jacobian's term after a move or a write, from the coordinates that `graph.index_maps` gives."""

import math
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from prim.graph.index_maps import IndexMap, grid, narrowest, numpy_for, raveled, unraveled
from prim.graph.types import Array, Eqn, Numbers, Shape
from prim.sparse import limits
from prim.sparse.blocks import Blocks
from prim.sparse.indices import Index, is_static, join, sampled, take

# Where no more than this share of a long dense axis is other than 0, it is made sparse.
_THIN, _LONG = 1 / 8, 16


_Kind = TypeVar("_Kind", Array, np.ndarray)


def _varying(array: Numbers) -> list[int]:
    return [axis for axis, n in enumerate(np.shape(array)) if n != 1]


def _own_axis(coordinate: Numbers, size: int) -> int | None:
    """The axis whose own coordinate this is, if it is one."""
    axes = _varying(coordinate)
    is_own = len(axes) == 1 and is_static(coordinate) and coordinate.size == size
    return axes[0] if is_own and np.array_equal(coordinate.ravel(), np.arange(size)) else None


def is_thin(mask: np.ndarray, share: float = _THIN) -> bool:
    return mask.size > _LONG and int(np.count_nonzero(mask)) <= share * mask.size


def _any_but(mask: _Kind, axes: list[int]) -> _Kind:
    return mask.any(tuple(a for a in range(mask.ndim) if a not in axes), keepdims=True)


def masked(term: Blocks, mask: Numbers, zeroes: bool = True) -> Blocks:
    """The term where a mask of the value's rank is true. What is known to be false is dropped.

    If `zeroes` is false, the caller sees to it that the rest of the masked entries are 0.
    """
    rank = len(term.shape)
    if is_static(mask):
        if (mask := narrowest(np.asarray(mask))).all():
            return term
        dense = [axis for axis in _varying(mask) if axis not in term.at]
        if is_thin(mask):
            term = term.with_sparse(dense)
        if is_static(rows := sampled(mask, rank, term.at)):
            term = term.where(rows.any(tuple(range(1, rows.ndim))))
            rows = sampled(mask, rank, term.at)
            term = replace(term, support=term.support & rows.any(0))
            zeroes = zeroes and not rows.all()
    if not zeroes:
        return term
    return replace(term, data=jnp.where(sampled(mask, rank, term.at)[:, None], term.data, 0))


def broadcast(term: Blocks, shape: Shape) -> Blocks:
    if term.shape == shape:
        return term
    own = grid(shape)[len(shape) - len(term.shape) :]
    coordinates = [c if n != 1 else np.int32(0) for c, n in zip(own, term.shape)]
    return moved(term, IndexMap(coordinates, np.True_), shape)


def moved(term: Blocks, origins: IndexMap, shape: Shape) -> Blocks:
    """For a value of `shape` whose entries are copies of those of the term's value."""
    (coordinates, valid), rank = origins, len(shape)
    valid = valid.reshape((1,) * (rank - valid.ndim) + valid.shape)
    axes = sorted({b for axis in term.at for b in _varying(coordinates[axis])})
    by_record = [a for a in term.dense if not {*axes}.isdisjoint(_varying(coordinates[a]))]
    if (ready := term.ready_for(a for a in by_record if is_static(coordinates[a]))) is not term:
        return moved(ready, origins, shape)
    if is_static(valid) and is_thin(_any_but(valid, [b for b in range(rank) if b not in axes])):
        axes = sorted({*axes, *_varying(valid)})
    dense, old = [b for b in range(rank) if b not in axes], term
    width = term.inputs[0].width * math.prod(shape[b] for b in dense)
    own = {_own_axis(coordinates[axis], term.shape[axis]): index for axis, index in term.at.items()}
    if set(own) == set(axes) and len(own) == len(term.at):
        at = {b: own[b] for b in axes}
        limits.spend(len(term), width, is_new=False)
    else:
        sizes = tuple(shape[b] for b in axes)
        full = [n if b in axes else 1 for b, n in enumerate(shape)]
        rows = raveled([coordinates[axis] for axis in term.axes], term.sizes)
        rows, kept = numpy_for(rows).broadcast_to(rows, full).ravel(), None
        if is_static(valid) and not (rows_valid := _any_but(valid, axes)).all():
            kept = np.flatnonzero(np.broadcast_to(rows_valid, full)).astype(np.int32)
            rows = take(rows, kept)
        places, blocks, real = join(rows, term.rows(), math.prod(term.sizes), width)
        at = dict(zip(axes, unraveled(places if kept is None else take(kept, places), sizes)))
        term = replace(term, at={}).picked(blocks, real)
    inner = [sampled(coordinates[axis], rank, at) for axis in old.dense]
    data, support = _within_blocks(term, inner, valid, dense, tuple(shape[b] for b in dense))
    return masked(replace(term, shape=shape, at=at, data=data, support=support), valid)


def _within_blocks(
    term: Blocks, coordinates: list[Index], valid: Index, dense: list[int], shape: Shape
) -> tuple[Array, np.ndarray]:
    """The data and the support, moved along the dense axes."""
    (count, width), sizes = term.data.shape[:2], term.data.shape[2:]
    if any(len(c) != 1 or not is_static(c) for c in coordinates):  # each block in its own way
        flat = raveled(coordinates, sizes)
        flat = (
            numpy_for(flat).broadcast_to(flat, (count, *shape)).reshape(count, 1, math.prod(shape))
        )
        data = jnp.take_along_axis(term.data.reshape(count, width, math.prod(sizes)), flat, 2)
        support = term.support.reshape(width, -1).any(1).reshape(width, *[1] * len(shape))
        return data.reshape(count, width, *shape), np.broadcast_to(support, (width, *shape))
    box = [slice(0, n) for n in shape]  # a concatenation's operand fills only this, and is padded
    for k, b in enumerate(dense):
        if is_static(valid) and valid.shape[b] != 1 and valid.any():
            used = np.flatnonzero(_any_but(valid, [b]))
            box[k] = slice(int(used[0]), int(used[-1]) + 1)
    coordinates = [
        c[0][tuple(s if n != 1 else slice(None) for s, n in zip(box, c.shape[1:]))]
        for c in coordinates
    ]
    edges = [(s.start, n - s.stop) for s, n in zip(box, shape)]
    inside = tuple(s.stop - s.start for s in box)

    def move(x: _Kind) -> _Kind:
        lead: Shape = x.shape[: x.ndim - len(sizes)]
        xp = numpy_for(x)
        x = xp.broadcast_to(_reindexed(x, coordinates, len(shape)), (*lead, *inside))
        return xp.pad(x, [(0, 0)] * len(lead) + edges) if inside != shape else x

    return move(term.data), move(term.support)


def _reindexed(x: Numbers, coordinates: list[np.ndarray], rank: int) -> Numbers:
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


def written(term: Blocks, targets: IndexMap, shape: Shape, eqn: Eqn) -> Blocks:
    """For a value of `shape` that the term's value is added into."""
    (coordinates, valid), rank = targets, len(term.shape)
    own = {axis: _own_axis(c, n) for axis, (c, n) in enumerate(zip(coordinates, shape)) if n != 1}
    used = [*term.at, *(b for c in coordinates for b in _varying(c))]
    dense = {a: b for a, b in own.items() if b is not None and used.count(b) == 1}
    if (ready := term.ready_for(set(range(rank)) - set(dense.values()))) is not term:
        return written(ready, targets, shape, eqn)
    is_shuffled = lambda c: not is_static(c) and not {*term.dense}.isdisjoint(_varying(c))
    short = [a for a, c in enumerate(coordinates) if is_shuffled(c) and shape[a] <= _LONG]
    term = term.with_sparse(set(range(rank)) - set(dense.values()))
    term = masked(term, valid.reshape((1,) * (rank - valid.ndim) + valid.shape))
    at = {}
    for axis in own.keys() - dense.keys():
        index = sampled(coordinates[axis], rank, term.at)
        at[axis] = numpy_for(index).broadcast_to(index.reshape(len(index)), (len(term),))
    inner = [term.inputs[0].width, *(n for axis, n in enumerate(shape) if axis not in at)]
    order = [0, *(term.place_of(dense[axis]) for axis in sorted(dense))]
    order += [place for place in range(term.support.ndim) if place not in order]
    data = term.data.transpose(0, *(place + 1 for place in order)).reshape(len(term), *inner)
    support = term.support.transpose(order).reshape(inner)
    term = replace(term, shape=shape, at=at, data=data, support=support)
    return replace(term.with_dense(short), summed_at=eqn, is_sum=True)
