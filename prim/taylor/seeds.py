"""The directions that f is expanded along, and the point's jets that they make."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph import compat
from prim.graph.index_maps import narrowest, numpy_for
from prim.graph.types import Array, Value, Values
from prim.taylor import slots as _slots
from prim.taylor.jet import Space, jet_or_array
from prim.taylor.slots import Slots


class Directions(NamedTuple):
    """A matrix with a row for each direction and a column for each entry of the point.

    Only its nonzeros are stored, each with its row and column. Without those, `values` is the
    matrix itself.
    """

    total: int
    values: Value
    rows: np.ndarray | None = None
    columns: np.ndarray | None = None

    @staticmethod
    def of(matrix: np.ndarray) -> "Directions":
        return Directions(len(matrix), matrix[matrix != 0], *np.nonzero(matrix))

    @staticmethod
    def axes(entries: np.ndarray) -> "Directions":
        return Directions(len(entries), np.ones(len(entries)), np.arange(len(entries)), entries)

    def matrix(self, values: Value, size: int) -> Array:
        """With these values in the place of its own."""
        if self.rows is None:
            return jnp.asarray(values)
        return jnp.zeros((self.total, size)).at[self.rows, self.columns].set(values)

    def seeds(self, space: Space, leaves: Values) -> Values:
        """A jet for each of the point's arrays, or the array if no direction moves it."""
        ends = np.cumsum([x.size for x in leaves]).tolist()
        return [self._seed(space, x, end - x.size) for x, end in zip(leaves, ends)]

    def _seed(self, space: Space, x: Array, start: int) -> Value:
        first, slots = self._first(x, start)
        if first is None:
            return x
        varying = compat.varying_axes(jax.typeof(x))
        first = jax.tree.map(lambda c: compat.vary(c, varying), space.from_rows(first, slots))
        return jet_or_array(x, (first, *[None] * (space.depth - 1)), None, slots)

    def _first(self, x: Array, start: int) -> tuple[Value, Slots]:
        if self.rows is None or self.columns is None:
            first = self.values[:, start : start + x.size]
            return first.reshape(self.total, *x.shape).astype(x.dtype), None
        (mine,) = np.nonzero((self.columns >= start) & (self.columns < start + x.size))
        if not mine.size:
            return None, None
        mine = mine[np.argsort(self.columns[mine], kind="stable")]
        rows, columns = self.rows[mine], self.columns[mine] - start
        places = np.arange(len(mine)) - np.searchsorted(columns, columns)
        size = int(places.max()) + 1
        if not _slots.are_worth_it(size, self.total):
            places, size = rows, self.total
        slots, index = np.full((size, x.size), self.total, np.int32), np.full((size, x.size), -1)
        slots[places, columns], index[places, columns] = rows, mine
        is_in_order = np.array_equal(index.ravel(), np.arange(len(self.values)))
        first = self.values if is_in_order else numpy_for(self.values).append(self.values, 0)[index]
        first = first.reshape(size, *x.shape).astype(x.dtype)
        if isinstance(first, np.ndarray) and first.size > 2**16:  # so that it is no large constant
            first = jnp.broadcast_to(narrowest(first), first.shape)
        return first, _slots.tidied(slots.reshape(size, *x.shape), self.total)
