"""What each library's factorisation offers."""

from typing import Protocol

import numpy as np
from scipy import sparse


class Factors(Protocol):
    """Of one matrix.

    Attributes:
        pivots: one for each column, in the matrix's own order. Their product is ± its determinant.
    """

    pivots: np.ndarray
    nbytes: int

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """For each column of b."""

    def inverse(self) -> np.ndarray:
        """Its values on the pattern."""

    def root(self) -> sparse.sparray:
        """If the pivots were taken in order: the C for which the matrix is C sign(pivots) Cᵀ."""


class Cholesky(Protocol):
    """The analysis of one pattern."""

    @property
    def seconds(self) -> float:
        """About those of a factorisation. Only their ratios matter."""

    def factorize(self, values: np.ndarray) -> Factors | None:
        """Of a symmetric matrix. None if the library finds no factors."""
