"""JAX's transformations, each as a map from scalar functions to scalar functions."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax


def forward(f):
    return lambda x: jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def repeat(transform, f, times):
    for _ in range(times):
        f = transform(f)
    return f


DERIVATIVES = {
    "grad": jax.grad,
    "jvp": forward,
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](jnp.ones_like(x)),
    "hessian": jax.hessian,
}

WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": lambda f: lambda x: jax.vmap(f)(x * jnp.array([1.0, 0.5])).sum(),
    "vmap_shared": lambda f: lambda x: jax.vmap(lambda a: a * f(x))(jnp.array([1.0, 0.5])).sum(),
    "scan": lambda f: lambda x: lax.scan(lambda c, _: (jnp.sin(f(c)), None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x > 0.1, f, jnp.exp, x),
}


def while_loop(f):
    body = lambda state: (state[0] + 1, jnp.sin(f(state[1])))
    return lambda x: lax.while_loop(lambda state: state[0] < 2, body, (0, x))[1]


both_modes = pytest.mark.parametrize("mode", [jax.grad, forward], ids=["rev", "fwd"])
