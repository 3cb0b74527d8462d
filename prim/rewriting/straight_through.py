"""Take a value from the user's code and its derivatives from an equal expression."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.graph.types import Eqn

# Name scopes, by which one repair tells the next what it need not do. Losing one costs only time.
_CHOICE, _FINITE = "prim.choice", ".finite"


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


def straight_through(y: Array, value: Array) -> Array:
    """`value`, bit for bit, with y's derivatives. y itself is computed only if they need it."""
    return _with_value(y.astype(value.dtype).reshape(value.shape), value)


def choose(where: Array, better: Array, other: Array, is_finite: bool = False) -> Array:
    """`jnp.where`, for a repair. `better` is harmless everywhere, so only `other` is discarded.

    `is_finite` says that only the derivatives of `other` may be at fault, and not its values.
    """
    where, better, other = jnp.broadcast_arrays(where, better, other)
    with jax.named_scope(_CHOICE + _FINITE * is_finite):
        return lax.select(where, better.astype(other.dtype), other)


def is_choice(eqn: Eqn, is_finite: bool = False) -> bool:
    """Whether it is the select of a `choose`, which has `better` as its last operand."""
    scope = _CHOICE + _FINITE * is_finite
    return eqn.primitive is lax.select_n_p and scope in str(eqn.source_info.name_stack)
