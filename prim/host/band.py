"""LAPACK's Cholesky factorisation of a band."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg.lapack import dpbtrf, dpbtrs, dpttrf, dpttrs, dtbtrs
from scipy.sparse.csgraph import reverse_cuthill_mckee

from prim.host.panels import Panels
from prim.host.pattern import Pattern, inverted

_LARGEST = 2**29  # numbers
_NARROW = 7  # diagonals, up to which the inverse is quicker entry by entry than by panels


class Band:
    """In the matrix's own order, or in reverse Cuthill–McKee's if that is narrower."""

    def __init__(self, pattern: Pattern) -> None:
        rows, columns = pattern.rows[: pattern.half], pattern.columns[: pattern.half]
        orders = [np.arange(pattern.size)]
        if not pattern.is_dense.any():
            orders.append(reverse_cuthill_mckee(pattern.graph, symmetric_mode=True).astype(int))
        width = lambda places: 1 + int(abs(places[rows] - places[columns]).max())
        self.places = min(map(inverted, orders), key=width)
        self.pattern, self.order, self.width = pattern, inverted(self.places), width(self.places)
        rows, columns = self.places[rows], self.places[columns]
        self.slots = np.minimum(rows, columns) * self.width + abs(rows - columns)
        numbers = pattern.size * self.width
        self.seconds = numbers * (4e-9 + 2.5e-11 * self.width) if numbers <= _LARGEST else np.inf

    @cached_property
    def panels(self) -> Panels:
        return Panels(self.pattern, self.order, in_order=True)

    def factorize(self, values: np.ndarray) -> "BandFactors | None":
        columns = np.zeros((self.pattern.size, self.width))
        columns.ravel()[self.slots] = values[: self.pattern.half]
        if self.width == 2:
            pivots, ratios, failed = dpttrf(columns[:, 0], columns[:-1, 1])
            return None if failed else _Tridiagonal(self, pivots, ratios)
        lower, failed = dpbtrf(columns.T, lower=True, overwrite_ab=True)
        return None if failed else BandFactors(self, lower.T)


class BandFactors:
    """`columns[j, d]` is L[j + d, j]."""

    def __init__(self, band: Band, columns: np.ndarray) -> None:
        self._band, self._columns, self.nbytes = band, columns, columns.nbytes
        self.pivots = columns[:, 0][band.places] ** 2

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        x, _ = dpbtrs(self._columns.T, b.take(self._band.order, 0), lower=True, overwrite_b=True)
        return x.take(self._band.places, 0)

    def root(self) -> sparse.sparray:
        size, width = self._columns.shape
        lower = sparse.dia_array((self._columns.T, -np.arange(width)), (size, size)).tocoo()
        return sparse.coo_array((lower.data, tuple(self._band.order[[*lower.coords]])), lower.shape)

    def inverse(self) -> np.ndarray:
        band = self._band
        if band.width > _NARROW:
            return band.panels.inverse(self._block)
        half = self._by_entries()[band.slots]
        return np.concatenate([half, half[band.pattern.size :]])

    def _block(self, k: int) -> np.ndarray:
        """Rows that are read one number too short turn the band's columns into a dense block."""
        (start, end), rows = self._band.panels.starts[k : k + 2], self._band.panels.rows[k]
        width, count = self._band.width, end - start
        padded = np.zeros((count, width + count))
        padded[:, :width] = self._columns[start:end]
        dense = padded.ravel()[:-count].reshape(count, -1)
        is_whole = rows[-1] - start < len(rows)
        return (dense[:, : len(rows)] if is_whole else dense.take(rows - start, 1)).T

    def _by_entries(self) -> np.ndarray:
        """Takahashi's equations for the band of the inverse are a triangular band themselves."""
        (size, width), diagonal = self._columns.shape, self._columns[:, 0]
        d, k = np.ogrid[:width, 1:width]
        offsets = np.minimum(d, k) * width + abs(d - k) - d  # from Z[j + d, j] to Z[j + d, j + k]
        system, right = np.zeros((size, width, offsets.max(initial=0) + 1)), np.zeros((size, width))
        system[:, d, offsets] = (self._columns[:, 1:] / diagonal[:, None])[:, None]
        right[:, 0] = diagonal**-2
        return dtbtrs(system.reshape(right.size, -1).T, right.ravel(), "L", "T", "U", True)[0]


class _Tridiagonal(BandFactors):
    """LAPACK's own loops for L D Lᵀ are faster than a call of BLAS for each column."""

    def __init__(self, band: Band, pivots: np.ndarray, ratios: np.ndarray) -> None:
        roots, self._parts = np.sqrt(pivots), (pivots, ratios)
        super().__init__(band, np.stack([roots, roots * np.append(ratios, 0)], 1))

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        x, _ = dpttrs(*self._parts, b.take(self._band.order, 0), overwrite_b=True)
        return x.take(self._band.places, 0)
