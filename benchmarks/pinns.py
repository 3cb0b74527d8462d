"""Training steps of two PINNs with structure, in float32.

python benchmarks/pinns.py [separable] [sampled] [sampled_shared]
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from high_order import tiled, whole, with_batch_mean
from jax.experimental.jet import jet
from timing import Race, machine, race
from workloads import Workload, dense, perceptron

import prim

Function = Callable[..., Any]


def separable(name: str, rank: int = 32, side: int = 64) -> Race:
    """A sum of products of one network for each axis, on a grid (arXiv 2306.15969)."""
    rng, widths = np.random.default_rng(0), [1, 64, 64, 64, rank]
    params = [[dense(rng, m, n) for m, n in zip(widths, widths[1:])] for _ in range(3)]

    def factor(layers: Any, h: jax.Array) -> jax.Array:
        for weight, bias in layers[:-1]:
            h = jnp.tanh(h @ weight + bias)
        return h @ layers[-1][0] + layers[-1][1]

    def u(params: Any, axes: Any, shifts: Any) -> jax.Array:
        factors = (factor(params[i], axes[i] + shifts[i]) for i in range(3))
        return jnp.einsum("ir,jr,kr->ijk", *factors)

    def by_jvp(f: Function) -> jax.Array:
        """One axis at a time, so that the other two have no tangent."""
        slope = lambda g: lambda t: jax.jvp(g, [t], [1.0])[1]
        along = lambda i: lambda t: f([t if j == i else 0.0 for j in range(3)])
        return sum(slope(slope(along(i)))(0.0) for i in range(3))

    def step(method: Function) -> Function:
        return jax.value_and_grad(lambda *args: (method(partial(u, *args)) ** 2).mean())

    steps = {"prim": step(lambda f: prim.laplacian(f)(jnp.zeros(3))), "nested jvp": step(by_jvp)}
    return race(name, steps, params, np.float32(rng.uniform(-1, 1, (3, side, 1))))


def sampled(name: str, is_shared: bool, size: int = 1000, samples: int = 16) -> Race:
    """An estimate of a Laplacian. The points share their samples, or each has its own."""
    rng, batch = np.random.default_rng(0), 256
    params, u = perceptron(Workload(2, size, 128, batch, 0), rng)
    groups = np.bincount(np.arange(size) % samples)

    def by_jet(f: Function, x: jax.Array, key: jax.Array) -> jax.Array:
        """With the entries that prim draws."""
        drawn = jax.random.randint(key, (samples,), 0, groups) * samples + np.arange(samples)
        second = lambda v: jet(f, (x,), ([v, jnp.zeros_like(v)],))[1][1]
        return jax.vmap(second)(jax.nn.one_hot(drawn, size)) @ np.float32(groups)

    def loss(method: Function) -> Function:
        key = lambda seed: jax.random.key(0 if is_shared else seed.astype(int))
        return lambda params, row: method(partial(u, params), row[1:], key(row[0])) ** 2

    ours = lambda f, x, key: prim.laplacian(f, samples=samples, key=key)(x)
    steps = {"prim": with_batch_mean(loss(ours)), "jet": whole(loss(by_jet))}
    steps |= {f"jet, tile {tile}": tiled(loss(by_jet), tile) for tile in (16, 32, 64)}
    rows = np.c_[np.arange(batch), rng.uniform(-1, 1, (batch, size))]  # a seed, and a point
    return race(name, steps, params, np.float32(rows))


WORKLOADS: dict[str, Callable[[str], Race]] = {
    "separable": separable,
    "sampled": partial(sampled, is_shared=False),
    "sampled_shared": partial(sampled, is_shared=True),
}


def measure(name: str) -> Race:
    return WORKLOADS[name](name)


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or WORKLOADS:
        measure(name)
