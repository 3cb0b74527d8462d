"""The phonon example, against finite displacements of ASE's own EMT."""

import sys

import ase.io
import numpy as np
import phonons
import phonopy
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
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


def test_a_molecule_is_refused(x64, tmp_path):
    ase.io.write(tmp_path / "water.xyz", ase.Atoms("H2O", np.eye(3)))
    with pytest.raises(SystemExit, match="no atoms in a cell"):
        phonons.main([str(tmp_path / "water.xyz")])


def test_a_shared_site_is_refused(x64, tmp_path):
    salt = bulk("NaCl", "rocksalt", a=5.64)
    salt.info["occupancy"] = {"0": {"Na": 0.5, "K": 0.5}, "1": {"Cl": 1}}
    salt.new_array("spacegroup_kinds", np.arange(2))
    ase.io.write(tmp_path / "salt.cif", salt)
    with pytest.raises(SystemExit, match="Give an ordered crystal"):
        phonons.main([str(tmp_path / "salt.cif")])


@pytest.mark.parametrize("energy, message", [("x", "its sum"), ("x.sum() / 0", "energy is inf")])
def test_a_bad_energy_is_refused(x64, tmp_path, monkeypatch, energy, message):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "beside_it.py").write_text("")
    (tmp_path / "own.py").write_text(f"import beside_it\nown = lambda atoms: lambda x: {energy}")
    with pytest.raises(SystemExit, match=message):
        phonons.main(["--potential", f"{tmp_path}/own.py:own", "--supercell", *"111"])
