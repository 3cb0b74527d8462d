"""Mixed derivatives keep their digits, and use a custom rule as nested derivatives do."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from uncompiled import uncompiled

import prim

POINT = np.float32([1, 20])


def swamped(p):
    """f_xy is 1, beside an f_yy of 5e8."""
    return jnp.exp(p[1]) + p[0] * p[1]


def test_a_mixed_partial_beside_a_large_one():
    assert uncompiled(prim.partials(swamped, [(0, 1), (1, 0)]))(POINT) == (1, 1)


def test_a_mixed_partial_across_scales():
    (found,) = prim.partials(lambda x, y: jnp.tanh(x + 1000 * y), [("x", "x", "x", "y")])(0.3, 0.0)
    t = np.tanh(0.3)
    np.testing.assert_allclose(found, 8000 * t * (1 - t * t) * (2 - 3 * t * t), 1e-5)


def test_a_mixed_partial_beside_a_singular_one():
    found = prim.partials(lambda x, y: x * y + y**1.5, [("x", "y"), ("y", "x")])(1.0, 0.0)
    assert found == (1, 1)


def test_many_mixed_partials():
    rates, x = np.linspace(0.5, 1.5, 90, dtype=np.float32), np.zeros(90, np.float32)
    indices = [*((i, i + 45) for i in range(45)), *itertools.product(range(3), repeat=3), ()]
    found = uncompiled(prim.partials(lambda x: jnp.exp(rates @ x), indices))(x)
    np.testing.assert_allclose(found, [rates[[*index]].prod() for index in indices], 1e-5)


@pytest.mark.parametrize("is_traced", [False, True])
def test_weights_off_the_diagonal(is_traced):
    weights = np.float32([[1, 3], [-1, 0]])
    operator = lambda w, p: prim.value_grad_laplacian(swamped, weights=w if is_traced else weights)(
        p
    )
    _, gradient, total = uncompiled(operator)(weights, POINT)
    assert total == 2
    np.testing.assert_allclose(gradient, [20, np.exp(20)], 1e-6)


def test_positive_weights_with_a_zero_that_is_a_difference():
    """A Cholesky factor makes the weight of f_yz from 1 - 1."""
    weights = np.float32([[2, 1, 1], [1, 2, 0], [1, 0, 2]])
    f = lambda p: 1e12 * p[1] * p[2] + p[0] * p[1]
    assert uncompiled(prim.laplacian(f, weights=weights))(np.ones(3, np.float32)) == 2


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("square", [lambda x: x * x, lambda x: x**3 / x])
def test_a_biharmonic_beside_a_large_odd_partial(size, square):
    f = lambda p: 1e9 * p[0] ** 3 * p[1] + square(p[0]) * p[1] ** 2
    np.testing.assert_allclose(uncompiled(prim.biharmonic(f))(np.ones(size, np.float32)), 8, 1e-5)


def with_a_rule(kind, calls_itself):
    """x ** 2, whose slope is said to be 6 x."""
    f = kind(jnp.square)
    primal = f if calls_itself else jnp.square
    if kind is jax.custom_jvp:
        f.defjvp(lambda xs, ts: (primal(*xs), 6 * xs[0] * ts[0]))
    else:
        f.defvjp(lambda x: (primal(x), x), lambda x, t: (6 * x * t,))
    return lambda x: (f(x) ** 2).sum()


@pytest.mark.parametrize("calls_itself", [False, True])
@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_rule_is_used_as_often_as_nested_grad_uses_it(kind, calls_itself):
    f = nested = with_a_rule(kind, calls_itself)
    for found in uncompiled(prim.derivatives_up_to(f, 4))(1.5):
        np.testing.assert_allclose(found, uncompiled(nested)(1.5), 1e-6)
        nested = jax.grad(nested)
    x = np.linspace(1, 2, 70, dtype=np.float32)
    expected = (84 if calls_itself else 36) * (x**2).sum()
    np.testing.assert_allclose(uncompiled(prim.laplacian(f))(x), expected, 1e-5)


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_a_custom_rule_that_closes_over_an_array(kind):
    weights = np.float32([1, 2, 3])
    cube = lambda x: weights * x**3
    g = kind(cube)
    if kind is jax.custom_jvp:
        g.defjvp(lambda xs, ts: (cube(*xs), ts[0]))
    else:
        g.defvjp(lambda x: (cube(x), None), lambda _, y: (y,))
    found = prim.laplacian(lambda x: (g(x) ** 2).sum())(np.ones(3, np.float32))
    np.testing.assert_allclose(found, 6 * weights.sum(), 1e-6)


def test_a_small_factor_of_a_large_coefficient():
    f, x = lambda x: (1e-25 * jnp.sin(1e20 * x)).sum(), np.float32([1e-20, 2e-20])
    np.testing.assert_allclose(prim.laplacian(f)(x), -1e15 * (np.sin(1) + np.sin(2)), 1e-5)
