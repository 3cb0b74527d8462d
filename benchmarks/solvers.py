"""IPOPT on `prim.nlp`, beside CasADi and asdex: the set-up, the callbacks and the whole solve.

python benchmarks/solvers.py [WORKLOAD ...]

It needs the extras `bench` and `ipopt`, and a C compiler.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import casadi
import cyipopt
import jax
import numpy as np
from nlp_workloads import WORKLOADS, Problem
from timing import machine

import prim

OPTIONS = {"print_level": 0, "sb": "yes", "tol": 1e-8}
CALLBACKS = ("objective", "gradient", "constraints", "jacobian", "hessian")
TO_C = {"jit": True, "compiler": "shell", "jit_options": {"flags": ["-O2", "-march=native"]}}


class Solution(NamedTuple):
    optimum: float
    iterations: int
    callbacks: float  # seconds


def with_cyipopt(problem: Problem, methods: Any, m: int) -> Callable[[], Solution]:
    spent, iterations = list[float](), list[int]()

    def timed(method: Callable[..., Any], *args: Any) -> Any:
        start, result = time.perf_counter(), method(*args)
        spent.append(time.perf_counter() - start)
        return result

    clocked = SimpleNamespace(
        **{name: partial(timed, getattr(methods, name)) for name in CALLBACKS},
        jacobianstructure=methods.jacobianstructure,
        hessianstructure=methods.hessianstructure,
        intermediate=lambda _, count, *rest: iterations.append(count),
    )
    zeros = np.zeros(m)
    solver = cyipopt.Problem(
        len(problem.guess), m, clocked, problem.low, problem.high, zeros, zeros
    )
    for option in OPTIONS.items():
        solver.add_option(*option)

    def solve() -> Solution:
        spent.clear()
        info = solver.solve(problem.guess)[1]
        assert info["status"] == 0, info["status_msg"]
        return Solution(info["obj_val"], iterations[-1], sum(spent))

    return solve


def by_prim(problem: Problem) -> Callable[[], Solution]:
    methods = prim.nlp(problem.objective, problem.constraints, problem.guess)
    return with_cyipopt(problem, methods, methods.m)


def by_asdex(problem: Problem) -> Callable[[], Solution]:
    f, g, x = problem.objective, problem.constraints, problem.guess
    duals = x, np.ones(jax.eval_shape(g, x).size), np.float64(1)
    lagrangian = lambda x, multipliers, factor: factor * f(x) + multipliers @ g(x)
    slopes, curvatures = jax.jit(asdex.jacobian(g, x)), jax.jit(asdex.hessian(lagrangian, *duals))
    first, second = np.array(slopes(x).indices), np.array(curvatures(*duals).indices)
    lower = np.flatnonzero(second[:, 0] >= second[:, 1])

    def ready(run: Callable[..., Any], *args: Any) -> Callable[..., Any]:
        compiled = jax.jit(run).lower(*args).compile()
        return lambda x, *more: np.asarray(compiled(x, *map(np.asarray, more)))

    methods = SimpleNamespace(
        objective=ready(f, x),
        gradient=ready(jax.grad(f), x),
        constraints=ready(g, x),
        jacobian=ready(lambda x: slopes(x).data, x),
        hessian=ready(lambda *xs: curvatures(*xs).data[lower], *duals),
        jacobianstructure=lambda: tuple(first.T),
        hessianstructure=lambda: tuple(second[lower].T),
    )
    return with_cyipopt(problem, methods, len(duals[1]))


def by_casadi(problem: Problem, **options: Any) -> Callable[[], Solution]:
    x = casadi.MX.sym("x", len(problem.guess))
    options |= {"ipopt": OPTIONS, "print_time": False, "record_time": True}
    solver = casadi.nlpsol("solver", "ipopt", dict(zip("fgx", (*problem.symbolic(x), x))), options)

    def solve() -> Solution:
        found = solver(x0=problem.guess, lbx=problem.low, ubx=problem.high, lbg=0, ubg=0)
        assert (stats := solver.stats())["success"], stats["return_status"]
        spent = sum(t for name, t in stats.items() if name.startswith("t_wall_nlp_"))
        return Solution(float(found["f"]), stats["iter_count"], spent)

    return solve


CONTENDERS = {
    "prim": by_prim,
    "CasADi": by_casadi,
    "CasADi, expanded": partial(by_casadi, expand=True),
    "CasADi, in C": partial(by_casadi, **TO_C, jit_cleanup=False),
}
with contextlib.suppress(ImportError):
    import asdex

    CONTENDERS["asdex"] = by_asdex


def race(title: str, problem: Problem, rounds: int = 3) -> None:
    solvers, setups, runs = {}, {}, {name: list[Any]() for name in CONTENDERS}
    for name, build in CONTENDERS.items():
        start, solvers[name] = time.perf_counter(), build(problem)
        setups[name] = time.perf_counter() - start
    for name in [*solvers] * rounds:
        start, solution = time.perf_counter(), solvers[name]()
        runs[name].append((*solution, time.perf_counter() - start))
        assert np.isclose(solution.optimum, runs["prim"][0][0], rtol=1e-6), f"{name} disagrees"
    for name, figures in runs.items():
        _, iterations, callbacks, whole = map(statistics.median, zip(*figures))
        print(
            f"{title:17} {name:17} set-up {setups[name]:5.1f} s, {iterations:3} iterations, "
            f"callbacks {1e3 * callbacks:7.1f} ms, solve {whole:5.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(WORKLOADS):
        sys.exit(f"{__doc__}\nChoose from {', '.join(WORKLOADS)}.")
    jax.config.update("jax_enable_x64", True)
    print(machine(), f"CasADi {casadi.__version__}", f"IPOPT {cyipopt.IPOPT_VERSION}", sep=", ")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for CasADi's C files
        for name in sys.argv[1:] or WORKLOADS:
            build, *sizes = WORKLOADS[name]
            for size in sizes:
                race(f"{name} {size}", build(size))
