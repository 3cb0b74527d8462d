"""Reading atoms from a file, with the masses, moments and occupancies that ASE's readers drop."""

import io
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest.mock import patch

import ase
import ase.io
import numpy as np
from ase.data import atomic_masses, atomic_numbers, chemical_symbols
from ase.io import cif, espresso, formats

# ASE has no symbols for these, so it reads each as an element that no crystal holds.
ISOTOPES = {"D": (117, 2.014102), "T": (118, 3.016049)}  # that stand-in's number, and the mass


class Unusable(Exception):
    """ASE would read the file, but as other atoms than it describes."""


def require_full(sites: Iterable[tuple[str, float]]) -> None:
    for name, occupancy in sites:
        if not occupancy >= 0.999:
            raise Unusable(
                f"site {name} has the occupancy {occupancy:g}. Give an ordered crystal, with one "
                "whole atom on each site."
            )


def read_cif(text: str) -> list[ase.Atoms]:
    frames = []
    for block in filter(cif.CIFBlock.has_structure, cif.parse_cif(io.StringIO(text))):
        if any(tag.startswith("_atom_site_moment") for tag in block):
            raise Unusable(
                "ASE does not read the moments or the symmetry of a magnetic CIF. Give the whole "
                "magnetic cell as extxyz, with a column initial_magmoms."
            )
        names = block.get("_atom_site_label") or block.get_symbols()
        given = block.get("_atom_site_occupancy", ["."] * len(names))
        shares = [1.0 if share in (".", "?") else float(share) for share in given]
        require_full(zip(names, shares))
        tags = {**block, "_atom_site_occupancy": shares}
        frames.append(cif.CIFBlock(block.name, tags).get_atoms())
    return frames


def read_pdb(text: str) -> list[ase.Atoms]:
    lines = [line.ljust(80) for line in text.splitlines()]
    for i, line in enumerate(lines):
        if line.startswith("CRYST1") and line[6:33].split() == ["1.000"] * 3:
            lines[i] = ""  # how the format says that there is no cell
        elif line.startswith("CRYST1") and line[55:66].replace(" ", "") not in ("", "P1"):
            raise Unusable(
                f"ASE does not apply a PDB file's space group, here {line[55:66].strip()}. Give a "
                "CIF, or list the whole cell and write P 1."
            )
        elif line.startswith(("ATOM", "HETATM")):
            require_full([(" ".join(line[6:16].split()), float(line[54:60].strip() or 1))])
            if (symbol := line[76:78].strip() or line[12:16].strip(" 0123456789")) in ISOTOPES:
                lines[i] = line[:76] + chemical_symbols[ISOTOPES[symbol][0]]
    frames = ase.io.read(io.StringIO("\n".join(lines)), ":", "proteindatabank", read_arrays=False)
    return [atoms for atoms in frames if len(atoms)]  # an END after ENDMDL makes an empty one


def read_lammps_data(text: str) -> list[ase.Atoms]:
    """ASE takes the element of the nearest mass, so that silicon-30 would be phosphorus."""
    atoms = ase.io.read(io.StringIO(text), format="lammps-data")
    named = re.findall(r"^ *(\d+)[ \t]+(?:[\d.]+[ \t]*#[ \t]*)?([A-Z][a-z]?)[ \t]*$", text, re.M)
    symbols = {int(kind): symbol for kind, symbol in named if symbol in atomic_numbers}
    for i, (kind, mass) in enumerate(zip(atoms.arrays["type"], atoms.get_masses())):
        if kind in symbols:
            atoms.numbers[i] = atomic_numbers[symbols[kind]]
        elif not atoms.has("masses") or abs(mass - atomic_masses[atoms.numbers[i]]) > 0.05:
            raise Unusable(
                f"atom type {kind} has no element, nor an element's usual mass. Name it in the "
                f"section Masses, as in '{kind} 29.974 # Si'."
            )
    return [atoms]


def read_lammps_dump(text: str) -> list[ase.Atoms]:
    if not re.search(r"ITEM: ATOMS.* element\b", text):
        raise Unusable("the dump has no column 'element'. Add it, with dump_modify element.")
    text = re.sub(r"(ITEM: ATOMS.*) mass\b", r"\1 d_mass", text)  # ASE keeps a custom column
    return ase.io.read(io.StringIO(text), ":", "lammps-dump-text")


def read_espresso(text: str) -> list[ase.Atoms]:
    """ASE drops the masses, and gives Fe1 the moment of Fe2."""
    atoms = ase.io.read(io.StringIO(text), format="espresso-in")
    settings, cards = espresso.read_fortran_namelist(io.StringIO(text))
    system = settings["system"]
    names, masses, _ = zip(*espresso.get_atomic_species(cards, system["ntyp"]))
    sites = espresso.get_atomic_positions(cards, len(atoms), atoms.cell.array, alat=1)
    kinds = [names.index(site[0]) for site in sites]
    atoms.set_masses([masses[k] if masses[k] > 0 else None for k in kinds])
    moments = [system.get(f"starting_magnetization({k + 1})", 0) for k in kinds]
    atoms.set_initial_magnetic_moments(moments)
    return [atoms]


READERS: dict[str, Callable[[str], list[ase.Atoms]]] = {
    "cif": read_cif,
    "espresso-in": read_espresso,
    "lammps-data": read_lammps_data,
    "lammps-dump-text": read_lammps_dump,
    "proteindatabank": read_pdb,
}


def parse(path: Path, index: slice) -> list[ase.Atoms]:
    kind = formats.filetype(str(path))
    known = formats.ioformats.get(kind)
    if kind == "res":  # SHELX adds 10 to an occupancy that is not refined
        sites = re.findall(rb"^(\w+) +\d+(?: +-?\d*\.\d+){3} +([\d.]+)", path.read_bytes(), re.M)
        require_full((name.decode(), float(share) % 10) for name, share in sites)
    if known and kind not in READERS and (known.isbinary or not known.acceptsfd):
        return ase.io.read(path, index, kind, do_not_split_by_at_sign=True)
    binary = formats.open_with_compression(str(path), "rb")
    with io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace") as file:
        if not (head := file.read(4096).strip()):
            raise Unusable("the file is empty. Save the structure again.")
        if re.search(r"^\s*\d+\s+atom types", head, re.M):
            kind = "lammps-data"  # LAMMPS's files have no suffix of their own
        elif "ITEM: TIMESTEP" in head:
            kind = "lammps-dump-text"
        file.seek(0)
        if kind in READERS:
            return READERS[kind](file.read())[index]
        frames = ase.io.read(file, index, kind)
    if kind in ("eon", "mustem"):  # always periodic, but ASE leaves pbc unset
        for atoms in frames:
            atoms.pbc = True
    return frames


def completed(atoms: ase.Atoms) -> ase.Atoms:
    """With the masses and the moments where ASE looks for them, under whatever name they came."""
    is_column = lambda value: np.shape(value)[:1] == (len(atoms),)
    fields = {**atoms.arrays, **getattr(atoms.calc, "results", {})}
    fields = {name.lower(): value for name, value in fields.items() if is_column(value)}
    column = lambda *names: next((fields[name] for name in names if name in fields), None)
    if (masses := column("masses", "mass", "d_mass")) is not None:
        atoms.set_masses(masses)
    for number, mass in ISOTOPES.values():
        if (chosen := atoms.numbers == number).any():
            old = atoms.get_masses()
            atoms.set_masses(np.where(chosen & (old == atomic_masses[number]), mass, old))
            atoms.numbers[chosen] = 1
    if (moments := column("magmoms", "magmom", "magnetic_moments", "magnetic_moment")) is not None:
        atoms.arrays["initial_magmoms"] = np.round(moments, 2)  # noise would break the symmetry
    if (shares := column("occupancy", "occupancies", "occ")) is not None:
        require_full((f"{i + 1} {atoms.symbols[i]}", share) for i, share in enumerate(shares))
    for site in atoms.info.get("occupancy", {}).values():
        stated = [share for share in site.values() if share not in (".", "?")]
        require_full([("/".join(site), min([1 / len(site), *stated]))])
    return atoms


def read_structures(path: Path, index: slice = slice(None)) -> list[ase.Atoms]:
    try:
        with patch.dict(atomic_numbers, {name: number for name, (number, _) in ISOTOPES.items()}):
            return [completed(atoms) for atoms in parse(path, index)]
    except Unusable as error:
        raise SystemExit(f"{path}: {error}") from None
    except Exception as error:
        raise SystemExit(
            f"ASE cannot read {path}: {error!r}. It needs a name that shows the format, such as "
            "POSCAR or NaCl.cif, and text must be saved as UTF-8."
        ) from None
