"""Rules for writing by index arrays. A write that is dropped or overwritten has no derivative."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from composite_rules._groups import product_of_others
from composite_rules._kinds import Cotangent, through, times, total
from composite_rules.gathering import masked_fill_double_grad, masked_fill_grad, or_zero
from prim.core.results import broadcasts, unbroadcast
from prim.ops import _keys
from prim.ops._arguments import Shape
from prim.ops._bounds import from_front
from prim.ops._precision import summable
from prim.ops.gathering import _add_along_axis, gather_nd, index_list, take_along_axis, where
from prim.ops.indexing import index_select
from prim.ops.scattering import (
    _reset_along_axis,
    _set_along_axis,
    hit,
    index_fill,
    last_along,
    one_for_each_write,
    owners,
    put_along_axis,
    scatter,
    scatter_nd,
    scatter_nd_add,
    term_counts,
    written_shape,
)
from prim.ops.shape import full

_PRODUCTS, _EXTREMES = ("mul", "multiply"), ("amax", "amin")


def _zeros_after(x: Array, shape: Shape) -> Array:
    """x in the corner of an array of `shape`."""
    if x.shape == shape:
        return x
    return lax.pad(x, jnp.zeros((), x.dtype), [(0, b - a, 0) for a, b in zip(x.shape, shape)])


def _filled_slices(index: Array, shape: Shape, axis: int) -> Array:
    return hit(from_front(index, shape[axis]), shape, axis % len(shape))


@index_fill.grad
def index_fill_grad(index: Array, out_grad: Array, axis: int) -> tuple[Array, Array]:
    mask = _filled_slices(index, out_grad.shape, axis)
    return masked_fill_grad(out_grad.shape, mask, (), out_grad)


@index_fill.double_grad
def index_fill_double_grad(
    x_shape: Shape, index: Array, grad_x_grad: Cotangent, grad_value_grad: Cotangent, axis: int
) -> Array:
    mask = _filled_slices(index, x_shape, axis)
    return masked_fill_double_grad(x_shape, mask, (), grad_x_grad, grad_value_grad)


@scatter.grad
def scatter_grad(
    index: Array, updates_shape: Shape, out_grad: Array, overwrite: bool
) -> tuple[Array, Array]:
    index = index_list("scatter", index)
    counted = _keys.last_writes((index,), out_grad.shape).parts[0] if overwrite else index
    updates_grad = _zeros_after(index_select(out_grad, counted, fill_value=0), updates_shape)
    return index_fill(out_grad, index, 0, 0, drop=True), updates_grad


@scatter.double_grad
def scatter_double_grad(
    x_shape: Shape,
    index: Array,
    grad_x_grad: Cotangent,
    grad_updates_grad: Cotangent,
    overwrite: bool,
) -> Array:
    if grad_updates_grad is None:
        return index_fill(grad_x_grad, index, 0, 0, drop=True)
    base = full(x_shape, 0, grad_updates_grad.dtype) if grad_x_grad is None else grad_x_grad
    return scatter(base, index, grad_updates_grad, overwrite, drop=True)


@scatter_nd_add.grad
def scatter_nd_add_grad(index: Array, out_grad: Array) -> tuple[Array, Array]:
    return out_grad, gather_nd(out_grad, index, fill_value=0)


@scatter_nd_add.double_grad
def scatter_nd_add_double_grad(
    index: Array, out_grad: Array, grad_x_grad: Cotangent, grad_updates_grad: Cotangent
) -> Array:
    base = full(out_grad.shape, 0, out_grad.dtype) if grad_x_grad is None else grad_x_grad
    if grad_updates_grad is None:
        return base
    return scatter_nd_add(base, index, grad_updates_grad, drop=True)


@scatter_nd.grad
def scatter_nd_grad(index: Array, out_grad: Array) -> Array:
    return gather_nd(out_grad, index, fill_value=0)


@scatter_nd.double_grad
def scatter_nd_double_grad(index: Array, grad_updates_grad: Array, shape: Any) -> Array:
    return scatter_nd(index, grad_updates_grad, shape, drop=True)


@_set_along_axis.grad
def _set_along_axis_grad(
    positions: Array, out_grad: Array, axis: int, broadcast: bool
) -> tuple[Array, Array]:
    written = take_along_axis(out_grad, positions, axis, broadcast, fill_value=0)
    return _reset_along_axis(out_grad, positions, axis, broadcast, 0), written


@_reset_along_axis.grad
def _reset_along_axis_grad(positions: Array, out_grad: Array, axis: int, broadcast: bool) -> Array:
    return _reset_along_axis(out_grad, positions, axis, broadcast, 0)


@dataclass(frozen=True)
class _Writes:
    """The writes of one `put_along_axis`, and the maps between them and the entries of arr."""

    shape: Shape
    dtype: Any
    positions: Array
    axis: int
    include_self: bool
    broadcast: bool

    @classmethod
    def of(
        cls, arr: Array, indices: Array, axis: int, include_self: bool, broadcast: bool
    ) -> "_Writes":
        positions = from_front(indices, arr.shape[axis])
        return cls(arr.shape, arr.dtype, positions, axis % arr.ndim, include_self, broadcast)

    @property
    def target(self) -> Shape:
        return written_shape(self.shape, self.positions.shape, self.axis, self.broadcast)

    def from_values(self, values: Array) -> Array:
        return one_for_each_write(values.astype(self.dtype), self.target)

    def to_values(self, per_write: Array, shape: Shape) -> Array:
        """The transpose of `from_values`."""
        fit = unbroadcast if broadcasts(shape, self.target) else _zeros_after
        return fit(per_write, shape)

    def read(self, entries: Array) -> Array:
        return take_along_axis(entries, self.positions, self.axis, self.broadcast, fill_value=0)

    def added(self, entries: Cotangent, per_write: Cotangent) -> Any:
        if per_write is None:
            return entries
        base = full(self.shape, 0, per_write.dtype) if entries is None else entries
        return _add_along_axis(base, self.positions, per_write, self.axis, self.broadcast)

    def own(self, entries: Array) -> Array:
        """The entries, but zero where arr's own value takes no part in the result."""
        if self.include_self:
            return entries
        return _reset_along_axis(entries, self.positions, self.axis, self.broadcast, 0)

    def assigned(self, entries: Cotangent, per_write: Cotangent) -> Array:
        """The entries, each replaced by the last write to it."""
        axis, size = self.axis, self.shape[self.axis]
        base = full(self.shape, 0, self.dtype) if entries is None else entries
        if (owner := owners(self.positions, axis, size, self.broadcast)) is not None:
            written = through(lambda c: take_along_axis(c, owner, axis, fill_value=0), per_write)
            return where(owner < 0, base, or_zero(written))
        last = last_along(self.positions, axis, size)
        return _set_along_axis(base, last, or_zero(per_write), axis, self.broadcast)

    def assigned_transpose(self, entries: Array) -> tuple[Array, Array]:
        axis, size = self.axis, self.shape[self.axis]
        if (owner := owners(self.positions, axis, size, self.broadcast)) is not None:
            is_last = self.read(owner) == lax.broadcasted_iota(np.int32, self.positions.shape, axis)
            return where(owner < 0, entries, 0), where(is_last, self.read(entries), 0)
        last = last_along(self.positions, axis, size)
        return _set_along_axis_grad(last, entries, axis, self.broadcast)

    def counts(self) -> Array:
        return term_counts(self.shape, self.positions, self.axis, self.broadcast, self.include_self)

    def ties(self, arr: Array, values: Array, out: Array) -> tuple[Array, Array, Array]:
        """Which entries and which writes equal their extreme, and how many do for each entry."""
        attains = lambda a, extreme: (a == extreme) | (a != a)
        entries = self.own(attains(arr, out))
        writes = attains(self.from_values(values), self.read(out))
        return entries, writes, self.added(entries.astype(np.int32), writes.astype(np.int32))

    def products(self, values: Array) -> Array:
        """For each entry, the product of the values written to it."""
        factors = summable(self.from_values(values))
        ones = full(self.shape, 1, factors.dtype)
        return put_along_axis(
            ones, self.positions, factors, self.axis, "mul", broadcast=self.broadcast, drop=True
        )

    def others(self, values: Array, direction: Cotangent = None) -> tuple[Array, Cotangent]:
        """For each write, the product of the other values for its entry; and how that moves."""
        kept = self.positions < self.shape[self.axis]  # a dropped value may well be NaN
        factors = jnp.where(kept, summable(self.from_values(values)), 1)
        moved = through(lambda d: jnp.where(kept, d, 0), direction)
        return product_of_others(self.positions, factors, moved, self.axis)


def _shared(x: Array, counts: Array) -> Array:
    wide = summable(x)
    return (wide / counts.astype(wide.dtype)).astype(x.dtype)


@put_along_axis.grad
def put_along_axis_grad(
    arr: Array,
    indices: Array,
    values: Array,
    out: Array,
    out_grad: Array,
    axis: int,
    reduce: str,
    include_self: bool,
    broadcast: bool,
) -> tuple[Array, Array]:
    writes = _Writes.of(arr, indices, axis, include_self, broadcast)
    if reduce == "assign":
        arr_grad, per_write = writes.assigned_transpose(out_grad)
    elif reduce in _EXTREMES:
        entry_ties, write_ties, counts = writes.ties(arr, values, out)
        share = _shared(out_grad, counts)
        arr_grad, per_write = where(entry_ties, share, 0), where(write_ties, writes.read(share), 0)
    elif reduce in _PRODUCTS:
        arr_grad = writes.own(summable(out_grad) * writes.products(values))
        per_write = summable(writes.read(out_grad)) * writes.others(values)[0]
        if include_self:
            per_write *= summable(writes.read(arr))
    else:
        share = _shared(out_grad, writes.counts()) if reduce == "mean" else out_grad
        arr_grad, per_write = writes.own(share), writes.read(share)
    return arr_grad, writes.to_values(per_write, values.shape)


@put_along_axis.double_grad
def put_along_axis_double_grad(
    arr: Array,
    indices: Array,
    values: Array,
    out: Array,
    out_grad: Array,
    grad_arr_grad: Cotangent,
    grad_values_grad: Cotangent,
    axis: int,
    reduce: str,
    include_self: bool,
    broadcast: bool,
) -> tuple[Cotangent, Cotangent, None, Cotangent]:
    writes = _Writes.of(arr, indices, axis, include_self, broadcast)
    per_entry, per_write = grad_arr_grad, through(writes.from_values, grad_values_grad)
    if reduce == "assign":
        return None, None, None, writes.assigned(per_entry, per_write)
    per_entry, per_write = through(summable, per_entry), through(summable, per_write)
    if reduce in _PRODUCTS:
        return _product_double_grad(writes, arr, values, out_grad, per_entry, per_write)
    if reduce in _EXTREMES:
        entry_ties, write_ties, counts = writes.ties(arr, values, out)
        per_entry = through(lambda c: where(entry_ties, c, 0), per_entry)
        per_write = through(lambda c: where(write_ties, c, 0), per_write)
        return None, None, None, _shared(writes.added(per_entry, per_write), counts)
    sums = writes.added(through(writes.own, per_entry), per_write)
    return None, None, None, _shared(sums, writes.counts()) if reduce == "mean" else sums


def _product_double_grad(
    writes: _Writes,
    arr: Array,
    values: Array,
    out_grad: Array,
    per_entry: Cotangent,
    per_write: Cotangent,
) -> tuple[Cotangent, Cotangent, None, Cotangent]:
    """An entry is a product, so a second derivative is the product of all but two factors."""
    others, others_moved = writes.others(values, per_write)
    seeds, product_moved = summable(writes.read(out_grad)), times(per_write, others)
    arr_grad = None
    if writes.include_self:
        own = summable(writes.read(arr))
        arr_grad = writes.added(None, times(product_moved, seeds))
        others_moved = total(
            times(others_moved, own), times(through(writes.read, per_entry), others)
        )
        product_moved = times(product_moved, own)
    values_grad = through(lambda c: writes.to_values(c * seeds, values.shape), others_moved)
    entries_moved = through(lambda c: writes.own(c * writes.products(values)), per_entry)
    return arr_grad, values_grad, None, writes.added(entries_moved, product_moved)
