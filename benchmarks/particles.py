"""Laplacians of functions of many particles, by prim and by folx, at two sizes, in float32.

    python benchmarks/particles.py [WORKLOAD ...]

folx runs with its sparsity off and at two thresholds, and its best time counts. An exponent says
how the time grows with the particles, from the smaller size to the larger.
"""

import logging
import math
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, race

import prim

Function = Callable[[jax.Array], jax.Array]
WIDTH = 32


def weights(*shape: int) -> np.ndarray:
    return np.float32(np.random.default_rng(shape).normal(size=shape) / shape[0] ** 0.5)


def distances(x: jax.Array) -> jax.Array:
    return jnp.sqrt(((x[:, None] - x) ** 2).sum(-1) + jnp.eye(len(x)))


def kernel_smoother(x: jax.Array) -> jax.Array:
    return (jnp.exp(x @ x.T / 9) @ x).mean()


def attention(x: jax.Array) -> jax.Array:
    h = jnp.tanh(x @ weights(3, WIDTH))
    q, k, v = jnp.split(h @ weights(WIDTH, 3 * WIDTH), 3, 1)
    return jnp.tanh(jax.nn.softmax(q @ k.T) @ v).sum()


def message_passing(x: jax.Array) -> jax.Array:
    filters = jnp.sin(distances(x)[..., None] * weights(8))
    return jnp.tanh(jnp.einsum("ijf,jf->if", filters, jnp.tanh(x @ weights(3, 8)))).sum()


def backflow(x: jax.Array) -> jax.Array:
    return jnp.cos(x + jnp.einsum("ij,ijd->id", jnp.exp(-distances(x)), x[:, None] - x)).sum()


def jastrow(x: jax.Array) -> jax.Array:
    return jnp.triu(1 / (1 + distances(x)), 1).sum()


def three_body_jastrow(x: jax.Array) -> jax.Array:
    """A term for each two electrons and a nucleus."""
    near = jnp.exp(-((x[:, None] - weights(4, 3)) ** 2).sum(-1) / 4)
    return jnp.einsum("ia,ja,ij->", near, near, jnp.exp(-distances(x)))


def slater(x: jax.Array) -> jax.Array:
    orbitals = jnp.cos(x @ weights(3, len(x))) + len(x) ** 0.5 * jnp.eye(len(x))
    return jnp.linalg.slogdet(orbitals)[1]


def kernel_determinant(x: jax.Array) -> jax.Array:
    return jnp.linalg.slogdet(jnp.exp(-distances(x)) + jnp.eye(len(x)))[1]


# Each function, and its smaller number of particles. The larger is twice that.
WORKLOADS = {
    f.__name__: (f, size)
    for f, size in [
        (kernel_smoother, 100),
        (attention, 48),
        (message_passing, 48),
        (backflow, 100),
        (jastrow, 100),
        (three_body_jastrow, 100),
        (slater, 48),
        (kernel_determinant, 48),
    ]
}


def by_folx(f: Function, threshold: int, x: jax.Array) -> jax.Array:
    from folx import forward_laplacian

    return forward_laplacian(f, threshold)(x).laplacian


def traces(f: Function, x: np.ndarray) -> bool:
    """With its sparsity on, folx raises on some products."""
    try:
        jax.eval_shape(f, x)
    except jax.errors.TracerArrayConversionError:
        return False
    return True


def measure(name: str) -> None:
    f, size = WORKLOADS[name]
    ways = {"prim": prim.laplacian(f)} | {f"folx, {k}": partial(by_folx, f, k) for k in (0, 6, 12)}
    points = [weights(1, n, 3)[0] for n in (size, 2 * size)]
    ways = {way: g for way, g in ways.items() if way == "prim" or traces(g, points[0])}
    small, large = (race(f"{name} {len(x)}", ways, x) for x in points)
    ours = math.log2(large.seconds / small.seconds)
    theirs = ours + math.log2(large.speed_up / small.speed_up)
    print(f"{name} exponents: prim {ours:.1f}, folx {theirs:.1f}\n")


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # folx logs each of its fallbacks
    print(machine())
    for name in sys.argv[1:] or WORKLOADS:
        measure(name)
