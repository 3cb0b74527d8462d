"""Sparse factorisations: a Newton step, the gradient of a log determinant, and a stiff ODE.

python benchmarks/factorizations.py [newton | logdet | brusselator] [SIZE ...]

It needs the extra `bench`. sparsax is measured if it is installed.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.integrate
from jax.experimental.sparse import BCOO
from scipy import sparse
from scipy.sparse.linalg import spsolve
from timing import interleaved, machine, seconds

import prim
from prim.host import functions
from prim.solvers.lineax import Sparse

COUNTER = itertools.count(1)
fresh = lambda: 1 + 1e-6 * next(COUNTER)  # a factor that makes each matrix a new one


def without_extra(f: Callable[[], Any]) -> Callable[[], Any]:
    """With no CHOLMOD, and with stores of its own."""
    stores = dict(_analyses=functions._Recent(), _matrices=functions._Recent())

    def run() -> Any:
        absent = mock.patch("prim.host.matrix.find_spec", lambda _: None)
        with absent, mock.patch.multiple(functions, **stores):
            return jax.block_until_ready(f())

    return run


def solid(side: int) -> tuple[Callable[..., Any], np.ndarray]:
    """The manual's neo-Hookean solid, as a cube with one face clamped."""
    nodes = np.arange((side + 1) * side**2).reshape(-1, side, side)
    rest = np.argwhere(nodes >= 0).astype(float)
    paths = np.cumsum([(0, *steps) for steps in itertools.permutations((side**2, side, 1))], 1)
    elements = (nodes[:-1, :-1, :-1].reshape(-1, 1, 1) + paths).reshape(-1, 4)
    edges = lambda x: x[elements[:, 1:]] - x[elements[:, :1]]
    inverses = np.linalg.inv(edges(rest))

    def energy(free: jax.Array, shear: float) -> jax.Array:
        deformation = inverses @ edges(jnp.concatenate([rest[: side**2], free]))
        log_volume = jnp.log(jnp.linalg.det(deformation))
        stored = shear * ((deformation**2).sum((1, 2)) / 2 - log_volume) + 2 * log_volume**2
        return stored.sum() / 6 + 0.001 * free[:, 2].sum()

    return energy, rest[side**2 :] + 0.01 * np.random.default_rng(0).normal(size=(side**3, 3))


def newton(side: int) -> None:
    energy, x = solid(side)
    hessian, gradient = prim.hessian(energy, sparse=True), jax.grad(energy)
    step = jax.jit(lambda x, s: prim.factorize(hessian(x, s), True).solve(gradient(x, s)))
    both = jax.jit(lambda x, s: (hessian(x, s), gradient(x, s)))

    def by_scipy(shear: float) -> np.ndarray:
        h, g = both(x, shear)
        matrix = sparse.coo_array((h.data, h.indices.T), h.shape).reshape(x.size, x.size)
        return spsolve(matrix.tocsc(), np.ravel(g)).reshape(x.shape)

    print(f"solid of {x.size:,}: first call {seconds(lambda: step(x, 1.0)):.1f} s")
    h, g = both(x, 1.0)
    start, expected = time.perf_counter(), by_scipy(1.0)
    theirs = time.perf_counter() - start
    np.testing.assert_allclose(step(x, 1.0), expected, 0, 1e-9 * abs(expected).max())
    matrix = functions._matrices.entries[0].value
    library, column = matrix._analysis.cholesky, np.reshape(g, (-1, 1))
    solve = jax.jit(lambda s: prim.factorize(s * h, True).solve(g))
    contenders = {
        "step": lambda: step(x, fresh()),
        "step, no extra": without_extra(lambda: step(x, fresh())),
        "Hessian and gradient": lambda: both(x, 1.0),
        "factorize and solve": lambda: solve(fresh()),
        f"{type(library).__name__} alone": lambda: library.factorize(matrix._values).solve(
            column, False
        ),
    }
    for name, each in interleaved(contenders, 3, 0.7).items():
        print(f"  {name:22} {1e3 * each:8.0f} ms, {theirs / each:5.1f}x spsolve's {theirs:.2f} s")


def logdet(dimensions: int) -> None:
    side = {1: 20_000, 2: 128, 3: 25}[dimensions]
    matrix = line = sparse.diags_array([-1, 2.01, -1], offsets=[-1, 0, 1], shape=(side, side))
    for _ in range(dimensions - 1):
        matrix = sparse.kronsum(matrix, line)
    matrix = BCOO.from_scipy_sparse(sparse.coo_array(matrix))
    of = lambda data: prim.factorize(
        BCOO((data, matrix.indices), shape=matrix.shape), True
    ).logdet()
    ways, contenders = {"prim": of, "no extra": of}, {}
    with contextlib.suppress(ImportError):
        import sparsax

        ways["sparsax"] = partial(sparsax.logdet, *np.transpose(matrix.indices), n=matrix.shape[0])
    for name, f in ways.items():
        value, both = jax.jit(f), jax.jit(jax.value_and_grad(f))
        np.testing.assert_allclose(both(matrix.data)[1] @ matrix.data, matrix.shape[0], 1e-9)
        for what, run in ("value", value), ("gradient", both):
            call = lambda run=run: run(fresh() * np.asarray(matrix.data))
            contenders[name, what] = without_extra(call) if name == "no extra" else call
    times = interleaved(contenders, 3, 0.3)
    for name in ways:
        value, both = times[name, "value"], times[name, "gradient"]
        print(
            f"{dimensions}-d, {matrix.shape[0]:,} points, {name:9} value {1e3 * value:6.1f} ms, "
            f"with its gradient {1e3 * both:7.1f} ms, {both / value:4.1f}x"
        )


def linear_solvers(side: int) -> Iterator[tuple[str, Any]]:
    yield "prim", Sparse()
    if side <= 32:
        yield "default", diffrax.Kvaerno5().root_finder.linear_solver


def brusselator(side: int) -> None:
    def rates(t: float, y: Any, xp: Any = jnp) -> Any:
        spread = sum(xp.roll(y, k, axis) for k in (1, -1) for axis in (1, 2)) - 4 * y
        made = y[0] ** 2 * y[1]
        return 0.02 * side**2 * spread + xp.stack([1 + made - 4.4 * y[0], 3.4 * y[0] - made])

    across, down = np.indices((side, side)) / side
    y0 = np.stack([22 * (down * (1 - down)) ** 1.5, 27 * (across * (1 - across)) ** 1.5])
    ends = {}
    for name, solver in linear_solvers(side):
        method = diffrax.Kvaerno5(
            root_finder=diffrax.with_stepsize_controller_tols(diffrax.VeryChord)(
                linear_solver=solver
            )
        )
        steps, term = (
            diffrax.PIDController(1e-6, 1e-6),
            diffrax.ODETerm(lambda t, y, _: rates(t, y)),
        )
        solve = partial(diffrax.diffeqsolve, term, method, 0, 1, 1e-3, stepsize_controller=steps)
        start, run = time.perf_counter(), jax.jit(solve).lower(y0).compile()
        compiled, found = time.perf_counter(), jax.block_until_ready(run(y0))
        ends[name], elapsed = found.ys[0], time.perf_counter() - compiled
        print(
            f"{side} x {side}, Kvaerno5, {name:8} {elapsed:6.2f} s, "
            f"{found.stats['num_steps']} steps, {compiled - start:.1f} s to compile",
            flush=True,
        )
    pattern = prim.jacobian(partial(rates, 0), sparse=True).plan(y0).pattern
    start, flat = time.perf_counter(), lambda t, y: rates(t, y.reshape(y0.shape), np).ravel()
    found = scipy.integrate.solve_ivp(
        flat, (0, 1), y0.ravel(), "BDF", [1], rtol=1e-6, atol=1e-6, jac_sparsity=pattern
    )
    elapsed = time.perf_counter() - start
    print(f"{side} x {side}, SciPy's BDF        {elapsed:6.2f} s, {found.nlu} factorisations")
    for end in ends.values():
        np.testing.assert_allclose(end.ravel(), found.y[:, 0], 1e-2)


JOBS = {
    "newton": (newton, 15, 21),
    "logdet": (logdet, 1, 2, 3),
    "brusselator": (brusselator, 32, 128),
}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] not in JOBS:
        sys.exit(__doc__)
    jax.config.update("jax_enable_x64", True)
    print(machine())
    for name in sys.argv[1:2] or JOBS:
        job, *sizes = JOBS[name]
        for size in list(map(int, sys.argv[2:])) or sizes:
            job(size)
