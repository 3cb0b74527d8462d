"""Estimates have the operator as their mean, and the variance that the manual gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim

pytestmark = pytest.mark.usefixtures("x64")

N, DRAWS = 22, 20_000
rng = np.random.default_rng(0)
K, MATRIX = rng.normal(size=N), rng.normal(size=(N, N)) + 3 * np.eye(N)
SOME = np.where(np.arange(N) % 4, MATRIX[0] + 1, 0)
wave = lambda x: jnp.exp(K @ x)


def draws(operator, f=wave, **options):
    one = lambda key: operator(f, key=key, **options)(np.zeros(N))
    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), DRAWS)))


def assert_unbiased(found, exact):
    error = found.std() / DRAWS**0.5
    assert abs(found.mean() - exact) < 4 * error < 0.25 * abs(exact)


@pytest.mark.parametrize("samples", [1, 3, 8])
@pytest.mark.parametrize(
    "operator, f", [(prim.laplacian, wave), (prim.divergence, lambda x: K * wave(x))]
)
def test_mean_and_variance(operator, f, samples):
    found, groups = (
        draws(operator, f, samples=samples),
        [K[d::samples] ** 2 for d in range(samples)],
    )
    assert_unbiased(found, K @ K)
    np.testing.assert_allclose(found.var(), sum(len(g) ** 2 * g.var() for g in groups), rtol=0.1)


@pytest.mark.parametrize("weights", [None, np.abs(SOME), SOME, MATRIX], ids=range(4))
@pytest.mark.sweep(2)
def test_weights(weights):
    matrix = np.eye(N) if weights is None else weights if weights.ndim == 2 else np.diag(weights)
    assert_unbiased(draws(prim.laplacian, weights=weights, samples=7), K @ matrix @ K)
    assert_unbiased(draws(prim.biharmonic, weights=weights, samples=7), (K @ matrix @ K) ** 2)


def test_the_biharmonics_variance_falls_with_the_samples():
    few, many = (draws(prim.biharmonic, samples=n).var() for n in (2, 8))
    np.testing.assert_allclose(few / many, 4, rtol=0.2)


def test_enough_samples_are_exact():
    np.testing.assert_allclose(
        prim.laplacian(wave, samples=99, key=jax.random.key(0))(0 * K), K @ K
    )


def test_the_samples_do_not_multiply_the_dimension():
    def flops(f):
        avals = jax.random.key(0), np.ones((4096, 8)), np.ones(4096)
        return jax.jit(f).lower(*avals).compile().cost_analysis()["flops"]

    net = lambda w, x: jnp.tanh(jnp.sin(x) @ w).sum()
    estimate = lambda key, *args: prim.laplacian(net, argnums=1, samples=64, key=key)(*args)
    assert flops(estimate) < 10 * flops(lambda _, *args: net(*args))
