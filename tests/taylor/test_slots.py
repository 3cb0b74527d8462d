"""Sparse directions give what dense ones give, with less work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim
from prim.graph import walker

pytestmark = pytest.mark.usefixtures("x64")

N = 7
rng = np.random.default_rng(0)
X, W = rng.normal(size=(N, 3)), rng.normal(size=(3, 5))
FIRST, SECOND = np.triu_indices(N, 1)


def pairs(x):
    return jnp.tanh((x[:, None] - x[None]) @ W)


FUNCTIONS = {
    "pairs": lambda x: jnp.sin(pairs(x).mean(1)).sum(),
    "two sums": lambda x: jnp.sin(pairs(x).sum((0, 2))) @ jnp.cos(x).sum(1),
    "gathered": lambda x: (1 / jnp.linalg.norm(x[FIRST] - x[SECOND], axis=-1)).sum(),
    "joined": lambda x: jnp.exp(jnp.concatenate([x, pairs(x)[0], jnp.ones((N, 1))], 1).T[::2]).prod(
        0
    ),
    "moved": lambda x: jnp.pad(jnp.flip(x, 0).reshape(3, N), 1)[1:-1, 2:] ** 3 * x[0, 0],
    "split": lambda x: jnp.stack(jnp.split(x, 3, 1)[::-1])[..., 0] * jnp.cumsum(x, 1).T,
    "products": lambda x: jnp.sin(
        jnp.einsum("ia,ib->iab", x, x).sum(1) + (x * x[::-1]).max(1)[:, None]
    ),
    "layer": lambda x: jnp.sin(
        jnp.concatenate(
            [x[:, :1] ** 2, jnp.broadcast_to(x.prod(0)[:1], (N, 1)), jnp.ones((N, 1))], 1
        )
        @ W
    ),
    "gram": lambda x: jnp.sin(x @ x.T),
    "softmax": lambda x: jax.nn.softmax(x @ W) * jax.nn.logsumexp(x, 1, keepdims=True),
    "mapped": lambda x: jax.vmap(lambda a: jax.vmap(lambda b: prim.silu(prim.matmul(a, b + 1)))(x))(
        x
    ),
    "traced index": lambda x: jnp.sin(x[jnp.argsort(x[:, 0])] * x),
    "determinant": lambda x: jnp.linalg.slogdet(pairs(x).sum(-1) + 2 * jnp.eye(N))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_against_the_hessian(name):
    f, weights = FUNCTIONS[name], 1 + np.arange(N * 3).reshape(N, 3) % 4
    _, gradient, laplacian = jax.jit(prim.value_grad_laplacian(f, weights=weights))(X)
    hessian = jax.jit(jax.jacfwd(jax.jacfwd(f)))(X)
    np.testing.assert_allclose(gradient, jax.jit(jax.jacfwd(f))(X), atol=1e-10)
    np.testing.assert_allclose(laplacian, np.einsum("...iaia,ia", hessian, weights), atol=1e-9)


def test_at_order_4():
    f = lambda x: jnp.sin(x[:, None] * x[None]).sum()
    twice = lambda f: lambda x: jnp.trace(jax.hessian(f)(x))
    x = rng.normal(size=9)
    np.testing.assert_allclose(jax.jit(prim.biharmonic(f))(x), jax.jit(twice(twice(f)))(x))


@pytest.mark.parametrize("name", ["pairs", "gathered"])
def test_a_pair_carries_six_directions(name):
    jaxpr = jax.make_jaxpr(prim.laplacian(FUNCTIONS[name]))(X)
    largest = max(var.aval.size for eqn in walker.equations(jaxpr) for var in eqn.outvars)
    assert largest <= 6 * (N * N * 5 if name == "pairs" else len(FIRST) * 3)
