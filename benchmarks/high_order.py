"""prim's high-order operators beside nested jax.grad, nested jax.jvp, jet and folx.

    python benchmarks/high_order.py [WORKLOAD ...]

A step is mean(operator(u)(x) ** 2) over a batch, with its gradient in u's parameters, in float32.
Each peer runs whole and with its gradient added up over tiles of three sizes; its best time counts.
"""

import argparse
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import workloads
from timing import Race, machine, race
from workloads import WORKLOADS

import prim

Function = Callable[..., Any]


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


def contenders(
    name: str, peers: Sequence[str] = tuple(workloads.PEERS), **changes: Any
) -> tuple[dict[str, Function], tuple[Any, ...]]:
    """Each one's step, and their arguments."""
    w, rng = WORKLOADS[name]._replace(**changes), np.random.default_rng(0)
    params, u = workloads.perceptron(w, rng)
    xs = np.float32(rng.uniform(-1, 1, (w.batch, w.size) if w.size else w.batch))
    loss = lambda method: lambda params, x: method(w, partial(u, params))(x) ** 2
    steps = {"prim": with_batch_mean(loss(workloads.by_prim))}
    for peer in peers:
        theirs = loss(workloads.PEERS[peer])
        steps[peer] = whole(theirs)
        if w.order < 6 or peer == "jet":  # the others take too long to compile four times
            steps |= {f"{peer}, tile {w.tile // k}": tiled(theirs, w.tile // k) for k in (1, 2, 4)}
    return steps, (params, xs)


def measure(name: str, **options: Any) -> Race:
    steps, args = contenders(name, **options)
    return race(name, steps, *args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--peers", nargs="+", choices=workloads.PEERS)
    parser.add_argument("--activation", choices=workloads.ACTIVATIONS)
    parser.add_argument("--width", type=int)
    parser.add_argument("--depth", type=int)
    parser.add_argument("--residual", action="store_true")
    options = vars(parser.parse_args())
    logging.disable(logging.WARNING)  # folx logs each of its fallbacks
    print(machine())
    for name in options.pop("names"):
        measure(name, **options)


if __name__ == "__main__":
    main()
