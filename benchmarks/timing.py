"""How every benchmark measures. The machine is noisy, so contenders take turns."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree


def seconds(f: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(f())
    return (time.perf_counter() - start) / calls


def interleaved(
    contenders: Mapping[str, Callable[[], Any]],
    rounds: int = 15,
    turn: float = 0.02,
    typical: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each contender's seconds per call. In a round, each runs for about `turn` seconds."""
    for f in contenders.values():
        seconds(f)
    calls = {name: max(1, round(turn / seconds(f))) for name, f in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, f in contenders.items():
            times[name].append(seconds(f, calls[name]))
    return {name: typical(values) for name, values in times.items()}


def compiled(f: Callable[..., Any], *args: Any) -> tuple[Any, float, float]:
    """f compiled, the seconds that tracing and compiling took, and its temporary MiB."""
    start = time.perf_counter()
    executable = jax.jit(f).lower(*args).compile()
    elapsed = time.perf_counter() - start
    return executable, elapsed, executable.memory_analysis().temp_size_in_bytes / 2**20


class Race(NamedTuple):
    seconds: float  # prim's
    peer: str  # the best one, if there is any
    speed_up: float


def race(
    title: str,
    contenders: Mapping[str, Callable[..., Any]],
    *args: Any,
    as_vector: Callable[[Any], Any] = lambda result: ravel_pytree(result)[0],
) -> Race:
    """Compile the contenders, check that they agree, and print their times. Ours are "prim..."."""
    args = jax.device_put(args)
    built = {name: compiled(f, *args) for name, f in contenders.items()}
    results = {name: as_vector(f(*args)) for name, (f, _, _) in built.items()}
    first = next(iter(results.values()))
    for name, result in results.items():
        assert np.abs(result - first).max() <= 2e-3 * np.abs(first).max(), f"{name} disagrees"
    times = interleaved({name: partial(f, *args) for name, (f, _, _) in built.items()}, 9, 0.1)
    for name, (_, compiling, mib) in built.items():
        print(f"{title:16} {name:24} {1e3 * times[name]:9.2f} ms {compiling:5.1f} s {mib:7.1f} MiB")
    ours = min(seconds for name, seconds in times.items() if name.startswith("prim"))
    peers = [name for name in times if not name.startswith("prim")]
    if not peers:
        return Race(ours, "", 1.0)
    best = min(peers, key=times.__getitem__)
    print(f"{title:16} prim is {times[best] / ours:.2f}x as fast as {best}\n", flush=True)
    return Race(ours, best.split(",")[0], times[best] / ours)


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"JAX {jax.__version__}, Python {platform.python_version()}, {device}"
