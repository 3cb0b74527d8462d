"""Read and add up rows by index. An index is a NumPy array, or else it is traced.

An index that is known while tracing is often a slice or a broadcast, which XLA fuses.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph.index_maps import numpy_for, raveled
from prim.graph.types import Array, Value
from prim.sparse import limits

Index: TypeAlias = Value


def is_static(*indices: Index) -> bool:
    return numpy_for(*indices) is np


def are_equal(a: Index, b: Index) -> bool:
    return a is b or (is_static(a, b) and np.array_equal(a, b))


def _as_slice(index: np.ndarray) -> slice | None:
    first, step = int(index[0]), int(index[1] - index[0]) if len(index) > 1 else 1
    last = first + step * (len(index) - 1)
    is_even = step > 0 and index[-1] == last and (np.diff(index) == step).all()
    return slice(first, last + 1, step) if is_even else None


def take(x: Value, index: Index, axis: int = 0) -> Value:
    """`x[index]` along one axis, for a flat index that is in range."""
    if is_static(x, index) and isinstance(x, np.ndarray):
        return x.take(index, axis)
    x, before = jnp.asarray(x), (slice(None),) * axis
    if is_static(index) and len(index):
        if part := _as_slice(index):
            return lax.slice_in_dim(x, part.start, part.stop, part.step, axis)
        run = int((index != index[0]).argmax()) or len(index)
        if run > 1 and len(index) % run == 0 and (index[::run] == index.reshape(-1, run).T).all():
            rows = jnp.expand_dims(take(x, index[::run], axis), axis + 1)
            wide = jnp.broadcast_to(rows, (*rows.shape[: axis + 1], run, *rows.shape[axis + 2 :]))
            return lax.collapse(wide, axis, axis + 2)
    return x.at[*before, index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sampled(x: Value, rank: int, at: dict[int, Index]) -> Value:
    """An array that broadcasts to `rank` axes, at the given coordinates on some of them.

    The result has a first axis for the coordinates, of size 1 if it does not vary with them.
    """
    x = x.reshape((1,) * (rank - x.ndim) + x.shape)
    varying = [axis for axis in sorted(at) if x.shape[axis] != 1]
    sizes, others = [x.shape[axis] for axis in varying], [a for a in range(rank) if a not in at]
    order = [*varying, *(axis for axis in at if axis not in varying), *others]
    rows = x.transpose(order).reshape(math.prod(sizes), *(x.shape[axis] for axis in others))
    return take(rows, raveled([at[axis] for axis in varying], tuple(sizes))) if varying else rows


def table(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The places of each key from 0 to `count`: (all places by key, each key's start and size)."""
    counts = np.bincount(keys, minlength=count)
    is_sorted = (keys[1:] >= keys[:-1]).all()
    order = np.arange(len(keys)) if is_sorted else np.argsort(keys, kind="stable")
    return order.astype(np.int32), np.cumsum(counts) - counts, counts


def join(left: Index, right: Index, count: int, width: int) -> tuple[Index, Index, Value]:
    """The pairs of places that hold equal keys, and which are real (None: all of them).

    Against traced keys, every known key is padded to as many places as the most common one has.
    """
    if not is_static(right):
        if not is_static(left):
            raise limits.Inapplicable(
                "it is not known how many entries go into each sum, as the indices are traced"
            )
        second, first, real = join(right, left, count, width)
        return first, second, real
    order, starts, counts = table(right, count)
    most = int(counts.max(initial=0))
    if is_static(left):
        limits.spend(total := int((sizes := counts[left]).sum()), width)
        first = np.repeat(np.arange(len(left), dtype=np.int32), sizes)
        offsets = np.repeat(starts[left] - (np.cumsum(sizes) - sizes), sizes) + np.arange(total)
        return first, order[offsets], None
    limits.spend(len(left) * most, width)
    first, steps = np.repeat(np.arange(len(left), dtype=np.int32), most), np.arange(most)
    places = order[np.minimum(starts[:, None] + steps, len(order) - 1)]
    if np.array_equal(places.ravel(), np.arange(count)) and most == 1:
        return first, left, None
    real = None if (counts == most).all() else take(steps < counts[:, None], left).ravel()
    return first, take(places, left).ravel(), real


def distinct(keys: Sequence[np.ndarray], sizes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """For tuples of keys: one place that holds each distinct tuple, and each place's tuple."""
    flat, span = np.zeros(len(keys[0]), np.int64), 1
    for key, size in zip(keys, sizes):
        if span * size >= 2**62:
            flat, span = np.unique(flat, return_inverse=True)[1], len(flat)
        flat, span = flat * size + key, span * size
    order = np.argsort(flat, kind="stable")
    is_new = np.diff(flat[order], prepend=-1) != 0
    inverse = np.empty(len(flat), np.int32)
    inverse[order] = np.cumsum(is_new) - 1
    return order[is_new], inverse


def added_up(arrays: Sequence[Array], targets: Sequence[np.ndarray], count: int) -> Array:
    """`count` rows, each the sum of the arrays' rows that go to it."""
    total = jnp.zeros((count, *arrays[0].shape[1:]), jnp.result_type(*arrays))
    runs = [_as_slice(target) for target in targets]
    for x, run in zip(arrays, runs):
        if run:
            edges = [(run.start, count - run.stop, run.step - 1), *[(0, 0, 0)] * (x.ndim - 1)]
            total += lax.pad(x, np.zeros((), x.dtype), edges)
    for x, target, run in zip(arrays, targets, runs):
        if not run:
            total = total.at[target].add(x, mode="promise_in_bounds", wrap_negative_indices=False)
    return total
