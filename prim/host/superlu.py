"""SuperLU's factorisation, from SciPy."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from prim.host.panels import Panels
from prim.host.pattern import Pattern, inverted

# SciPy frees a factorisation only on the thread that made it, and XLA calls from many.
_owner = ThreadPoolExecutor(1, "prim-superlu")


class SuperLU:
    """With the columns in one order, which `method` names, and only the values that are `stored`.

    A pivot stays on the diagonal if it is at least `threshold` of the largest in its column.
    """

    def __init__(self, pattern: Pattern, stored: np.ndarray, method: str, threshold: float) -> None:
        self.pattern, self._threshold = pattern, threshold
        self.order = _owner.submit(pattern.order, method).result()
        self.places = inverted(self.order)
        at = self.places[pattern.rows[stored]], self.places[pattern.columns[stored]]
        self._slots = sparse.csc_array((stored, at), (pattern.size,) * 2)
        self._pivoted: tuple[bytes, Pattern, Panels] | None = None

    @cached_property
    def seconds(self) -> float:
        return 1e-6 * self.pattern.size + 2e-10 * Panels(self.pattern, self.order).flops

    def factorize(self, values: np.ndarray) -> "LUFactors | None":
        scales = np.ones(self.pattern.size)
        if self._threshold:  # so that no row wins a pivot by its units
            scales = np.ldexp(1.0, -np.frexp(self.pattern.row_maxima(values))[1].clip(-1000, 1000))
        slots = self._slots
        data = values[slots.data] * scales[self.order][slots.indices]
        matrix, held = sparse.csc_array((data, slots.indices, slots.indptr), slots.shape), list()
        options = dict(relax=4, panel_size=6, options=dict(SymmetricMode=True))
        run = lambda: held.append(linalg.splu(matrix, "NATURAL", self._threshold, **options))
        try:
            _owner.submit(run).result()
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            return None
        factors = LUFactors(self, held, scales)
        return factors if self._threshold or np.array_equal(*factors.places) else None

    def pivoted(self, rows: np.ndarray, columns: np.ndarray) -> tuple[Pattern, Panels]:
        """The pattern with its rows and its columns moved to these places. They seldom change."""
        found, key = self._pivoted, rows.tobytes() + columns.tobytes()
        if found is None or found[0] != key:
            old = self.pattern
            new = Pattern(rows[old.rows], columns[old.columns], old.size)
            found = self._pivoted = key, new, Panels(new, np.arange(old.size))
        return found[1:]


class LUFactors:
    """Of the matrix with its rows scaled. `places` are each row's and each column's in L U."""

    def __init__(self, of: SuperLU, held: list[linalg.SuperLU], scales: np.ndarray) -> None:
        self._of, self._held, self._scales = of, held, scales[:, None]
        weakref.finalize(self, _owner.submit, held.clear).atexit = False
        self.places = held[0].perm_r[of.places], held[0].perm_c[of.places]
        self.pivots = (held[0].U.diagonal() / scales[inverted(self.places[0])])[self.places[1]]
        self.nbytes = 24 * held[0].nnz

    def least_pivot(self) -> float:
        """As a share of the largest entry in its column of U."""
        upper = self._held[0].U
        return (
            abs(upper.diagonal()) / np.maximum.reduceat(abs(upper.data), upper.indptr[:-1])
        ).min()

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        b = (b if transpose else b * self._scales).take(self._of.order, 0)
        x = self._held[0].solve(b, "T" if transpose else "N").take(self._of.places, 0)
        return x * self._scales if transpose else x

    def root(self) -> sparse.sparray:
        lower, order = self._held[0].L.tocoo(), inverted(self.places[1])
        rows, columns = order[[*lower.coords]]
        return sparse.coo_array((lower.data * abs(self.pivots)[columns] ** 0.5, (rows, columns)))

    def inverse(self) -> np.ndarray:
        moved, panels = self._of.pivoted(*self.places)
        lower, upper = self._held[0].L.tocoo(), self._held[0].U.T.tocoo()
        found = panels.inverse(
            *(panels.blocks(panels.slots(*x.coords), x.data) for x in (lower, upper))
        )
        pattern = self._of.pattern
        return pattern.transposed(
            moved.data(moved.transposed(found)) * self._scales[pattern.rows, 0]
        )
