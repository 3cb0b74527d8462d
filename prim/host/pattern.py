"""Where the entries of a square sparse matrix are."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spilu


def inverted(order: np.ndarray) -> np.ndarray:
    """The inverse of a permutation."""
    places = np.empty(len(order), int)
    places[order] = np.arange(len(order))
    return places


class Pattern:
    """The symmetric pattern, with a whole diagonal, that holds a list of entries.

    A matrix on it is a vector of *values*: its diagonal, its lower triangle, and the mirror image
    of each entry of that.

    Attributes:
        rows, columns: of the values.
        half: how many lie on the diagonal or below it.
        slots: each entry's place among the values. One that is out of range comes after them.
    """

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int) -> None:
        low, high = np.minimum(rows, columns).astype(int), np.maximum(rows, columns)
        is_inside = (low >= 0) & (high < size)
        is_off = is_inside & (low != high)
        keys, pairs = np.unique((low * size + high)[is_off], return_inverse=True)
        self.size, self.half = size, size + len(keys)
        self.slots = np.where(is_inside, low, self.half + len(keys))
        self.slots[is_off] = size + pairs + len(keys) * (rows < columns)[is_off]
        (low, high), diagonal = np.divmod(keys, max(size, 1)), np.arange(size)
        self.rows, self.columns = np.r_[diagonal, high, low], np.r_[diagonal, low, high]

    def values(self, data: np.ndarray) -> np.ndarray:
        """From a number for each entry. Repeated entries are added up."""
        return np.bincount(self.slots, data, len(self.rows) + 1)[:-1].astype(float, copy=False)

    def data(self, values: np.ndarray) -> np.ndarray:
        """The value at each entry."""
        return np.append(values, 0)[self.slots]

    def transposed(self, values: np.ndarray) -> np.ndarray:
        diagonal, lower, upper = np.split(values, [self.size, self.half])
        return np.concatenate([diagonal, upper, lower])

    def is_symmetric(self, values: np.ndarray, tolerance: float) -> bool:
        """To a tolerance that is relative to the diagonal, and so has no units."""
        diagonal, lower, upper = np.split(values, [self.size, self.half])
        errors, off = lower - upper, slice(self.size, self.half)
        if max(errors.max(initial=0), -errors.min(initial=0)) <= tolerance * abs(diagonal).min():
            return True
        roots = np.sqrt(abs(diagonal))
        sizes = np.maximum(roots[self.rows[off]] * roots[self.columns[off]], abs(lower))
        return not (abs(errors) > tolerance * sizes).any()

    def row_maxima(self, values: np.ndarray) -> np.ndarray:
        np.maximum.at(found := np.zeros(self.size), self.rows, abs(values))
        return found

    @cached_property
    def is_first(self) -> np.ndarray:
        """Which entries repeat no earlier one."""
        firsts = np.unique(self.slots, return_index=True)[1]
        return np.bincount(firsts, minlength=len(self.slots)) > 0

    @cached_property
    def graph(self) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(self.rows)), (self.rows, self.columns)))

    @cached_property
    def is_dense(self) -> np.ndarray:
        """The rows that are so long that orderings would take quadratic time on them."""
        return np.diff(self.graph.indptr) > max(16, 10 * self.size**0.5)

    def order(self, method: str) -> np.ndarray:
        """The columns in one of SuperLU's orders that keep the factors sparse.

        SciPy gives an order only with a factorisation, so this makes one that drops all entries.
        """
        kept = np.flatnonzero(~self.is_dense)
        if len(kept):
            matrix = (self.graph[kept][:, kept] + self.size * sparse.eye_array(len(kept))).tocsc()
            options = dict(SymmetricMode=method != "COLAMD")
            found = spilu(matrix, 1.0, 1, permc_spec=method, diag_pivot_thresh=0, options=options)
            kept = kept[inverted(found.perm_c)]
        return np.r_[kept, np.flatnonzero(self.is_dense)]
