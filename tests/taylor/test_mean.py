import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import DERIVATIVES, WRAPPERS, forward, while_loop

import prim

XS = np.linspace(-1, 2, 11)


def whole(f, xs, tile=None):
    return jax.tree.map(lambda y: y.mean(0), jax.vmap(f)(xs))


@pytest.mark.parametrize("tile", [1, 4, 11, 50, "auto"])
def test_pytrees_and_any_batch_size(x64, tile):
    def loss(mean, w, xs):
        f = lambda x: {"a": jnp.sin(w * x["x"]), "b": (w * x["k"]).sum() ** 2, "c": x["k"] > 3}
        means = mean(f, {"x": xs, "k": np.arange(11)}, tile)
        return means["a"].prod() * means["b"], means

    run = lambda mean: jax.jit(jax.grad(loss, (1, 2), has_aux=True), static_argnums=0)(
        mean, XS[:2], XS
    )
    jax.tree.map(np.testing.assert_allclose, run(prim.batch_mean), run(whole))


@pytest.mark.parametrize("name", DERIVATIVES | WRAPPERS)
@pytest.mark.sweep(2)
def test_composes(x64, name):
    loss = lambda mean: lambda w: mean(lambda x: prim.tanh(w * x) ** 2, XS, 4)
    run = lambda mean: jax.jit(jax.grad((DERIVATIVES | WRAPPERS)[name](loss(mean))))(0.7)
    np.testing.assert_allclose(run(prim.batch_mean), run(whole))


def test_forward_mode_through_a_while_loop_and_taylor_mode(x64):
    loss = lambda mean: lambda w: mean(lambda x: while_loop(jnp.exp)(w * x), XS, 4)
    expected = jax.jit(forward(forward(loss(whole))))(0.7)
    np.testing.assert_allclose(jax.jit(forward(forward(loss(prim.batch_mean))))(0.7), expected)
    np.testing.assert_allclose(jax.jit(prim.derivative(loss(prim.batch_mean), 2))(0.7), expected)


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize(
    "transform", [jax.grad, lambda f: jax.grad(lambda *a: jax.grad(f)(*a).sum())]
)
def test_memory_does_not_grow_with_the_batch(transform, outputs):
    def loss(w, xs):
        f = lambda x: jnp.tanh(jnp.tanh(x * w[0]) @ w).sum() * jnp.ones(outputs)
        return prim.batch_mean(f, xs, 64).sum() ** 2

    def memory(size):
        compiled = jax.jit(transform(loss)).lower(jnp.ones((32, 32)), jnp.ones(size)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(6399) < 1.1 * memory(639)


def test_half_precision_adds_in_float32():
    mean = prim.batch_mean(lambda x: x, jnp.ones(4096, jnp.bfloat16), 1)
    assert mean == 1 and mean.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("xs", "tile", "message"),
    [
        (XS, 0, "tile is 0"),
        (XS, "big", "tile is 'big'"),
        (XS[:0], 2, "empty"),
        ((XS, XS[1:]), 2, "one size"),
    ],
)
def test_bad_input(xs, tile, message):
    with pytest.raises(ValueError, match=f"batch_mean: .*{message}"):
        prim.batch_mean(jnp.sin, xs, tile)


def test_a_custom_vjp_in_a_tile():
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (sine(x), x), lambda x, g: (2 * g * jnp.cos(x),))
    grad = jax.grad(lambda xs: prim.batch_mean(sine, xs, 4))
    np.testing.assert_allclose(grad(XS), 2 * np.cos(XS) / 11, rtol=1e-5)
    np.testing.assert_allclose(
        jax.grad(lambda xs: grad(xs).sum())(XS), -2 * np.sin(XS) / 11, rtol=1e-5
    )


def test_a_symbolic_batch_is_one_tile():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch"), "float32")
    exported = jax.export.export(jax.jit(lambda xs: prim.batch_mean(jnp.square, xs)))(shape)
    assert exported.call(jnp.arange(5.0)) == 6


def test_an_infinite_gradient_stays_infinite_at_a_prime_length():
    slope = jax.jit(jax.grad(lambda w, xs: prim.batch_mean(lambda x: jnp.sqrt(w + x), xs, tile=4)))
    assert [slope(0.0, 1 - row) for row in np.eye(7, dtype="float32")] == [np.inf] * 7


def test_the_gradient_of_a_layer_in_chunks(monkeypatch, x64):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    rng = np.random.default_rng(0)
    w, xs = rng.normal(size=(16, 20)), rng.normal(size=(600, 16))
    slope = jax.grad(lambda w: prim.batch_mean(lambda x: jnp.sin(x @ w).sum(), xs, tile=300))
    assert "3x100x16" in jax.jit(slope).lower(w).as_text()
    np.testing.assert_allclose(jax.jit(slope)(w), xs.T @ np.cos(xs @ w) / 600)
