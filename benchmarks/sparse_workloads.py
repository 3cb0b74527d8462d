"""Functions with sparse Hessians, in plain jax.numpy. A builder takes a size and gives (f, x)."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Workload = tuple[Callable[[jax.Array], jax.Array], jax.Array]


def copper(cells: int, cutoff: float) -> tuple[jax.Array, Any, Any, Callable[[Any], Any]]:
    """A rattled crystal: its positions, the two atoms of each bond, and the bonds as vectors."""
    from ase.build import bulk
    from ase.neighborlist import neighbor_list

    atoms = bulk("Cu", cubic=True).repeat(cells)
    atoms.rattle(0.03, seed=0)
    i, j, images = neighbor_list("ijS", atoms, cutoff)
    offsets = np.float32(images @ atoms.cell.array)
    return jnp.float32(atoms.positions), i, j, lambda x: x[j] - x[i] + offsets


def pair_potential(cells: int) -> Workload:
    x, _, _, bonds = copper(cells, 4.7)
    morse = lambda r: 0.17 * (1 - jnp.exp(-1.36 * (r - 2.87))) ** 2
    return lambda x: morse(jnp.linalg.norm(bonds(x), axis=1)).sum(), x


def embedded_atom(cells: int) -> Workload:
    x, i, _, bonds = copper(cells, 4.0)

    def energy(x: jax.Array) -> jax.Array:
        stretch = jnp.linalg.norm(bonds(x), axis=1) / 2.556 - 1
        embedding = jnp.sqrt(jax.ops.segment_sum(1.5 * jnp.exp(-4.56 * stretch), i, len(x)))
        return 0.086 * jnp.exp(-10.96 * stretch).sum() - embedding.sum()

    return energy, x


def message_passing(cells: int) -> Workload:
    """Two layers of width 32, in the manner of SchNet."""
    (x, i, j, bonds), rng, silu = copper(cells, 3.0), np.random.default_rng(0), jax.nn.silu
    matrix = lambda m, n=32: jnp.float32(rng.normal(size=(m, n)) / m**0.5)
    layers = [[matrix(m) for m in (16, 32, 32, 32)] for _ in range(2)]
    embedding, head = matrix(1), matrix(32, 1)

    def energy(x: jax.Array) -> jax.Array:
        r = jnp.linalg.norm(bonds(x), axis=1)
        gaussians = jnp.exp(-4 * (r[:, None] - jnp.linspace(0.5, 4, 16)) ** 2)
        h = jnp.tile(embedding, (len(x), 1))
        for a, b, c, d in layers:
            received = jax.ops.segment_sum(silu(gaussians @ a) @ b * (h @ c)[j], i, len(x))
            h += silu(received @ d / 4)
        return (silu(h) @ head).sum()

    return energy, x


def three_body(cells: int) -> Workload:
    """A penalty on the angle between each two bonds of an atom, as in Stillinger and Weber's."""
    x, i, _, bonds = copper(cells, 3.0)
    own = np.arange(len(i)).reshape(len(x), -1)
    first, second = (own[:, k].ravel() for k in np.triu_indices(own.shape[1], 1))

    def energy(x: jax.Array) -> jax.Array:
        r = jnp.linalg.norm(vectors := bonds(x), axis=1)
        cosine = (vectors[first] * vectors[second]).sum(1) / (r[first] * r[second])
        return (jnp.exp(-r[first] - r[second]) * (cosine + 1 / 3) ** 2).sum()

    return energy, x


def ragged_graph(nodes: int) -> Workload:
    """A function of each node's inflow, where a few have a hundred edges and most have two."""
    rng = np.random.default_rng(0)
    to = np.repeat(np.arange(nodes), np.minimum(1 + rng.zipf(2.2, nodes), 100))
    source = rng.integers(nodes, size=len(to))
    inflow = lambda x: jax.ops.segment_sum(jnp.sin(x[source] - x[to]), to, nodes)
    return lambda x: jax.nn.softplus(inflow(x)).sum(), jnp.float32(rng.normal(size=nodes))


def elastic_solid(cells: int) -> Workload:
    """A neo-Hookean cube, each of whose cells is six tetrahedra."""
    side = cells + 1
    rest = np.indices((side,) * 3, np.float32).reshape(3, -1).T
    corners = np.flatnonzero((rest < cells).all(1))
    walks = np.cumsum([(0, *steps) for steps in itertools.permutations((1, side, side**2))], 1)
    elements = (corners[:, None, None] + walks).reshape(-1, 4)
    inverses = np.linalg.inv(rest[elements[:, 1:]] - rest[elements[:, :1]])

    def energy(x: jax.Array) -> jax.Array:
        gradient = inverses @ (x[elements[:, 1:]] - x[elements[:, :1]])
        swell = jnp.log(jnp.linalg.det(gradient))
        return (gradient**2).sum() / 2 + (2 * swell**2 - swell).sum()

    return energy, jnp.float32(rest + 0.03 * np.random.default_rng(0).normal(size=rest.shape))


def minimal_surface(side: int) -> Workload:
    slopes = lambda u: (u[1:, 1:] - u[:-1, 1:]) ** 2 + (u[1:, 1:] - u[1:, :-1]) ** 2
    u = jnp.float32(np.random.default_rng(0).normal(size=(side, side)))
    return lambda u: jnp.sqrt(1 + slopes(u)).sum(), u


def chained_valley(size: int) -> Workload:
    """Rosenbrock's function. Three colours suffice, which is the best case for colouring."""
    x = jnp.float32(np.random.default_rng(0).uniform(-1, 1, size))
    return lambda x: jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2), x


# name -> (its builder, its size, a size with about ten times the inputs)
WORKLOADS = {
    "pair_potential": (pair_potential, 6, 13),
    "embedded_atom": (embedded_atom, 6, 13),
    "message_passing": (message_passing, 5, 11),
    "three_body": (three_body, 5, 11),
    "ragged_graph": (ragged_graph, 3000, 30_000),
    "elastic_solid": (elastic_solid, 8, 18),
    "minimal_surface": (minimal_surface, 300, 950),
    "chained_valley": (chained_valley, 100_000, 1_000_000),
}
