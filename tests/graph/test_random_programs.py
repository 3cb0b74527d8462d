"""Seeded random programs: every tool gives what plain JAX gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import prim

pytestmark = pytest.mark.usefixtures("x64")

N = 3
KEEP = np.array([True, False, True])


def halved(f):
    """With a wrong rule, which shows if it is bypassed."""
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (g(*xs), jax.jvp(f, xs, ts)[1] / 2))
    return g


# Each takes two values of shape (N, N), and gives one.
STEPS = [
    lambda a, b: a * b,
    lambda a, b: jnp.tanh(a) + b.T,
    lambda a, b: jnp.sqrt(1 + a * a) / (2 + jnp.sin(b)),
    lambda a, b: jnp.where(a > 0, jnp.log(1 + a * a), b),
    lambda a, b: jnp.where(KEEP, jnp.exp(a / 4), 0) * b,
    lambda a, b: jnp.maximum(a, 0.3 * b.T + 0.01),
    lambda a, b: jax.nn.relu(a) + jax.nn.softplus(b),
    lambda a, b: halved(jax.nn.softplus)(a) * KEEP[:, None] + b,
    lambda a, b: halved(lambda x: jnp.sin(x[::-1]))(a),
    lambda a, b: a @ b / N,
    lambda a, b: jax.nn.softmax(jnp.where(KEEP, a, -jnp.inf)) @ b,
    lambda a, b: a[np.array([2, 2, 0])] - jnp.roll(b, 1, 1),
    lambda a, b: a.at[np.array([1, 1, 7])].add(b),
    lambda a, b: a.at[1, :2].set(b[:2, 0]),
    lambda a, b: jnp.concatenate([a[:, :1], b[:, 1:]], 1),
    lambda a, b: jnp.cumsum(a, 0) * b.mean(1, keepdims=True),
    lambda a, b: jnp.sort(a + np.arange(N) / 7, 1),
    lambda a, b: jnp.diag(jnp.diag(a)) + jnp.linalg.norm(b + 9, axis=0) / 9,
    lambda a, b: jnp.linalg.solve(jnp.sin(a) + 4 * jnp.eye(N), b),
    lambda a, b: prim.layer_norm(a + np.arange(N), [N], b[0]),
    lambda a, b: lax.scan(lambda c, row: (jnp.sin(c + row),) * 2, a[0], b)[1],
    lambda a, b: lax.cond(a[0, 0] > 0, lambda: jnp.cos(b), lambda: a * KEEP),
    lambda a, b: jax.checkpoint(lambda x: jnp.arctan(x)[::-1])(a),
]


def program(seed):
    rng = np.random.default_rng(seed)
    steps = [(STEPS[rng.integers(len(STEPS))], rng.integers(k + 1)) for k in range(5)]
    weights = rng.normal(size=(N, N)) * (rng.random((N, N)) < 0.5)

    def f(x):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other]))
        return (jnp.sin(values[-1]) * weights)[1:].sum()

    return f, rng.normal(size=(N, N))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(6)
def test_against_plain_jax(seed):
    f, x = program(seed)
    gradient, hessian = jax.jit(lambda x: (jax.grad(f)(x), jax.hessian(f)(x)))(x)
    rewritten, (_, slope, laplacian) = jax.jit(
        lambda x: (jax.hessian(prim.rewrite(f))(x), prim.value_grad_laplacian(f)(x))
    )(x)
    np.testing.assert_allclose(rewritten, hessian, atol=1e-9, equal_nan=False)
    np.testing.assert_allclose(slope, gradient, atol=1e-9, equal_nan=False)
    np.testing.assert_allclose(laplacian, np.einsum("ijij", hessian), atol=1e-9)
