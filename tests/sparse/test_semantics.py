"""Code that is not what it seems: solves, loops that are no `vmap`, and narrow dtypes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from uncompiled import uncompiled

import prim
from prim.sparse.assembly.indexing import masked
from prim.sparse.blocks import Input, seed

pytestmark = pytest.mark.usefixtures("x64")

X = np.array([0.3, 0.7, 0.9, 0.4])
BLOCKS = np.kron(np.eye(2), [[3.0, -1.0], [-1.0, 3.0]])


def dense(operator, f, x=X):
    return uncompiled(lambda x: operator(f, sparse=True)(x).todense())(x)


@pytest.mark.parametrize("solver", ["cg", "bicgstab", "gmres"])
def test_an_iterative_solve_follows_its_matrix(solver):
    solve = getattr(jax.scipy.sparse.linalg, solver)
    found = prim.jacobian(lambda b: solve(lambda v: BLOCKS @ v, b, tol=1e-13)[0], sparse=True)(X)
    assert found.nse == 8
    np.testing.assert_allclose(found.todense(), np.linalg.inv(BLOCKS), atol=1e-12)


def test_a_tangent_that_passes_through_integers():
    as_bits = lambda t: lax.bitcast_convert_type(lax.bitcast_convert_type(t, int)[::-1], float)
    f = jax.custom_vjp(lambda x: x[::-1])
    f.defvjp(lambda x: (f(x), None), lambda _, t: (as_bits(t),))
    np.testing.assert_array_equal(dense(prim.jacobian, f), np.eye(4)[::-1])


@pytest.mark.parametrize("counts", [np.ones(3, bool), np.uint8([200] * 3), np.float16([3e4] * 3)])
def test_a_total_of_narrow_numbers(counts):
    f = lambda w: lax.scan(lambda total, n: (total + (w**2).sum() * n, None), 0.0, counts)[0]
    np.testing.assert_allclose(dense(prim.hessian, f), 6 * float(counts[0]) * np.eye(4))


def test_a_total_with_the_counter():
    f = lambda x: lax.fori_loop(0, 4, lambda i, total: total + x[i] ** 2 + 2 * i, 0.0)
    np.testing.assert_allclose(dense(prim.hessian, f), 2 * np.eye(4))


def test_a_batch_of_boolean_labels():
    labels = np.array([True, True, False, True])
    f = lambda w: prim.batch_mean(lambda label: (w * label).sum(), labels, tile=2)
    np.testing.assert_allclose(dense(prim.jacobian, f), [0.75] * 4)


def test_a_branch_that_guards_a_loop():
    double = lambda r: lax.while_loop(lambda v: v < 1, lambda v: 2 * v, r)
    f = lambda x: lax.map(lambda r: lax.cond(r > 0, double, jnp.square, r), x)
    np.testing.assert_allclose(dense(prim.jacobian, f, np.array([0.3, -1])), np.diag([4, -2]))


@pytest.mark.parametrize("generator", ["rbg", "threefry2x32"])
def test_random_bits_are_those_of_each_step_and_of_the_whole_batch(generator):
    keys, draw = jax.random.split(jax.random.key(0, impl=generator), 4), jax.random.normal
    f = lambda x: lax.map(lambda row: row[0] * draw(row[1]), (x, keys))
    np.testing.assert_allclose(dense(prim.jacobian, f), np.diag([draw(key) for key in keys]))
    np.testing.assert_allclose(prim.batch_mean(draw, keys, tile=2), jax.vmap(draw)(keys).mean())


def test_the_platforms_branch():
    own = {jax.default_backend().replace("gpu", "cuda"): lambda x: x**3}
    f = lambda x: lax.platform_dependent(x, **own, default=jnp.square).sum()
    np.testing.assert_allclose(prim.hessian(f, sparse=True)(X).todense(), np.diag(6 * X))


def test_a_lookup_table():
    grid = np.linspace(0, 1, 5)
    f = lambda x: (jnp.interp(x, grid, grid**2) ** 2).sum()
    np.testing.assert_allclose(
        dense(prim.hessian, f), np.diag(2 * np.array([3, 5, 7, 3]) ** 2 / 16)
    )


def test_a_product_of_small_integers():
    eights = np.full((4, 4), 8, np.int8)
    f = lambda x: x**2 @ lax.dot(eights, eights[0], preferred_element_type=np.int32)
    np.testing.assert_allclose(dense(prim.hessian, f), 512 * np.eye(4))


def test_indices_from_constant_floats_keep_their_sparsity():
    f = lambda x: x[jnp.round(jnp.diag(jnp.diag(jnp.linspace(2.9, 0.1, 4)))).astype(int)] ** 2
    found = jax.jit(prim.jacobian(f, sparse=True))(X)
    assert found.nse == 4
    np.testing.assert_allclose(found.todense(), np.diag(2 * X)[::-1])


@pytest.mark.parametrize("size", [2, 4])
def test_an_index_out_of_range_passes_no_gradient(size):
    f, x = lambda x: (x[jnp.array([0, 5])] ** 3).sum(), X[:size]
    np.testing.assert_allclose(dense(prim.hessian, f, x), np.diag(6 * x * (np.arange(size) == 0)))
    np.testing.assert_allclose(prim.laplacian(f)(x), 6 * x[0])


@pytest.mark.parametrize("method", ["auto", "products", "coloring"])
def test_a_rule_that_multiplies_its_tangents(method):
    f = jax.custom_jvp(lambda x: 2 * x)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] / (0 * ts[0] + 0.5)))
    x = np.ones(300, np.float32)
    found = prim.jacobian(f, sparse=True, method=method)(x)
    np.testing.assert_array_equal(found.todense(), 2 * np.eye(300))
    with pytest.raises(ValueError, match="not linear in its tangents"):
        prim.jacobian(f, method="assembly")(x)


@pytest.mark.parametrize("method", ["coloring", "assembly"])
def test_pooled_integers_and_an_empty_axis(method):
    def f(x):
        counts = lax.reduce_window(jnp.int8([-3, -1, -2]), np.int8(-128), lax.max, [2], [1], "SAME")
        return x**2 * counts + jnp.sin(x[:, None] * jnp.ones((3, 0))).sum(1)

    found = prim.jacobian(f, sparse=True, method=method)(jnp.ones(3)).todense()
    np.testing.assert_array_equal(found, np.diag([-2, -2, -4]))


@pytest.mark.parametrize("method", ["products", "coloring", "assembly"])
@pytest.mark.parametrize("narrow", [np.float16, jnp.bfloat16, np.float32])
def test_a_narrow_value_does_not_round_the_other_terms(narrow, method):
    """Its curvature in x lies beyond float16's range, and is exact in any dtype."""
    x, at = np.array([1.0, 2.0, 4.0]) / 1024, np.array([2, 0, 1])
    sums = lambda x: jax.ops.segment_sum((1024 * x).astype(narrow), np.array([0, 1, 0]), 2)
    f = lambda x: (sums(x) ** 3).sum() + jnp.exp(x[at] - x).sum()
    found = dense(partial(prim.hessian, method=method), f, x)
    np.testing.assert_allclose(found, jax.jit(jax.hessian(f))(x), rtol=1e-12)


def test_a_term_with_no_blocks_can_be_masked():
    term = seed(Input(0, 4, 1), (4,), X.dtype).where(np.zeros(4, bool))
    assert len(masked(term, X > 0.5)) == 0
