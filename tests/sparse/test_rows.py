"""Chosen rows equal the whole result's, and a large Hessian is taken in pieces over a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from programs import forcing
from uncompiled import uncompiled

import prim

pytestmark = pytest.mark.usefixtures("x64")

X, ROWS = np.random.default_rng(0).normal(size=(10, 3)), [7, 0, -1, 7]


def densities(x, k=1.0):
    i = np.tile(np.arange(len(x)), 2)
    j = (i + np.repeat([1, -1], len(x))) % len(x)
    return jax.ops.segment_sum(jnp.exp(-k * ((x[i] - x[j]) ** 2).sum(1) / 9), i, len(x))


energy = lambda x, k=1.0: jnp.sqrt(densities(x, k)).sum()


@pytest.mark.parametrize("method", ["coloring", "assembly"])
@pytest.mark.parametrize(
    ("f", "order"), [(energy, 1), (energy, 2), (energy, 3), (densities, 1), (densities, 2)]
)
def test_they_are_those_of_the_whole_result(f, order, method):
    whole = f
    for _ in range(order):
        whole = jax.jacrev(whole)
    found = uncompiled(
        lambda x: prim.derivative_tensor(f, order, rows=ROWS, method=method)(x).todense()
    )(X)
    np.testing.assert_allclose(found, uncompiled(whole)(X)[ROWS], atol=1e-12)


def test_dense_rows_under_vmap_and_grad():
    loss = lambda h: jax.grad(
        lambda k: (jax.vmap(h, (0, None))(np.stack([X, 2 * X]), k) ** 2).sum()
    )
    ours, plain = prim.hessian(energy, rows=ROWS), lambda x, k: jax.hessian(energy)(x, k)[ROWS, ...]
    assert uncompiled(loss(ours))(0.5) == pytest.approx(uncompiled(loss(plain))(0.5))


def test_other_rows_are_another_program():
    f = lambda x: (x**3).sum()
    found = [prim.hessian(f, rows=rows)(np.ones(2)).tolist() for rows in ([0], [1], [])]
    assert found == [[[6, 0]], [[0, 6]], []]


def test_beyond_a_gradient_the_work_follows_the_surroundings():
    x = jax.ShapeDtypeStruct((200_000, 3), float)
    flops = lambda f: jax.jit(f).lower(x).compile().cost_analysis()["flops"]
    assert flops(prim.hessian(energy, sparse=True, rows=[0, 9, 99])) < 2 * flops(jax.grad(energy))


@pytest.mark.parametrize(
    ("rows", "x", "error", "message"),
    [
        ([10], X, IndexError, "rows holds 10, but .* size 10"),
        ([-11], X, IndexError, "rows holds -11"),
        ([0.5], X, TypeError, "sequence of integers"),
        (3, X, TypeError, "sequence of integers"),
        ([True, False], X, TypeError, "flatnonzero"),
        ([0], (X, X), ValueError, "one array"),
        ([0], 1.0, ValueError, "is a scalar"),
    ],
)
def test_bad_rows(rows, x, error, message):
    with pytest.raises(error, match=f"hessian: .*{message}"):
        prim.hessian(lambda x: sum(map(jnp.sum, jax.tree.leaves(x))), rows=rows)(x)


def test_traced_rows_are_refused():
    with pytest.raises(TypeError, match="rows is traced"):
        jax.jit(lambda rows: prim.hessian(energy, rows=rows)(X))(np.arange(2))


@pytest.mark.parametrize("method", [0, 2])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_pieces_spread_over_a_mesh(method, kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh), forcing(method) as name:
        run = jax.jit(prim.hessian(energy, sparse=True, method=name)).lower(X).compile()
        found = jax.device_get(run(X))
    assert "all-gather" in run.as_text() or "all-reduce" in run.as_text()
    expected = uncompiled(jax.hessian(energy))(X)
    np.testing.assert_allclose(found.data, expected[*found.indices.T], atol=1e-12)
