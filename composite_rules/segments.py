"""Rules for reductions over segments. Summing by ids and reading by them are transposes."""

import jax.numpy as jnp
from jax import Array

from prim.ops._bounds import from_front
from prim.ops._precision import summable
from prim.ops.indexing import index_select
from prim.ops.segments import (
    edges,
    members,
    segment_max,
    segment_mean,
    segment_min,
    segment_places,
    segment_sum,
    send_u_recv,
)


def _places(segment_ids: Array, size: int) -> Array:
    return from_front(segment_places(segment_ids, size), size)


def _read(per_segment: Array, ids: Array) -> Array:
    return index_select(per_segment, ids, fill_value=0)


def _attains(rows: Array, ids: Array, out: Array) -> Array:
    """Which entries equal the extreme of their segment. A NaN is that extreme."""
    return (rows == _read(out, ids)) | (rows != rows)


def _ties(chosen: Array, ids: Array, size: int, like: Array) -> Array:
    return jnp.maximum(segment_sum(chosen.astype(like.dtype), ids, size, drop=True), 1)


def _shared_out(per_segment: Array, ids: Array, chosen: Array) -> Array:
    """Each segment's value, in equal shares among its chosen entries."""
    whole = summable(per_segment)
    return jnp.where(chosen, _read(whole / _ties(chosen, ids, whole.shape[0], whole), ids), 0)


def _mean_of(rows: Array, ids: Array, chosen: Array, size: int) -> Array:
    """The mean of each segment's chosen entries: the transpose of `_shared_out`."""
    sums = segment_sum(jnp.where(chosen, summable(rows), 0), ids, size, drop=True)
    return sums / _ties(chosen, ids, size, sums)


@segment_sum.grad
def segment_sum_grad(segment_ids: Array, out_grad: Array) -> Array:
    return _read(out_grad, _places(segment_ids, out_grad.shape[0]))


@segment_sum.double_grad
def segment_sum_double_grad(segment_ids: Array, out_grad: Array, grad_data_grad: Array) -> Array:
    return segment_sum(grad_data_grad, segment_ids, out_grad.shape[0], drop=True)


@segment_mean.grad
def segment_mean_grad(segment_ids: Array, out_grad: Array) -> Array:
    ids, g = _places(segment_ids, out_grad.shape[0]), summable(out_grad)
    return _read(g / members(ids, g), ids)


@segment_mean.double_grad
def segment_mean_double_grad(segment_ids: Array, out_grad: Array, grad_data_grad: Array) -> Array:
    return segment_mean(grad_data_grad, segment_ids, out_grad.shape[0], drop=True)


@segment_max.grad
def segment_max_grad(data: Array, segment_ids: Array, out: Array, out_grad: Array) -> Array:
    ids = _places(segment_ids, out.shape[0])
    return _shared_out(out_grad, ids, _attains(data, ids, out))


@segment_max.double_grad
def segment_max_double_grad(
    data: Array, segment_ids: Array, out: Array, grad_data_grad: Array
) -> tuple[None, None, Array]:
    ids = _places(segment_ids, out.shape[0])
    return None, None, _mean_of(grad_data_grad, ids, _attains(data, ids, out), out.shape[0])


@segment_min.grad
def segment_min_grad(data: Array, segment_ids: Array, out: Array, out_grad: Array) -> Array:
    ids = _places(segment_ids, out.shape[0])
    return _shared_out(out_grad, ids, _attains(data, ids, out))


@segment_min.double_grad
def segment_min_double_grad(
    data: Array, segment_ids: Array, out: Array, grad_data_grad: Array
) -> tuple[None, None, Array]:
    ids = _places(segment_ids, out.shape[0])
    return None, None, _mean_of(grad_data_grad, ids, _attains(data, ids, out), out.shape[0])


@send_u_recv.grad
def send_u_recv_grad(
    x: Array,
    src_index: Array,
    dst_index: Array,
    out: Array,
    out_grad: Array,
    reduce_op: str,
    drop: bool,
) -> Array:
    """The reduction's own rule gives each edge a cotangent, which goes back to its source."""
    (src, dst), g = edges(x.shape, src_index, dst_index, out.shape[0], drop), summable(out_grad)
    if reduce_op in ("max", "min"):
        per_edge = segment_max_grad(_read(x, src), dst, out, g)
    else:
        per_edge = (segment_sum_grad if reduce_op == "sum" else segment_mean_grad)(dst, g)
    return segment_sum(per_edge, src, x.shape[0], drop=True)


@send_u_recv.double_grad
def send_u_recv_double_grad(
    x: Array,
    src_index: Array,
    dst_index: Array,
    out: Array,
    grad_x_grad: Array,
    reduce_op: str,
    drop: bool,
) -> tuple[None, None, Array]:
    src, dst = edges(x.shape, src_index, dst_index, out.shape[0], drop)
    moved = _read(grad_x_grad, src)
    if reduce_op in ("max", "min"):
        return segment_max_double_grad(_read(x, src), dst, out, moved)
    reduce = segment_sum if reduce_op == "sum" else segment_mean
    return None, None, reduce(moved, dst, out.shape[0], drop=True)
