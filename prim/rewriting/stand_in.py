"""Take a value from the user's code and its derivatives from an equal expression."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.graph.types import Eqn

_CHOICE = "prim.choice"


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


def choose(where: Array, better: Array, other: Array) -> Array:
    """`jnp.where`, for a repair. `better` is harmless everywhere, so only `other` is discarded."""
    where, better, other = jnp.broadcast_arrays(where, better, other)
    with jax.named_scope(_CHOICE):
        return lax.select(where, better.astype(other.dtype), other)


def is_choice(eqn: Eqn) -> bool:
    """Whether it is the select of a `choose`, which has `better` as its last operand."""
    return eqn.primitive is lax.select_n_p and _CHOICE in str(eqn.source_info.name_stack)
