"""Reductions over segments and graphs."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.ops._arguments import Shape, integer, is_traced
from prim.ops._bounds import WRITE, concrete_index, position, widened_index
from prim.ops._precision import rounded, summable, wide
from prim.ops.indexing import Run, _add, _read
from prim.ops.scattering import _identity, hit

__all__ = ["segment_max", "segment_mean", "segment_min", "segment_sum", "send_u_recv"]

_REDUCTIONS = ("sum", "mean", "max", "min")
_EDGES = "Pass drop=True to skip such edges."


def members(ids: Array, like: Array) -> Array:
    """How many rows each segment has, but at least 1, to divide an array with a row for each."""
    counts = _add(jnp.zeros(like.shape[:1], np.int32), (ids,), jnp.ones(ids.shape, np.int32))
    return jnp.expand_dims(jnp.maximum(counts, 1).astype(like.dtype), range(1, like.ndim))


def _reduced(op: str, how: str, rows: Array, ids: Array, size: int) -> Array:
    """The reduction of the rows by their ids, which count from the front or are out of range."""
    if rows.dtype == bool or (how in ("max", "min") and jnp.iscomplexobj(rows)):
        raise TypeError(f"{op}: {describe(rows)} has no {how}. Cast it to real numbers first.")
    shape = (size, *rows.shape[1:])
    if how == "sum":
        return _add(jnp.zeros(shape, rows.dtype), (ids,), rows)
    if how == "mean":
        sums = _reduced(op, "sum", wide(rows), ids, size)
        return rounded(sums / members(ids, sums), rows)
    start = jnp.full(shape, _identity(f"a{how}", rows.dtype), rows.dtype)
    if start.size == 0:
        return start
    extreme = getattr(start.at[ids], how)(rows, mode="drop", wrap_negative_indices=False)
    return jnp.where(hit(ids, shape, 0), extreme, 0)


def segment_places(segment_ids: Array, size: int) -> Array:
    """An id does not count from the end: -1 is more often padding than the last segment."""
    ids = widened_index(segment_ids)
    return jnp.where(ids < 0, size, ids)


def _by_segment(how: str, data: Array, segment_ids: Array, size: Any, drop: bool) -> Array:
    op = f"segment_{how}"
    if data.ndim == 0 or segment_ids.shape != data.shape[:1]:
        raise ValueError(
            f"{op}: segment_ids has shape {segment_ids.shape}, but data has shape {data.shape}. "
            "Give one id for each row of data."
        )
    remedy = f"A negative id is out of range too, and is shown as the size. {WRITE}"
    ids = position(op, "segment_ids", segment_places(segment_ids, size), size, drop, remedy)
    return _reduced(op, how, data, ids, size)


@builtin(wrt="data", attrs=("num_segments", "drop"), kind="linear")
def segment_sum(
    data: Array, segment_ids: Array, num_segments: int | None = None, *, drop: bool = False
) -> Array:
    """`out[s]` is the sum of the rows `data[i]` with `segment_ids[i] == s`, or 0 if there are none.

    The ids need not be sorted. By default there are `max(segment_ids) + 1` segments, for which the
    ids must be concrete. With `drop`, an id that is negative or too large is legal and is skipped.

    >>> import prim
    >>> print(prim.segment_sum([1.0, 2.0, 4.0], [0, 0, 2]))
    [3. 0. 4.]
    """
    return _by_segment("sum", data, segment_ids, num_segments, drop)


@builtin(wrt="data", attrs=("num_segments", "drop"), kind="linear")
def segment_mean(
    data: Array, segment_ids: Array, num_segments: int | None = None, *, drop: bool = False
) -> Array:
    """The mean of the rows in each segment, or 0 if there are none. See `segment_sum`.

    >>> import prim
    >>> print(prim.segment_mean([1.0, 2.0, 4.0], [0, 0, 2]))
    [1.5 0.  4. ]
    """
    return _by_segment("mean", data, segment_ids, num_segments, drop)


@builtin(wrt="data", attrs=("num_segments", "drop"))
def segment_max(
    data: Array, segment_ids: Array, num_segments: int | None = None, *, drop: bool = False
) -> Array:
    """The maximum over the rows in each segment, or 0 if there are none. See `segment_sum`.

    Ties share the derivative equally.

    >>> import prim
    >>> print(prim.segment_max([1.0, 2.0, 4.0], [0, 0, 2]))
    [2. 0. 4.]
    """
    return _by_segment("max", data, segment_ids, num_segments, drop)


@builtin(wrt="data", attrs=("num_segments", "drop"))
def segment_min(
    data: Array, segment_ids: Array, num_segments: int | None = None, *, drop: bool = False
) -> Array:
    """The minimum over the rows in each segment, or 0 if there are none. See `segment_sum`.

    Ties share the derivative equally.

    >>> import prim
    >>> print(prim.segment_min([1.0, 2.0, 4.0], [0, 0, 2]))
    [1. 0. 4.]
    """
    return _by_segment("min", data, segment_ids, num_segments, drop)


def _segments(op: str, run: Run, data: Any, segment_ids: Any, num_segments: Any, drop: Any) -> Any:
    ids = concrete_index(op, "segment_ids", segment_ids, None, True, WRITE)
    if num_segments is None and is_traced(ids):
        raise ValueError(
            f"{op}: segment_ids is traced, so it cannot decide the size of the result. "
            "Pass num_segments."
        )
    if num_segments is None:
        num_segments = max(int(np.max(np.asarray(ids))) + 1, 0) if np.size(ids) else 0
    size = integer(op, "num_segments", num_segments)
    if isinstance(size, int) and size < 0:
        raise ValueError(f"{op}: num_segments is {size}. Use 0 or more.")
    if isinstance(size, int) and not (drop or is_traced(ids)):
        values = np.asarray(ids)
        if (wrong := values[(values < 0) | (values >= size)]).size:
            raise IndexError(
                f"{op}: segment_ids holds {wrong[0]}, but there are {size} segments, counted "
                f"from 0. {WRITE}"
            )
    return run(data, concrete_index(op, "segment_ids", ids, size, True, WRITE), size, drop)


for _op in segment_sum, segment_mean, segment_max, segment_min:
    front(_op)(partial(_segments, _op.name))


def edges(
    x_shape: Shape, src_index: Array, dst_index: Array, size: int, drop: bool
) -> tuple[Array, Array]:
    """Both ends of each edge, from the front. With `drop`, one from nowhere goes nowhere."""
    src = position("send_u_recv", "src_index", src_index, x_shape[0], drop, _EDGES)
    dst = position("send_u_recv", "dst_index", dst_index, size, drop, _EDGES)
    return src, jnp.where(src < x_shape[0], dst, size) if drop else dst


@builtin(wrt="x", attrs=("reduce_op", "out_size", "drop"))
def send_u_recv(
    x: Array,
    src_index: Array,
    dst_index: Array,
    reduce_op: str = "sum",
    out_size: int | None = None,
    *,
    drop: bool = False,
) -> Array:
    """Send row `x[src_index[e]]` along each edge e, and reduce what arrives at `dst_index[e]`.

    `reduce_op` is "sum", "mean", "max" or "min". A row that receives nothing is 0, and ties share
    the derivative equally. The result has `out_size` rows, or as many as x if that is None or not
    positive. With `drop`, an edge with an end out of range is legal and is skipped.

    >>> import prim
    >>> print(prim.send_u_recv([1.0, 2.0, 4.0], [0, 1, 2], [1, 2, 1]))
    [0. 5. 2.]
    """
    if reduce_op not in _REDUCTIONS:
        raise ValueError(
            f"send_u_recv: reduce_op is {reduce_op!r}. Choose from: {', '.join(_REDUCTIONS)}."
        )
    if src_index.ndim != 1 or src_index.shape != dst_index.shape:
        raise ValueError(
            f"send_u_recv: src_index has shape {src_index.shape} and dst_index has shape "
            f"{dst_index.shape}. Give each one axis, with an entry for each edge."
        )
    size = _rows(x.shape, out_size)
    src, dst = edges(x.shape, src_index, dst_index, size, drop)
    # Read in float32, so that the derivative of this body adds up in float32 too.
    out = _reduced("send_u_recv", reduce_op, _read(summable(x), (src,), None), dst, size)
    return out if summable(x) is x else out.astype(x.dtype)


def _rows(x_shape: Shape, out_size: Any) -> int:
    if not x_shape:
        raise ValueError("send_u_recv: x is a scalar. Give it a row for each node.")
    size = 0 if out_size is None else integer("send_u_recv", "out_size", out_size)
    return x_shape[0] if isinstance(size, int) and size <= 0 else size


@front(send_u_recv)
def _send_u_recv(run: Run, x: Any, src_index: Any, dst_index: Any, *options: Any) -> Any:
    _, out_size, drop = options
    size = _rows(np.shape(x), out_size)
    src = concrete_index("send_u_recv", "src_index", src_index, np.shape(x)[0], drop, _EDGES)
    dst = concrete_index("send_u_recv", "dst_index", dst_index, size, drop, _EDGES)
    return run(x, src, dst, *options)
