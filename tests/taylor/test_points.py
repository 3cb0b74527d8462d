"""Points of several arguments and of pytrees, against the Hessian of the flattened function."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet
from jax.flatten_util import ravel_pytree

import prim

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
flat = lambda tree: ravel_pytree(tree)[0]
close = lambda a, b: np.testing.assert_allclose(flat(a), flat(b), rtol=1e-9, atol=1e-11)
TREE = {"a": rng.normal(size=(2, 3)), "b": (0.3, rng.normal(size=2))}
X = np.r_[TREE["a"].ravel(), TREE["b"][0], TREE["b"][1]]
unravel = lambda x: {"a": x[:6].reshape(2, 3), "b": (x[6], x[7:])}


def energy(scale, p):
    return jnp.sin(scale * p["a"] * p["b"][0]).sum(1) @ jnp.exp(p["b"][1])


def u(scale, t, x, y=0.5):
    return jnp.sin(scale * x * t) * jnp.exp(x * y)


def test_a_pytree():
    f, weights = lambda x: energy(2.0, unravel(x)), unravel(rng.normal(size=9))
    hessian, matrix = jax.jit(jax.hessian(f))(X), rng.normal(size=(9, 9))
    _, gradient, total = prim.value_grad_laplacian(energy, argnums=1, weights=weights)(2.0, TREE)
    diagonal = prim.hessian_diagonal(energy, argnums=-1)(2.0, TREE)
    assert jax.tree.structure(gradient) == jax.tree.structure(diagonal) == jax.tree.structure(TREE)
    close((gradient, diagonal), (jax.jit(jax.grad(f))(X), np.diag(hessian)))
    close(total, flat(weights) @ np.diag(hessian))
    close(prim.laplacian(energy, argnums=1, weights=matrix)(2.0, TREE), (matrix * hessian).sum())
    close(prim.partials(energy, [(1, 6), (8, 8)], argnums=1)(2.0, TREE), hessian[[1, 8], [6, 8]])


def test_names_and_argnums():
    d = lambda f, *places: f if not places else d(jax.grad(f, places[0]), *places[1:])
    args = 2.0, 0.3, 0.7, 0.5
    want = jax.jit(lambda: [d(u, *i)(*args) for i in [(), (1,), (2, 2), (3, 2, 1), (3, 3)]])()
    named = prim.partials(u, [(), ("t",), ("x", "x"), ("y", "x", "t"), ("y", "y")])
    close(named(2.0, 0.3, x=0.7), want)
    close(prim.laplacian(u, argnums=(2, 3))(*args), want[2] + want[4])
    close(prim.laplacian(u, argnums=(2, 3), weights=(1, -2))(*args), want[2] - 2 * want[4])
    close(prim.derivative(u, 2, argnums=2)(*args), want[2])
    close(prim.partials(prim.derivative(u, argnums=1), [("x", "y")])(*args), want[3])


def test_a_list_of_numbers_is_an_array_unless_f_needs_its_structure():
    assert prim.value_grad_laplacian(lambda x: x @ x)([1.0, 2.0])[1].tolist() == [2, 4]
    Pair = namedtuple("Pair", "x y")
    assert prim.value_grad_laplacian(lambda p: p.x * p.y)(Pair(1.0, 2.0))[1] == Pair(2, 1)


@pytest.mark.parametrize("size", [2, 5])
def test_a_weighted_biharmonic(size):
    k, weights = rng.normal(size=size), rng.normal(size=(size, size))
    got = lambda w: prim.biharmonic(lambda x: jnp.exp(k @ x), weights=w)(np.zeros(size))
    close([got(weights), jax.jit(got)(weights)], [(k @ weights @ k) ** 2] * 2)
    close(got(weights[0]), (weights[0] @ k**2) ** 2)


def test_divergence():
    field = lambda p: jax.tree.map(lambda x: jnp.sin(x) * p["b"][0] + x * p["a"].sum(), p)
    close(prim.divergence(field)(TREE), np.trace(jax.jacfwd(lambda x: flat(field(unravel(x))))(X)))
    for field in (lambda t, x, y: (t * x, y**2), lambda t, x, y: jnp.array([t * x, y**2])):
        assert prim.divergence(field, argnums=(1, 2))(2, 1.0, 3.0) == 8


@pytest.mark.parametrize("scaled", [True, False])
def test_jet_is_jaxs(scaled):
    f = lambda x, y: {"sum": jnp.tanh(x @ y), "each": jnp.exp(x) / y}
    primals, series = tuple(rng.normal(size=(2, 3))), [list(s) for s in rng.normal(size=(2, 4, 3))]
    ours, theirs = (g(f, primals, series, factorial_scaled=scaled) for g in (prim.jet, jet))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    close(ours, theirs)


def test_jet_takes_pytrees_and_control_flow():
    def f(p, steps):
        return jax.lax.fori_loop(0, steps, lambda _, y: y * p["x"], p["y"])

    point = {"x": 2.0, "y": 1.0}
    for series in (
        [{"x": 1.0, "y": 0.0}, {"x": 0.0, "y": 1.0}],
        {"x": [1.0, 0.0], "y": [0.0, 1.0]},
    ):
        close(prim.jet(f, (point, 3), (series, [0, 0])), [8.0, 12.0, 20.0])


def test_an_eager_call_compiles_once_and_sees_a_change(caplog):
    closed_over = {"w": jnp.ones(3)}
    g = lambda: prim.laplacian(lambda x: (closed_over["w"] * x**2).sum())(np.ones(3))
    assert g().item() == 6
    closed_over["w"] = 2 * closed_over["w"]
    with jax.log_compiles():
        assert g().item() == 12
    assert "Compiling" not in caplog.text


def test_constants_that_f_closes_over_are_known_to_the_repairs():
    scale, limit, bounds = np.array([2.0, 3.0]), np.array([2.0, 3.0]), np.array([np.inf, -np.inf])
    guarded = lambda t: jnp.where(t == 0, limit, scale * t / jnp.expm1(t))
    close(prim.derivative(guarded)(0.0), -scale / 2)
    close(prim.derivative(lambda t: t + jnp.tanh(bounds * t))(1.0), np.ones(2))
