"""A crystal's phonon bands, from the exact force constants of a JAX energy function.

    python run.py phonons [STRUCTURE] [--potential FILE.py:NAME] [--supercell A B C]

STRUCTURE is any file that ASE reads; by default it is silicon. To put in your own potential, write
a function that takes the supercell as ASE's Atoms, and returns the energy in eV as a JAX function
of the positions in Å, periodic images included. examples/potentials.py has three.
"""

import argparse
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import ase
import jax
import numpy as np
import spglib
from ase.build import bulk
from ase.cell import Cell
from ase.geometry import minkowski_reduce
from ase.neighborlist import neighbor_list
from matplotlib.figure import Figure
from phonopy import Phonopy
from phonopy.file_IO import write_FORCE_CONSTANTS
from phonopy.structure.atoms import PhonopyAtoms
from potentials import Energy, Potential, default_for
from structures import read_structures
from tqdm import tqdm

import prim

WIDTH = 12.0  # Å, the least between the default supercell's opposite faces
AT_ONCE = 16  # atoms of the primitive cell


def read_crystal(path: Path) -> ase.Atoms:
    """The file's last frame. phonopy repeats every direction, so an open one gets a vacuum."""
    atoms = (read_structures(path, slice(-1, None)) or [ase.Atoms()])[0]
    periodic = atoms.cell[atoms.pbc]
    if not len(atoms) or not len(periodic) or np.linalg.matrix_rank(periodic) < len(periodic):
        raise SystemExit(
            f"{path} has no atoms in a cell that repeats, and a molecule has no bands. Give a "
            'crystal, a slab or a wire: a CIF, a POSCAR, or extxyz with Lattice and pbc="T T T".'
        )
    atoms.cell[~atoms.pbc] = 0
    atoms.cell = atoms.cell.complete()
    atoms.center(WIDTH, np.flatnonzero(~atoms.pbc))
    name = lambda i: f"{i + 1} {atoms.symbols[i]}"
    for i in np.flatnonzero(~(atoms.get_masses() > 0)):
        raise SystemExit(f"{path}: site {name(i)} has the mass {atoms[i].mass}. Give one above 0.")
    for i, j in zip(*neighbor_list("ij", atoms, 0.4)):
        raise SystemExit(
            f"{path}: sites {name(i)} and {name(j)} overlap. Give an ordered crystal, in Å."
        )
    return atoms


def read_potential(name: str) -> Potential:
    path, _, function = name.rpartition(":")
    sys.path.insert(0, str(Path(path).resolve().parent))  # as when that file is run by itself
    if not Path(path).is_file() or function not in (found := runpy.run_path(path)):
        raise SystemExit(f"--potential is {name}. Give a file and a function in it: FILE.py:NAME.")
    return found[function]


def energy_of(potential: Potential, atoms: ase.Atoms) -> Energy:
    try:
        value = jax.jit(energy := potential(atoms))(atoms.positions)
    except Exception as error:
        error.add_note("A potential takes ASE's Atoms, and returns a JAX function of positions.")
        raise
    if np.ndim(value):
        raise SystemExit(f"The energy has shape {np.shape(value)}. Return its sum.")
    if not np.isfinite(value):
        raise SystemExit(f"The energy is {value}. Is an atom paired with itself?")
    return energy


def to_phonopy(atoms: ase.Atoms) -> PhonopyAtoms:
    moments = atoms.get_initial_magnetic_moments()
    return PhonopyAtoms(
        symbols=list(atoms.symbols),
        cell=atoms.cell.array,
        scaled_positions=atoms.get_scaled_positions(),
        masses=atoms.get_masses(),
        magnetic_moments=moments if moments.any() else None,
    )


def to_ase(atoms: PhonopyAtoms, pbc: np.ndarray | bool = True) -> ase.Atoms:
    given = dict(masses=atoms.masses, magmoms=atoms.magnetic_moments, cell=atoms.cell, pbc=pbc)
    return ase.Atoms(numbers=atoms.numbers, positions=atoms.positions, **given)


def primitive_matrix(atoms: ase.Atoms) -> np.ndarray:
    """The least cell that repeats elements, masses and moments, as columns in the given cell's."""
    traits = np.c_[atoms.numbers, atoms.get_masses(), atoms.get_initial_magnetic_moments()]
    kinds = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    cell = atoms.cell.array, atoms.get_scaled_positions(), kinds
    vectors = spglib.standardize_cell(cell, to_primitive=True, no_idealize=True)[0]
    if not atoms.pbc.all():  # an open direction is normal to the rest, so reducing sets it apart
        vectors = minkowski_reduce(vectors)[0]
    found, rows = atoms.cell.scaled_positions(vectors), np.eye(3)
    rows[atoms.pbc] = found[(abs(found[:, ~atoms.pbc]) < 0.5).all(1)]
    rows[np.argmax(atoms.pbc)] *= np.sign(np.linalg.det(rows))  # phonopy needs the same hand
    return rows.T


def force_constants(energy: Energy, positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In phonopy's compact layout: (rows, atoms, 3, 3)."""
    found = []
    with tqdm(total=len(rows), desc="Force constants", unit="atom") as progress:
        for some in np.array_split(rows, -(-len(rows) // AT_ONCE)):
            found.append(np.asarray(prim.hessian(energy, rows=some)(positions)))
            progress.update(len(some))
    return np.ascontiguousarray(np.concatenate(found).transpose(0, 2, 1, 3))


def plot_bands(phonon: Phonopy, pbc: np.ndarray, title: str, file: Path) -> np.ndarray:
    # ASE wants the periodic vectors first, and along the first axes. Their lengths and angles stay.
    vectors = phonon.primitive.cell[pbc]
    upright = np.pad(np.linalg.cholesky(vectors @ vectors.T), (0, 3 - len(vectors)))
    path = Cell(upright).bandpath(npoints=400)
    phonon.run_qpoints(path.kpts[:, : len(vectors)] @ np.eye(3)[pbc])
    frequencies, (along, corners, names) = phonon.qpoints.frequencies, path.get_linear_kpoint_axis()
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel, jumps = figure.subplots(), np.flatnonzero(np.diff(along) == 0) + 1
    for piece in np.split(np.arange(len(along)), jumps):
        panel.plot(along[piece], frequencies[piece], color="C0", linewidth=1)
    ticks: dict[float, list[str]] = {}
    for corner, name in zip(corners, names, strict=True):
        ticks.setdefault(corner, []).append(name.replace("G", "Γ"))
    panel.set_xticks(list(ticks), ["|".join(both) for both in ticks.values()])
    panel.set(title=title, ylabel="Frequency (THz)", xlim=along[[0, -1]])
    panel.grid(axis="x")
    figure.savefig(file, dpi=130)
    return frequencies


def main(argv: Sequence[str] | None = None) -> Phonopy:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("structure", nargs="?", type=Path, metavar="STRUCTURE")
    parser.add_argument("--potential", metavar="FILE.py:NAME", help="your own, as above")
    parser.add_argument(
        "--supercell",
        nargs=3,
        type=int,
        metavar=("A", "B", "C"),
        help=f"by default, {WIDTH:g} Å wide",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("phonons"), metavar="FOLDER", help="by default, phonons"
    )
    options = parser.parse_args(argv)
    if options.supercell and min(options.supercell) < 1:
        parser.error("--supercell takes three whole numbers, each 1 or more.")
    jax.config.update("jax_enable_x64", True)
    atoms = (
        read_crystal(options.structure) if options.structure else bulk("Si", a=5.431, cubic=True)
    )
    potential = read_potential(options.potential) if options.potential else default_for(atoms)
    wide = np.where(atoms.pbc, np.ceil(WIDTH * atoms.cell.reciprocal().lengths()), 1)
    repeats = np.array(options.supercell or wide, int)
    if (repeats[~atoms.pbc] > 1).any():
        parser.error(f"--supercell must be 1 where the file is not periodic: pbc is {atoms.pbc}.")
    phonon = Phonopy(to_phonopy(atoms), np.diag(repeats), primitive_matrix=primitive_matrix(atoms))
    supercell, rows = to_ase(phonon.supercell, atoms.pbc), phonon.primitive.p2s_map
    title = f"{atoms.get_chemical_formula('metal', empirical=True)}, by {potential.__name__}"
    print(f"{title}: {len(rows)} rows for a supercell of {len(supercell)} atoms")
    masses = sorted(set(zip(atoms.symbols, atoms.get_masses().round(3))))
    print("Masses:", ", ".join(f"{symbol} {mass:g}" for symbol, mass in masses))
    if not options.potential:
        print(" ".join((potential.__doc__ or "").split()), "For your own, see --help.")
    constants = force_constants(energy_of(potential, supercell), supercell.positions, rows)
    if not np.isfinite(constants).all():
        raise SystemExit(
            "A force constant is not finite. prim.explain(energy, x, order=2) says why."
        )
    phonon.force_constants = constants
    options.out.mkdir(parents=True, exist_ok=True)
    write_FORCE_CONSTANTS(constants, options.out / "FORCE_CONSTANTS", p2s_map=rows)
    phonon.save(options.out / "phonopy.yaml", settings={"force_constants": True})
    frequencies = plot_bands(phonon, atoms.pbc, title, options.out / "bands.png")
    print(f"Frequencies from {frequencies.min():z.2f} to {frequencies.max():.2f} THz")
    if frequencies.min() < -0.05:
        print(
            "A negative one is imaginary: relax the crystal with this potential, or it is unstable."
        )
    print(f"Wrote FORCE_CONSTANTS, phonopy.yaml and bands.png in {options.out}")
    return phonon


if __name__ == "__main__":
    main()
