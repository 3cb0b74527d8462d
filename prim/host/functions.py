"""The functions that ops call on the host, each of a matrix's `data` and `indices`.

They are pure. Recent patterns and factors are kept, and are found again by their whole contents.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from prim.host.least_squares import pseudo_inverse
from prim.host.matrix import Analysis, Matrix
from prim.host.pattern import Pattern

Kept = TypeVar("Kept", Analysis, Matrix)

_FEWEST, _MOST, _BYTES = 2, 64, 2**28  # what each of the two stores holds


class _Entry(NamedTuple, Generic[Kept]):
    key: Hashable
    bits: np.ndarray
    value: Kept


class _Recent(Generic[Kept]):
    def __init__(self) -> None:
        self.entries: list[_Entry[Kept]] = []
        self._lock = threading.Lock()

    def get(self, key: Hashable, array: np.ndarray, make: Callable[[], Kept]) -> Kept:
        bits = np.ascontiguousarray(array).reshape(-1).view(np.uint32)
        key = key, array.dtype, int(bits.sum(dtype=np.uint32))
        with self._lock:
            entries = self.entries
            same = (
                i for i, e in enumerate(entries) if e.key == key and np.array_equal(e.bits, bits)
            )
            if (place := next(same, None)) is not None:
                entries.insert(0, entries.pop(place))
            else:
                sizes = np.cumsum([entry.value.nbytes for entry in entries[: _MOST - 1]])
                del entries[max(_FEWEST - 1, int((sizes <= _BYTES).sum())) :]
                entries.insert(0, _Entry(key, bits.copy(), make()))
            return entries[0].value


_analyses, _matrices = _Recent[Analysis](), _Recent[Matrix]()


def _analysis(indices: np.ndarray, size: int) -> Analysis:
    return _analyses.get(
        size, indices, lambda: Analysis(Pattern(indices[:, 0], indices[:, 1], size))
    )


def _matrix(data: np.ndarray, indices: np.ndarray, size: int, positive_definite: bool) -> Matrix:
    analysis = _analysis(indices, size)
    make = lambda: Matrix(analysis, data, positive_definite, float(np.finfo(data.dtype).eps))
    return _matrices.get((analysis, positive_definite), data, make)


def solve(
    data: np.ndarray, indices: np.ndarray, b: np.ndarray, positive_definite: bool, transpose: bool
) -> np.ndarray:
    return _matrix(data, indices, len(b), positive_definite).solve(b, transpose)


def logdet(data: np.ndarray, indices: np.ndarray, size: int, positive_definite: bool) -> float:
    return _matrix(data, indices, size, positive_definite).logdet() if size else 0.0


def inverse(
    data: np.ndarray,
    indices: np.ndarray,
    *directions: np.ndarray,
    size: int,
    positive_definite: bool,
    transposes: tuple[bool, ...],
) -> np.ndarray:
    """Or its derivative. `transposes` is for each direction, and then for the result."""
    matrix = _matrix(data, indices, size, positive_definite)
    pattern = matrix.pattern
    turned = lambda values, transpose: pattern.transposed(values) if transpose else values
    found = matrix.inverse_derivative([*map(turned, map(pattern.values, directions), transposes)])
    return pattern.data(turned(found, transposes[-1]))


def sample(
    data: np.ndarray, indices: np.ndarray, left: np.ndarray, right: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    matrix = _matrix(data, indices, len(noise), positive_definite=not left.size)
    return matrix.sample(left.astype(float), right.astype(float), noise.astype(float))


def least_squares(
    data: np.ndarray, indices: np.ndarray, b: np.ndarray, shape: tuple[int, int], transpose: bool
) -> np.ndarray:
    def factorize(square: sparse.sparray, positive_definite: bool) -> Matrix:
        entries = square.tocoo()
        return _matrix(
            entries.data, np.stack(entries.coords, 1), square.shape[0], positive_definite
        )

    is_inside = (indices < shape).all(1)
    a = sparse.csr_array((data[is_inside], tuple(indices[is_inside].T)), shape, float)
    return pseudo_inverse(a.T.tocsr() if transpose else a, b.astype(float), factorize)


def is_symmetric(data: np.ndarray, indices: np.ndarray, size: int) -> bool:
    return not size or _matrix(data, indices, size, True).is_symmetric


def is_first(indices: np.ndarray, size: int) -> np.ndarray:
    """Which entries repeat no earlier one."""
    return _analysis(indices, size).pattern.is_first
