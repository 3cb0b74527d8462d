"""Take a value from the user's code and its derivatives from an equal expression."""

import jax
from jax import Array

from prim.core.op import builtin


@jax.custom_jvp
def _second(y: Array, value: Array) -> Array:
    return value


_second.defjvp(lambda xs, tangents: (_second(*xs), tangents[0]))


@builtin(wrt="y", kind="elementwise")
def _with_value(y: Array, value: Array) -> Array:
    return _second(y, value)


@_with_value.grad
def _with_value_grad(out_grad: Array) -> Array:
    return out_grad


def standing_in(y: Array, value: Array) -> Array:
    """`value`, bit for bit, with y's derivatives. y itself is computed only if they need it."""
    return _with_value(y.astype(value.dtype).reshape(value.shape), value)
