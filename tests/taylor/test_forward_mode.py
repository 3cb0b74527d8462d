"""Forward mode over an operator whose function has a `custom_vjp`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import prim

X = np.array([0.3, 0.7])


def cubic(calls_itself):
    """Its rule is not the derivative of its value, so a result shows which was used."""
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: ((f if calls_itself else jnp.sin)(x), x), lambda x, g: (g * x**3,))
    return f


def exponential():
    """Its backward pass reads its result."""
    f = jax.custom_vjp(lambda x: jnp.exp(x))
    f.defvjp(lambda x: (y := f(x), y), lambda y, g: (2 * g * y,))
    return f


def nested_laplacian(f):
    return lambda x: jnp.trace(jax.jacrev(jax.grad(f))(x))


PLACES = {
    "product": lambda h: lambda x: (h(x * x[0]) * x).sum(),
    "scan": lambda h: lambda x: lax.scan(lambda c, _: (h(c) * c, None), x, length=2)[0].sum(),
    "vmap": lambda h: lambda x: jax.vmap(h)(x).prod(),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("h", [cubic(True), cubic(False), exponential()])
def test_both_modes_agree_with_nested_grad(h, place, x64):
    f = PLACES[place](h)
    expected = jax.jit(jax.grad(nested_laplacian(f)))(X)
    for mode in (jax.jacfwd, jax.grad):
        np.testing.assert_allclose(jax.jit(mode(prim.laplacian(f)))(X), expected, rtol=1e-10)


def test_twice_in_a_parameter_with_no_jit(x64):
    h = exponential()
    of = lambda laplacian: lambda w: laplacian(lambda x: h(w * x[0]) * h(w) * x[1] ** 2)(X)
    expected = jax.grad(jax.grad(of(nested_laplacian)))(0.5)
    found = jax.jacfwd(jax.jacfwd(of(prim.laplacian)))(0.5)
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_reverse_mode_runs_a_backward_pass_that_is_not_linear():
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1, 1),))
    loss = lambda w: prim.laplacian(lambda x: clipped(w) * (x**2).sum())(X)
    assert jax.grad(loss)(3.0) == 1


def test_a_backward_pass_that_closes_over_a_tracer():
    def slope(scale):
        h = jax.custom_vjp(lambda x: x**3)
        h.defvjp(lambda x: (h(x), x), lambda x, g: (scale * g * x**3,))
        return jax.grad(prim.derivative(h, 2))(2.0)

    assert jax.jit(slope)(5.0) == 60
