"""prim's high-order operators beside nested jax.grad, nested jax.jvp, jet and folx.

    python benchmarks/high_order.py [WORKLOAD ...] [--plot FILE]

A step is mean(operator(u)(x) ** 2) over a batch, with its gradient in u's parameters, in float32.
Each peer runs whole and with its gradient added up over tiles, and its better time counts.
"""

import argparse
import importlib.util
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax.flatten_util import ravel_pytree
from timing import compiled, interleaved, machine

import prim

Function = Callable[..., Any]


class Figures(NamedTuple):
    seconds: float
    compile_seconds: float
    mib: float


def whole(loss: Function) -> Function:
    return jax.value_and_grad(lambda params, xs: jax.vmap(partial(loss, params))(xs).mean())


def tiled(loss: Function, tile: int) -> Function:
    def step(params: Any, xs: Any) -> Any:
        add = lambda total, part: (jax.tree.map(jnp.add, total, whole(loss)(params, part)), None)
        zero = jax.tree.map(jnp.zeros_like, (np.float32(0), params))
        total, _ = jax.lax.scan(add, zero, xs.reshape(-1, tile, *xs.shape[1:]))
        return jax.tree.map(lambda leaf: leaf * (tile / len(xs)), total)

    return step


def with_batch_mean(loss: Function) -> Function:
    return jax.value_and_grad(lambda params, xs: prim.batch_mean(partial(loss, params), xs))


def measure(name: str, options: argparse.Namespace) -> tuple[dict[str, Figures], float]:
    """Each contender's figures, and the operations that the network's matrix products need."""
    w, rng = workloads.WORKLOADS[name], np.random.default_rng(0)
    w = w._replace(width=options.width or w.width)
    if name == "ferminet":
        params, u = workloads.wave_function(w, rng)
    else:
        params, u = workloads.perceptron(
            w, rng, options.activation, options.depth, options.residual
        )
    xs = np.float32(rng.uniform(-1, 1, (w.batch, w.size) if w.size else w.batch))
    params, xs = jax.device_put((params, xs))
    loss = lambda method: lambda params, x: method(w, partial(u, params))(x) ** 2
    steps = {"prim": with_batch_mean(loss(workloads.by_prim))}
    for peer in options.peers:
        steps[peer] = whole(loss(workloads.PEERS[peer]))
        if w.order < 6 or peer == "jet":  # the others take too long to compile twice
            steps[f"{peer}, tiled"] = tiled(loss(workloads.PEERS[peer]), w.tile)
    built = {}
    for contender, step in steps.items():
        try:
            built[contender] = compiled(step, params, xs)
        except Exception as error:
            if contender == "prim":
                raise
            print(f"{name:14} {contender:20} cannot run it: {type(error).__name__}")
    expected = ravel_pytree(built["prim"][0](params, xs))[0]
    for contender, (step, _, _) in built.items():
        error = np.abs(ravel_pytree(step(params, xs))[0] - expected).max()
        assert error <= 2e-3 * np.abs(expected).max(), f"{contender} disagrees with prim"
    times = interleaved(
        {k: partial(step, params, xs) for k, (step, _, _) in built.items()}, 11, 0.1
    )
    larger = compiled(steps["prim"], params, jnp.concatenate([xs] * 10))[2]
    print(f"{name:14} prim takes {larger:.1f} MiB at ten times the batch")
    directions = {2: w.size, 4: 3}[w.order] if w.size else 1
    rows = 2 + (w.order - 1) * directions
    operations = 6 * rows * w.batch * w.width**2 * (options.depth - 1)
    figures = {k: Figures(times[k], *built[k][1:]) for k in built}
    return figures, math.nan if name == "ferminet" else operations


def matmul_rate() -> float:
    a, product = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    return 2 * len(a) ** 3 / interleaved({"": lambda: product(a, a)}, 7)[""]


def plot(results: dict[str, dict[str, Figures]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(-(-len(results) // 3), 3, figsize=(10, 4.2), layout="constrained")
    for panel, (name, figures) in zip(panels.flat, results.items()):
        best: dict[str, float] = {}
        for contender, row in figures.items():
            method = contender.removesuffix(", tiled")
            best[method] = min(1e3 * row.seconds, best.get(method, math.inf))
        bars = panel.barh(list(best), list(best.values()), color=["#1f6feb"] + ["#afb8c1"] * 4)
        panel.bar_label(bars, fmt="%.0f", padding=3)
        panel.set(title=name, xticks=[], xlim=(0, 1.15 * max(best.values())), ylim=(4.6, -0.6))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Milliseconds for a training step; each peer at its best ({machine()})")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads.WORKLOADS), metavar="WORKLOAD")
    parser.add_argument(
        "--peers", nargs="+", choices=workloads.PEERS, default=list(workloads.PEERS)
    )
    parser.add_argument("--activation", choices=workloads.ACTIVATIONS, default="tanh")
    parser.add_argument("--width", type=int)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--residual", action="store_true")
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    needed = ["folx"] * ("folx" in options.peers) + ["matplotlib"] * bool(options.plot)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f'{missing[0]} is missing. In the repository, run: pip install ".[bench]"')
    logging.disable(logging.WARNING)  # folx logs each of its fallbacks
    rate, results = matmul_rate(), {}
    print(f"{machine()}; a 2048 x 2048 matrix product runs at {rate / 1e9:.0f} GFLOP/s")
    for name in options.names:
        figures, operations = measure(name, options)
        results[name], ours = figures, figures["prim"].seconds
        for contender, (seconds, compile_seconds, mib) in figures.items():
            print(
                f"{name:14} {contender:20} {1e3 * seconds:7.1f} ms {compile_seconds:5.1f} s "
                f"{mib:6.1f} MiB"
            )
        best = min((k for k in figures if k != "prim"), key=lambda k: figures[k].seconds)
        share = (
            ""
            if math.isnan(operations)
            else f", at {operations / ours / rate:.0%} of the matmul rate"
        )
        print(
            f"{name:14} prim is {figures[best].seconds / ours:.2f}x as fast as {best}{share}\n",
            flush=True,
        )
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
