"""Seeded sparse matrices of the shapes that take each library's path."""

import numpy as np
from jax.experimental.sparse import BCOO
from scipy import sparse


def _line(n):
    return sparse.diags_array([-1.0, -1.0], offsets=[-1, 1], shape=(n, n))


def _random(n, rng):
    return sparse.random_array((n, n), density=min(1, 2.5 / n), rng=rng)


def _star(n, rng):
    return sparse.coo_array((np.ones(n), (np.full(n, n // 3), np.arange(n))), (n, n))


GRAPHS = {
    "diagonal": lambda n, rng: sparse.eye_array(n),
    "chain": lambda n, rng: _line(n),
    "narrow": lambda n, rng: _line(n) @ _line(n) @ _line(n),
    "lattice": lambda n, rng: sparse.kronsum(_line(-(-n // 13)), _line(min(n, 13))),
    "random": _random,
    "arrow": lambda n, rng: _line(n) + _star(n, rng),
    "blocks": lambda n, rng: sparse.kron(np.ones((3, 3)), sparse.eye_array(-(-n // 3))),
}


def draw(graph, n, kind, seed=0):
    """A "positive" one, a "general" one with a strong diagonal, or one that needs "pivots"."""
    rng = np.random.default_rng(seed)
    a = sparse.coo_array(GRAPHS[graph](n, rng))
    a = sparse.coo_array((rng.normal(size=a.nnz), a.coords), a.shape)
    a = a + a.T if kind == "positive" else a
    a = (a + sparse.diags_array(abs(a).sum(1) + rng.uniform(0.1, 1, a.shape[0]))).tocsr()
    return (a[rng.permutation(a.shape[0])] if kind == "pivots" else a).tocoo()


def untidy(a, seed=0):
    """As a BCOO in no order, with each entry in two parts, and with padding."""
    rng, indices = np.random.default_rng(seed), np.stack(a.coords, 1)
    part = rng.normal(size=a.nnz) * a.data
    data, indices = np.r_[part, a.data - part, 7.0], np.r_[indices, indices, [a.shape]]
    order = rng.permutation(len(data))
    return BCOO((data[order], indices[order].astype(np.int32)), shape=a.shape)
