"""The phonon example, against finite displacements of ASE's own EMT, and springs by hand."""

import sys

import ase.io
import numpy as np
import phonons
import phonopy
import pytest
from ase import units
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.phonons import Phonons
from phonopy.file_IO import parse_FORCE_CONSTANTS


def test_an_alloy_from_a_file(x64, tmp_path):
    alloy = bulk("Cu", a=3.75, cubic=True)
    alloy.symbols[0] = "Au"
    ase.io.write(tmp_path / "POSCAR", alloy)
    found = phonons.main([str(tmp_path / "POSCAR"), "--out", str(tmp_path), "--supercell", *"222"])
    atoms, forces = phonons.to_ase(found.supercell), []
    for step in 1e-4, -1e-4:
        moved = atoms.copy()
        moved.positions[found.primitive.p2s_map[1], 0] += step
        forces.append(EMT().get_forces(moved))
    written = parse_FORCE_CONSTANTS(tmp_path / "FORCE_CONSTANTS")
    np.testing.assert_allclose(written[1, :, 0], (forces[1] - forces[0]) / 2e-4, atol=1e-5)
    np.testing.assert_allclose(written.sum(1), 0, atol=1e-12)
    assert phonopy.load(tmp_path / "phonopy.yaml").force_constants.shape == written.shape
    assert (tmp_path / "bands.png").stat().st_size > 10_000


THZ = np.sqrt(units._e / units._amu) / (2 * np.pi * 100)  # of 1 eV/Å² on a mass of 1

# Nearest neighbours pull as springs of no length: 1 eV/Å², or 2 between opposed moments.
SPRINGS = """
from potentials import bonds_of
def own(atoms):
    i, j, bonds = bonds_of(atoms, 2.1)
    moments = atoms.get_initial_magnetic_moments().reshape(len(atoms), -1)
    stiffness = 1 + ((moments[i] * moments[j]).sum(1) < 0)
    return lambda x: stiffness @ (bonds(x) ** 2).sum(1) / 4
"""


@pytest.fixture
def run(x64, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SPRINGS)

    def run(atoms, *options, name="a.extxyz"):
        ase.io.write(name, atoms)
        return phonons.main([name, *options])

    return run


def saved_frequencies(q):
    saved = phonopy.load("phonons/phonopy.yaml")
    saved.run_qpoints([saved.primitive.cell @ q])
    return saved.qpoints.frequencies[0]


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    "given, stiffness, masses",
    [
        (dict(masses=[6, 7] * 2), 1, (6, 7)),
        (dict(magmoms=[1, -1] * 2), 2, (6.94, 6.94)),
        (dict(magmoms=[[1, 0, 1], [-1, 0, -1]] * 2), 2, (6.94, 6.94)),
    ],
)
@pytest.mark.sweep(2)
def test_a_chain_of_two_kinds_of_lithium(run, axis, given, stiffness, masses):
    along = np.eye(3)[axis]
    places, cell = np.outer([0, 2, 4, 6], along), np.diag(1 + 7 * along)
    found = run(ase.Atoms("Li4", places, cell=cell, pbc=along, **given), "--potential=own.py:own")
    assert (len(found.primitive), len(found.supercell)) == (2, 8)
    at_the_edge = np.sort(np.repeat(THZ * np.sqrt(2 * stiffness / np.array(masses)), 3))
    np.testing.assert_allclose(saved_frequencies(along / 8), at_the_edge, 1e-5)
    np.testing.assert_allclose(found.qpoints.frequencies[-1], at_the_edge, 1e-5)


def test_an_antiferromagnet_keeps_both_sublattices(run):
    iron = bulk("Fe", a=2.4, cubic=True) * (2, 1, 1)
    iron.calc = SinglePointCalculator(iron, magmoms=[2.2001, -2.1999] * 2)
    found = run(iron, "--potential=own.py:own", "--supercell", *"111")
    assert len(found.primitive) == 2
    optical = THZ * np.sqrt(2 * 8 * 2 / 55.845)
    np.testing.assert_allclose(saved_frequencies(np.zeros(3))[3:], optical, 1e-5)


@pytest.mark.parametrize("shape", ["slab", "left-handed"])
def test_copper_against_ase(run, shape):
    if shape == "slab":  # with no third vector, and open along the first axis
        atoms, repeats = fcc111("Cu", (1, 1, 2)), (1, 5, 5)
        atoms.cell, atoms.pbc = atoms.cell[[2, 0, 1]], atoms.pbc[[2, 0, 1]]
        found = run(atoms * (1, 2, 1), "--supercell", *"155")
        assert not found.qpoints.qpoints[:, 0].any()
    else:
        atoms, repeats = bulk("Cu"), (3, 3, 3)
        atoms.cell = atoms.cell[[1, 0, 2]]
        found = run(atoms, "--supercell", *"333", name="POSCAR")
    theirs, q = Phonons(atoms, EMT(), repeats, delta=1e-4), np.array([0, 1, 2]) / repeats
    theirs.run()
    theirs.read(acoustic=False)
    expected = theirs.band_structure(q[None], verbose=False)[0] * units._e / units._hplanck / 1e12
    np.testing.assert_allclose(saved_frequencies(q @ atoms.cell.reciprocal()), expected, 1e-5)


def test_what_cannot_be_done_is_refused_and_writes_nothing(run, tmp_path, capsys):
    with pytest.raises(SystemExit, match="no built-in potential for NaCl.*--potential"):
        run(bulk("NaCl", "rocksalt", a=5.64))
    for cell in None, [9, 9, 9]:
        with pytest.raises(SystemExit, match="a molecule has no bands"):
            run(ase.Atoms("Cu3", 2 * np.eye(3), cell=cell))
    with pytest.raises(SystemExit):
        run(fcc111("Cu", (1, 1, 2)), "--supercell", *"222")
    assert "--supercell must be 1 where" in capsys.readouterr().err
    assert not (tmp_path / "phonons").exists()


def cif(*sites):
    cell = [f"_cell_length_{a} 4" for a in "abc"]
    cell += [f"_cell_angle_{a} 90" for a in ("alpha", "beta", "gamma")]
    columns = [f"_atom_site_{a}" for a in "label fract_x fract_y fract_z occupancy".split()]
    return "\n".join(["data_a", *cell, "loop_", *columns, *sites])


def pdb(symbol, share, group="P 1"):
    site = "ATOM  {:5} {:4} MOL     1    {x:8.3f}{x:8.3f}{x:8.3f}{:>6}  0.00          {:>2}\n"
    cell = f"CRYST1{'    4.000' * 3}{'  90.00' * 3} {group}\n"
    return cell + site.format(1, "LI", "", "LI", x=0) + site.format(2, "H1", share, symbol, x=2)


def xyz(column, *sites):
    header = f'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3{column}'
    return "\n".join(["2", header, *sites, ""])


def lammps(masses):
    box = "".join(f"0 4 {a}lo {a}hi\n" for a in "xyz")
    return (
        f"a\n\n2 atoms\n2 atom types\n{box}\n{masses}\n\nAtoms # atomic\n\n1 1 0 0 0\n2 2 2 2 2\n"
    )


POSCAR = "a\n1\n4 0 0\n0 4 0\n0 0 4\n{}\n1 1\nCartesian\n0 0 0\n2 2 2\n"
DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\n"
    "ITEM: ATOMS id {} mass x y z\n1 {} 6 0 0 0\n2 {} 2 2 2 2\n"
)
ESPRESSO = (
    "&SYSTEM\nibrav=0, nat=2, ntyp=2, starting_magnetization(1)=1, starting_magnetization(2)=-1\n"
    "/\nATOMIC_SPECIES\nFe1 54 a\nFe2 57 a\nCELL_PARAMETERS angstrom\n4 0 0\n0 4 0\n0 0 4\n"
    "ATOMIC_POSITIONS crystal\nFe1 0 0 0\nFe2 .5 .5 .5\n"
)
LID, LIT = ("LiH", [6.94, 2.014]), ("LiH", [6.94, 3.016])
FILES = [
    ("a.cif", cif("Li1 0 0 0 .", "D1 .5 .5 .5 ?"), *LID),
    ("a.cif", cif("Li1 0 0 0 1.0(0)", "T1 .5 .5 .5 ."), *LIT),
    ("a.pdb", pdb("D", "1.00"), *LID),
    ("a.pdb", pdb("T", "") + "ENDMDL\nEND\n", *LIT),
    ("POSCAR", POSCAR.format("Li D"), *LID),
    ("a.xyz", xyz("", "Li 0 0 0", "T 2 2 2"), *LIT),
    ("a.xyz", xyz(":mass:R:1", "Si 0 0 0 30", "D 2 2 2 2"), "SiH", [30, 2]),
    ("a.data", lammps("Masses\n\n1 29.974 # Si\n2 2.014 # D"), "SiH", [29.974, 2.014]),
    ("a.lmp", lammps("Atom Type Labels\n\n1 Si\n2 H\n\nMasses\n\n1 30\n2 3"), "SiH", [30, 3]),
    ("data.a", lammps("Masses\n\n1 28.06\n2 12"), "SiC", [28.06, 12]),
    ("a.dump", DUMP.format("element", "Li", "H"), "LiH", [6, 2]),
    ("a.pwi", ESPRESSO, "Fe2", [54, 57]),
]


@pytest.mark.parametrize("name, text, formula, masses", FILES, ids=[row[0] for row in FILES])
@pytest.mark.parametrize("encoding, newline", [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_format_gives_its_masses(tmp_path, name, text, formula, masses, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    atoms = phonons.read_crystal(tmp_path / name)
    assert str(atoms.symbols) == formula
    np.testing.assert_allclose(atoms.get_masses(), masses, atol=1e-3)
    np.testing.assert_allclose(atoms.positions, [[0, 0, 0], [2, 2, 2]], atol=1e-12)
    assert atoms.get_initial_magnetic_moments().tolist() == ([1, -1] if "pwi" in name else [0, 0])


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.xyz.gz", "a.con"])
def test_silicon_30_as_ase_writes_it(tmp_path, name):
    silicon = bulk("Si", cubic=True)
    silicon.set_masses([29.974] * 8)
    ase.io.write(tmp_path / name, silicon)
    atoms = phonons.read_crystal(tmp_path / name)
    assert atoms.pbc.all() and atoms.get_masses().tolist() == [29.974] * 8


REFUSED = [
    ("a.cif", cif("Na1 0 0 0 .5", "K1 0 0 0 .5"), "site Na1 has the occupancy 0.5"),
    ("a.cif", cif("Na1 0 0 0 .", "K1 0 0 0 ."), "site Na/K has"),
    ("a.cif", cif("Fe1 0 0 0 1", "_atom_site_moment.label Fe1"), "magnetic CIF"),
    ("a.pdb", pdb("H", "0.50"), "site 2 H1 has the occupancy 0.5"),
    ("a.pdb", pdb("H", "1.00", "F m -3 m"), "space group, here F m -3 m"),
    ("a.xyz", xyz(":occupancy:R:1", "Li 0 0 0 1", "H 2 2 2 .5"), "site 2 H has the occupancy 0.5"),
    ("a.xyz", xyz("", "Na 0 0 0", "K 4 0 0"), "sites 1 Na and 2 K overlap"),
    ("a.xyz", xyz(":masses:R:1", "Li 0 0 0 7", "H 2 2 2 0"), "site 2 H has the mass 0"),
    ("a.res", "CELL 1 4 4 4 90 90 90\nSFAC Li\nLi 1 0.0 0.0 0.0 10.5\n", "site Li has the occ"),
    ("a.data", lammps("Masses\n\n1 29.974\n2 12"), "atom type 1 has no element"),
    ("a.data", lammps(""), "atom type 1 has no element"),
    ("a.dump", DUMP.format("type", 1, 2), "no column 'element'"),
]


@pytest.mark.parametrize("name, text, message", REFUSED, ids=[row[2] for row in REFUSED])
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit, match=message):
        phonons.read_crystal(tmp_path / name)


@pytest.mark.parametrize("energy, message", [("x", "its sum"), ("x.sum() / 0", "energy is inf")])
def test_a_bad_energy_is_refused(x64, tmp_path, monkeypatch, energy, message):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside_it.py").write_text("")
    (tmp_path / "own.py").write_text(f"import beside_it\nown = lambda atoms: lambda x: {energy}")
    with pytest.raises(SystemExit, match=message):
        phonons.main(["--potential", f"{tmp_path}/own.py:own", "--supercell", *"111"])
