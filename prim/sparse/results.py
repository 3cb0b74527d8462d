"""From terms to the arrays that the user gets."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from prim.graph.index_maps import grid, numpy_for, unraveled
from prim.graph.types import Array, Aval, Shape
from prim.sparse import limits
from prim.sparse.blocks import Blocks, Terms, by_entries, joined
from prim.sparse.indices import Index, is_static

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


class Entries(NamedTuple):
    """The derivative of one result in one tuple of inputs.

    Attributes:
        indices: a row for each entry. None is for all of them, in order.
    """

    shape: Shape
    data: Array | np.ndarray
    indices: Index | None

    def dense(self) -> Array:
        if self.indices is None:
            return jnp.reshape(self.data, self.shape)
        zeros = jnp.zeros(self.shape, self.data.dtype)
        return zeros.at[*self.indices.T].add(self.data if self.shape else self.data.sum())

    def sparse(self) -> "BCOO":
        from jax.experimental.sparse import BCOO  # slow to import

        every = lambda: jnp.indices(self.shape, np.int32).reshape(len(self.shape), self.data.size).T
        indices = every() if self.indices is None else self.indices
        is_unique = is_static(self.indices)
        return BCOO((self.data, indices), shape=self.shape, unique_indices=is_unique)  # type: ignore[arg-type]


def compacted(terms: Terms) -> Terms:
    """With one term for each tuple of inputs, and no block repeated unless its index is traced."""

    def one(terms: list[Blocks]) -> Blocks:
        if _is_one_block(terms):
            return terms[0]
        stored = sum(len(term) * term.support.size for term in terms)
        needed = sum(len(term) * np.count_nonzero(term.support) for term in terms)
        with limits.blaming(None, next((term.summed_at for term in terms if term.summed_at), None)):
            if needed < 0.9 * stored or len({term.inputs for term in terms}) > 1:
                terms = list(map(by_entries, terms))
            term = joined(terms, by_diagonals=True)
            if term.data.size * (1 + len(term.shape) + len(term.inputs)) > limits.LARGEST:
                raise limits.TooFull(term.data.size)
        return term

    return [list(map(one, _by_inputs(some).values())) for some in terms]


def _by_inputs(terms: list[Blocks]) -> dict[tuple[int, ...], list[Blocks]]:
    found = defaultdict(list)
    for term in terms:
        found[tuple(x.place for x in term.inputs)].append(term)
    return found


def _is_one_block(terms: Sequence[Blocks]) -> bool:
    first = terms[0]
    is_whole = not first.at and all(x.count == 1 for x in first.inputs)
    return len(terms) == len(first) == 1 and is_whole and bool(first.support.all())


def entries_of(terms: Terms, outs: list[Aval], xs: list[Aval], order: int) -> list[Entries]:
    """For each result and each tuple of inputs, in that order, from compacted terms."""
    found = []
    for out, by_inputs in zip(outs, map(_by_inputs, terms)):
        for places in itertools.product(range(len(xs)), repeat=order):
            shapes, dtype = [xs[i].shape for i in places], xs[places[0]].dtype
            shape, some = sum(shapes, out.shape), by_inputs.get(places)
            if not some:
                entries = Entries(shape, np.zeros(0, dtype), np.zeros((0, len(shape)), np.int32))
            elif _is_one_block(some):
                data = jnp.moveaxis(some[0].data[0], range(order), range(-order, 0))
                entries = Entries(shape, data.astype(dtype).ravel(), None)
            else:
                entries = Entries(
                    shape, some[0].data.astype(dtype).ravel(), _indices(some[0], shapes)
                )
            if entries.data.size > math.prod(
                shape
            ):  # traced indices may repeat an entry many times
                entries = Entries(shape, entries.dense().ravel(), None)
            found.append(entries)
    return found


def _indices(term: Blocks, shapes: Sequence[Shape]) -> Index:
    """Those of each number in its data, for inputs of these shapes."""
    rank = len(term.shape) + sum(map(len, shapes))
    limits.spend(term.data.size, 1 + rank, is_new=False)
    lifted = lambda index: index.reshape(-1, *[1] * term.support.ndim)
    within = [c[None] for c in grid(term.support.shape)]
    axes = [
        lifted(term.at[axis]) if axis in term.at else within[term.place_of(axis)]
        for axis in range(len(term.shape))
    ]
    for column, x, shape, inner in zip(term.columns, term.inputs, shapes, within):
        if shape[-1:] == (x.width,):
            axes += [*unraveled(lifted(column), shape[:-1]), inner]
        else:
            axes += unraveled(lifted(column) * x.width + inner, shape)
    xp = numpy_for(*axes)
    wide = [xp.broadcast_to(axis, term.data.shape).astype(np.int32) for axis in axes]
    indices = xp.stack(wide, -1) if wide else np.zeros((term.data.size, 0), np.int32)
    return indices.reshape(term.data.size, rank)
