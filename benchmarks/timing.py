"""How every benchmark measures. The machine is noisy, so contenders take turns."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def seconds(f: Callable[[], Any], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        jax.block_until_ready(f())
    return (time.perf_counter() - start) / calls


def interleaved(
    contenders: Mapping[str, Callable[[], Any]], rounds: int = 15, turn: float = 0.02
) -> dict[str, float]:
    """Each contender's median seconds per call. In a round, each runs for about `turn` seconds."""
    for f in contenders.values():
        seconds(f)
    calls = {name: max(1, round(turn / seconds(f))) for name, f in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, f in contenders.items():
            times[name].append(seconds(f, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def compiled(f: Callable[..., Any], *args: Any) -> tuple[Any, float, float]:
    """f compiled, the seconds that tracing and compiling took, and its temporary MiB."""
    start = time.perf_counter()
    executable = jax.jit(f).lower(*args).compile()
    elapsed = time.perf_counter() - start
    return executable, elapsed, executable.memory_analysis().temp_size_in_bytes / 2**20


def machine() -> str:
    device = jax.devices()[0].device_kind
    return f"JAX {jax.__version__}, Python {platform.python_version()}, {device}"
