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
    "attention": lambda x: jnp.sin(jax.nn.softmax(jnp.sin(x @ W) @ (x @ W).T) @ jnp.cos(x)),
    "flat layer": lambda x: jnp.tanh(np.outer(W, X)[:4] @ jnp.sin(x).ravel()) * x[0, 0],
    "two layers": lambda x: jnp.einsum("ia,ja->ij", jnp.sin(x[:3]), x[3:] ** 2) ** 2,
    "mapped layer": lambda x: jax.vmap(
        lambda row: jnp.sin(W.T @ jnp.concatenate([row[:1], jnp.tanh(x.mean(0)[1:])]))
    )(x),
    "tiled": lambda x: jnp.sin((2 * jnp.tile(x.prod(0), (N, 1))) @ W + x[:, :1]),
    "scan": lambda x: jax.lax.scan(lambda h, w: (jnp.sin(h * h[:, ::-1] + w), h), x, W.T)[1],
    "spreading scan": lambda x: jax.lax.scan(
        lambda h, row: (jnp.sin(h * jnp.roll(h, 1, 0)), row * h[0]), x, x[:, :1] ** 2
    )[1],
    "cond": lambda x: jax.lax.cond(x[0, 0] > 0, lambda: x * x[::-1], lambda: jnp.sin(x)) * x,
    "traced index": lambda x: jnp.sin(x[jnp.argsort(x[:, 0])] * x),
    "determinant": lambda x: jnp.linalg.slogdet(pairs(x).sum(-1) + 2 * jnp.eye(N))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep(3)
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


def test_slots_cross_a_scan():
    f = lambda x: jax.lax.scan(lambda h, w: (jnp.sin(h @ w), None), x, np.ones((4, 3, 3)))[0].sum()
    jaxpr = jax.make_jaxpr(prim.laplacian(f))(X)
    assert max(v.aval.size for eqn in walker.equations(jaxpr) for v in eqn.outvars) <= 3 * X.size


def test_many_entries():
    f, x = lambda x: jnp.sin(x).sum(), np.linspace(0, 1, 10**6)
    np.testing.assert_allclose(prim.laplacian(f)(x), -np.sin(x).sum())
    np.testing.assert_allclose(prim.divergence(jnp.sin)(x), np.cos(x).sum())
    np.testing.assert_allclose(prim.biharmonic(f)(x[::1000]), np.sin(x[::1000]).sum())
    with pytest.raises(ValueError, match="1,000,000 directions.*samples="):
        prim.laplacian(lambda x: f(jnp.cumsum(x)))(x)


def flops(f, *args):
    return jax.jit(f).lower(*args).compile().cost_analysis()["flops"]


def test_a_repeated_mean_is_multiplied_once():
    def layer(x, w):
        h = jnp.sin(x.ravel() @ w[0, : x.size] * x[:, :1])
        return jnp.tanh(
            jnp.hstack([h, *[jnp.tile(h.mean(0), (N, 1))] * 3]) @ w.reshape(-1, 128)
        ).sum()

    assert flops(prim.laplacian(layer), X, np.ones((4, 128, 128))) < 2 * 2 * 23 * N * 128**2


def test_separate_factors_have_no_cross_terms():
    def grid(s, factors):
        return jnp.einsum("ir,jr,kr->ijk", *(jnp.sin(f + s[i]) for i, f in enumerate(factors)))

    args = np.zeros(3), np.ones((3, 32, 16))
    assert flops(prim.laplacian(grid), *args) < 2.5 * flops(grid, *args)
