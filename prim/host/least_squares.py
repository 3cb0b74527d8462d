"""The pseudo-inverse of a sparse matrix of full rank."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from prim.host.matrix import Matrix

Factorize = Callable[[sparse.sparray, bool], Matrix]  # (a matrix, whether positive definite)

_FILL = 100  # how many times more terms than A has entries the normal equations may add up
_ROUNDS = 4


def pseudo_inverse(a: sparse.csr_array, b: np.ndarray, factorize: Factorize) -> np.ndarray:
    """Times each column of b. For a tall A, either way round is a part of one saddle point system:

    r + A x = f, Aᵀ r = g.
    """
    is_tall = a.shape[0] > a.shape[1]
    a = a if is_tall else a.T.tocsr()
    scales = 1 / abs(a).max(0).toarray().reshape(-1, 1)
    a, zeros = (a * scales.T).tocsr(), np.zeros((a.shape[1] if is_tall else a.shape[0], b.shape[1]))
    f, g = (b, zeros) if is_tall else (zeros, scales * b)
    r, x = _by_normal_equations(a, f, g, factorize) or _by_lu(a, f, g, factorize)
    return scales * x if is_tall else r


def _by_normal_equations(
    a: sparse.csr_array, f: np.ndarray, g: np.ndarray, factorize: Factorize
) -> tuple[np.ndarray, np.ndarray] | None:
    """They square the condition number, so the result counts only if refinement settles it."""
    if (np.diff(a.indptr).astype(float) ** 2).sum() > _FILL * a.nnz:
        return None
    normal, x, r = factorize(a.T @ a, True), np.zeros(g.shape), f
    for _ in range(_ROUNDS):
        step = normal.solve(a.T @ r - g, False)
        x, r = x + step, r - a @ step
        if (abs(step).max(0) <= 1e-11 * abs(x).max(0)).all():
            return r, x
    return None


def _by_lu(
    a: sparse.csr_array, f: np.ndarray, g: np.ndarray, factorize: Factorize
) -> tuple[np.ndarray, np.ndarray]:
    """With a small weight on r, the pivots come from A, and nothing is squared."""
    weight = 2.0**-26
    whole = sparse.block_array([[weight * sparse.eye_array(len(f)), a], [a.T, None]])
    matrix, b = factorize(whole, False), np.vstack([f, g / weight])
    found = matrix.solve(b, False)
    found += matrix.solve(b - whole @ found, False)
    return weight * found[: len(f)], found[len(f) :]
