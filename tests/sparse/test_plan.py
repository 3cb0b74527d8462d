"""A plan says what will be computed, and no small change makes a sparse result much larger."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from uncompiled import uncompiled

import prim
from prim.graph import walker

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error::UserWarning")]

METHODS = ["products", "coloring", "assembly"]
X = np.linspace(0.5, 1.5, 40)


def chain(x):
    return jnp.sin(x[1:] * x[:-1]).sum()


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, float)


def integers(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_a_plan_describes_the_result(method, caplog):
    hessian = prim.hessian(chain, sparse=True, method=method)
    with jax.log_compiles():
        plan = hessian.plan(X)
    assert "Compiling" not in caplog.text
    found, expected = uncompiled(hessian)(X), uncompiled(jax.hessian(chain))(X)
    assert plan.method in (METHODS if method == "auto" else [method])
    assert plan.entries == found.nse == 118
    np.testing.assert_array_equal(plan.pattern.toarray(), expected != 0, strict=True)
    np.testing.assert_allclose(found.data, expected[*found.indices.T])


def test_the_pattern_of_a_pytree_and_of_a_higher_order():
    f = lambda p: {"u": p["b"][::-1] * p["a"], "v": p["b"][0, :1]}
    plan = prim.jacobian(f, sparse=True).plan({"a": 1.0, "b": np.ones((2, 1))})
    assert plan.pattern.toarray().astype(int).tolist() == [[1, 0, 1], [1, 1, 0], [0, 1, 0]]
    third = prim.derivative_tensor(lambda x: (x**3).sum(), 3).plan(X).pattern
    assert third.shape == (1600, 40)
    np.testing.assert_array_equal(third.nonzero(), [41 * np.arange(40), np.arange(40)])


def test_a_printed_plan_has_each_estimate_and_the_line_that_fills_in():
    text = str(prim.hessian(lambda x: jnp.log((x**2).sum()), sparse=True).plan(X))
    assert all(f"{method} " in text for method in METHODS) and "s to run" in text
    assert "Fills in the most at reduce_sum at" in text and "test_plan.py" in text


def test_an_unknown_method_is_refused():
    with pytest.raises(ValueError, match="jacobian: method is 'colouring'.*\"coloring\""):
        prim.jacobian(chain, method="colouring")


def pairs(terms):
    return lambda x, i, j: sum(jnp.cos(k * (x[i] - x[j])).sum() for k in range(1, terms))


def test_entries_follow_the_size_and_not_the_length():
    for size, terms in (30, 3), (30, 40), (300, 3), (3000, 3):
        plan = prim.hessian(pairs(terms), sparse=True).plan(floats(size), *[integers(size)] * 2)
        assert (plan.entries, plan.pattern) == (4 * size, None)


@pytest.mark.parametrize("size", [32, 64, 1024, 2048, 4096])
def test_an_index_from_floats_is_traced_at_every_size(size):
    f = lambda x: (jnp.diff(jnp.sort(x)) ** 4).sum()
    assert prim.hessian(f, sparse=True).plan(floats(size)).entries <= 4 * size


@pytest.mark.parametrize("method", ["auto", "assembly"])
def test_no_result_stores_more_than_the_dense_one(method):
    f, at = lambda x, at: jnp.sin(x[at].sum(1)).sum(), np.arange(24).reshape(4, 6) % 5
    found = uncompiled(prim.hessian(f, sparse=True, method=method))(X[:5], at)
    assert found.nse == 25
    np.testing.assert_allclose(found.todense(), uncompiled(jax.hessian(f))(X[:5], at))


def test_an_impossible_order_is_refused_from_counts():
    with pytest.raises(MemoryError, match="derivative_tensor: .*test_plan.py.*rows="):
        prim.derivative_tensor(lambda x: jnp.log((x**2).sum()), 6).plan(floats(1100))


@pytest.mark.parametrize("where", [False, True])
def test_a_mask_of_minus_infinity_cuts_a_softmax(where):
    band = abs(np.subtract.outer(*[np.arange(12)] * 2)) <= 1
    masked = lambda a: jnp.where(band, a, -np.inf) if where else a + np.where(band, 0, -np.inf)
    f = lambda x: jax.nn.softmax(masked(jnp.outer(x, x))) @ x
    found = uncompiled(prim.jacobian(f, sparse=True))(X[:12])
    assert found.nse == band.sum()
    np.testing.assert_allclose(found.todense(), uncompiled(jax.jacfwd(f))(X[:12]), atol=1e-14)


def test_a_solve_with_a_diagonal_of_the_point():
    found = prim.jacobian(lambda x: jnp.linalg.solve(jnp.diag(x), np.ones(40)), sparse=True)(X)
    np.testing.assert_allclose(found.data, -1 / X**2)


LAGS = {
    "the last item": (lambda c, x: (x, jnp.sin(c * x)), 0.7),
    "two in turn": (lambda c, x: ((c[1], jnp.log(x)), c[0] * c[1] * x), (0.3, 0.4)),
    "a buffer": (lambda c, x: (jnp.append(c[1:], x**2), c.prod() * x), np.ones(3)),
    "a rolled buffer": (
        lambda c, x: (lax.dynamic_update_slice(jnp.roll(c, 1), x[None], [0]), c.prod()),
        np.ones(3),
    ),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", LAGS)
def test_a_scan_that_passes_on_recent_items_is_no_loop(name, reverse):
    step, start = LAGS[name]
    scanned = lambda x: jax.tree.leaves(lax.scan(step, start, x, reverse=reverse))
    f = lambda x: sum((y**2).sum() for y in scanned(x))
    hessian = prim.hessian(f, sparse=True)
    found, expected = uncompiled(hessian)(X), uncompiled(jax.hessian(f))(X)
    assert found.nse == np.count_nonzero(expected)
    np.testing.assert_allclose(found.data, expected[*found.indices.T], 1e-10)
    scans = [e for e in walker.equations(jax.make_jaxpr(hessian)(X)) if e.primitive is lax.scan_p]
    assert not scans


@pytest.mark.parametrize("reverse", [False, True])
def test_the_pattern_of_a_recurrence_is_repeated_from_one_step(reverse):
    def step(state, x):
        return jnp.tanh(state[::-1] * np.array([1, 0, 2]) + x * np.array([1, 1, 0])), state[1:]

    f = lambda x: lax.scan(step, x[:3], x[3:], reverse=reverse)[1]
    found = uncompiled(prim.jacobian(f, sparse=True, method="coloring"))(X)
    expected = uncompiled(jax.jacfwd(f))(X)
    assert found.nse == np.count_nonzero(expected)
    np.testing.assert_allclose(found.data, expected[*found.indices.T])


@pytest.mark.parametrize("geometry", [((1,), [(40, 40)]), ((3,), [(-2, 70)], (2,), (2,))])
def test_the_pattern_of_a_long_window(geometry):
    taps, x = np.ones((2, 1, 70)), np.linspace(0, 1, 200)
    f = lambda x: lax.conv_general_dilated(x.reshape(2, 1, 100) ** 2 + x[0], taps, *geometry)
    found = uncompiled(prim.jacobian(f, sparse=True, method="coloring"))(x + 1)
    expected = jax.jacfwd(f)(x + 1)
    assert found.nse == np.count_nonzero(expected)
    np.testing.assert_allclose(found.data, expected[*found.indices.T])


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_rows_that_share_their_inputs_are_a_vmap_of_gradients(outputs):
    inputs = np.linspace(0, 1, 600).reshape(300, 2)

    def residual(p, x):
        h = jnp.tanh(x @ p["w"][:40].reshape(2, 20) + p["b"])
        return jnp.sin(h @ p["w"][40:].reshape(20, 2)).reshape(*outputs, -1).sum(-1) * p["b"]

    f = lambda p: jax.vmap(residual, (None, 0))(p, inputs).ravel()
    p = {"w": np.cos(np.arange(80.0)), "b": 0.5, "unused": np.ones(2)}
    assert f"{len(outputs) + 1} passes" in str(prim.jacobian(f).plan(p))
    found, expected = (uncompiled(way(f))(p) for way in (prim.jacobian, jax.jacfwd))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-13), found, expected)


def test_a_forced_assembly_refuses_a_dense_step_that_would_not_fit():
    """The step's Jacobian alone has 2e8 entries, though the result has 4."""

    def f(x):
        start = jnp.outer(jnp.arange(120.0), jnp.arange(120.0)) * x[0] + x[1]
        return jax.lax.fori_loop(0, 3, lambda _, a: jnp.sin(a @ a), start).sum()

    with pytest.raises(ValueError, match="does not apply, because it fills in"):
        prim.hessian(f, method="assembly").plan(jnp.ones(2))
    assert prim.hessian(f).plan(jnp.ones(2)).entries == 4
