"""`Sparse` beside the default solvers of lineax, optimistix and diffrax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matrices import draw

lineax = pytest.importorskip("lineax")

import diffrax  # noqa: E402
import optimistix  # noqa: E402

from prim.solvers.lineax import Sparse  # noqa: E402

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("shape", [(6, 6), (9, 6), (4, 6)])
@pytest.mark.parametrize("unit", [1, 1j])
def test_a_solve_and_its_gradient(shape, unit):
    a = draw("chain", 9, "general").toarray()[: shape[0], : shape[1]]
    b = np.cos(np.arange(shape[0])) * (2 + unit)

    def ours(t):
        product = lambda v: (a + t * unit * a**2) @ jnp.concatenate([v["head"], v["tail"]])
        like = dict(head=jnp.zeros(2, b.dtype), tail=jnp.zeros(4, b.dtype))
        operator = lineax.FunctionLinearOperator(product, jax.eval_shape(lambda: like))
        return jnp.sin(lineax.linear_solve(operator, b, Sparse()).value["tail"]).sum().real

    dense = lambda t: jnp.sin((jnp.linalg.pinv(a + t * unit * a**2) @ b)[2:]).sum().real
    np.testing.assert_allclose(*(jax.jit(jax.value_and_grad(f))(0.1) for f in (ours, dense)), 1e-10)


def test_a_failure_is_a_result():
    operator = lineax.MatrixLinearOperator(jnp.array([[1.0, 2], [2, 1]]))
    solve = lambda solver: lineax.linear_solve(operator, jnp.ones(2), solver, throw=False).result
    assert solve(Sparse()) == lineax.RESULTS.successful
    assert solve(Sparse(positive_definite=True)) == lineax.RESULTS.singular


def bratu(u, load):
    return jnp.diff(jnp.pad(u, 1), 2) * len(u) ** 2 + load * jnp.exp(u)


def test_newton():
    def peak(load, solver):
        newton = optimistix.Newton(1e-10, 1e-10, linear_solver=solver)
        adjoint = optimistix.ImplicitAdjoint(solver)
        return optimistix.root_find(bratu, newton, jnp.zeros(30), load, adjoint=adjoint).value[15]

    run = jax.jit(jax.value_and_grad(peak), static_argnums=1)
    np.testing.assert_allclose(run(2.0, Sparse()), run(2.0, lineax.LU()), 1e-9)


def test_levenberg_marquardt():
    residuals = lambda x, _: (10 * (x[1:] - x[:-1] ** 2), x - 2)
    ours, theirs = (
        optimistix.least_squares(
            residuals, optimistix.LevenbergMarquardt(1e-9, 1e-9, linear_solver=s), jnp.ones(20)
        )
        for s in (Sparse(), lineax.QR())
    )
    np.testing.assert_allclose(ours.value, theirs.value, 1e-7)


@pytest.mark.slow
@pytest.mark.sweep(0)
def test_an_implicit_ode_solver():
    def end(load, solver):
        root_finder = diffrax.VeryChord(1e-8, 1e-8, linear_solver=solver)
        term, method = (
            diffrax.ODETerm(lambda t, u, a: bratu(u, a)),
            diffrax.Kvaerno3(root_finder=root_finder),
        )
        steps = diffrax.PIDController(1e-6, 1e-6)
        return diffrax.diffeqsolve(
            term, method, 0, 1, 0.01, jnp.zeros(20), load, stepsize_controller=steps
        ).ys[0, 9]

    run = jax.jit(jax.value_and_grad(end), static_argnums=1)
    np.testing.assert_allclose(run(2.0, Sparse()), run(2.0, lineax.LU()), 1e-8)
