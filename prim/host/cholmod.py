"""CHOLMOD's supernodal Cholesky factorisation, from CVXOPT, which the `cholmod` extra installs."""

import ctypes
import os
import threading
from functools import cached_property

import numpy as np
from scipy import sparse

from prim.host.panels import Panels
from prim.host.pattern import Pattern, inverted

# CVXOPT's OpenBLAS is old. It takes a newer x86 processor for one of 2004, and runs at half speed.
_features = np.show_config("dicts").get("SIMD Extensions", {})
_has_avx2 = {"AVX2", "X86_V3"} & {*_features.get("baseline", ()), *_features.get("found", ())}
if _is_ours := _has_avx2 and "OPENBLAS_CORETYPE" not in os.environ:
    os.environ["OPENBLAS_CORETYPE"] = "Haswell"
try:
    from cvxopt import cholmod, matrix, spmatrix
finally:
    if _is_ours:
        del os.environ["OPENBLAS_CORETYPE"]

_SIZES = {"n", "minor", "nzmax", "nsuper", "ssize", "xsize", "maxcsize", "maxesize"}
_FIELDS = """n minor Perm ColCount IPerm nzmax p i x z nz next prev nsuper ssize xsize maxcsize
maxesize super pi px s"""


class _Factor(ctypes.Structure):
    """The start of `cholmod_factor`, as in CHOLMOD's user guide.

    CVXOPT's own way to read a factor destroys its analysis, and takes longer than making it.
    """

    _fields_ = [(f, ctypes.c_size_t if f in _SIZES else ctypes.c_void_p) for f in _FIELDS.split()]

    @staticmethod
    def inside(capsule: object) -> "_Factor":
        name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
        pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        own = name(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
        return _Factor.from_address(
            pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, own)
        )

    def integers(self, field: str, count: int) -> np.ndarray:
        return np.array((ctypes.c_ssize_t * count).from_address(getattr(self, field)))

    def numbers(self) -> np.ndarray:
        return np.frombuffer((ctypes.c_double * self.xsize).from_address(self.x))


class Cholmod:
    """One factor holds the analysis, and each matrix's numbers are copied out of it and back."""

    def __init__(self, pattern: Pattern) -> None:
        size, half = pattern.size, slice(pattern.half)
        at = pattern.rows[half], pattern.columns[half]
        self._slots = np.lexsort(at)
        rows, columns = (matrix(index[self._slots]) for index in at)
        self._matrix = spmatrix(1.0, rows, columns, (size, size))
        self._capsule = cholmod.symbolic(self._matrix)
        self._factor = factor = _Factor.inside(self._capsule)
        self._lock, self._loaded = threading.Lock(), np.zeros(0)
        if factor.n != size or not factor.nsuper:  # CVXOPT's options ask for no supernodes
            self.seconds = np.inf
            return
        self._pattern, self.order = pattern, factor.integers("Perm", size)
        self._starts, self._firsts, offsets = (
            factor.integers(field, factor.nsuper + 1) for field in ("super", "pi", "px")
        )
        widths, heights = np.diff(self._starts), np.diff(self._firsts)
        self._of = np.repeat(np.arange(factor.nsuper), widths)  # each column's supernode
        self._within = np.arange(size) - self._starts[self._of]
        self.diagonal = offsets[self._of] + self._within * (heights[self._of] + 1)
        flops = widths @ (heights - widths / 2) ** 2
        self.seconds = 1.5e-7 * size + 6e-9 * factor.xsize + 2.5e-11 * flops

    def entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of L: their places among the factor's numbers, and the matrix's rows and columns."""
        counts = np.diff(self._firsts)[self._of] - self._within
        columns = np.repeat(np.arange(len(counts)), counts)
        down = np.arange(len(columns)) - (np.cumsum(counts) - counts)[columns]
        rows = self._factor.integers("s", self._firsts[-1])
        rows = rows[(self._firsts[self._of] + self._within)[columns] + down]
        return self.diagonal[columns] + down, self.order[rows], self.order[columns]

    @cached_property
    def panels(self) -> tuple[Panels, np.ndarray]:
        """With the slot of each of the factor's numbers."""
        panels, slots = Panels(self._pattern, self.order), np.full(self._factor.xsize, -1)
        places, rows, columns = self.entries()
        slots[places] = panels.slots(rows, columns)
        return panels, slots

    def factorize(self, values: np.ndarray) -> "CholmodFactors | None":
        with self._lock:
            self._matrix.V, self._loaded = matrix(values[self._slots]), np.zeros(0)
            try:
                cholmod.numeric(self._matrix, self._capsule)
            except ArithmeticError:
                return None
            self._loaded = self._factor.numbers().copy()
            return CholmodFactors(self, self._loaded)

    def solve(self, numbers: np.ndarray, b: np.ndarray) -> np.ndarray:
        x = matrix(np.asarray(b, float))
        with self._lock:
            if self._loaded is not numbers:
                self._factor.numbers()[:] = self._loaded = numbers
                self._factor.minor = self._factor.n  # the column at which it failed
            cholmod.solve(self._capsule, x)
        return np.asarray(x)


class CholmodFactors:
    def __init__(self, of: Cholmod, numbers: np.ndarray) -> None:
        self._of, self._numbers, self.nbytes = of, numbers, numbers.nbytes
        self.pivots = (numbers[of.diagonal] ** 2)[inverted(of.order)]

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        return self._of.solve(self._numbers, b)

    def root(self) -> sparse.sparray:
        places, *at = self._of.entries()
        return sparse.coo_array((self._numbers[places], tuple(at)))

    def inverse(self) -> np.ndarray:
        panels, slots = self._of.panels
        return panels.inverse(panels.blocks(slots, self._numbers))
