"""Sparse directions give what dense ones give, with less work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim
from prim.graph import walker
from prim.taylor import products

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
    "rows": lambda x: jnp.linalg.slogdet(jnp.sin(x @ X.T) + 2 * jnp.eye(N))[1],
    "columns": lambda x: jnp.linalg.slogdet(jnp.stack([jnp.sin(X @ x.T), jnp.cos(X @ x.T)]))[1],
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


# Features of a particle, of a pair, and of one particle among all. Each ends in an axis of 3.
FEATURES = {
    "i": jnp.sin,
    "ij": lambda x: jnp.cos(x[:, None] - x[:, ::-1]),
    "j": lambda x: jnp.sin(x * x.mean(0)),
}


def contraction(seed):
    """An einsum of two features, with its axes in any order and any of them kept."""
    rng = np.random.default_rng(seed)
    kinds = rng.choice(["i", "ij", "ij", "j"], 2)
    names = [
        "".join(rng.permutation(list("pqr"))[: len(k)]) + rng.choice(list("ab")) for k in kinds
    ]
    orders = [rng.permutation(len(name)) for name in names]
    left, right = ("".join(name[a] for a in order) for name, order in zip(names, orders))
    kept = "".join(rng.permutation(sorted(set(left + right)))[: rng.integers(4)])
    factors = lambda x: (FEATURES[k](x).transpose(order) for k, order in zip(kinds, orders))
    return lambda x: jnp.sin(jnp.einsum(f"{left},{right}->{kept}", *factors(x)) / N).sum()


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sweep(20)
def test_contractions_by_entries(seed, monkeypatch):
    monkeypatch.setattr(products, "_BY_ITSELF", 0)
    f, weights = contraction(seed), 1 + np.arange(N * 3).reshape(N, 3) % 4
    diagonal = np.einsum("iaia->ia", jax.jit(jax.hessian(f))(X))
    _, gradient, laplacian = jax.jit(prim.value_grad_laplacian(f, weights=weights))(X)
    np.testing.assert_allclose(gradient, jax.jit(jax.grad(f))(X), atol=1e-10)
    np.testing.assert_allclose(laplacian, (diagonal * weights).sum(), atol=1e-9)
    np.testing.assert_allclose(jax.jit(prim.hessian_diagonal(f))(X), diagonal, atol=1e-9)


def smoothed(x, h):
    return jnp.tanh(jnp.exp(-((x[:, None] - x) ** 2).sum(-1)) @ h)


OVER_PARTICLES = {
    "smoother": lambda x: (jnp.exp(x @ x.T) @ x).mean(),
    "two layers": lambda x: smoothed(x, smoothed(x, x)).sum(),
    "messages": lambda x: jnp.sin(jnp.einsum("ijf,jf->if", pairs(x), x @ W)).sum(),
    "orbitals": lambda x: jnp.linalg.slogdet(jnp.cos(x @ np.resize(W, (3, len(x)))))[1],
}


@pytest.mark.parametrize("operator", [prim.value_grad_laplacian, prim.hessian_diagonal])
@pytest.mark.parametrize("name", OVER_PARTICLES)
def test_no_array_is_cubic_in_the_particles(name, operator):
    def largest(n):
        jaxpr = jax.make_jaxpr(operator(OVER_PARTICLES[name]))(np.ones((n, 3)))
        return max(var.aval.size for eqn in walker.equations(jaxpr) for var in eqn.outvars)

    assert largest(80) <= 4 * largest(40)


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
