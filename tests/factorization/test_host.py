"""Each library's factors, against dense NumPy."""

import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from matrices import GRAPHS, draw
from scipy import sparse

import prim
from prim.host import functions
from prim.host.band import Band
from prim.host.matrix import Analysis, Matrix
from prim.host.pattern import Pattern


def cholmod(analysis):
    pytest.importorskip("cvxopt")
    from prim.host.cholmod import Cholmod

    return Cholmod(analysis.pattern)


LIBRARIES = {
    "band": lambda analysis: Band(analysis.pattern),
    "superlu": lambda analysis: analysis.unpivoted,
    "cholmod": cholmod,
}


def matrix_of(a, library=None, analysis=None):
    analysis = analysis or Analysis(Pattern(*a.coords, a.shape[0]))
    if library:
        analysis.cholesky = LIBRARIES[library](analysis)
    return Matrix(analysis, a.data, bool(library), np.finfo(float).eps), analysis


def assert_close(found, expected, tolerance=1e-11):
    np.testing.assert_allclose(found, expected, 0, tolerance * abs(expected).max())


def assert_agrees(matrix, a):
    rng, pattern, dense = np.random.default_rng(1), matrix.pattern, a.toarray()
    inverse, b, at = (
        np.linalg.inv(dense),
        rng.normal(size=(len(dense), 2)),
        (pattern.rows, pattern.columns),
    )
    assert_close(matrix.solve(b, False), inverse @ b)
    assert_close(matrix.solve(b, True), inverse.T @ b)
    np.testing.assert_allclose(matrix.logdet(), np.linalg.slogdet(dense)[1], 1e-12, 1e-12)
    assert_close(matrix.inverse(), inverse[at])
    direction = rng.normal(size=len(pattern.rows))
    change = sparse.coo_array((direction, at)).toarray()
    assert_close(matrix.inverse_derivative([direction]), -(inverse @ change @ inverse)[at])


@pytest.mark.parametrize("n", [1, 5, 49, 330])
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("library", LIBRARIES)
def test_cholesky(library, graph, n):
    a = draw(graph, max(n, 2 - (graph == "diagonal")), "positive")
    matrix, _ = matrix_of(a, library)
    assert_agrees(matrix, a)
    none = np.zeros((a.shape[0], 0))
    root = matrix.sample(none, none, np.eye(a.shape[0]))
    assert_close(root @ root.T, np.linalg.inv(a.toarray()))


@pytest.mark.parametrize("n", [2, 49, 330])
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("kind", ["general", "pivots"])
def test_lu(kind, graph, n):
    a = draw(graph, n, kind)
    assert_agrees(matrix_of(a)[0], a)


@pytest.mark.parametrize("library", LIBRARIES)
def test_factors_outlive_later_ones_and_failures(library):
    a = draw("lattice", 200, "positive")
    first, analysis = matrix_of(a, library)
    assert np.isfinite(first.logdet())
    indefinite = np.where(a.row == a.col, 1e-3 * a.data, a.data)
    for data, is_positive in (2 * a.data, True), (indefinite, False):
        assert np.isfinite(Matrix(analysis, data, True, 1e-16).logdet()) == is_positive
    assert_agrees(first, a)


@pytest.mark.parametrize("kind", ["positive", "general", "pivots"])
def test_units_change_no_digit(kind):
    a, rng = draw("lattice", 100, kind), np.random.default_rng(0)
    rows = 10 ** rng.uniform(-30, 30, a.shape[0])
    columns = rows if kind == "positive" else 10 ** rng.uniform(-3, 3, a.shape[0])
    scaled = sparse.coo_array((rows[a.row] * a.data * columns[a.col], a.coords))
    matrix, inverse = matrix_of(scaled)[0], np.linalg.inv(a.toarray())
    at = matrix.pattern.rows, matrix.pattern.columns
    units, change = columns[at[0]] * rows[at[1]], rng.normal(size=len(at[0]))
    assert_close(matrix.inverse() * units, inverse[at], 1e-9)
    found = matrix.inverse_derivative([change * rows[at[0]] * columns[at[1]]]) * units
    assert_close(found, -(inverse @ sparse.coo_array((change, at)).toarray() @ inverse)[at], 1e-9)


@pytest.mark.parametrize("library", [None, *LIBRARIES])
@pytest.mark.parametrize("graph", ["chain", "lattice", "arrow"])
def test_a_graph_laplacian_is_singular(graph, library):
    a = -abs(draw(graph, 2000, "positive"))
    a = (a - sparse.diags_array(a.sum(1))).tocoo()
    assert np.isnan(matrix_of(a, library)[0].logdet())


def test_the_store_tells_matrices_with_one_checksum_apart():
    indices = np.int32([[0, 0], [1, 1]])
    for data in [2.0, 4.0], [4.0, 2.0], [2.0, 4.0]:
        found = functions.solve(np.array(data), indices, np.ones(2), False, False)
        np.testing.assert_allclose(found, 1 / np.array(data))


@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
@pytest.mark.parametrize("trouble", [None, "a dense row", "nearly dependent"])
def test_least_squares(shape, trouble):
    rng, (m, n) = np.random.default_rng(0), (20 * max(shape), 20 * min(shape))
    a = (sparse.random_array((m, n), density=0.002, rng=rng) + sparse.eye_array(m, n)).toarray()
    if trouble == "a dense row":
        a[-3:] = rng.normal(size=(3, n))
    if trouble == "nearly dependent":
        a[:, 0] = a[:, 1] + 1e-9 * a[:, 0]
    a = sparse.coo_array(a if shape[0] > shape[1] else a.T)
    b = a @ rng.normal(size=(a.shape[1], 1)) + (not trouble) * rng.normal(size=(a.shape[0], 1))
    found = functions.least_squares(a.data, np.stack(a.coords, 1), b, a.shape, False)
    expected = np.linalg.lstsq(a.toarray(), b, 1e-14)[0]
    assert_close(found, expected, 1e-5 if trouble == "nearly dependent" else 1e-11)


@pytest.mark.parametrize("kind", ["positive", "general"])
def test_threads_factorise_at_once(kind, x64):
    a = draw("random", 600, kind)
    indices, expected = np.stack(a.coords, 1), np.linalg.slogdet(a.toarray())[1]
    f = jax.jit(jax.value_and_grad(lambda s: prim.sparse_logdet(s * a.data, indices, 600)))
    scales = np.tile(np.linspace(1, 2, 20), 3)
    with ThreadPoolExecutor(6) as pool:
        values, slopes = np.transpose(list(pool.map(f, scales)))
    np.testing.assert_allclose(values, expected + 600 * np.log(scales), 1e-12)
    np.testing.assert_allclose(slopes, 600 / scales, 1e-11)


def test_factors_are_freed_whichever_thread_drops_them():
    """Each takes about 0.3 MiB, and its thread ends before it is dropped."""
    a = draw("lattice", 700, "general")
    indices = np.stack(a.coords, 1)

    def resident(scales):
        for scale in scales:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(functions.logdet, scale * a.data, indices, a.shape[0], False).result()
        gc.collect()
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * resource.getpagesize()

    before = resident(np.linspace(1, 2, 150))
    assert resident(np.linspace(3, 4, 400)) - before < 20 * 2**20
