"""Under `vmap` a large operator runs in tiles, and that changes nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim
from prim.taylor import tiling, under_vmap

pytestmark = pytest.mark.usefixtures("x64")

W, XS = np.cos(np.arange(40)).reshape(5, 8), np.sin(np.arange(60)).reshape(12, 5)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(under_vmap, "is_on_one_cpu", lambda: True)
    monkeypatch.setattr(under_vmap, "_LARGE", 0)
    monkeypatch.setattr(under_vmap, "tile_size", lambda *_: 5)


def f(w, x):
    return jnp.tanh(x @ w)[np.array([0, 3, 3])].sum()


def each(op):
    return jax.vmap(op, (None, 0))


USES = {
    "alone": lambda op: op(W, XS[0]),
    "vmap": lambda op: each(op)(W, XS),
    "a prime number": lambda op: each(op)(W, XS[:7]),
    "half tiles": lambda op: each(op)(W, np.sin(np.arange(29 * 5)).reshape(29, 5)),
    "no examples": lambda op: each(op)(W, XS[:0]),
    "another axis": lambda op: jax.vmap(op, (None, 1))(W, XS.T),
    "twice": lambda op: jax.vmap(each(op), (0, None))(W * np.arange(6)[:, None, None], XS),
    "grad": lambda op: jax.grad(lambda w: each(op)(w, XS).var())(W),
    "grad of jit": lambda op: jax.grad(lambda w: jax.jit(each(op))(w, XS).var())(W),
    "grad inside": lambda op: each(jax.grad(op))(W, XS),
    "jvp": lambda op: jax.jvp(each(op), (W, XS), (W, XS))[1],
    "batch_mean": lambda op: jax.grad(lambda w: prim.batch_mean(lambda x: op(w, x), XS, 4))(W),
    "an operator": lambda op: prim.derivative(lambda t: each(op)(t * W, XS), 2)(0.5),
    "sparse": lambda op: prim.jacobian(lambda xs: each(op)(W, xs), sparse=True)(XS).todense(),
}


@pytest.mark.parametrize("use", USES)
def test_it_is_the_trace_of_the_hessian(use):
    expected = jax.jit(lambda: USES[use](lambda w, x: jnp.trace(jax.hessian(f, 1)(w, x))))()
    found = jax.jit(lambda: USES[use](prim.laplacian(f, argnums=1)))()
    np.testing.assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


def test_a_result_that_all_share_stays_shared():
    op = prim.laplacian(lambda x: (f(W, x), jnp.sin(W)), has_aux=True)
    np.testing.assert_allclose(jax.vmap(op, out_axes=(0, None))(XS)[1], np.sin(W))


def test_a_collective_still_sees_every_example():
    op = prim.laplacian(lambda k, x: jax.lax.psum(k, "i") * x @ x, argnums=1)
    np.testing.assert_allclose(jax.jit(jax.vmap(op, axis_name="i"))(np.ones(12), XS), 12 * 2 * 5)


def test_an_index_that_jax_computes_leaves_the_tiles():
    op = prim.laplacian(lambda x: jnp.sin(jnp.outer(x, x)[jnp.triu_indices(5, 1)]).sum())
    assert "stablehlo.while" in jax.jit(jax.vmap(op)).lower(XS).as_text()


def test_memory_does_not_grow_with_the_batch(monkeypatch):
    monkeypatch.setattr(under_vmap, "tile_size", tiling.tile_size)
    w = np.ones((64, 64))  # XLA stores a cumsum, but fuses two products away
    op = jax.jit(jax.vmap(prim.laplacian(lambda x: jnp.sin(jnp.sin(x @ w).cumsum()).sum())))
    held = [op.lower(np.ones((n, 64))).compile().memory_analysis() for n in (4096, 32768)]
    assert held[1].temp_size_in_bytes < 1.5 * held[0].temp_size_in_bytes
