"""Exponentials, logarithms, and trigonometric and special functions."""

import jax.numpy as jnp
from jax import Array

from prim.core.op import op

__all__ = ["exp", "tanh"]


@op(kind="elementwise")
def exp(x: Array) -> Array:
    """`e ** x`.

    >>> import prim
    >>> print(prim.exp(0.0))
    1.0
    """
    return jnp.exp(x)


@op(kind="elementwise")
def tanh(x: Array) -> Array:
    """The hyperbolic tangent.

    >>> import jax, prim
    >>> print(f"{jax.grad(prim.tanh)(10.0):.3e}")
    8.245e-09
    """
    return jnp.tanh(x)
