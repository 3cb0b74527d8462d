"""Potentials that need no download. Each takes ASE's atoms, and gives their energy in eV as a JAX
function of their positions in Å. The neighbour list is that of the atoms as they are given."""

from collections.abc import Callable

import ase
import jax
import jax.numpy as jnp
import numpy as np
from ase.calculators.emt import parameters
from ase.data import covalent_radii
from ase.neighborlist import neighbor_list
from ase.units import Bohr

Energy = Callable[[jax.Array], jax.Array]
Potential = Callable[[ase.Atoms], Energy]

METALS = {"Al", "Cu", "Ag", "Au", "Ni", "Pd", "Pt"}


def bonds_of(
    atoms: ase.Atoms, cutoff: float | list[float]
) -> tuple[np.ndarray, np.ndarray, Energy]:
    """The two atoms of each bond, in both directions, and the function that gives its vector."""
    i, j, images = neighbor_list("ijS", atoms, cutoff)
    offsets = images @ atoms.cell.array
    return i, j, lambda x: x[j] - x[i] + offsets


def stillinger_weber(atoms: ase.Atoms) -> Energy:
    """Silicon, by Stillinger and Weber, Phys. Rev. B 31, 5262 (1985)."""
    depth, length, reach = 2.1683, 2.0951, 1.8
    i, _, bonds = bonds_of(atoms, 0.99 * reach * length)
    rows = np.split(np.arange(len(i)), np.cumsum(np.bincount(i))[:-1])
    first, second = np.concatenate([row[np.array(np.triu_indices(len(row), 1))] for row in rows], 1)

    def energy(x: jax.Array) -> jax.Array:
        vectors = bonds(x) / length
        r = jnp.linalg.norm(vectors, axis=1)
        pairs = 7.049556277 * (0.6022245584 / r**4 - 1) * jnp.exp(1 / (r - reach))
        units, fading = vectors / r[:, None], jnp.exp(1.2 / (r - reach))
        cosines = (units[first] * units[second]).sum(1)
        angles = 21 * fading[first] * fading[second] * (cosines + 1 / 3) ** 2
        return depth * (pairs.sum() / 2 + angles.sum())

    return energy


def effective_medium(atoms: ase.Atoms) -> Energy:
    """Seven metals and their alloys, by Jacobsen, Stoltze and Nørskov, with ASE's parameters."""
    table = np.array([parameters[symbol] for symbol in atoms.symbols])
    e0, s0, v0, eta, kappa, lam, n0 = (table * [1, Bohr, 1, *[1 / Bohr] * 3, Bohr**-3]).T
    beta, shells = 1.809, np.sqrt([1, 2, 3, 4])
    third, fourth = beta * max(row[1] for row in parameters.values()) * Bohr * shells[2:]
    middle = (third + fourth) / 2
    fading = lambda r: jax.nn.sigmoid(np.log(9999) * (middle - r) / (fourth - middle))
    ideal = beta * s0[:, None] * shells[:3]  # the first shells of each element's own crystal
    counts = np.array([12, 6, 24]) * np.asarray(fading(ideal))
    decay = lambda rate: (counts * np.exp(-rate[:, None] * (ideal - ideal[:, :1]))).sum(1)
    whole_density, whole_repulsion = decay(eta), decay(kappa / beta)
    i, j, bonds = bonds_of(atoms, middle + 0.5)

    def energy(x: jax.Array) -> jax.Array:
        r = jnp.linalg.norm(bonds(x), axis=1)
        weights, stretch = n0[j] / n0[i] * fading(r), r - beta * s0[j]
        density = jax.ops.segment_sum(weights * jnp.exp(-eta[j] * stretch), i, len(x))
        repulsion = weights * jnp.exp(-kappa[j] / beta * stretch) * (v0 / whole_repulsion)[i]
        gap = -jnp.log(density / whole_density) / (beta * eta)
        cohesion = e0 * (1 + lam * gap) * jnp.exp(-lam * gap) + 6 * v0 * jnp.exp(-kappa * gap)
        return (cohesion - e0).sum() - 6 * repulsion.sum()

    return energy


def springs(atoms: ase.Atoms) -> Energy:
    """Any crystal, with a spring between near atoms. It is a placeholder, and fits no material."""
    _, _, bonds = bonds_of(atoms, np.maximum(2.5, 1.5 * covalent_radii[atoms.numbers]).tolist())
    rest = np.linalg.norm(bonds(atoms.positions), axis=1)
    return lambda x: ((2 / rest) ** 6 * (jnp.linalg.norm(bonds(x), axis=1) - rest) ** 2).sum()


def default_for(atoms: ase.Atoms) -> Potential:
    elements = set(atoms.symbols)
    if elements == {"Si"}:
        return stillinger_weber
    if elements <= METALS:
        return effective_medium
    raise SystemExit(
        f"There is no built-in potential for {atoms.get_chemical_formula('metal', empirical=True)}"
        f", only for Si and for alloys of {', '.join(sorted(METALS))}. Give yours with "
        "--potential FILE.py:NAME, as --help describes."
    )
