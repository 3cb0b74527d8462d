"""Read and write entries by index arrays and by NumPy's keys."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.core.signature import as_array
from prim.core.templates import is_dynamic
from prim.graph.dataflow import is_inexact
from prim.ops import _keys
from prim.ops._arguments import Shape, is_traced, one_axis, stored_as
from prim.ops._bounds import READ, WRITE, concrete_index, position
from prim.ops.arithmetic import multiply

__all__ = ["getitem", "index_add", "index_put", "index_select", "setitem"]

Run = Callable[..., Any]


def _along(op: str, index: Array, axis: int, shape: Shape, legal: bool, remedy: str) -> Any:
    """The key that applies a list of indices to one axis."""
    if index.ndim > 1:
        raise ValueError(
            f"{op}: index must have one axis, but has shape {index.shape}. "
            "Flatten it, or index with prim.getitem and prim.index_put."
        )
    return (slice(None),) * axis + (position(op, "index", index, shape[axis], legal, remedy),)


def _checked_along(op: str, x: Any, index: Any, axis: Any, legal: bool, remedy: str) -> Any:
    shape = np.shape(x)
    size = shape[one_axis(op, axis, len(shape))]
    return concrete_index(op, "index", index, size, legal, remedy)


def _read(x: Array, parts: tuple[Any, ...], fill_value: Any) -> Array:
    """x[parts], for arrays that count from the front."""
    if _keys.is_basic(parts):
        return x[_keys.plain(parts)]
    if x.size == 0:  # JAX refuses to gather from an empty axis, though every read would be a fill
        empty = {
            a for p, a in _keys.with_axes(parts, x.ndim) if _keys.is_array(p) and not x.shape[a]
        }
        if empty:
            fill = _read(jnp.zeros(1, x.dtype), (np.ones((), np.int32),), fill_value)
            shape = tuple(1 if axis in empty else size for axis, size in enumerate(x.shape))
            return jnp.broadcast_to(fill, _keys.selection_shape(parts, shape))
    source = x.at[_keys.plain(_nonnegative(parts, x.shape))]
    return source.get(mode="fill", fill_value=fill_value, wrap_negative_indices=False)


@builtin(wrt="x", attrs=("axis", "fill_value"), kind="linear")
def index_select(x: Array, index: Array, axis: int = 0, *, fill_value: Any = None) -> Array:
    """`out[..., i, ...] = x[..., index[i], ...]` along `axis`.

    With `fill_value`, an index out of range is legal and reads that value.

    >>> import prim
    >>> print(prim.index_select([10.0, 20.0, 30.0], [-1, 0, 3], fill_value=0))
    [30. 10.  0.]
    """
    axis = one_axis("index_select", axis, x.ndim)
    key = _along("index_select", index, axis, x.shape, fill_value is not None, READ)
    return _read(x, key, fill_value)


@front(index_select)
def _index_select(run: Run, x: Any, index: Any, axis: Any, fill_value: Any) -> Any:
    index = _checked_along("index_select", x, index, axis, fill_value is not None, READ)
    return run(x, index, axis, fill_value)


@builtin(wrt=("x", "value"), attrs=("axis", "alpha", "drop"), kind="linear")
def index_add(
    x: Array, index: Array, axis: int, value: Array, alpha: Any = 1, *, drop: bool = False
) -> Array:
    """x, with `alpha * value[..., i, ...]` added to `x[..., index[i], ...]` on `axis` for each i.

    `value` has x's shape, but `len(index)` along `axis`. `alpha` is one number, which may be traced
    and differentiated. With `drop`, an index out of range is legal and its value is skipped.

    >>> import prim
    >>> print(prim.index_add([0.0, 0.0, 0.0], [0, 0, -1], 0, [1.0, 2.0, 4.0]))
    [3. 0. 4.]
    """
    axis = one_axis("index_add", axis, x.ndim)
    key = _along("index_add", index, axis, x.shape, drop, WRITE)
    needed = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if value.shape != needed:
        raise ValueError(
            f"index_add: value has shape {value.shape}, but x of shape {x.shape} and "
            f"{index.size} indices on axis {axis} need {needed}. Give value that shape."
        )
    value = stored_as("index_add", "value", value, x)
    return _add(x, key, value)


@front(index_add)
def _index_add(run: Run, x: Any, index: Any, axis: Any, value: Any, alpha: Any, drop: Any) -> Any:
    index = _checked_along("index_add", x, index, axis, drop, WRITE)
    if not (type(alpha) is int and alpha == 1):  # applied here, so that no rule needs alpha
        value = _scaled(x, value, alpha)
    return run(x, index, axis, value, 1, drop)


def _scaled(x: Any, value: Any, alpha: Any) -> Array:
    """`alpha * value`, in a dtype that holds all three, since a narrower one could overflow."""
    if not is_dynamic(alpha) or np.ndim(alpha):
        raise TypeError(f"index_add: alpha is {describe(alpha)}. Give one number.")
    if jnp.issubdtype(jnp.result_type(alpha), jnp.inexact) and not is_inexact(jax.typeof(x)):
        raise TypeError(
            f"index_add: alpha is {describe(alpha)}, but x is {describe(x)}. "
            "Give an integer, or cast x to floats."
        )
    with jax.numpy_dtype_promotion("standard"):
        return multiply(jnp.asarray(value, jnp.result_type(x, value)), alpha)


def _add(x: Array, parts: tuple[Any, ...], value: Array) -> Array:
    """x with value added at x[parts]. In half precision, a running total would soon stall."""
    if x.size == 0:
        return x
    half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    wide = jnp.float32 if half else x.dtype
    target = x.astype(wide).at[_keys.plain(_nonnegative(parts, x.shape))]
    total = target.add(value.astype(wide), mode="drop", wrap_negative_indices=False)
    return total.astype(x.dtype)


def _nonnegative(parts: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    return tuple(
        part + shape[axis] if isinstance(part, _keys.Fixed) and part < 0 else part
        for part, axis in _keys.with_axes(parts, len(shape))
    )


@builtin(wrt="x", attrs="fill_value", kind="linear")
def getitem(x: Array, key: Any, *, fill_value: Any = None) -> Array:
    """`x[key]`, for any key NumPy takes. A mask must be concrete, since it decides the shape.

    With `fill_value`, an index out of range is legal and reads that value.

    >>> import prim
    >>> print(prim.getitem([[1.0, 2.0], [3.0, 4.0]], (slice(None, None, -1), [1])))
    [[4.]
     [2.]]
    """
    parts = _keys.positions("getitem", "key", key, x.shape, fill_value is not None, READ)
    return _read(x, parts, fill_value)


@front(getitem)
def _getitem(run: Run, x: Any, key: Any, fill_value: Any) -> Any:
    key = _keys.for_reading("getitem", "key", key, np.shape(x), fill_value is not None)
    return run(x, key, fill_value)


@builtin(wrt="value", attrs="shape", kind="linear")
def _embed(value: Array, key: Any, shape: Shape) -> Array:
    """The transpose of `getitem`: zeros of the given shape, with value added at the key."""
    ranges = _keys.grid(key, shape)
    if ranges is None or value.size == 0:
        parts = _keys.positions("getitem", "key", key, shape, True, READ)
        return _add(jnp.zeros_like(value, shape=shape), parts, value)
    ends = [sorted((r[0], r[-1])) for r in ranges]
    padding = [(a, n - 1 - b, abs(r.step) - 1) for (a, b), n, r in zip(ends, shape, ranges)]
    return lax.pad(_keys.in_grid_order(value, ranges), jnp.zeros((), value.dtype), padding)


@front(_embed)
def _embed_front(run: Run, value: Any, key: Any, shape: Shape) -> Any:
    return run(value, _keys.for_reading("getitem", "key", key, shape, True), shape)


def _write(op: str, name: str, x: Array, key: Any, value: Array, add: bool, drop: bool) -> Array:
    key = _keys.positions(op, name, key, x.shape, drop, WRITE)
    parts = _keys.parts_of(key if add else _keys.last_writes(key, x.shape))
    target = jax.eval_shape(lambda: _read(x, parts, None)).shape
    if not _keys.fits(value.shape, target):
        raise ValueError(
            f"{op}: value has shape {value.shape}, but {name} selects shape {target} of x. "
            "Give value a shape that broadcasts to that."
        )
    value = stored_as(op, "value", value, x)
    value = value.reshape(value.shape[max(value.ndim - len(target), 0) :])
    if add:
        return _add(x, parts, value)
    if x.size == 0 or 0 in target:
        return x
    ranges = _keys.grid(parts, x.shape)
    if ranges is not None and all(abs(r.step) == 1 for r in ranges):
        block = _keys.in_grid_order(jnp.broadcast_to(value, target), ranges)
        return lax.dynamic_update_slice(x, block, [min(r[0], r[-1]) for r in ranges])
    return x.at[_keys.plain(_nonnegative(parts, x.shape))].set(
        value, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def _write_key(op: str, name: str, x: Any, key: Any, value: Any, add: bool, drop: bool) -> Any:
    """The key as `_write` takes it. Duplicates among concrete indices are settled here, once."""
    if isinstance(key, _keys.Distinct):
        return key
    shape = np.shape(x)
    parts = _keys.parse(op, name, key, shape)
    key = _keys.for_writing(op, name, parts, shape, np.shape(value), drop)
    concrete = not any(map(is_traced, _keys.parts_of(key))) and all(type(n) is int for n in shape)
    return _keys.last_writes(key, shape) if concrete and not add else key


@builtin(wrt=("x", "value"), attrs="drop", kind="linear")
def setitem(x: Array, key: Any, value: Array, *, drop: bool = False) -> Array:
    """A new array with `x[key] = value`, for any key NumPy takes. The last write to an entry wins.

    A mask may be traced if all that it selects get the same value. With `drop`, an index out of
    range is legal and its write is skipped.

    >>> import prim
    >>> print(prim.setitem([[0.0, 0.0], [0.0, 0.0]], (1, [1, 0]), [5.0, 7.0]))
    [[0. 0.]
     [7. 5.]]
    """
    return _write("setitem", "key", x, key, value, False, drop)


@front(setitem)
def _setitem(run: Run, x: Any, key: Any, value: Any, drop: Any) -> Any:
    return run(x, _write_key("setitem", "key", x, key, value, False, drop), value, drop)


@builtin(wrt=("x", "value"), attrs=("accumulate", "drop"), kind="linear")
def index_put(
    x: Array, indices: Any, value: Array, accumulate: bool = False, *, drop: bool = False
) -> Array:
    """A new array with `x[indices] = value`, or `x[indices] += value` if `accumulate`.

    `indices` is a tuple of integer or boolean arrays, for x's leading axes. Duplicates add up if
    `accumulate`; otherwise the last wins. A mask may be traced if all that it selects get the same
    value. With `drop`, an index out of range is legal and its write is skipped.

    >>> import prim
    >>> print(prim.index_put([0.0, 0.0, 0.0], ([0, 2, 0],), [1.0, 2.0, 3.0]))
    [3. 0. 2.]
    """
    return _write("index_put", "indices", x, indices, value, accumulate, drop)


@front(index_put)
def _index_put(run: Run, x: Any, indices: Any, value: Any, accumulate: Any, drop: Any) -> Any:
    if isinstance(indices, list) and any(np.ndim(as_array(index)) for index in indices):
        indices = tuple(indices)  # as in Paddle, a list of arrays is one array for each axis
    key = _write_key("index_put", "indices", x, indices, value, accumulate, drop)
    return run(x, key, value, accumulate, drop)
