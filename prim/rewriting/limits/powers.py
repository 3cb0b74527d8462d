"""Sums of powers whose derivatives are worked out while tracing, to as many terms as each needs."""

import math

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.graph.types import Value

Terms = tuple[tuple[float, float], ...]  # powers in rising order, each with its factor

_NEVER = 2**30


@builtin(wrt="v", attrs=("terms", "end"), kind="elementwise")
def _powers(v: Array, terms: Terms, end: float) -> Array:
    """For |v| up to 1, unless the sum is exact. `end` is the lowest power that is not known.

    The powers are a whole number apart. Halves give 0 at v = 0 at every order: see `_kink`.
    """
    if end <= 0 or not terms:
        return jnp.full_like(v, jnp.nan if end <= 0 else 0)
    wide = v.astype(jnp.promote_types(v.dtype, jnp.float32))
    least = max(abs(c) for _, c in terms) * jnp.finfo(v.dtype).eps * (end < math.inf)
    total: Value
    last, total = [term for term in terms if abs(term[1]) >= least][-1]
    for power, factor in reversed([term for term in terms if term[0] < last]):
        last, total = power, total * wide ** int(last - power) + factor
    if last % 1:
        safe = jnp.where(wide == 0, 1, wide)
        total = jnp.where(wide == 0, 0, total * jnp.sqrt(safe) * safe ** math.floor(last))
    elif last:
        total = total * wide ** int(last)
    return jnp.broadcast_to(total, v.shape).astype(v.dtype)


@_powers.grad
def _powers_grad(v: Array, out_grad: Array, terms: Terms, end: float) -> Array | None:
    slopes = tuple((power - 1, power * factor) for power, factor in terms if power)
    return out_grad * _powers(v, slopes, end - 1) if slopes or end < math.inf else None


@builtin(wrt="v", attrs=("least", "order"), kind="elementwise")
def _kink(v: Array, first: Array, least: int, order: int) -> Array:
    """0, with derivatives that are NaN from the order `first` on, which is `least` or more."""
    if order < least:
        return jnp.zeros_like(v)
    return jnp.where(order >= first, jnp.nan, jnp.zeros_like(v))


@_kink.grad
def _kink_grad(v: Array, first: Array, out_grad: Array, least: int, order: int) -> Array:
    return out_grad * _kink(v, first, least, order + 1)


def sum_of_powers(v: Array, terms: dict[float, float], end: float) -> Array:
    return _powers(v, tuple(sorted(terms.items())), end)


def without_derivatives(v: Array, first: Array, least: int) -> Array:
    """What to add to a function of v whose derivatives at v = 0 end before the order `first`."""
    return _kink(v, jnp.where(lax.stop_gradient(v) == 0, first, _NEVER), least, 0)
