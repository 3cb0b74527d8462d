"""A matrix with its factors: which library makes them, and what follows from them."""

import threading
from functools import cached_property
from importlib.util import find_spec

import numpy as np
from scipy import sparse

from prim.host.band import Band
from prim.host.factors import Cholesky, Factors
from prim.host.pattern import Pattern
from prim.host.superlu import SuperLU

_QUICK = 2e-7  # seconds a column. No sparse factorisation beats a band that takes less.
_THRESHOLD = 0.1  # of the largest entry in its column, for a pivot on the diagonal
_STEP = 2.0**-80  # its square is lost to rounding, whatever the condition number


class Analysis:
    """The orders and the symbolic factorisations of a pattern. Each is made when first needed."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.nbytes = pattern, 100 * len(pattern.slots)
        self._repeated: dict[int, Analysis] = {}

    @cached_property
    def cholesky(self) -> Cholesky:
        band: Cholesky = Band(self.pattern)
        if band.seconds < _QUICK * self.pattern.size:
            return band
        if find_spec("cvxopt"):
            from prim.host.cholmod import Cholmod

            if (general := Cholmod(self.pattern)).seconds < np.inf:
                return general if general.seconds < band.seconds else band
        return self.unpivoted if self.unpivoted.seconds < band.seconds else band

    @cached_property
    def unpivoted(self) -> SuperLU:
        """L D Lᵀ."""
        return SuperLU(self.pattern, np.arange(len(self.pattern.rows)), "MMD_AT_PLUS_A", 0)

    @cached_property
    def _stored(self) -> np.ndarray:
        """With the whole diagonal, so that SuperLU always has a pivot to look at."""
        slots = np.union1d(self.pattern.slots, np.arange(self.pattern.size))
        return slots[slots < len(self.pattern.rows)]

    @cached_property
    def near_the_diagonal(self) -> SuperLU:
        return SuperLU(self.pattern, self._stored, "MMD_AT_PLUS_A", _THRESHOLD)

    @cached_property
    def anywhere(self) -> SuperLU:
        """In an order that bounds the factors whichever rows the pivots are in."""
        return SuperLU(self.pattern, self._stored, "COLAMD", _THRESHOLD)

    def repeated(self, copies: int) -> "Analysis":
        """With a square block of entries in the place of each value."""
        if copies not in self._repeated:
            old, (down, across) = self.pattern, np.indices((copies, copies)).reshape(2, -1)
            rows, columns = copies * old.rows[:, None], copies * old.columns[:, None]
            new = Pattern((rows + down).ravel(), (columns + across).ravel(), copies * old.size)
            self._repeated[copies] = Analysis(new)
        return self._repeated[copies]


class Matrix:
    """Each result is NaN if it is singular, or is not positive definite as claimed.

    `precision` is the machine epsilon of the numbers that it came in.
    """

    def __init__(
        self, analysis: Analysis, data: np.ndarray, positive_definite: bool, precision: float
    ) -> None:
        self._analysis, self.pattern, self._precision = analysis, analysis.pattern, precision
        self._values, self._positive_definite = self.pattern.values(data), positive_definite
        self._lock, self._found = threading.Lock(), list[Factors | None]()
        self._inverse: np.ndarray | None = None
        self._is_cholesky, self.nbytes = False, 4 * self._values.nbytes

    @property
    def is_symmetric(self) -> bool:
        """To half of its digits."""
        return self.pattern.is_symmetric(self._values, self._precision**0.5)

    @property
    def factors(self) -> Factors | None:
        with self._lock:  # XLA may ask for a solve and a determinant at once
            if not self._found:
                self._found.append(factors := self._factorized())
                self.nbytes += factors.nbytes if factors else 0
        return self._found[0]

    def _factorized(self) -> Factors | None:
        analysis, pattern, values = self._analysis, self.pattern, self._values
        if not np.isfinite(values).all():
            return None
        diagonal = values[: pattern.size]
        tolerance = self._precision**0.5 if self._positive_definite else 8 * self._precision
        if (diagonal > 0).all() and pattern.is_symmetric(values, tolerance):
            factors = analysis.cholesky.factorize(values)
            least = (factors.pivots / diagonal).min() if factors else 0
            if factors and least > 0 and not self._is_singular(factors, least, np.sqrt(diagonal)):
                self._is_cholesky = True
                return factors
        if self._positive_definite:
            return None
        units = pattern.row_maxima(values)
        is_weak = abs(diagonal) < _THRESHOLD / 10 * units
        method = analysis.anywhere if is_weak.mean() > 0.02 else analysis.near_the_diagonal
        found = method.factorize(values)
        return None if not found or self._is_singular(found, found.least_pivot(), units) else found

    def _is_singular(self, factors: Factors, least_pivot: float, units: np.ndarray) -> bool:
        """Whether a small pivot is what rounding has left of a 0.

        Inverse iteration gives the x that the matrix shrinks most. Its product must be more than
        the rounding errors in it. `units` are those of the rows.
        """
        if least_pivot > 1e-7:
            return False
        sizes = sparse.coo_array((abs(self._values), (self.pattern.rows, self.pattern.columns)))
        units, noise = units[:, None], np.random.default_rng(0).normal(size=(len(units), 1))
        y = units * factors.solve(noise * (sizes.T @ (1 / units)), True)
        x = factors.solve(units * y / np.linalg.norm(y), False)
        return not 4 * np.finfo(float).eps * np.linalg.norm(sizes @ abs(x) / units) < 1

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        factors, columns = self.factors, b.reshape(len(b), -1)
        return factors.solve(columns, transpose).reshape(b.shape) if factors else b * np.nan

    def logdet(self) -> float:
        return np.log(abs(factors.pivots)).sum() if (factors := self.factors) else np.nan

    def inverse(self) -> np.ndarray:
        if self._inverse is None:
            self._inverse = (
                factors.inverse() if (factors := self.factors) else self._values * np.nan
            )
        return self._inverse

    def inverse_derivative(self, directions: list[np.ndarray]) -> np.ndarray:
        """The derivative of the inverse along each of some matrices in turn.

        Along B, it is 1 / ε times a corner of the inverse of [[A, εB], [εBᵀ, A]], and each further
        direction doubles that again. As in a complex step, nothing is subtracted.
        """
        if not directions or not self.factors:
            return self.inverse()
        pattern, values, copies = self.pattern, self._values, np.arange(2 ** len(directions))
        units = pattern.row_maxima(values)[pattern.rows]
        units *= pattern.row_maxima(pattern.transposed(values / units))[pattern.columns]
        blocks, sizes = np.zeros((len(values), len(copies), len(copies))), []
        blocks[:, copies, copies] = values[:, None]
        for bit, direction in enumerate(directions):
            sizes.append(abs(direction / units).max())
            small, low = (direction / sizes[-1] * _STEP)[:, None], copies[~copies >> bit & 1 > 0]
            blocks[:, low, low + 2**bit] = small
            if self._is_cholesky:
                blocks[:, low + 2**bit, low] = pattern.transposed(small)
        if not all(sizes):
            return np.zeros_like(values)
        analysis = self._analysis.repeated(len(copies))
        large = Matrix(analysis, blocks.ravel(), self._is_cholesky, self._precision)
        found = analysis.pattern.data(large.inverse()).reshape(blocks.shape)[:, 0, -1]
        for size in sizes:
            found = found / _STEP * size
        return found

    def sample(self, left: np.ndarray, right: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """From columns of N(0, 1), those of N(0, inverse of the matrix + left rightᵀ).

        With W = A⁻¹ C, Wᵀ A W is the diagonal of the pivots' signs. So the whole matrix becomes
        the identity but on a small subspace, and there its root is taken densely.
        """
        factors = self.factors
        if left.size and not self._is_cholesky:
            is_usable = factors and self.is_symmetric
            factors = self._analysis.unpivoted.factorize(self._values) if is_usable else None
        if not factors or len(negative := np.flatnonzero(factors.pivots < 0)) > left.shape[1]:
            return noise * np.nan
        root: sparse.sparray = factors.root()
        if left.size:
            left, right = (root.T @ factors.solve(x, False) for x in (left, right))
            axes = 1.0 * (np.arange(len(noise))[:, None] == negative)
            basis = np.linalg.qr(np.hstack([axes, left, right]))[0]
            axes, left, right = (basis.T @ x for x in (axes, left, right))
            small = np.eye(len(axes)) - 2 * axes @ axes.T + left @ right.T
            if not abs(small - small.T).max() <= self._precision**0.5 * abs(small).max():
                return noise * np.nan
            lengths, vectors = np.linalg.eigh(small)
            basis = basis @ vectors
            noise = noise + basis * (np.where(lengths > 0, lengths, np.nan) ** -0.5 - 1) @ (
                basis.T @ noise
            )
        return factors.solve(root @ noise, False)
