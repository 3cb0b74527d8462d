"""Functions that have only a backward pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint

import prim

pytestmark = pytest.mark.usefixtures("x64")


def decay(rate, start):
    return odeint(lambda y, _, k: -k * y, start, jnp.array([0.0, 2]), rate, rtol=1e-9, atol=1e-9)[1]


@jax.custom_vjp
def cube_root(a):
    step = lambda y: y - (y**3 - a) / (3 * y * y)
    return jax.lax.while_loop(lambda y: jnp.abs(y**3 - a) > 1e-13, step, jnp.ones_like(a))


def backward(y, g):
    left = lambda u: g - 3 * y * y * u
    return (jax.lax.while_loop(lambda u: abs(left(u)) > 1e-13, lambda u: u + left(u) / 9, 0 * g),)


cube_root.defvjp(lambda a: (cube_root(a),) * 2, backward)


def test_an_ode():
    value, gradient, total = jax.jit(prim.value_grad_laplacian(decay, argnums=(0, 1)))(0.5, 3.0)
    np.testing.assert_allclose([value, *gradient, total], np.array([3, -6, 1, 12]) / np.e, 1e-6)


@pytest.mark.sweep(0)
def test_training_through_an_ode():
    slope = jax.grad(lambda start: prim.derivative(decay)(0.5, start))(3.0)
    np.testing.assert_allclose(slope, -2 / np.e, 1e-6)


def test_a_loop_in_a_backward_pass():
    f = lambda x: jnp.stack([cube_root(x[0]) * x[1], cube_root(x[0] * x[1])])
    np.testing.assert_allclose(prim.divergence(f)(np.ones(2)), 2 / 3)
    with pytest.raises(NotImplementedError, match="cube_root at .*test_reverse.*while.*custom_jvp"):
        prim.derivative(cube_root, 2)(1.0)
