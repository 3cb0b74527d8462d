"""Train a force field on energies and forces.

Forces are the gradient of the energy, so each training step differentiates a gradient, and every
derivative comes from prim's rules.

    python examples/force_field.py                 a copper cluster, labelled by ASE's EMT potential
    python examples/force_field.py frames.extxyz   any file ASE reads, with energies and forces
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import prim

try:
    import optax
    from frames import CUTOFF, Dataset, Graphs, copper_frames, read_frames
    from tqdm import trange
except ImportError as error:
    raise SystemExit(f'{error}. In the repository, run: pip install ".[examples]"') from None

WIDTH, BASIS, LAYERS = 32, 16, 2
ENERGY_WEIGHT = 1.0

Params = dict[str, Any]


class Plain:
    """The model's ops in `jax.numpy`, to cross-check against."""

    add, subtract, multiply, square = map(
        staticmethod, (jnp.add, jnp.subtract, jnp.multiply, jnp.square)
    )
    sqrt, exp, silu, matmul = map(staticmethod, (jnp.sqrt, jnp.exp, jax.nn.silu, jnp.matmul))

    @staticmethod
    def sum(x: Any, axis: int | None = None, keepdim: bool = False) -> Any:
        return jnp.sum(x, axis, keepdims=keepdim)

    @staticmethod
    def full(shape: Sequence[int], fill_value: float, dtype: Any) -> Any:
        return jnp.full(shape, fill_value, dtype)

    @staticmethod
    def index_select(x: Any, index: Any, fill_value: float) -> Any:
        return jnp.take(x, index, axis=0, fill_value=fill_value)

    @staticmethod
    def index_add(x: Any, index: Any, axis: int, value: Any, drop: bool) -> Any:
        return x.at[index].add(value)


def initial_params(species: int, seed: int = 0) -> Params:
    rng = np.random.default_rng(seed)
    dense = lambda m, n: rng.normal(size=(m, n)).astype("float32") / m**0.5
    square = lambda: dense(WIDTH, WIDTH)
    layer = lambda: dict(
        radial=dense(BASIS, WIDTH), filter=square(), send=square(), mix=square(), update=square()
    )
    return dict(
        embedding=rng.normal(size=(species, WIDTH)).astype("float32"),
        layers=[layer() for _ in range(LAYERS)],
        hidden=square(),
        readout=dense(WIDTH, 1),
    )


def energies(ops: Any, params: Params, positions: Any, graphs: Graphs) -> Any:
    """Each frame's energy. Atoms pass messages that are filtered by their distance."""
    gather = partial(ops.index_select, fill_value=0)

    def add_up(count: int, index: Any, rows: Any) -> Any:
        return ops.index_add(
            ops.full((count, rows.shape[1]), 0, rows.dtype), index, 0, rows, drop=True
        )

    apart = ops.subtract(gather(positions, graphs.senders), gather(positions, graphs.receivers))
    squared = ops.sum(ops.square(ops.add(apart, graphs.shifts)), axis=1, keepdim=True)
    centres = np.linspace(0.5, CUTOFF, BASIS, dtype="float32")
    offsets = ops.square(ops.subtract(ops.sqrt(squared), centres))
    basis = ops.exp(ops.multiply(offsets, -0.5 / float(centres[1] - centres[0]) ** 2))
    envelope = ops.square(
        ops.subtract(1.0, ops.multiply(squared, CUTOFF**-2))
    )  # flat at the cutoff

    atoms = gather(params["embedding"], graphs.species)
    for layer in params["layers"]:
        filters = ops.matmul(ops.silu(ops.matmul(basis, layer["radial"])), layer["filter"])
        sent = gather(ops.matmul(atoms, layer["send"]), graphs.senders)
        messages = ops.multiply(sent, ops.multiply(filters, envelope))
        received = ops.matmul(add_up(len(positions), graphs.receivers, messages), layer["mix"])
        atoms = ops.add(atoms, ops.matmul(ops.silu(received), layer["update"]))
    each = ops.matmul(ops.silu(ops.matmul(atoms, params["hidden"])), params["readout"])
    return ops.sum(add_up(len(graphs.energies), graphs.frame, each), axis=1)


def loss_of(ops: Any, predicted: Any, gradient: Any, graphs: Graphs) -> Any:
    """The mean square error of the force components, plus that of the energy per atom."""
    force = ops.sum(ops.square(ops.add(gradient, graphs.forces)))
    energy = ops.sum(
        ops.square(ops.multiply(ops.subtract(predicted, graphs.energies), 1 / graphs.sizes))
    )
    force = ops.multiply(force, 1 / graphs.components)
    return ops.add(force, ops.multiply(energy, ENERGY_WEIGHT / len(graphs.sizes)))


def predict(ops: Any, params: Params, graphs: Graphs) -> tuple[Any, Any]:
    """The energies, and their gradient in the positions, which is minus the forces."""
    predicted, pullback = jax.vjp(lambda x: energies(ops, params, x, graphs), graphs.positions)
    return predicted, pullback(jnp.ones_like(predicted))[0]


def loss(ops: Any, params: Params, graphs: Graphs) -> Any:
    if graphs.components.ndim:  # one graph for each device
        return jax.vmap(partial(loss, ops, params))(graphs).mean()
    return loss_of(ops, *predict(ops, params, graphs), graphs)


def training_step(ops: Any, optimizer: Any) -> Callable[..., Any]:
    def step(params: Params, state: Any, graphs: Graphs) -> Any:
        value, grads = jax.value_and_grad(partial(loss, ops))(params, graphs)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


_predict = jax.jit(partial(predict, prim))


def force_error(params: Params, data: Dataset, size: int) -> float:
    """The mean absolute error of the held-out frames' force components, in eV/Å."""
    batches = [data.batch(data.test[i : i + size]) for i in range(0, len(data.test), size)]
    total = sum(np.abs(_predict(params, graphs)[1] + graphs.forces).sum() for graphs in batches)
    return float(data.unit * total / sum(3 * graphs.sizes.sum() for graphs in batches))


def cross_check(params: Params, graphs: Graphs) -> float:
    """How far the loss's gradient is from plain JAX's, relative to its largest entry."""
    with jax.default_matmul_precision("highest"):
        grads = [jax.jit(jax.grad(partial(loss, ops)))(params, graphs) for ops in (prim, Plain)]
    ours, theirs = (np.concatenate([g.ravel() for g in jax.tree.leaves(grad)]) for grad in grads)
    return float(np.abs(ours - theirs).max() / np.abs(theirs).max())


def train(
    params: Params, data: Dataset, steps: int, size: int, seed: int = 0, quiet: bool = False
) -> Params:
    schedule = optax.cosine_decay_schedule(5e-3, steps, alpha=0.01)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))
    step, state = jax.jit(training_step(prim, optimizer)), optimizer.init(params)
    rng, batch = (
        np.random.default_rng(seed),
        data.sharded_batch if jax.device_count() > 1 else data.batch,
    )
    state = jax.device_get(state)
    for i in (
        progress := trange(steps, desc="Training", unit="step", mininterval=0.5, disable=quiet)
    ):
        graphs = batch(rng.choice(data.train, size, replace=False).tolist())
        params, state, value = step(params, state, graphs)
        if i % 20 == 0:
            progress.set_postfix(loss=f"{value:.2e}", refresh=False)
    print(f"The last step's loss is {value:.6e}")
    return jax.device_get(params)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the force error before training and after."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("path", nargs="?", type=Path, help="frames with energies and forces")
    parser.add_argument("--steps", type=positive, default=1500, help="training steps (1500)")
    parser.add_argument("--batch", type=positive, help="frames in a step (16, or fewer if large)")
    parser.add_argument("--frames", type=positive, default=400, help="frames to make (400)")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="train across processes")
    parser.add_argument("--processes", type=positive, help="their number, unless a scheduler says")
    parser.add_argument("--process-id", type=int, help="this one's, from 0")
    options, start = parser.parse_args(argv), time.perf_counter()
    if options.coordinator:
        jax.distributed.initialize(options.coordinator, options.processes, options.process_id)

    print(
        f"Reading {options.path}" if options.path else "Labelling copper clusters with EMT",
        flush=True,
    )
    data = Dataset(
        read_frames(options.path) if options.path else copper_frames(max(options.frames, 2))
    )
    size = min(options.batch or int(np.clip(8192 // data.most_edges, 1, 16)), len(data.train))
    devices = jax.device_count()
    if len(data.train) < devices:
        raise SystemExit(
            f"{len(data.train)} frames cannot be shared by {devices} devices. Give more."
        )
    size = max(size - size % devices, devices)
    print(f"{len(data.train)} frames to train on, {len(data.test)} held out, {size} in a step")

    params = initial_params(len(data.elements))
    distance = cross_check(params, data.batch(data.train[:size]))
    print(f"The first gradient differs from plain jax.numpy's by {distance:.1e}", flush=True)
    if not distance < 1e-3:
        raise SystemExit("That is more than float32 rounding explains.")

    before = force_error(params, data, size)
    after = force_error(
        train(params, data, options.steps, size, quiet=jax.process_index() > 0), data, size
    )
    print(f"Held-out force error: {before:.4f} eV/Å untrained, {after:.4f} eV/Å trained")
    print(f"That is {before / after:.1f} times lower, in {time.perf_counter() - start:.0f} s")
    return before, after


if __name__ == "__main__":
    main()
