"""The force field's training step with prim, with plain JAX and, if installed, with PyTorch.

    python benchmarks/force_field_step.py

All three run the model code of examples/force_field.py, with Adam, on the same batch. The first
call is timed in fresh processes, so that no cache of JAX's or prim's is warm.
"""

import argparse
import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import optax
from timing import compiled, interleaved, machine

import prim

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import force_field  # noqa: E402
from frames import Dataset, Graphs, copper_frames  # noqa: E402

OPS = {"prim": prim, "plain JAX": force_field.Plain}


def torch_step(params: Any, graphs: Graphs) -> Callable[[], float]:
    import torch

    # PyTorch has no index out of range, so it is spared the padding edges.
    real = graphs.senders < len(graphs.positions)
    edges = {name: getattr(graphs, name)[real] for name in ("senders", "receivers", "shifts")}
    tensor = lambda x: torch.tensor(x.astype("int64") if x.dtype.kind == "i" else x)
    graphs = Graphs(*map(tensor, graphs._replace(**edges)))
    params = jax.tree.map(lambda x: tensor(x).requires_grad_(), params)
    optimizer = torch.optim.Adam(jax.tree.leaves(params), 1e-3, fused=True)
    ops = SimpleNamespace(
        **{
            name: getattr(torch, name)
            for name in ["add", "multiply", "square", "sqrt", "exp", "matmul"]
        },
        subtract=lambda x, y: x - (torch.from_numpy(y) if isinstance(y, np.ndarray) else y),
        silu=torch.nn.functional.silu,
        sum=lambda x, axis=None, keepdim=False: x.sum(axis, keepdim),
        full=lambda shape, value, dtype: torch.full(shape, value, dtype=dtype),
        index_select=lambda x, index, fill_value: x.index_select(0, index),
        index_add=lambda x, index, axis, value, drop: x.index_add_(axis, index, value),
    )

    def step() -> float:
        positions = graphs.positions.detach().requires_grad_()
        predicted = force_field.energies(ops, params, positions, graphs)
        (gradient,) = torch.autograd.grad(predicted.sum(), positions, create_graph=True)
        value = force_field.loss_of(ops, predicted, gradient, graphs)
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        return value.item()

    return step


def first_call(name: str, batch: int) -> float:
    command = [sys.executable, __file__, "--batch", str(batch), "--first-call", name]
    return float(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=16, help="frames in a step")
    parser.add_argument("--processes", type=int, default=5, help="that time each first call")
    parser.add_argument("--first-call", choices=OPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    data = Dataset(copper_frames(options.batch + 1))
    graphs, params = data.batch(range(options.batch)), force_field.initial_params(1)
    optimizer = optax.adam(1e-3)
    args = jax.device_put((params, optimizer.init(params), graphs))
    build = lambda name: compiled(force_field.training_step(OPS[name], optimizer), *args)
    if options.first_call:
        print(build(options.first_call)[1])
        return

    built = {name: build(name) for name in OPS}
    steps: dict[str, Any] = {name: partial(step, *args) for name, (step, _, _) in built.items()}
    losses = [float(step()[2]) for step in steps.values()]
    if importlib.util.find_spec("torch"):
        steps["PyTorch"] = torch_step(params, graphs)
        losses.append(steps["PyTorch"]())
    np.testing.assert_allclose(losses, losses[0], rtol=1e-4)
    times = interleaved(steps, rounds=41, turn=0.05)
    rounds = [
        {name: first_call(name, options.batch) for name in OPS} for _ in range(options.processes)
    ]
    first = {name: statistics.median(r[name] for r in rounds) for name in OPS}
    memory = {name: mib for name, (_, _, mib) in built.items()}

    print(f"{machine()}; {options.batch} frames, {len(graphs.senders)} edges")
    print(f"{'':10} {'step ms':>16} {'temporary MiB':>16} {'first call s':>16}")
    for name in steps:
        cell = lambda f, scale, name=name: (
            f"{scale * f[name]:.2f} ({f[name] / f['plain JAX']:.2f}x)" if name in f else "-"
        )
        print(f"{name:10} {cell(times, 1e3):>16} {cell(memory, 1):>16} {cell(first, 1):>16}")


if __name__ == "__main__":
    main()
