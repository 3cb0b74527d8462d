"""The force field's data: frames from ASE, and batches of them as padded graphs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import ase
import jax
import numpy as np
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.cluster import Icosahedron
from ase.neighborlist import neighbor_list
from structures import read_structures

CUTOFF = 5.0  # Å
FREE_ENERGY, ENERGY = ("free_energy", "ref_free_energy"), ("energy", "ref_energy")
FORCES = ("forces", "ref_forces", "force")

Array = np.ndarray | jax.Array


class Graphs(NamedTuple):
    """Frames side by side as one graph. An index out of range marks a padding atom or edge."""

    positions: Array  # (atoms, 3)
    species: Array  # (atoms,)
    frame: Array  # (atoms,)
    senders: Array  # (edges,)
    receivers: Array  # (edges,)
    shifts: Array  # (edges, 3): from the sender to its periodic image
    energies: Array  # (frames,)
    forces: Array  # (atoms, 3)
    sizes: Array  # (frames,): the number of atoms
    components: Array  # (): how many force components this graph counts as, in a mean over several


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
    frames = read_structures(path)
    if len(frames) < 2:
        raise SystemExit(
            f"{path} has {len(frames)} frame(s). Give 2 or more, so that one is held out."
        )
    return frames


def labels_of(frames: Sequence[ase.Atoms]) -> list[tuple[float, np.ndarray]]:
    """Each frame's energy and forces, from its calculator or from a field with a usual name.

    With smeared occupations, the forces are the slopes of the free energy and not of `energy`. The
    two differ, so all frames use the same one.
    """
    merged = [{**a.info, **a.arrays, **getattr(a.calc, "results", {})} for a in frames]
    fields = [{name.lower(): value for name, value in each.items()} for each in merged]

    def label(number: int, names: Sequence[str], shape: tuple[int, ...]) -> np.ndarray:
        value = np.asarray(next((fields[number][n] for n in names if n in fields[number]), None))
        if value.dtype.kind not in "iuf" or value.shape != shape or not np.isfinite(value).all():
            raise SystemExit(
                f"Frame {number} has no finite {names[0]} of shape {shape} under any of the names "
                f"{', '.join(names)}. Its fields are: {', '.join(fields[number])}. Give every "
                "frame the same labels."
            )
        return value.astype(float)

    is_free = [not each.keys().isdisjoint(FREE_ENERGY) for each in fields]
    if any(is_free) and not all(is_free):
        print(f"Frame {is_free.index(False)} has no free_energy, so all frames use their energy.")
    energy = FREE_ENERGY if all(is_free) else ENERGY
    return [
        (float(label(i, energy, ())), label(i, FORCES, atoms.positions.shape))
        for i, atoms in enumerate(frames)
    ]


class Dataset:
    """Frames as graphs. Labels are scaled to unit forces, less each element's mean energy."""

    def __init__(self, frames: Sequence[ase.Atoms], held_out: float = 0.2, seed: int = 0) -> None:
        self.frames, labels = frames, labels_of(frames)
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
