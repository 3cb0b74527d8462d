"""The inverse on a matrix's pattern, from its triangular factors, by dense blocks.

A *panel* is a run of columns J of the factors, with the rows R that they reach below. If Z is the
inverse of L Uᵀ, G = -L[R, J] / L[J, J] and H is the same of U, then Takahashi's equations are

    Z[R, J] = Z[R, R] G      Z[J, R] = Hᵀ Z[R, R]      Z[J, J] = (L[J, J] U[J, J]ᵀ)⁻¹ + Hᵀ Z[R, J].

Z on J and R is the panel's *front*, and its parent's front holds Z[R, R].
"""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
from scipy import sparse
from scipy.linalg.blas import dgemm
from scipy.linalg.lapack import dtrtri
from scipy.sparse.csgraph import minimum_spanning_tree

from prim.host.pattern import Pattern, inverted

# Columns of a panel. Narrow ones cost more calls and copies, and wide ones multiply more zeros.
_NARROWEST, _OF_A_BAND, _WIDEST = 28, 40, 96

Blocks = Callable[[int], np.ndarray]  # a factor on the rows J and R and the columns J of a panel


def _elimination_tree(low: np.ndarray, high: np.ndarray, size: int) -> np.ndarray:
    """Each column's parent, or `size`. A spanning forest of the earliest edges has the same."""
    forest = minimum_spanning_tree(sparse.csr_array((high, (low, high)), (size, size))).tocoo()
    low, high = np.sort([forest.row, forest.col], 0)[:, np.argsort(forest.data)].tolist()
    parents, roots = [size] * size, list(range(size))
    for k, parent in zip(low, high):
        while roots[k] != k:
            roots[k] = k = roots[roots[k]]
        parents[k] = roots[k] = parent
    return np.array(parents)


def _postorder(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's place, with the largest subtree last among siblings, and its subtree's size."""
    sizes = [1] * (len(parents) + 1)
    for k, parent in enumerate(parents.tolist()):
        sizes[parent] += sizes[k]
    places, free = [0] * len(parents), [0] * len(parents) + [len(parents)]
    for k in np.argsort(sizes[:-1])[::-1].tolist():
        places[k] = free[k] = free[parents[k]] - 1
        free[parents[k]] -= sizes[k]
    return np.array(places), np.array(sizes[:-1])


def _starts(parents: list[int], sizes: list[int]) -> list[int]:
    """Down from the root, a panel takes its columns' children, and others of its own parent."""
    ends, panel_of = [len(parents)], [0] * len(parents) + [-1]
    for k in range(len(parents))[::-1]:
        own, above = len(ends) - 1, panel_of[parents[ends[-1] - 1]]
        width = min(max(_NARROWEST, sizes[k] ** 0.5), _WIDEST)  # a large subtree has a tall front
        fits = ends[-1] - 1 - k + (sizes[k] if sizes[k] <= width else 1) <= width
        if not fits or panel_of[parents[k]] not in (own, above):
            ends.append(k + 1)
        panel_of[k] = len(ends) - 1
    return [0, *ends[::-1]]


class Panels:
    """Of the factors of any matrix on a pattern, if its columns are eliminated in a given order.

    Attributes:
        places: each column's, in an order that has the same factors. By default it follows the
            elimination tree, but those of a band stay `in_order`.
        starts: each panel's first place, and then the end.
        rows: each panel's places J and R.
    """

    def __init__(self, pattern: Pattern, order: np.ndarray, in_order: bool = False) -> None:
        self._pattern, self.places, size = pattern, inverted(order), pattern.size
        self.starts = [*range(0, size, _OF_A_BAND), size]
        if not in_order:
            places, sizes = _postorder(parents := _elimination_tree(*self._edges(), size))
            self.places, old = places[self.places], inverted(places)
            self.starts = _starts(np.r_[places, size][parents[old]].tolist(), sizes[old].tolist())
        count = len(self.starts) - 1
        self._panel_of = np.repeat(np.arange(count), np.diff(self.starts))
        low, high = self._edges()
        own = sparse.csr_array((high, (self._panel_of[low], high)), (count, size))
        self.rows, self._children = list[np.ndarray](), [list[int]() for _ in range(count + 1)]
        for k, (start, end) in enumerate(zip(self.starts, self.starts[1:])):
            parts = [np.arange(start, end), own.indices[own.indptr[k] : own.indptr[k + 1]]]
            rows = np.unique(np.concatenate(parts + [*map(self._below, self._children[k])]))
            self.rows.append(rows)
            below = self._below(k)
            self._children[self._panel_of[below[0]] if len(below) else count].append(k)
        self._widths, self._heights = np.diff(self.starts), np.array([*map(len, self.rows)])
        self._offsets = np.r_[0, np.cumsum(self._widths * self._heights)]

    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the higher place of each entry below the diagonal."""
        pattern, off = self._pattern, slice(self._pattern.size, self._pattern.half)
        rows, columns = self.places[pattern.rows[off]], self.places[pattern.columns[off]]
        return np.minimum(rows, columns), np.maximum(rows, columns)

    def _below(self, k: int) -> np.ndarray:
        return self.rows[k][self.starts[k + 1] - self.starts[k] :]

    @property
    def flops(self) -> float:
        """About those of a Cholesky factorisation."""
        return float(self._widths @ (self._heights - self._widths / 2) ** 2)

    def _row_in(self, panels: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Where each place is among the rows of its panel, or -1."""
        keys = np.concatenate([k * self._pattern.size + rows for k, rows in enumerate(self.rows)])
        wanted, firsts = panels * self._pattern.size + places, np.r_[0, np.cumsum(self._heights)]
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        return np.where(keys[found] == wanted, found - firsts[panels], -1)

    def slots(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """For `blocks`, of entries of a lower factor. Any that no panel holds must be 0."""
        rows, columns = self.places[rows], self.places[columns]
        at, k = self._row_in(self._panel_of[columns], rows), self._panel_of[columns]
        slots = self._offsets[k] + at * self._widths[k] + columns - np.take(self.starts, k)
        return np.where((at >= 0) & (rows >= columns), slots, -1)

    def blocks(self, slots: np.ndarray, data: np.ndarray) -> Blocks:
        flat = np.zeros(self._offsets[-1] + 1)
        flat[slots] = data
        return lambda k: flat[self._offsets[k] : self._offsets[k + 1]].reshape(-1, self._widths[k])

    @cached_property
    def _wanted(self) -> tuple[list[np.ndarray], np.ndarray]:
        """The pattern's entries in each flat Z[:, J] and then Z[J, :]ᵀ, and where each value is
        among all of those."""
        rows, columns = self.places[self._pattern.rows], self.places[self._pattern.columns]
        k = self._panel_of[low := np.minimum(rows, columns)]
        down = self._row_in(k, np.maximum(rows, columns)) + self._heights[k] * (rows < columns)
        flat = down * self._widths[k] + low - np.take(self.starts, k)
        order = np.argsort(k, kind="stable")
        return np.split(flat[order], np.cumsum(np.bincount(k))[:-1]), inverted(order)

    @cached_property
    def _in_parent(self) -> dict[int, np.ndarray | slice]:
        """Each panel's rows R among its parent's rows."""
        found: dict[int, np.ndarray | slice] = dict.fromkeys(self._children[-1], slice(0))
        for rows, children in zip(self.rows, self._children):
            for k in children:
                at = np.searchsorted(rows, self._below(k))
                found[k] = slice(at[0], at[-1] + 1) if at[-1] - at[0] < len(at) else at
        return found

    def inverse(self, lower: Blocks, upper: Blocks | None = None) -> np.ndarray:
        """The values of the inverse of L Uᵀ on the pattern. By default U is L."""
        found, order = list(self._wanted[0]), self._wanted[1]
        # The largest subtree goes last, so that few fronts wait for a child at once.
        pending = [(k, np.zeros((0, 0))) for k in self._children[-1]]
        while pending:
            k, front = pending.pop()
            at, s, children = self._in_parent[k], self._widths[k], self._children[k]
            left = _divided(lower(k))
            times: Callable[[np.ndarray, np.ndarray], np.ndarray] = _product
            right = _divided(upper(k)) if upper else left
            if isinstance(at, slice):
                known = front[at, at]
            elif children or 2 * len(at) <= len(front):
                known = front.take(at, 0).take(at, 1)
            else:  # to multiply some zeros is quicker than to copy Z[R, R]
                known, times = front, partial(_product_on, at)
            down = across = _columns(left, right, times(known, left[s:]))
            if upper:
                across = _columns(right, left, times(known.T, right[s:]))
            found[k] = (np.vstack([down, across]) if upper else down).take(found[k], mode="wrap")
            if children:
                front = np.empty((len(left),) * 2)
                front[:, :s], front[:s, s:], front[s:, s:] = down, across[s:].T, known
                pending += [(child, front) for child in children[::-1]]
        return np.concatenate(found)[order]


def _divided(block: np.ndarray) -> np.ndarray:
    """The inverse of a panel's triangle, and G below it."""
    inverse = dtrtri(block[: block.shape[1]].T)[0].T
    found = _product(block, inverse, -1)
    found[: len(inverse)] = inverse
    return found


def _columns(left: np.ndarray, right: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Z[:, J], from Z[R, J]."""
    found = np.concatenate([left[: left.shape[1]], below])
    found[: left.shape[1]] = _product(right.T, found)
    return found


def _product_on(at: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a[at][:, at] @ b`."""
    spread = np.zeros((len(a), b.shape[1]))
    spread[at] = b
    return _product(a, spread)[at]


def _product(a: np.ndarray, b: np.ndarray, factor: float = 1) -> np.ndarray:
    """By SciPy's BLAS. NumPy has another, whose threads would wait on this one's."""
    is_turned = a.flags.f_contiguous
    return dgemm(factor, b.T, a if is_turned else a.T, trans_b=is_turned).T
