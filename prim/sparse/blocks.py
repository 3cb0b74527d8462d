"""A derivative tensor as a sum of terms, each a list of dense blocks.

A value's axes are *sparse* where its entries depend on different inputs, such as the atoms, and
*dense* where they share them, such as an atom's features. The inputs come in groups too, such as an
atom's three coordinates. A *block* is one position on the sparse axes with one group of inputs.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from prim.graph.index_maps import numpy_for, raveled, unraveled
from prim.graph.types import Array, Eqn, Numbers, Shape
from prim.sparse import limits
from prim.sparse.indices import Index, added_up, are_equal, distinct, is_static, take

WIDEST = 4  # entries in a group of inputs
_SMALL_SUPPORT = 16
_MOST_TERMS = 8  # of one kind; more are joined into one


class Input(NamedTuple):
    """One of the arrays that is differentiated in, seen as `count` groups of `width` entries."""

    place: int
    count: int  # type: ignore[assignment]
    width: int


@dataclass(frozen=True, eq=False)
class Blocks:
    """One term of the derivative of a value in `inputs`, one for each order.

    Attributes:
        shape: the value's.
        at: for each sparse axis, the coordinate of each block. An axis of size 1 is dense.
        columns: for each order, the group of inputs of each block.
        data: of shape (blocks, *widths of the groups, *sizes of the dense axes).
        support: where in a block the data may be other than 0.
        summed_at: the latest equation that added up different positions.
        is_sum: whether the value is that equation's result.
    """

    shape: Shape
    at: dict[int, Index]
    inputs: tuple[Input, ...]
    columns: tuple[Index, ...]
    data: Array
    support: np.ndarray
    summed_at: Eqn | None = None
    is_sum: bool = False

    def __len__(self) -> int:
        return self.data.shape[0]

    @property
    def axes(self) -> list[int]:
        return sorted(self.at)

    @property
    def dense(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.at]

    @property
    def sizes(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.axes)

    @property
    def indices(self) -> list[Index]:
        return [*(self.at[axis] for axis in self.axes), *self.columns]

    def rows(self) -> Index:
        """Each block's flat position on the sparse axes."""
        coordinates = [self.at[axis] for axis in self.axes]
        if len(coordinates) == 1:
            return coordinates[0]
        return raveled(coordinates, self.sizes) if coordinates else np.zeros(len(self), np.int32)

    def place_of(self, axis: int) -> int:
        """That of a dense axis in the support. In the data it is one more."""
        return len(self.inputs) + self.dense.index(axis)

    def picked(self, index: Index, real: Numbers | None = None) -> "Blocks":
        """These blocks. Those that are not `real` hold zeros."""
        at = {axis: take(coordinate, index) for axis, coordinate in self.at.items()}
        columns = tuple(take(column, index) for column in self.columns)
        return replace(self, at=at, columns=columns, data=take(self.data, index)).where(real)

    def where(self, real: Numbers | None) -> "Blocks":
        """With only the blocks that are real. If that is traced, the others hold zeros."""
        if real is None or (is_static(real) and real.all()):
            return self
        if is_static(real):
            return self.picked(np.flatnonzero(np.broadcast_to(real, len(self))))
        real = real.reshape(-1, *[1] * self.support.ndim)
        return replace(self, data=jnp.where(real, self.data, 0))

    def ready_for(self, axes: Iterable[int]) -> "Blocks":
        """By entries, if one support could not serve the blocks once these axes are sparse."""
        is_split = any(axis not in self.at and self.shape[axis] != 1 for axis in axes)
        is_hollow = self.support.size <= _SMALL_SUPPORT and self.support.mean() <= 0.5
        return by_entries(self) if is_split and is_hollow else self

    def with_sparse(self, axes: Iterable[int]) -> "Blocks":
        """The same numbers, with these axes sparse too."""
        new = [axis for axis in sorted(axes) if axis not in self.at and self.shape[axis] != 1]
        if not new:
            return self
        places, sizes = list(map(self.place_of, new)), tuple(self.shape[axis] for axis in new)
        support = np.moveaxis(self.support, places, range(len(new)))
        support = support.reshape(math.prod(sizes), *support.shape[len(new) :])
        used = np.flatnonzero(support.reshape(len(support), -1).any(1)).astype(np.int32)
        limits.spend(len(self) * len(used), math.prod(support.shape[1:]))
        data = jnp.moveaxis(self.data, [p + 1 for p in places], range(1, len(new) + 1))
        data = take(data.reshape(len(self), *support.shape), used, 1)
        old = np.repeat(np.arange(len(self), dtype=np.int32), len(used))
        at = {axis: take(coordinate, old) for axis, coordinate in self.at.items()}
        at.update(zip(new, unraveled(np.tile(used, len(self)), sizes)))
        columns = tuple(take(column, old) for column in self.columns)
        data = data.reshape(len(old), *support.shape[1:])
        return replace(self, at=at, columns=columns, data=data, support=support.any(0))

    def with_dense(self, axes: Iterable[int]) -> "Blocks":
        """The same numbers among zeros, with these axes dense too."""
        for axis in set(axes) & set(self.at):
            flat = replace(self, at={a: c for a, c in self.at.items() if a != axis})
            place = flat.place_of(axis)
            is_here = self.at[axis][:, None] == np.arange(self.shape[axis])
            others = [k + 1 for k in range(self.support.ndim + 1) if k != place]
            data = jnp.where(
                jnp.expand_dims(is_here, others), jnp.expand_dims(self.data, place + 1), 0
            )
            support = np.broadcast_to(np.expand_dims(self.support, place), data.shape[1:])
            self = replace(flat, data=data, support=support)
        return self


Terms = list[list[Blocks]]  # of the derivative of each result of a function


def seed(x: Input, shape: Shape, dtype: np.dtype) -> Blocks:
    """The derivative of an input in itself. A group is its last axis, or one entry."""
    groups, leading = np.arange(x.count, dtype=np.int32), shape[: len(shape) - (x.width > 1)]
    at = {a: c for a, c in enumerate(unraveled(groups, leading)) if shape[a] != 1}
    dense = [n for axis, n in enumerate(shape) if axis not in at]
    support = np.eye(x.width, dtype=bool).reshape(x.width, *dense)
    data = jnp.broadcast_to(support.astype(dtype), (x.count, *support.shape))
    return Blocks(shape, at, (x,), (groups,), data, support)


def by_entries(term: Blocks) -> Blocks:
    """The same, with a block for each entry that its support allows."""
    used = np.flatnonzero(term.support)
    limits.spend(len(term) * len(used), 1)
    within = [
        np.broadcast_to(c, used.shape).astype(np.int32) for c in unraveled(used, term.support.shape)
    ]
    old = np.repeat(np.arange(len(term), dtype=np.int32), len(used))
    spread = [np.tile(c, len(term)) for c in within]
    columns = [take(c, old) * x.width + k for c, x, k in zip(term.columns, term.inputs, spread)]
    at = {axis: take(c, old) for axis, c in term.at.items()}
    at |= {a: c for a, c in zip(term.dense, spread[len(columns) :]) if term.shape[a] != 1}
    ones = (1,) * (len(columns) + len(term.shape) - len(at))
    data = take(term.data.reshape(len(term), -1), used, 1).reshape(len(old), *ones)
    inputs = tuple(Input(x.place, x.count * x.width, 1) for x in term.inputs)
    return Blocks(term.shape, at, inputs, tuple(columns), data, np.ones(ones, bool), term.summed_at)


def _added(a: Blocks, b: Blocks) -> Blocks:
    sums = dict(summed_at=a.summed_at or b.summed_at, is_sum=a.is_sum or b.is_sum)
    return replace(a, data=a.data + b.data, support=a.support | b.support, **sums)  # type: ignore[arg-type]


def grouped(terms: Iterable[Blocks], by_axes: bool = True) -> list[list[Blocks]]:
    """The terms that are not empty, by their inputs and their sparse axes."""
    groups: dict[Hashable, list[Blocks]] = defaultdict(list)
    for term in terms:
        if len(term) and term.support.any():
            groups[term.inputs, by_axes and tuple(term.axes)].append(term)
    return list(groups.values())


def merged(terms: Iterable[Blocks]) -> list[Blocks]:
    """The same sum, with terms of the same blocks added up."""
    found: list[Blocks] = []
    for group in grouped(terms):
        kept: list[Blocks] = []
        for term in group:
            same = (i for i, k in enumerate(kept) if all(map(are_equal, k.indices, term.indices)))
            if (i := next(same, None)) is None:
                kept.append(term)
            else:
                kept[i] = _added(kept[i], term)
        found += kept
    return found


def simplified(terms: Iterable[Blocks]) -> list[Blocks]:
    """The same sum in few terms. A sum's blocks are added up before anything copies them."""
    found: list[Blocks] = []
    for group in grouped(merged(terms)):
        known = [term for term in group if is_static(*term.indices)]
        for some in (known, [term for term in group if term not in known]):
            is_due = len(some) > _MOST_TERMS or (some is known and any(p.is_sum for p in some))
            found += [joined(some)] if is_due else some
    return found


def joined(terms: Sequence[Blocks], by_diagonals: bool = False) -> Blocks:
    """One term for several in the same inputs. If its indices are known, no block repeats."""
    axes = {axis for term in terms for axis in term.at}
    terms = merged(term.with_sparse(axes) for term in terms) or terms[:1]
    first, count = terms[0], len(terms[0].at)
    limits.spend(sum(map(len, terms)), first.support.size)
    indices = [
        some[0] if len(some) == 1 else numpy_for(*some).concatenate(some)
        for some in zip(*(term.indices for term in terms))
    ]
    arrays, data = [term.data for term in terms], None
    if is_static(*indices):
        keys, sizes = list(indices), [*first.sizes, *(x.count for x in first.inputs)]
        if (
            by_diagonals
            and len(keys) == 2
            and all(np.ptp(np.subtract(*p.indices)) == 0 for p in terms)
        ):
            keys, sizes = [keys[1] - keys[0] + sizes[0], keys[0]], [sum(sizes), sizes[0]]
        places, targets = distinct(keys, sizes)
        if len(places) < len(targets):
            ends = np.cumsum([len(term) for term in terms])[:-1]
            data = added_up(arrays, np.split(targets, ends), len(places))
            indices = [index[places] for index in indices]
    return replace(
        first,
        at=dict(zip(first.axes, indices)),
        columns=tuple(indices[count:]),
        data=jnp.concatenate(arrays) if data is None else data,
        support=reduce(np.logical_or, (term.support for term in terms)),
        summed_at=next((term.summed_at for term in terms if term.summed_at), None),
        is_sum=any(term.is_sum for term in terms),
    )
