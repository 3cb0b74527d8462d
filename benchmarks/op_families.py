"""Each op's grad and double grad beside plain JAX's, and what importing and eager calls cost.

    python benchmarks/op_families.py [FAMILY or OP ...]

The grad is the gradient of <w, f(x)> in every float input. The double grad is the gradient of
<v, that gradient> in x and w. Both are jitted. A ratio below 1 means that prim is faster.
"""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine

import prim


def derivatives(f: Callable[..., Any], args: Any) -> tuple[Any, Any, Any]:
    """The grad, the double grad, and their arguments."""
    leaves, tree = jax.tree.flatten(args)
    is_float = lambda x: hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)
    is_index = lambda x: hasattr(x, "dtype") and not is_float(x)

    def floats(xs: Any, indices: Any) -> Any:
        xs, indices = iter(xs), iter(indices)
        given = [next(xs) if is_float(x) else next(indices) if is_index(x) else x for x in leaves]
        return list(filter(is_float, jax.tree.leaves(f(*jax.tree.unflatten(tree, given)))))

    def grad(xs: Any, ws: Any, vs: Any, indices: Any) -> Any:
        return jax.vjp(lambda xs: floats(xs, indices), xs)[1](ws)[0]

    def double_grad(xs: Any, ws: Any, vs: Any, indices: Any) -> Any:
        return jax.vjp(lambda xs, ws: grad(xs, ws, vs, indices), xs, ws)[1](vs)

    xs, indices = list(filter(is_float, leaves)), list(filter(is_index, leaves))
    like = lambda arrays: [
        np.random.default_rng(0).normal(size=a.shape).astype(a.dtype) for a in arrays
    ]
    return (
        grad,
        double_grad,
        jax.device_put((xs, like(jax.eval_shape(floats, xs, indices)), like(xs), indices)),
    )


def ratios(ours: Any, plain: Any, args: Any) -> list[float]:
    (*mine, inputs), (*theirs, _) = derivatives(ours, args), derivatives(plain, args)
    found = []
    for pair in zip(mine, theirs):
        times = interleaved(
            {i: partial(jax.jit(f), *inputs) for i, f in zip("ab", pair)}, 15, 0.004
        )
        found.append(times["a"] / times["b"])
    return found


def eager_ratios() -> dict[str, float]:
    x, index = jnp.ones((8, 8)), jnp.arange(4)
    pairs = {
        "tanh": (lambda: prim.tanh(x), lambda: jnp.tanh(x)),
        "add": (lambda: prim.add(x, x), lambda: jnp.add(x, x)),
        "matmul": (lambda: prim.matmul(x, x), lambda: jnp.matmul(x, x)),
        "sum": (lambda: prim.sum(x, axis=1), lambda: jnp.sum(x, axis=1)),
        "reshape": (lambda: prim.reshape(x, (4, 16)), lambda: jnp.reshape(x, (4, 16))),
        "where": (partial(prim.where, x > 0, x, x), partial(jnp.where, x > 0, x, x)),
        "index_select": (lambda: prim.index_select(x, index), lambda: jnp.take(x, index, axis=0)),
    }
    times = {name: interleaved(dict(zip("ab", pair)), 15, 0.004) for name, pair in pairs.items()}
    return {name: pair["a"] / pair["b"] for name, pair in times.items()}


def import_seconds() -> float:
    script = (
        "import jax, time; t = time.perf_counter(); import prim; print(time.perf_counter() - t)"
    )
    with tempfile.TemporaryDirectory() as cache:  # with bytecode, as an installed package has
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        run = lambda: float(
            subprocess.check_output([sys.executable, "-c", script], env=environment)
        )
        return statistics.median([run() for _ in range(6)][1:])


def main(chosen: list[str]) -> None:
    print(machine())
    everything = []
    for path in sorted((Path(__file__).parent / "families").glob("*.py")):
        cases = importlib.import_module(f"families.{path.stem}").cases(np.random.default_rng(0))
        found = {
            k: ratios(*case)
            for k, case in cases.items()
            if not chosen or {k, path.stem} & set(chosen)
        }
        for name, (first, second) in found.items():
            if chosen or max(first, second) > 1.3:
                print(f"  {name:36} grad {first:5.2f}   double grad {second:5.2f}")
        if found:
            first, second = map(statistics.geometric_mean, zip(*found.values()))
            print(
                f"{path.stem + f' ({len(found)} cases)':38} grad {first:5.2f}   double grad "
                f"{second:5.2f}",
                flush=True,
            )
        everything += [ratio for pair in found.values() for ratio in pair]
    if everything:
        slow = sum(ratio > 1.3 for ratio in everything)
        print(
            f"Geometric mean {statistics.geometric_mean(everything):.2f}; "
            f"{slow} of {len(everything)} are above 1.3"
        )
    if not chosen or "overheads" in chosen:
        print(
            "Eager calls:",
            ", ".join(f"{name} {ratio:.1f}" for name, ratio in eager_ratios().items()),
        )
        print(f"import prim adds {import_seconds():.2f} s to import jax")


if __name__ == "__main__":
    main(sys.argv[1:])
