"""The equations that make a NaN or an infinity of their own, and f with those made harmless."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.checking import derivatives
from prim.checking.subject import Flat
from prim.core import jaxprs, walker
from prim.core.dataflow import among, is_inexact, smooth_variables
from prim.core.equations import body_of, library_body, name_of
from prim.core.primitive import call_of
from prim.core.recompute import SHORTCUT, Recomputed
from prim.core.values import Mask, Values, merge, selected
from prim.rewriting.structure import is_elementwise

Change = Callable[[JaxprEqn, Values, Mask], Values | None]


class Evidence(NamedTuple):
    entries: np.ndarray  # where the equation is at fault; one flag if it mixes its entries
    operands: list[np.ndarray]


def users_jit_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The user's `jit`s and our tiles are opened. JAX's library functions stay whole, by name."""
    if isinstance(call := call_of(eqn), Recomputed):
        return call.body()
    if eqn.primitive.name == "custom_jvp_call" and name_of(eqn) == SHORTCUT:
        return body_of(eqn)
    return None if library_body(eqn) else jaxprs.jit_body(eqn)


def _run(change: Change, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> Values:
    """Run a jaxpr, with `change(eqn, operands, which are smooth)` for all but control flow."""
    smooth = smooth_variables(jaxpr, (True,) * len(jaxpr.invars))

    def apply(eqn: JaxprEqn, xs: Values) -> Values:
        if body := users_jit_body(eqn):
            return _run(change, body, xs)
        if eqn.primitive.name in walker.CONTROL_FLOW - {"jit"}:
            return walker.bind_with_bodies(eqn, xs, partial(_run, change))
        return change(eqn, xs, among(eqn.invars, smooth)) or jaxprs.bind(eqn, xs)

    return jaxprs.evaluate(jaxpr, args, apply)


def find_suspects(
    jaxpr: ClosedJaxpr, inputs: Values, order: int, reverse: bool = False
) -> dict[JaxprEqn, Evidence]:
    """In the order that they run. A few rules, such as det's, fail only in `reverse` mode."""
    found: dict[JaxprEqn, Evidence | None] = {}

    def record(eqn: JaxprEqn, entries: Any, xs: Values) -> None:
        if np.any(entries) and found[eqn] is None:
            found[eqn] = Evidence(np.asarray(entries), list(map(np.asarray, xs)))

    def watch(eqn: JaxprEqn, xs: Values, smooth: Mask) -> None:
        floats = [jnp.asarray(x) for x, atom in zip(xs, eqn.invars) if is_inexact(atom.aval)]
        if floats and not eqn.effects and any(is_inexact(var.aval) for var in eqn.outvars):
            found.setdefault(eqn)
            entries = _faults(eqn, floats, *_alone(eqn, xs, smooth, order, reverse))
            jax.debug.callback(partial(record, eqn), entries, floats)

    jax.jit(partial(_run, watch, jaxpr))(inputs)
    jax.effects_barrier()
    return {eqn: evidence for eqn, evidence in found.items() if evidence}


def _alone(
    eqn: JaxprEqn, xs: Values, smooth: Mask, order: int, reverse: bool
) -> tuple[Values, Values]:
    """An equation's float results, and its own derivatives up to the order."""

    def run(moving: Sequence[Any]) -> Values:
        outs = jaxprs.bind(eqn, merge(moving, smooth, xs))
        return [out for out in outs if is_inexact(jax.typeof(out))]

    moving = list(map(jnp.asarray, selected(xs, smooth)))
    outs = run(moving)
    if not order or not moving:
        return outs, []
    if reverse or eqn.primitive.name == "custom_vjp_call":  # which has no forward mode
        point = [*moving, *map(derivatives.uneven, outs)]
        direction = list(map(derivatives.uneven, point))
        slopes = derivatives.reverse(run, len(moving), order)(point, direction)
    else:
        slopes = derivatives.forward(run, order)(moving, list(map(derivatives.uneven, moving)))[1:]
    return outs, jax.tree.leaves(slopes)


def _faults(eqn: JaxprEqn, floats: Values, outs: Values, slopes: Values) -> Any:
    """Where a result or a slope is not finite, unless the operands explain it."""
    shapes = {x.shape for x in (*floats, *outs)} - {()}
    by_entry = is_elementwise(eqn) or (body_of(eqn) and shapes == {outs[0].shape})

    def anywhere(test: Callable[[Any], Any], arrays: Values) -> Any:
        return sum(test(a) if by_entry else test(a).any() for a in arrays) > 0

    bad_value = anywhere(jnp.isnan, outs) | anywhere(jnp.isinf, outs) & ~anywhere(jnp.isinf, floats)
    bad_slope = anywhere(lambda a: ~jnp.isfinite(a), slopes)
    return (bad_value | bad_slope) & ~anywhere(jnp.isnan, floats)


def disarmed(jaxpr: ClosedJaxpr, eqns: Collection[JaxprEqn]) -> Flat:
    """The jaxpr as a function, in which these equations have finite values and a slope of 1."""

    def change(eqn: JaxprEqn, xs: Values, smooth: Mask) -> Values | None:
        if eqn not in eqns:
            return None
        moves = [x - lax.stop_gradient(x) for x in selected(xs, smooth)]
        moves = [jnp.where(jnp.isfinite(move), move, 0).real for move in moves]
        return [_finite(out, moves) for out in jaxprs.bind(eqn, lax.stop_gradient(xs))]

    return partial(_run, change, jaxpr)


def _finite(out: Any, moves: Values) -> Any:
    if not is_inexact(jax.typeof(out)):
        return out
    slope = sum(move if move.shape == out.shape else move.sum() for move in moves)
    return (jnp.where(jnp.isfinite(out), out, 1) + slope).astype(out.dtype)
