"""How cost grows with a program's length, an op's input, and a sharded batch.

python benchmarks/scaling.py
"""

import math
import re
import sys
import time
from functools import partial, reduce
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine

import prim

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import force_field  # noqa: E402
from frames import Dataset, copper_frames  # noqa: E402


def programs() -> None:
    for length in (1000, 10_000):
        chain = lambda x, n=length: reduce(lambda h, _: prim.add(prim.tanh(h), x), range(n // 2), x)
        p: Any = chain
        print(f"{length:6} ops:", end="")
        for name, stage in (
            ("trace", lambda f: prim.make_program(f, 1.0)),
            ("append", prim.append_backward),
            ("decompose", prim.decompose),
        ):
            start, p = time.perf_counter(), stage(p)
            print(f" {name} {time.perf_counter() - start:5.2f} s", end="")
        print()


def memory() -> None:
    ops = {
        "cumprod": lambda x, i: prim.cumprod(x, 0),
        "sort": lambda x, i: prim.sort(x),
        "logcumsumexp": lambda x, i: prim.logcumsumexp(x, 0),
        "index_select": lambda x, i: prim.index_select(x, i),
        "index_put": lambda x, i: prim.index_put(x, (i,), x),
    }
    for name, op in ops.items():
        grad = jax.grad(lambda x, i, op=op: jnp.sin(op(x, i)).sum())
        second = jax.jit(jax.grad(lambda x, i, grad=grad: jnp.sin(grad(x, i)).sum()))
        built = {n: second.lower(jnp.ones(n), jnp.zeros(n, int)).compile() for n in (10**5, 10**6)}
        each = [f"{c.memory_analysis().temp_size_in_bytes / n:.0f}" for n, c in built.items()]
        print(f"{name:13} double grad: {' and '.join(each)} bytes an element at 1e5 and 1e6")


def sharding() -> None:
    data, params = (
        Dataset(copper_frames(160)),
        force_field.initial_params(1),
    )
    for frames in (16, 160):
        step = (
            jax.jit(jax.grad(partial(force_field.loss, prim)))
            .lower(params, data.sharded_batch(range(frames)))
            .compile()
        )
        found = re.findall(r"= (\S.*?) (all-[-\w]+|collective-permute)\(", step.as_text())
        shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(shape for shape, _ in found))
        exchanged = sum(4 * math.prod(np.fromstring(shape, int, sep=",")) for shape in shapes)
        print(
            f"{frames:4} frames on 8 devices, each: {step.cost_analysis()['flops'] / 1e6:.0f} "
            "MFLOP, "
            f"{step.memory_analysis().temp_size_in_bytes / 2**20:.1f} MiB, "
            f"{exchanged} bytes in {', '.join(sorted({kind for _, kind in found}))}"
        )


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(machine())
    programs()
    memory()
    sharding()
