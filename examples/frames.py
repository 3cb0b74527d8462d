"""The force field's data: frames from ASE, and batches of them as padded graphs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ase
import ase.io
import jax
import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.neighborlist import neighbor_list

CUTOFF = 5.0  # Å


class Graphs(NamedTuple):
    """Frames side by side as one graph. An index out of range marks a padding atom or edge."""

    positions: Any  # (atoms, 3)
    species: Any  # (atoms,)
    frame: Any  # (atoms,)
    senders: Any  # (edges,)
    receivers: Any  # (edges,)
    shifts: Any  # (edges, 3): from the sender to its periodic image
    energies: Any  # (frames,)
    forces: Any  # (atoms, 3)
    sizes: Any  # (frames,): the number of atoms
    components: Any  # (): how many force components this graph counts as, in a mean over several


def copper_frames(count: int, seed: int = 0) -> list[ase.Atoms]:
    """A 13-atom icosahedron, shaken by random amounts."""
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = Icosahedron("Cu", 2)
        atoms.positions += rng.normal(scale=rng.uniform(0.03, 0.15), size=(len(atoms), 3))
        atoms.calc = EMT()
        labels = dict(energy=atoms.get_potential_energy(), forces=atoms.get_forces())
        atoms.calc = SinglePointCalculator(atoms, **labels)
        frames.append(atoms)
    return frames


def read_frames(path: Path) -> list[ase.Atoms]:
    try:
        frames = ase.io.read(path, index=":", do_not_split_by_at_sign=True)
    except Exception as error:
        raise SystemExit(f"ASE cannot read {path}: {type(error).__name__}: {error}") from None
    if len(frames) < 2:
        raise SystemExit(
            f"{path} has {len(frames)} frame(s). Give 2 or more, so that one is held out."
        )
    return list(frames)


def labels_of(atoms: ase.Atoms, number: int) -> tuple[float, np.ndarray]:
    """A frame's energy and forces, from its calculator or from a field with a usual name."""
    fields = {**atoms.info, **atoms.arrays, **getattr(atoms.calc, "results", {})}
    fields = {name.lower(): value for name, value in fields.items()}
    found = []
    for names in (("energy", "ref_energy", "free_energy"), ("forces", "ref_forces", "force")):
        value = next((fields[name] for name in names if name in fields), None)
        if value is None or not np.isfinite(np.asarray(value, float)).all():
            raise SystemExit(
                f"Frame {number} has no finite {names[0]} under any of the names "
                f"{', '.join(names)}. "
                f"Its fields are: {', '.join(fields)}."
            )
        found.append(value)
    return float(found[0]), np.asarray(found[1], float)


class Dataset:
    """Frames as graphs. Labels are scaled to unit forces, less each element's mean energy."""

    def __init__(self, frames: Sequence[ase.Atoms], held_out: float = 0.2, seed: int = 0) -> None:
        self.frames, labels = frames, [labels_of(atoms, i) for i, atoms in enumerate(frames)]
        order = np.random.default_rng(seed).permutation(len(frames))
        self.test, self.train = np.split(order, [max(1, round(held_out * len(frames)))])
        self.elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        counts = np.array([(a.numbers[:, None] == self.elements).sum(0) for a in frames])
        total = np.array([energy for energy, _ in labels])
        per_element = np.linalg.lstsq(counts[self.train], total[self.train])[0]
        self.unit = float(np.concatenate([labels[i][1] for i in self.train]).std()) or 1.0
        self.energies = (total - counts @ per_element) / self.unit
        self.forces = [forces / self.unit for _, forces in labels]
        self.edges = [neighbor_list("ijS", atoms, CUTOFF) for atoms in frames]
        self.most_atoms = max(map(len, frames))
        self.most_edges = max(1, *(len(receivers) for receivers, _, _ in self.edges))

    def batch(self, chosen: Sequence[int]) -> Graphs:
        count, n, m = len(chosen), self.most_atoms, self.most_edges
        positions, forces = np.zeros((2, count, n, 3), "float32")
        species, frame = np.zeros((count, n), "int32"), np.full((count, n), count, "int32")
        senders, receivers = np.full((2, count, m), count * n, "int32")
        shifts = np.zeros((count, m, 3), "float32")
        shifts[..., 0] = CUTOFF  # a padding edge is as long as the cutoff, where messages vanish
        for k, i in enumerate(chosen):
            atoms, (first, second, images) = self.frames[i], self.edges[i]
            real, linked = np.s_[k, : len(atoms)], np.s_[k, : len(first)]
            positions[real], forces[real], frame[real] = atoms.positions, self.forces[i], k
            species[real] = np.searchsorted(self.elements, atoms.numbers)
            receivers[linked], senders[linked] = first + k * n, second + k * n
            shifts[linked] = images @ atoms.cell.array
        sizes = np.array([len(self.frames[i]) for i in chosen], "float32")
        flat = lambda *arrays: [array.reshape(-1, *array.shape[2:]) for array in arrays]
        return Graphs(
            *flat(positions, species, frame, senders, receivers, shifts),
            self.energies[list(chosen)].astype("float32"),
            *flat(forces),
            sizes,
            np.asarray(3 * sizes.sum()),
        )

    def sharded_batch(self, chosen: Sequence[int]) -> Graphs:
        """One graph on each device. All processes choose alike, and each builds its own."""
        parts = np.reshape(chosen, (jax.process_count(), jax.local_device_count(), -1))
        share = np.float32(3 * sum(len(self.frames[i]) for i in chosen) / jax.device_count())
        mine = [self.batch(part)._replace(components=share) for part in parts[jax.process_index()]]
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), jax.P("data"))
        spread = lambda *arrays: jax.make_array_from_process_local_data(sharding, np.stack(arrays))
        return jax.tree.map(spread, *mine)
