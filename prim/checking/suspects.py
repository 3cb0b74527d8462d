"""The equations that make a NaN or an infinity of their own, and f with those made harmless."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.checking import derivatives
from prim.checking.subject import Flat
from prim.graph import autodiff, bodies, jaxprs
from prim.graph.batch_axes import is_entrywise
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables, among, is_inexact
from prim.graph.types import Array, Eqn, Jaxpr, Mask, Value, Values
from prim.graph.values import merge, selected

Change = Callable[[Eqn, Values, Mask], Values | None]


class Evidence(NamedTuple):
    entries: np.ndarray  # where the equation is at fault; one flag if it mixes its entries
    operands: list[np.ndarray]


def is_users_group(eqn: Eqn) -> bool:
    """The user's `jit`s and our tiles are opened. JAX's library functions stay whole, by name."""
    if call := call_of(eqn):
        return call.role == "region"
    return bodies.is_plain(eqn) and not bodies.is_named_by_jax(eqn)


def _run(change: Change, jaxpr: Jaxpr, args: Sequence[Value]) -> Values:
    """Run a jaxpr, with `change(eqn, operands, which are active)` for all but control flow."""
    active = active_variables(jaxpr, (True,) * len(jaxpr.invars))

    def apply(eqn: Eqn, xs: Values) -> Values:
        if is_users_group(eqn):
            return _run(change, bodies.bodies_of(eqn)[0], xs)
        if bodies.form_of(eqn) in bodies.CONTROL and not bodies.is_group(eqn):
            return bodies.rebuild(eqn, xs, partial(_run, change))
        return change(eqn, xs, among(eqn.invars, active)) or jaxprs.bind(eqn, xs)

    return jaxprs.evaluate(jaxpr, args, apply)


def find_suspects(
    jaxpr: Jaxpr, inputs: Values, order: int, reverse: bool = False
) -> dict[Eqn, Evidence]:
    """In the order that they run. A few rules, such as det's, fail only in `reverse` mode."""
    found: dict[Eqn, Evidence | None] = {}

    def record(eqn: Eqn, entries: Value, xs: Values) -> None:
        if np.any(entries) and found[eqn] is None:
            found[eqn] = Evidence(np.asarray(entries), list(map(np.asarray, xs)))

    def watch(eqn: Eqn, xs: Values, active: Mask) -> None:
        floats = [jnp.asarray(x) for x, atom in zip(xs, eqn.invars) if is_inexact(atom.aval)]
        if floats and not eqn.effects and any(is_inexact(var.aval) for var in eqn.outvars):
            found.setdefault(eqn)
            entries = _faults(eqn, floats, *_alone(eqn, xs, active, order, reverse))
            jax.debug.callback(partial(record, eqn), entries, floats)

    jax.jit(partial(_run, watch, jaxpr))(inputs)
    jax.effects_barrier()
    return {eqn: evidence for eqn, evidence in found.items() if evidence}


def _alone(eqn: Eqn, xs: Values, active: Mask, order: int, reverse: bool) -> tuple[Values, Values]:
    """An equation's float results, and its own derivatives up to the order."""

    def run(varied: Sequence[Value]) -> Values:
        outs = jaxprs.bind(eqn, merge(varied, active, xs))
        return [out for out in outs if is_inexact(jax.typeof(out))]

    varied = list(map(jnp.asarray, selected(xs, active)))
    outs = run(varied)
    if not order or not varied:
        return outs, []
    if reverse or not autodiff.has_forward_mode(eqn):
        point = [*varied, *map(derivatives.uneven, outs)]
        direction = list(map(derivatives.uneven, point))
        slopes = derivatives.reverse(run, len(varied), order)(point, direction)
    else:
        slopes = derivatives.forward(run, order)(varied, list(map(derivatives.uneven, varied)))[1:]
    return outs, jax.tree.leaves(slopes)


def _faults(eqn: Eqn, floats: Values, outs: Values, slopes: Values) -> Value:
    """Where a result or a slope is not finite, unless the operands explain it."""
    shapes = {x.shape for x in (*floats, *outs)} - {()}
    by_entry = is_entrywise(eqn) or (bodies.source_of(eqn) and shapes == {outs[0].shape})

    def anywhere(test: Callable[[Array], Array], arrays: Values) -> Value:
        return sum(test(a) if by_entry else test(a).any() for a in arrays) > 0

    bad_value = anywhere(jnp.isnan, outs) | anywhere(jnp.isinf, outs) & ~anywhere(jnp.isinf, floats)
    bad_slope = anywhere(lambda a: ~jnp.isfinite(a), slopes)
    return (bad_value | bad_slope) & ~anywhere(jnp.isnan, floats)


def disarmed(jaxpr: Jaxpr, eqns: Collection[Eqn]) -> Flat:
    """The jaxpr as a function, in which these equations have finite values and a slope of 1."""

    def change(eqn: Eqn, xs: Values, active: Mask) -> Values | None:
        if eqn not in eqns:
            return None
        moves = [x - lax.stop_gradient(x) for x in selected(xs, active)]
        moves = [jnp.where(jnp.isfinite(move), move, 0).real for move in moves]
        return [_finite(out, moves) for out in jaxprs.bind(eqn, lax.stop_gradient(xs))]

    return partial(_run, change, jaxpr)


def _finite(out: Value, moves: Values) -> Value:
    if not is_inexact(jax.typeof(out)):
        return out
    slope = sum(move if move.shape == out.shape else move.sum() for move in moves)
    return (jnp.where(jnp.isfinite(out), out, 1) + slope).astype(out.dtype)
