"""Activation functions."""

import jax
from jax import Array

from prim.core.op import op

__all__ = ["sigmoid", "silu"]


@op(kind="elementwise")
def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`.

    >>> import prim
    >>> print(prim.sigmoid(0.0))
    0.5
    """
    return jax.nn.sigmoid(x)


@op(kind="elementwise")
def silu(x: Array) -> Array:
    """`x * sigmoid(x)`.

    >>> import prim
    >>> print(prim.silu(0.0))
    0.0
    """
    return jax.nn.silu(x)
