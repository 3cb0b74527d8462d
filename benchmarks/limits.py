"""How close the operators come to the time of their matrix products alone.

    python benchmarks/limits.py [WORKLOAD ...]

Each product in prim's program counts as rows times a matrix of its two smallest sizes. Those rows
are timed in the cache, with no transposes, in the batches that are fastest. Best times count.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import high_order
import jax
import jax.numpy as jnp
import wave_functions
from timing import interleaved, machine

from prim.graph import jaxprs
from prim.graph.axes import factors_of
from prim.graph.bodies import bodies_of
from prim.graph.types import Jaxpr

BATCHES = 512, 2048, 8192  # rows
ROWS = 2**16  # in one call, so that its overhead does not count


def rows_by_matrix(jaxpr: Jaxpr, runs: int = 1) -> Counter[tuple[int, int]]:
    found = Counter[tuple[int, int]]()
    for eqn in jaxprs.dce(jaxpr).eqns:
        if eqn.primitive is jax.lax.dot_general_p:
            paired, _, summed = factors_of(eqn)[0]
            left, right = (atom.aval for atom in eqn.invars)
            k, pairs = (math.prod(left.shape[a] for a in axes) for axes in (summed, paired))
            *matrix, rows = sorted([k, left.size // (k * pairs), right.size // (k * pairs)])
            if matrix[0] >= 8:  # thinner ones can fuse with their neighbours
                found[tuple(matrix)] += runs * pairs * rows
        for body in bodies_of(eqn)[:1]:
            found += rows_by_matrix(body, runs * eqn.params.get("length", 1))
    return found


@jax.jit
def multiply(x: jax.Array, matrix: jax.Array) -> Any:
    def step(_: int, state: Any) -> Any:
        x, _ = jax.lax.optimization_barrier(state)
        return x, x @ matrix

    return jax.lax.fori_loop(1, ROWS // len(x), step, (x, x @ matrix))


def measure(title: str, step: Callable[..., Any], *args: Any) -> None:
    args = jax.device_put(args)
    rows = rows_by_matrix(jax.make_jaxpr(step)(*args))
    products = {
        (matrix, batch): partial(multiply, jnp.ones((batch, matrix[0])), jnp.ones(matrix))
        for matrix in rows
        for batch in BATCHES
    }
    times = interleaved({"prim": partial(jax.jit(step), *args), **products}, 9, typical=min)
    limit = sum(n * min(times[matrix, b] for b in BATCHES) / ROWS for matrix, n in rows.items())
    operations = sum(2 * n * math.prod(matrix) for matrix, n in rows.items())
    print(
        f"{title:14} prim {1e3 * times['prim']:7.1f} ms, products alone {1e3 * limit:7.1f} ms at "
        f"{operations / limit / 1e9:3.0f} GFLOP/s: {limit / times['prim']:.0%} of the limit",
        flush=True,
    )


if __name__ == "__main__":
    families = {name: f for f in (high_order, wave_functions) for name in f.WORKLOADS}
    if set(sys.argv[1:]) - set(families):
        sys.exit(f"{__doc__}\nChoose from {', '.join(families)}.")
    print(machine())
    for name in sys.argv[1:] or families:
        steps, args = families[name].contenders(name)
        measure(name, [step for label, step in steps.items() if "prim" in label][-1], *args)
