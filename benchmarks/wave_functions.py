"""The kinetic energy of two neural wave functions, by prim and by folx, in float32.

    python benchmarks/wave_functions.py [ferminet] [psiformer]

The networks have the layers and default sizes of FermiNet (arXiv 1909.02487) and Psiformer
(arXiv 2211.13672). Both contenders run on the whole batch and a few walkers at a time, and each
one's best time counts.
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import Race, machine, race
from workloads import dense

import prim

Function = Callable[..., Any]
DETERMINANTS, WIDTH, PAIR_WIDTH, LAYERS, HEADS = 16, 256, 32, 4, 4
NUCLEI = np.float32([[0, 0, 1], [0, 0, -1]])


def affine(layer: Any, h: jax.Array) -> jax.Array:
    return h @ layer[0] + layer[1]


def with_length(vectors: jax.Array, shift: Any = 0.0) -> jax.Array:
    length = jnp.linalg.norm(vectors + shift, axis=-1, keepdims=True) * (1 - shift)
    return jnp.concatenate([length, vectors], -1)


def log_amplitude(params: Any, h: jax.Array, to_nuclei: jax.Array) -> jax.Array:
    """A sum of determinants, of orbitals that decay. Each half of the electrons has its own."""
    n = len(h)
    halves = zip(params["orbitals"], params["decay"], jnp.split(h, 2), jnp.split(to_nuclei, 2))
    rows = [affine(layer, h) * jnp.exp(-r[..., :1] * rate).sum(1) for layer, rate, h, r in halves]
    matrices = jnp.concatenate([row.reshape(-1, DETERMINANTS, n).swapaxes(0, 1) for row in rows], 1)
    # The identity keeps them far from singular, so that float32 results can be compared.
    signs, logs = jnp.linalg.slogdet(matrices + 4 * np.eye(n, dtype="float32"))
    return jnp.log(jnp.abs((signs * jnp.exp(logs - logs.max())).sum())) + logs.max()


def output_layers(rng: np.random.Generator, n: int) -> dict[str, Any]:
    size = DETERMINANTS * n
    decay = np.float32(rng.uniform(0.5, 1, (2, len(NUCLEI), size)))
    return {"orbitals": [dense(rng, WIDTH, size) for _ in range(2)], "decay": list(decay)}


def ferminet(rng: np.random.Generator, n: int) -> tuple[Any, Function]:
    one, two = [4 * len(NUCLEI)] + [WIDTH] * LAYERS, [4] + [PAIR_WIDTH] * (LAYERS - 1)
    params = output_layers(rng, n) | {
        "one": [dense(rng, 3 * m + 2 * k, WIDTH) for m, k in zip(one, two)],
        "two": [dense(rng, m, PAIR_WIDTH) for m in two[:-1]],
    }
    step = lambda old, new: (old + new) / 2**0.5 if old.shape == new.shape else new

    def log_psi(params: Any, x: jax.Array) -> jax.Array:
        r = x.reshape(n, 1, 3)
        to_nuclei = with_length(r - NUCLEI)
        h, g = to_nuclei.reshape(n, -1), with_length(r.swapaxes(0, 1) - r, jnp.eye(n)[..., None])
        for i, layer in enumerate(params["one"]):
            spins = [jnp.tile(part.mean(0, keepdims=True), (n, 1)) for part in jnp.split(h, 2)]
            pairs = [part.mean(0) for part in jnp.split(g, 2)]
            h = step(h, jnp.tanh(affine(layer, jnp.concatenate([h, *spins, *pairs], 1))))
            if i < len(params["two"]):
                g = step(g, jnp.tanh(affine(params["two"][i], g)))
        return log_amplitude(params, h, to_nuclei)

    return params, log_psi


def psiformer(rng: np.random.Generator, n: int) -> tuple[Any, Function]:
    params = output_layers(rng, n) | {
        "embedding": dense(rng, 4 * len(NUCLEI) + 1, WIDTH)[0],
        "layers": [[dense(rng, WIDTH, WIDTH) for _ in range(6)] for _ in range(LAYERS)],
    }
    spins = np.float32(np.repeat([[1], [-1]], n // 2, 0))

    def normalized(h: jax.Array) -> jax.Array:
        return (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)

    def log_psi(params: Any, x: jax.Array) -> jax.Array:
        to_nuclei = with_length(x.reshape(n, 1, 3) - NUCLEI)
        scaled = to_nuclei * jnp.log(1 + to_nuclei[..., :1]) / to_nuclei[..., :1]
        h = jnp.concatenate([scaled.reshape(n, -1), spins], 1) @ params["embedding"]
        for *projections, (mixing, _), first, second in params["layers"]:
            q, k, v = ((h @ weight).reshape(n, HEADS, -1) for weight, _ in projections)
            attention = jax.nn.softmax(jnp.einsum("ihf,jhf->hij", q, k) / q.shape[-1] ** 0.5)
            h = normalized(h + jnp.einsum("hij,jhf->ihf", attention, v).reshape(n, -1) @ mixing)
            h = normalized(h + jnp.tanh(affine(second, jnp.tanh(affine(first, h)))))
        return log_amplitude(params, h, to_nuclei)

    return params, log_psi


# name -> (its builder, electrons, walkers)
WORKLOADS = {"ferminet": (ferminet, 14, 16), "psiformer": (psiformer, 30, 4)}


def by_prim(log_psi: Function, x: jax.Array) -> jax.Array:
    _, gradient, laplacian = prim.value_grad_laplacian(log_psi)(x)
    return -(laplacian + gradient @ gradient) / 2


def by_folx(log_psi: Function, x: jax.Array) -> jax.Array:
    from folx import forward_laplacian

    found = forward_laplacian(log_psi, sparsity_threshold=6)(x)
    return -(found.laplacian + (found.jacobian.dense_array**2).sum()) / 2


def contenders(name: str) -> tuple[dict[str, Function], tuple[Any, ...]]:
    build, electrons, walkers = WORKLOADS[name]
    rng = np.random.default_rng(0)
    params, log_psi = build(rng, electrons)

    def energies(method: Function, tile: int, params: Any, xs: jax.Array) -> jax.Array:
        one = partial(method, partial(log_psi, params))
        return jax.lax.map(one, xs, batch_size=tile if tile > 1 else None)

    ways = {
        f"{label}, {tile} at a time": partial(energies, method, tile)
        for label, method in (("prim", by_prim), ("folx", by_folx))
        for tile in sorted({1, 4, walkers})
    }
    return ways, (params, np.float32(rng.normal(size=(walkers, 3 * electrons))))


def measure(name: str) -> Race:
    ways, args = contenders(name)
    return race(name, ways, *args)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # folx logs each of its fallbacks
    print(machine())
    for name in sys.argv[1:] or WORKLOADS:
        measure(name)
