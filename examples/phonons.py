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
from typing import Any

import ase
import ase.io
import jax
import numpy as np
from ase.build import bulk
from ase.cell import Cell
from matplotlib.figure import Figure
from phonopy import Phonopy
from phonopy.file_IO import write_FORCE_CONSTANTS
from phonopy.structure.atoms import PhonopyAtoms
from phonopy.structure.cells import guess_primitive_matrix
from potentials import Energy, Potential, default_for
from tqdm import tqdm

import prim

WIDTH = 12.0  # Å, the least between the default supercell's opposite faces
AT_ONCE = 16  # atoms of the primitive cell


def read_crystal(path: Path) -> ase.Atoms:
    try:
        atoms = ase.io.read(path, index=-1, do_not_split_by_at_sign=True)
    except Exception as error:
        raise SystemExit(
            f"ASE cannot read {path}: {error!r}. It needs a name that shows the format, such as "
            "POSCAR or NaCl.cif, and a CIF must be saved without a byte-order mark."
        ) from None
    if not isinstance(atoms, ase.Atoms) or not len(atoms) or atoms.cell.rank < 3:
        raise SystemExit(
            f"{path} has no atoms in a cell. Give a crystal, as a CIF or a POSCAR does."
        )
    for site in atoms.info.get("occupancy", {}).values():
        if len(site) > 1 or min(site.values()) < 0.999:
            raise SystemExit(f"{path} has a site with occupancies {site}. Give an ordered crystal.")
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
    places = atoms.get_scaled_positions()
    return PhonopyAtoms(symbols=list(atoms.symbols), cell=atoms.cell.array, scaled_positions=places)


def to_ase(atoms: Any) -> ase.Atoms:
    return ase.Atoms(numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell, pbc=True)


def force_constants(energy: Energy, positions: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """In phonopy's compact layout: (rows, atoms, 3, 3)."""
    found = []
    with tqdm(total=len(rows), desc="Force constants", unit="atom") as progress:
        for some in np.array_split(rows, -(-len(rows) // AT_ONCE)):
            found.append(np.asarray(prim.hessian(energy, rows=some)(positions)))
            progress.update(len(some))
    return np.ascontiguousarray(np.concatenate(found).transpose(0, 2, 1, 3))


def plot_bands(phonon: Phonopy, title: str, file: Path) -> np.ndarray:
    path = Cell(phonon.primitive.cell).bandpath(npoints=400)
    phonon.run_qpoints(path.kpts)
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
    repeats = options.supercell or np.ceil(WIDTH * atoms.cell.reciprocal().lengths()).astype(int)
    cell = to_phonopy(atoms)
    phonon = Phonopy(cell, np.diag(repeats), primitive_matrix=guess_primitive_matrix(cell))
    supercell, rows = to_ase(phonon.supercell), phonon.primitive.p2s_map
    title = f"{atoms.get_chemical_formula('metal', empirical=True)}, by {potential.__name__}"
    print(f"{title}: {len(rows)} rows for a supercell of {len(supercell)} atoms")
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
    frequencies = plot_bands(phonon, title, options.out / "bands.png")
    print(f"Frequencies from {frequencies.min():z.2f} to {frequencies.max():.2f} THz")
    if frequencies.min() < -0.05:
        print(
            "A negative one is imaginary: relax the crystal with this potential, or it is unstable."
        )
    print(f"Wrote FORCE_CONSTANTS, phonopy.yaml and bands.png in {options.out}")
    return phonon


if __name__ == "__main__":
    main()
