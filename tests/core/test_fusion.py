"""A derivative of unrolled steps compiles to a program that grows as the steps do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim
from prim.core import fusion

X = np.sin(np.arange(12.0))


def stencil(steps, x):
    for _ in range(steps):
        x = x + 0.1 * jnp.tanh(jnp.roll(x, 1) - x)
    return (x**2).sum()


def pendulums(steps, x):
    v = jnp.cos(x)
    for _ in range(steps):
        v = v - 0.1 * jnp.sin(x)
        x = x + 0.1 * v
    return (x**2).sum()


along_x = lambda operator: lambda f: lambda x: operator(lambda t: f(t * x))(1.0)
trace_of_hessian = lambda f: lambda x: jnp.trace(jax.hessian(f)(x))
PAIRS = {
    "hessian": (lambda f: prim.hessian(f, method="products"), jax.hessian),
    "derivative": (
        along_x(lambda f: prim.derivative(f, 3)),
        along_x(lambda f: jax.grad(jax.grad(jax.grad(f)))),
    ),
    "training": (
        lambda f: jax.grad(prim.laplacian(f)),
        lambda f: jax.grad(trace_of_hessian(f)),
    ),
}


@pytest.mark.parametrize("name", ["hessian", "derivative"])
def test_the_program_grows_with_the_steps(name):
    def lines(steps):
        derivative = jax.jit(PAIRS[name][0](lambda x: stencil(steps, x)))
        return derivative.lower(X).compile().as_text().count("\n")

    assert lines(32) < 3 * lines(16)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("f", [stencil, pendulums])
def test_barriers_change_no_number(monkeypatch, x64, f, name):
    monkeypatch.setattr(fusion, "_FORKS", 2)
    ours, plain = (jax.jit(way(lambda x: f(3, x))) for way in PAIRS[name])
    assert "optimization_barrier" in ours.lower(X).as_text()
    np.testing.assert_allclose(ours(X), plain(X), rtol=1e-10, atol=1e-12)
