import gc
import os
from collections import Counter
from pathlib import Path

# The tests' programs are tiny, so compiling them is most of the suite's time.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
        os.environ.get("XLA_FLAGS", ""),
    ]
)

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from prim.core.overhead import without_overhead  # noqa: E402

jax.config.update("jax_num_cpu_devices", 8)
# Many tests compile the same small programs, in every worker and in every run.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

gc.set_threshold(200_000, 50, 100)  # tracing makes many objects, and few cycles

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run every case of the long sweeps")


def pytest_collection_modifyitems(config, items):
    """Without --all, a test marked `sweep(n)` runs on every n-th case, or at 0 on none."""
    seen = Counter()
    for item in () if config.getoption("--all") else items:
        if marker := item.get_closest_marker("sweep"):
            if not marker.args[0] or seen[item.function] % marker.args[0]:
                item.add_marker(pytest.mark.skip(reason="runs with --all"))
            seen[item.function] += 1


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    pyfuncitem.obj = lambda **fixtures: without_overhead(lambda: test(**fixtures))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture
def x64(request, monkeypatch):
    # JAX remembers the dtype that it gave a NumPy array, so no array serves both precisions.
    for name, value in list(vars(request.module).items()):
        if isinstance(value, np.ndarray):
            monkeypatch.setattr(request.module, name, value.copy())
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
