"""Derivatives of a function whose constant factors take its tangents out of the float range.

In `1e-25 * sin(1e20 * x)` a second-order tangent is 1e40 before it meets the small factor. Such a
function is differentiated once more, in a unit of its inputs that undoes the inner factors.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import jaxprs, tracing, walker
from prim.graph.constants import Constants
from prim.graph.dataflow import among, is_inexact
from prim.graph.equations import calculus_of
from prim.graph.traits import Calculus
from prim.graph.types import Array, Jaxpr, Mask, Value, Values
from prim.graph.values import merge, selected

_MODEST = 16  # up to this power of two, a factor is a count or a normalisation, and not a unit

Derivatives = Callable[[Jaxpr, Values, Mask], Values]  # arrays or BCOOs


def _gain(jaxpr: Jaxpr, active: Mask) -> int:
    """The most extreme power of two by which constants scale an input of a curved function."""
    constants, gains, found = Constants(jaxpr), dict.fromkeys(selected(jaxpr.invars, active), 0), 0
    for eqn in jaxpr.eqns:
        moves = among(eqn.invars, gains)
        if not any(moves):
            continue
        gain = max((gains[var] for var in selected(eqn.invars, moves)), key=abs)
        is_product = eqn.primitive is lax.mul_p and not all(moves)
        if is_product or (eqn.primitive is lax.div_p and not moves[1]):
            factor = constants.narrow(eqn.invars[moves[0]], if_cheap=True)
            if factor is not None and factor.size:
                power = int(np.frexp(float(abs(factor).max()))[1])
                gain += power * (1 if is_product else -1) * (abs(power) > _MODEST)
        elif calculus_of(eqn) is not Calculus.LINEAR:
            found = max(found, gain, key=abs)
        gains.update((var, gain) for var in eqn.outvars if is_inexact(var.aval))
    return found


def needed_gain(jaxpr: Jaxpr, active: Mask, forwards: int) -> int:
    """That power, if it takes so many forward derivatives out of range. Else 0."""
    xs = [x for x in selected(jaxpr.in_avals, active) if is_inexact(x)]
    room = min((int(jnp.finfo(x.dtype).maxexp) for x in xs), default=0) - 8
    gain = _gain(walker.inline(jaxpr), active) if xs else 0
    return 0 if abs(gain) * forwards < room else int(np.clip(gain, -room, room))


def filled_in(plain: Array, scaled: Array, gain: int, order: int) -> Array:
    """A derivative, with the entries that are 0 or not finite from the one in the other unit."""
    for _ in range(order):
        scaled = lax.optimization_barrier(scaled * 2.0**gain)
    return jnp.where(jnp.isfinite(scaled) & ((plain == 0) | ~jnp.isfinite(plain)), scaled, plain)


def in_range(derive: Derivatives, jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> Values:
    """`derive(jaxpr, args, active)`, in the other unit too if that is needed."""
    forwards = max(1, order - (sum(y.size for y in jaxpr.out_avals) == 1))
    if not (gain := needed_gain(jaxpr, active, forwards)):
        return derive(jaxpr, args, active)
    count = len(xs := selected(jaxpr.in_avals, active))

    def moved(unit: Value, *rest: Value) -> Values:
        pairs = zip(selected(rest[count:], active), rest[:count])
        some = [x + unit.astype(t.dtype) * t for x, t in pairs]
        return jaxprs.evaluate(jaxpr, merge(some, active, rest[count:]), jaxprs.keeping_sources())

    given = lambda unit: [jnp.asarray(unit), *(jnp.zeros(x.shape, x.dtype) for x in xs), *args]
    both = tracing.trace(moved, list(map(jax.typeof, given(1.0)))).jaxpr  # so one pattern serves
    is_step = (False,) + (True,) * count + (False,) * len(args)

    def chosen(plain: Value, scaled: Value) -> Value:
        if hasattr(plain, "indices"):
            plain.data = chosen(plain.data, scaled.data)
            return plain
        return filled_in(plain, scaled, gain, order)

    return list(map(chosen, *(derive(both, given(unit), is_step) for unit in (1.0, 2.0**-gain))))
