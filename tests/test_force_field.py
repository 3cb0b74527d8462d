import os
import re
import socket
import subprocess
import sys

import ase.io
import force_field
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from frames import Dataset, labels_of, read_frames


def test_training_lowers_the_held_out_force_error_fivefold():
    before, after = force_field.main(["--frames", "60", "--steps", "250", "--batch", "8"])
    assert after < before / 5


def alloys():
    """Periodic, of two elements and of two sizes."""
    for seed in range(4):
        atoms = bulk("Cu", cubic=seed % 2 == 0) * (1, 1, 2)
        atoms.symbols[0] = "Au"
        atoms.rattle(0.1, seed=seed)
        atoms.calc = EMT()
        atoms.get_forces()
        yield atoms


def test_a_file_of_mixed_frames_is_padded_without_effect(tmp_path):
    ase.io.write(tmp_path / "alloys.extxyz", list(alloys()))
    frames = read_frames(tmp_path / "alloys.extxyz")
    params, data = force_field.initial_params(2), Dataset(frames)
    padded = force_field._predict(params, data.batch([0, 1]))
    alone = force_field._predict(params, Dataset([frames[1]] * 2).batch([0]))
    np.testing.assert_allclose(padded[0][1], alone[0][0], rtol=1e-4)
    np.testing.assert_allclose(padded[1][8:10], alone[1], rtol=1e-3, atol=1e-5)
    assert not padded[1][10:].any()


@pytest.mark.parametrize("lacking, expected", [((), [-1, -2, -3]), ((1,), [1, 2, 3])])
def test_the_free_energy_is_taken_if_every_frame_has_it(tmp_path, capsys, lacking, expected):
    header = "Properties=species:S:1:pos:R:3:forces:R:3"
    free = ["" if i in lacking else f"free_energy={-1 - i}" for i in range(3)]
    text = "".join(f"1\n{header} energy={1 + i} {free[i]}\nD 0 0 0 0 0 {i}\n" for i in range(3))
    (tmp_path / "a.xyz").write_text(text, encoding="utf-8-sig")
    labels = labels_of(read_frames(tmp_path / "a.xyz"))
    assert [(energy, forces[0, 2]) for energy, forces in labels] == list(zip(expected, range(3)))
    assert ("Frame 1 has no free_energy" in capsys.readouterr().out) == bool(lacking)


def test_two_kinds_of_energy_are_not_mixed():
    labels = dict(energy=1.0), dict(free_energy=1.0)
    frames = [ase.Atoms("H", info=each | {"forces": np.zeros((1, 3))}) for each in labels]
    with pytest.raises(SystemExit, match="Frame 1 has no finite energy"):
        labels_of(frames)


def test_a_file_without_labels_is_refused(tmp_path):
    ase.io.write(tmp_path / "bare.xyz", [bulk("Cu")] * 2)
    with pytest.raises(SystemExit, match="Frame 0 has no finite energy"):
        force_field.main([str(tmp_path / "bare.xyz")])
    with pytest.raises(SystemExit, match="cannot read"):
        force_field.main([str(tmp_path / "missing.xyz")])


@pytest.mark.sweep(0)
def test_two_processes_get_the_loss_of_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        force_field.__file__,
        "--frames",
        "10",
        "--steps",
        "3",
        "--batch",
        "4",
    ]
    shared = ["--coordinator", coordinator, "--processes", "2", "--process-id"]
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
    }
    runs = [
        subprocess.Popen(command + more, stdout=subprocess.PIPE, text=True, env=environment)
        for more in ([], [*shared, "0"], [*shared, "1"])
    ]
    try:
        printed = [run.communicate(timeout=300)[0] for run in runs]
    finally:
        for run in runs:
            run.kill()
    losses = [float(re.search(r"loss is (\S+)", text)[1]) for text in printed]
    np.testing.assert_allclose(losses[1:], losses[0], rtol=1e-4)
