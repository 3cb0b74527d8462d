"""Sums over repeated eigenvalues, against finite differences of the values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy.linalg import eigvalsh

import prim

STEP = np.array([[0.2, 0.5, -0.3], [0.5, -0.4, 0.1], [-0.3, 0.1, 0.6]])
RATES = np.array([0.5, 1.0, 2.0])


def check(f, diagonal):
    g = lambda t: f(np.diag(diagonal) + t * STEP, 1 + t)
    both = jax.jit(lambda t: (g(t), jax.grad(jax.grad(prim.rewrite(g)))(t)))
    ts = np.linspace(-0.02, 0.02, 9)
    want = 2 * np.polynomial.polynomial.polyfit(ts, [both(t)[0] for t in ts], 8)[2]
    np.testing.assert_allclose(both(0.0)[1], want, rtol=1e-7)


@pytest.mark.parametrize(
    "f",
    [
        lambda a, t: prim.mean(prim.exp(prim.eigvalsh(a, "U")[::-1])),
        lambda a, t: jnp.log(jnp.exp(-RATES * t * jnp.linalg.eigh(a)[0][:, None]).sum(0)) @ RATES,
        lambda a, t: jax.vmap(lambda w: w @ jnp.log(w))(eigvalsh(jnp.stack([a, a @ a]))).prod(),
    ],
    ids=["our ops", "parameters", "a batch of dot products"],
)
def test_a_sum_is_smooth_where_they_repeat(x64, f):
    check(f, [1.0, 1.0, 2.0])


def test_what_tells_them_apart_is_not_a_trace(x64):
    def f(a, t):
        w = eigvalsh(a)
        return jnp.sum(RATES * w**2) + jnp.sum(w * w[::-1]) + jnp.sum(w[1:] ** 3)

    check(f, [1.0, 2.0, 4.0])


def test_explain_points_to_the_matrix_functions():
    remedy = prim.explain(lambda a: prim.svd(a)[0][0, 1], jnp.eye(2)).remedy
    assert "prim.spectral_map" in remedy and "prim.polar" in remedy
