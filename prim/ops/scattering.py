"""Write entries by index arrays."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.core.results import broadcasts
from prim.ops import _along_axis, _keys
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape, integer, integers, is_traced, one_axis, stored_as
from prim.ops._bounds import WRITE, concrete_index, position
from prim.ops._precision import summable
from prim.ops.gathering import checked_indices, checked_points, coordinates, index_list
from prim.ops.indexing import Run, _add, _checked_along, _write

__all__ = ["index_fill", "one_hot", "put_along_axis", "scatter", "scatter_nd", "scatter_nd_add"]

REDUCTIONS = ("assign", "add", "mul", "multiply", "mean", "amax", "amin")


def hit(positions: Array, shape: Shape, axis: int) -> Array:
    """A mask, for an array of `shape`, of the slices along `axis` that the positions name."""
    mask = jnp.zeros(shape[axis], bool)
    if shape[axis] != 0:
        mask = mask.at[positions].set(True, mode="drop", wrap_negative_indices=False)
    return mask.reshape(with_size((1,) * len(shape), axis, shape[axis]))


@builtin(wrt=("x", "value"), attrs=("axis", "drop"), kind="linear")
def index_fill(x: Array, index: Array, axis: int, value: Array, *, drop: bool = False) -> Array:
    """x, with `x[..., index[i], ...] = value` along `axis` for each i. `value` is a scalar.

    With `drop`, an index out of range is legal and is skipped.

    >>> import prim
    >>> print(prim.index_fill([1.0, 2.0, 3.0], [0, -1], 0, 9))
    [9. 2. 9.]
    """
    axis = one_axis("index_fill", axis, x.ndim)
    if value.ndim:
        raise ValueError(
            f"index_fill: value has shape {value.shape}. Give a scalar, or use prim.index_put."
        )
    index = position(
        "index_fill", "index", index_list("index_fill", index), x.shape[axis], drop, WRITE
    )
    return jnp.where(hit(index, x.shape, axis), stored_as("index_fill", "value", value, x), x)


@front(index_fill)
def _index_fill(run: Run, x: Any, index: Any, axis: Any, value: Any, drop: Any) -> Any:
    return run(x, _checked_along("index_fill", x, index, axis, drop, WRITE), axis, value, drop)


@builtin(wrt=("x", "updates"), attrs=("overwrite", "drop"), kind="linear")
def scatter(
    x: Array, index: Array, updates: Array, overwrite: bool = True, *, drop: bool = False
) -> Array:
    """x, with row `index[i]` replaced by `updates[i]` for each i.

    Of several updates to one row the last wins, or without `overwrite` the row becomes their sum.
    With `drop`, an index out of range is legal and its update is skipped.

    >>> import prim
    >>> print(prim.scatter([9.0, 9.0, 9.0], [0, 2, 0], [1.0, 2.0, 3.0], overwrite=False))
    [4. 9. 2.]
    """
    index = index_list("scatter", index)
    needed = index.shape + x.shape[1:]
    if index.ndim and updates.ndim and updates.shape[0] != index.size:
        updates = updates[: index.size]  # Paddle ignores rows to spare
    if updates.shape != needed:
        raise ValueError(
            f"scatter: updates has shape {updates.shape}, but x of shape {x.shape} and "
            f"{index.size} indices need {needed}. Give updates that shape."
        )
    updates = stored_as("scatter", "updates", updates, x)
    if overwrite:
        return _write("scatter", "index", x, (index,), updates, False, drop)
    index = position("scatter", "index", index, x.shape[0], drop, WRITE)
    return _add(jnp.where(hit(index, x.shape, 0), jnp.zeros_like(x), x), (index,), updates)


@front(scatter)
def _scatter(run: Run, x: Any, index: Any, updates: Any, overwrite: Any, drop: Any) -> Any:
    return run(x, _checked_along("scatter", x, index, 0, drop, WRITE), updates, overwrite, drop)


def _add_at_points(op: str, x: Array, index: Array, updates: Array, drop: bool) -> Array:
    needed = index.shape[:-1] + x.shape[index.shape[-1] :]
    if updates.shape != needed:
        raise ValueError(
            f"{op}: updates has shape {updates.shape}, but index of shape {index.shape} selects "
            f"{needed} from shape {x.shape}. Give updates that shape."
        )
    updates = stored_as(op, "updates", updates, x)
    if key := coordinates(op, index, x.shape, drop, WRITE):
        return _add(x, key, updates)
    return x + updates.sum(tuple(range(index.ndim - 1))).astype(x.dtype)


@builtin(wrt=("x", "updates"), attrs="drop", kind="linear")
def scatter_nd_add(x: Array, index: Array, updates: Array, *, drop: bool = False) -> Array:
    """x, with `updates[i]` added to `x[tuple(index[i])]` for each i.

    The last axis of `index` holds k coordinates, and `updates` has shape
    `index.shape[:-1] + x.shape[k:]`. With `drop`, an index out of range is legal and is skipped.

    >>> import prim
    >>> print(prim.scatter_nd_add([1.0, 1.0], [[0], [0]], [2.0, 3.0]))
    [6. 1.]
    """
    return _add_at_points("scatter_nd_add", x, index, updates, drop)


@front(scatter_nd_add)
def _scatter_nd_add(run: Run, x: Any, index: Any, updates: Any, drop: Any) -> Any:
    return run(x, checked_points("scatter_nd_add", index, np.shape(x), drop, WRITE), updates, drop)


@builtin(wrt="updates", attrs=("shape", "drop"), kind="linear")
def scatter_nd(index: Array, updates: Array, shape: Any, *, drop: bool = False) -> Array:
    """`scatter_nd_add` into zeros of `shape`: the transpose of `gather_nd`.

    >>> import prim
    >>> print(prim.scatter_nd([[2], [0], [2]], [1.0, 2.0, 3.0], [3]))
    [2. 0. 4.]
    """
    return _add_at_points("scatter_nd", jnp.zeros_like(updates, shape=shape), index, updates, drop)


@front(scatter_nd)
def _scatter_nd(run: Run, index: Any, updates: Any, shape: Any, drop: Any) -> Any:
    shape = integers("scatter_nd", "shape", shape)
    return run(checked_points("scatter_nd", index, shape, drop, WRITE), updates, shape, drop)


def written_shape(shape: Shape, index_shape: Shape, axis: int, broadcast: bool) -> Shape:
    """The shape of `put_along_axis`'s writes."""
    target = _along_axis.selection_shape("put_along_axis", shape, index_shape, axis, broadcast)
    if broadcast and with_size(target, axis, shape[axis]) != shape:
        raise ValueError(
            f"put_along_axis: indices has shape {index_shape}, but arr has shape {shape}. "
            f"Make indices no larger than arr, except on axis {axis}."
        )
    return target


def one_for_each_write(values: Array, target: Shape) -> Array:
    if broadcasts(values.shape, target):
        return jnp.broadcast_to(values, target)
    return _along_axis.corner(values, target)


def last_along(positions: Array, axis: int, size: int) -> Array:
    """The positions, with each write that a later one overwrites sent out of range."""
    shape = positions.shape
    lines = [a for a, count in enumerate(shape) if a != axis and count != 1]
    key = (positions, *(lax.broadcasted_iota(np.int32, shape, a) for a in lines))
    return _keys.last_writes(key, (size, *(shape[a] for a in lines))).parts[0]


def owners(positions: Array, axis: int, size: int, broadcast: bool) -> Array | None:
    """For each entry, which write is the last to reach it, or -1. None if the writes are few.

    With this, assigning and its rules are gathers over the entries, which beat scatters of about
    as many writes.
    """
    count = positions.shape[axis]
    if not (broadcast and isinstance(size, int) and isinstance(count, int) and size <= 2 * count):
        return None
    nobody = jnp.full(with_size(positions.shape, axis, size), -1, np.int32)
    turns = lax.broadcasted_iota(np.int32, positions.shape, axis)
    return _along_axis.put(lax.scatter_max, nobody, positions, turns, axis, True)


@builtin(wrt=("arr", "values"), attrs=("axis", "broadcast"), kind="linear")
def _set_along_axis(
    arr: Array, positions: Array, values: Array, axis: int, broadcast: bool
) -> Array:
    """arr with values written at positions that are distinct, or out of range."""
    return _along_axis.put(lax.scatter, arr, positions, values, axis, broadcast, distinct=True)


@builtin(wrt="arr", attrs=("axis", "broadcast", "value"), kind="linear")
def _reset_along_axis(
    arr: Array, positions: Array, axis: int, broadcast: bool, value: Any
) -> Array:
    """arr with one constant written at the positions, so the order of the writes is no matter."""
    constant = np.asarray(value, arr.dtype)
    return _along_axis.put(lax.scatter, arr, positions, constant, axis, broadcast)


def _identity(reduce: str, dtype: Any) -> Any:
    """The value that changes nothing under a reduction."""
    if reduce not in ("amax", "amin"):
        return 1 if reduce in ("mul", "multiply") else 0
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if reduce == "amax" else jnp.iinfo(dtype).max
    return -np.inf if reduce == "amax" else np.inf


def term_counts(
    shape: Shape, positions: Array, axis: int, broadcast: bool, include_self: bool
) -> Array:
    """How many terms each entry of an array of `shape` is the mean of."""
    if broadcast:  # lines that share their indices share their counts
        shape = with_size(positions.shape, axis, shape[axis])
    start = jnp.full(shape, include_self, np.int32)
    return jnp.maximum(_along_axis.put(lax.scatter_add, start, positions, 1, axis, broadcast), 1)


@builtin(wrt=("arr", "values"), attrs=("axis", "reduce", "include_self", "broadcast", "drop"))
def put_along_axis(
    arr: Array,
    indices: Array,
    values: Array,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
    *,
    drop: bool = False,
) -> Array:
    """arr, with `values[i, j, k]` put at `arr[i, indices[i, j, k], k]`, here for axis 1.

    With "assign" the last write to an entry wins. With "add", "mul", "mean", "amax" or "amin" the
    entry becomes that reduction of its values, and of itself if `include_self`. Ties for "amax" and
    "amin" share the derivative equally.

    `indices` broadcasts against arr on the other axes, and `values` against both. Without
    `broadcast`, `indices` may be smaller than either. With `drop`, an index out of range is legal
    and its write is skipped.

    >>> import prim
    >>> print(prim.put_along_axis([5.0, 7.0], [0, 0], [2.0, 3.0], 0, "mul"))
    [30.  7.]
    """
    axis = one_axis("put_along_axis", axis, arr.ndim)
    _check_reduction(reduce, arr)
    target = written_shape(arr.shape, indices.shape, axis, broadcast)
    _check_values(values.shape, target, broadcast)
    values = one_for_each_write(stored_as("put_along_axis", "values", values, arr), target)
    positions = position("put_along_axis", "indices", indices, arr.shape[axis], drop, WRITE)
    if reduce == "assign":
        if (owner := owners(positions, axis, arr.shape[axis], broadcast)) is not None:
            return jnp.where(owner < 0, arr, _along_axis.take(values, owner, axis, True, 0))
        last = last_along(positions, axis, arr.shape[axis])
        return _along_axis.put(lax.scatter, arr, last, values, axis, broadcast, distinct=True)
    if not include_self:
        arr = _reset_along_axis(arr, positions, axis, broadcast, _identity(reduce, arr.dtype))
    if reduce in ("amax", "amin"):
        extreme = lax.scatter_max if reduce == "amax" else lax.scatter_min
        return _along_axis.put(extreme, arr, positions, values, axis, broadcast)
    combine = lax.scatter_add if reduce in ("add", "mean") else lax.scatter_mul
    out = _along_axis.put(combine, summable(arr), positions, values, axis, broadcast)
    if reduce == "mean":
        counts = term_counts(arr.shape, positions, axis, broadcast, include_self).astype(out.dtype)
        out = out // counts if jnp.issubdtype(out.dtype, jnp.integer) else out / counts
    return out.astype(arr.dtype)


def _check_reduction(reduce: str, arr: Array) -> None:
    if reduce not in REDUCTIONS:
        raise ValueError(
            f"put_along_axis: reduce is {reduce!r}. Choose from: {', '.join(REDUCTIONS)}."
        )
    unordered = reduce in ("amax", "amin") and jnp.iscomplexobj(arr)
    if unordered or (reduce != "assign" and arr.dtype == bool):
        raise TypeError(
            f"put_along_axis: reduce is {reduce!r}, which has no meaning for arr, a "
            f"{describe(arr)}. Cast arr to real numbers first."
        )


def _check_values(shape: Shape, target: Shape, broadcast: bool) -> None:
    if broadcasts(shape, target):
        return
    if broadcast or len(shape) != len(target) or any(a < b for a, b in zip(shape, target)):
        raise ValueError(
            f"put_along_axis: values has shape {shape}, but indices selects shape {target} of arr. "
            "Give values a shape that broadcasts to that."
        )


@front(put_along_axis)
def _put_along_axis(run: Run, arr: Any, indices: Any, values: Any, axis: Any, *options: Any) -> Any:
    indices = checked_indices("put_along_axis", arr, indices, axis, options[-1], WRITE)
    return run(arr, indices, values, axis, *options)


@builtin(wrt=(), attrs=("num_classes", "drop"))
def one_hot(x: Array, num_classes: int = -1, *, drop: bool = False) -> Array:
    """`out[..., c] = 1 if x[...] == c else 0`, in float32. It has no derivative.

    By default there are `max(x) + 1` classes, for which x must be concrete. With `drop`, a class
    out of range is legal and gives a row of zeros.

    >>> import prim
    >>> print(prim.one_hot([2, 0], 3))
    [[0. 0. 1.]
     [1. 0. 0.]]
    """
    classes = position("one_hot", "x", x, num_classes, drop, WRITE)
    return (classes[..., None] == jnp.arange(num_classes, dtype=classes.dtype)).astype(np.float32)


@front(one_hot)
def _one_hot(run: Run, x: Any, num_classes: Any, drop: Any) -> Any:
    count = integer("one_hot", "num_classes", num_classes)
    if count == -1 and not is_traced(x):
        count = int(np.max(np.asarray(x), initial=0)) + 1
    if count < 0:
        raise ValueError(
            f"one_hot: num_classes is {count}. Give the number of classes; "
            "-1 infers it only from an x that is not traced."
        )
    return run(concrete_index("one_hot", "x", x, count, drop, WRITE), count, drop)
