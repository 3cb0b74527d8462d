"""JAX's debugging and strictness switches, its caches, and threads."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim

W, XS = np.float32([[1, -2], [0.5, 0.3]]), np.float32([[0.1, 0.2], [0.0, 0.0], [-30, 40]])


def everything(w):
    def ops(x):
        h = prim.add(prim.matmul(x, w), w[0])
        return prim.sum(prim.index_add(prim.gelu(h), [0, 0], 0, prim.softmax(prim.pow(h, 2))))

    plain = lambda x: jnp.sin(jnp.tanh(x @ w) @ w).sum() + jax.nn.softplus(x @ w[0])
    each = lambda x: prim.laplacian(plain)(x) + jax.grad(ops)(x)[0] + prim.rewrite(plain)(x)
    return prim.batch_mean(each, XS, tile=2)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.grad(everything))(W)


SWITCHES = {
    "tracer leaks": lambda: jax.check_tracer_leaks(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "checks": lambda: jax.enable_checks(True),
    "rank promotion": lambda: jax.numpy_rank_promotion("raise"),
    "strict promotion": lambda: jax.numpy_dtype_promotion("strict"),
    "float64": lambda: jax.enable_x64(True),
}


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.sweep(2)
def test_switch(name, expected, request):
    gc.freeze()  # the search for leaks would collect the other tests' garbage at every trace
    request.addfinalizer(gc.unfreeze)
    with SWITCHES[name]():
        got = jax.jit(jax.grad(lambda w: everything(w)))(W)
    np.testing.assert_allclose(got, expected, rtol=1e-3)


def test_no_nan_is_made_on_the_way_without_jit():
    f = lambda x: prim.sinc(x) + prim.pow(x, 2.0) + prim.softplus(x) + prim.xlogy(0.0, x + 1)
    with jax.disable_jit(), jax.debug_nans(True):
        got = jax.hessian(f)(0.0), prim.derivative(f, 2)(0.0)
    np.testing.assert_allclose(got, 2.25 - np.pi**2 / 3, rtol=1e-5)


def test_the_persistent_cache_hits_on_a_second_run(tmp_path):
    script = "import jax, prim; jax.jit(jax.hessian(prim.derivative(prim.silu, 3)))(1.0)"
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    entries = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=environment, check=True)
        entries.append({path.name for path in tmp_path.glob("*-cache")})
    assert entries[0] and entries[0] == entries[1]


def test_threads():
    def work(i):
        x = jnp.full(1 + i % 3, 0.5)
        return jax.jit(jax.hessian(lambda x: prim.sum(prim.exp(prim.scale(x, 2.0)))))(x)[0, 0]

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(work, range(12))), 4 * np.e, rtol=1e-6)


def test_eager_calls_neither_recompile_nor_leak(caplog):
    x = jnp.ones(4)
    call = lambda i: prim.multiply(prim.index_select(x, np.array([i % 4])), float(i))
    call(0)
    gc.collect()
    before = len(gc.get_objects())
    with jax.log_compiles():
        for i in range(10_000):
            call(i)
    gc.collect()
    assert not caplog.records and len(gc.get_objects()) < before + 1000
