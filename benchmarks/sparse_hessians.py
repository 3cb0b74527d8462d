"""prim.hessian(sparse=True) beside dense columns and asdex's colouring, in float32.

    python benchmarks/sparse_hessians.py [WORKLOAD ...] [--size N] [--larger]

asdex takes part if it imports, which it does on JAX 0.11.2. Each peer's better form counts.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sparse_workloads import WORKLOADS
from timing import Race, machine, race

import prim

Function = Callable[..., Any]

# asdex refuses the determinant in the first, and gave no result in four minutes on the second.
BEYOND_ASDEX = {"elastic_solid", "message_passing"}


def by_columns(f: Function, x: jax.Array) -> jax.Array:
    """jax.hessian in blocks of columns, which is faster than all at once and fits in memory."""
    times = jax.linearize(jax.grad(f), x)[1]
    unit = lambda k: jax.nn.one_hot(k, x.size).reshape(x.shape)
    return jax.lax.map(lambda k: times(unit(k)), jnp.arange(x.size), batch_size=8)


def peers(name: str, f: Function, x: jax.Array) -> Iterator[tuple[str, Function]]:
    if x.size <= 10_000:
        yield "dense columns", partial(by_columns, f)
    try:
        import asdex
    except ImportError:
        return
    # With a vector for its input asdex reshapes no result, which can overflow int32.
    of_vector = lambda vector: f(vector.reshape(x.shape))
    for chunk in (None, 8) if name not in BEYOND_ASDEX else ():
        coloured = asdex.hessian(of_vector, x.ravel(), chunk_size=chunk)
        yield f"asdex, chunk {chunk}", lambda x, coloured=coloured: coloured(x.ravel())


def applied(hessian: Any, v: np.ndarray) -> np.ndarray:
    if isinstance(hessian, jax.Array):
        return np.asarray(hessian).reshape(v.size, v.size) @ v.ravel()
    at = np.ravel_multi_index(tuple(np.asarray(hessian.indices).T), hessian.shape)
    rows, columns = np.divmod(at, v.size)
    return np.bincount(rows, np.asarray(hessian.data) * v.ravel()[columns], v.size)


def measure(name: str, size: int | None = None) -> Race:
    """At a size of the caller's, prim runs alone and is checked against a product with a vector."""
    f, x = WORKLOADS[name][0](size or WORKLOADS[name][1])
    v = np.float32(np.random.default_rng(1).normal(size=x.shape))
    ours = prim.hessian(f, sparse=True)
    others = {} if size else dict(peers(name, f, x))
    found = race(name, {"prim": ours, **others}, x, as_vector=partial(applied, v=v))
    if not others:
        expected = jax.jit(lambda x: jax.jvp(jax.grad(f), [x], [v])[1].ravel())(x)
        assert np.abs(applied(ours(x), v) - expected).max() <= 2e-3 * np.abs(expected).max()
        print(f"{name:16} has {x.size:,} inputs\n")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--size", type=int, help="prim alone, at this size")
    parser.add_argument("--larger", action="store_true", help="prim alone, and at 10x the inputs")
    options = parser.parse_args()
    print(machine())
    for name in options.names:
        for size in WORKLOADS[name][1:3] if options.larger else [options.size]:
            measure(name, size)


if __name__ == "__main__":
    main()
