"""Keep a NaN or an infinity in a discarded entry out of the derivatives.

A discarded entry gets a zero cotangent, and zero times infinity is NaN. Letting the zero win would
give wrong numbers elsewhere. So the entries that are provably discarded are cut off with a select,
as users do by hand with a second `where`. No value changes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import dispatch, jaxprs, walker
from prim.core.dataflow import among
from prim.core.equations import op_of, uses_references
from prim.core.values import Values, merge, selected
from prim.rewriting import regions
from prim.rewriting.discards import Discard, Discards, is_partial
from prim.rewriting.hazards import has_constant_slopes, is_tame
from prim.rewriting.masks import Masks
from prim.rewriting.stand_in import standing_in
from prim.rewriting.structure import ELEMENTWISE, is_elementwise, reaches_outside


def _needs_shield(eqn: JaxprEqn, plan: Discards) -> bool:
    if eqn in plan.inner:
        return any(map(_has_shields, plan.inner[eqn].bodies))
    if not is_partial(level := plan.level(eqn)) or has_constant_slopes(eqn) or reaches_outside(eqn):
        return False
    return level == Discard.ANYTHING or not is_tame(eqn)


def _has_shields(plan: Discards) -> bool:
    return any(_needs_shield(eqn, plan) for eqn in plan.jaxpr.eqns)


def shielded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    if any(map(uses_references, walker.equations(jaxpr))):  # a write is a use that no result shows
        return jaxpr
    count = len(jaxpr.outvars)
    plan = Discards(jaxpr, (True,) * len(jaxpr.invars), [Discard.NONE] * count)
    if not _has_shields(plan):
        return jaxpr
    return jax.make_jaxpr(lambda *args: _run(plan, args, [None] * count))(*jaxpr.in_avals)


def _run(plan: Discards, args: Sequence[Any], kept: Values) -> Values:
    masks = Masks(plan, args, kept)

    def apply(eqn: JaxprEqn, xs: Values) -> Values:
        return _shield(eqn, xs, masks) if _needs_shield(eqn, plan) else jaxprs.bind(eqn, xs)

    outs = masks.values.run(plan.jaxpr, walker.keeping_sources(apply))
    is_unused = [level == Discard.ALL for level in plan.out_levels]
    return merge(lax.stop_gradient(selected(outs, is_unused)), is_unused, outs)


def _gate(kept: Any, x: Any) -> Any:
    """x, with no derivative passing in either direction where it is not kept."""
    return jnp.where(kept, x, lax.stop_gradient(x))


def _shield(eqn: JaxprEqn, xs: Values, masks: Masks) -> Values:
    plan = masks.plan
    if eqn in plan.inner:
        bodies = [partial(_run, body) for body in plan.inner[eqn].bodies]
        return regions.forwards(eqn, bodies, xs, masks.inside(eqn))
    smooth, wanted = among(eqn.invars, plan.smooth), plan.outputs(eqn)
    if eqn.primitive.name == "dot_general":  # a discarded row would reach the other's gradient
        clean = [jnp.where(masks.kept_by(eqn, i), x, 0) for i, x in enumerate(xs)]
        return [standing_in(*jaxprs.bind(eqn, clean), *jaxprs.bind(eqn, lax.stop_gradient(xs)))]
    shapes = {atom.aval.shape for atom, s in zip(eqn.invars, smooth) if s} | {wanted[0].aval.shape}
    if is_elementwise(eqn) and len(eqn.outvars) == 1 and (len(shapes) == 1 or _can_widen(eqn)):
        # An operand that is broadcast is gated after it, or its sum would take in the NaN.
        kept = masks.kept(wanted[0])
        xs = [_gate(kept, x) if s else x for x, s in zip(xs, smooth)]
        op = op_of(eqn) if len(shapes) > 1 else None
        outs = [dispatch.call(op, xs)] if op else jaxprs.bind(eqn, xs)
    else:
        gated = lambda i, x: _gate(masks.kept_by(eqn, i), x) if smooth[i] else x
        outs = jaxprs.bind(eqn, [gated(i, x) for i, x in enumerate(xs)])
    return [_gate(masks.kept(v), y) if v in wanted else y for v, y in zip(eqn.outvars, outs)]


def _can_widen(eqn: JaxprEqn) -> bool:
    """Whether the equation can be run again on operands of its result's shape."""
    if op := op_of(eqn):
        return op.is_ours and len(op.wrt) == len(eqn.invars) and not op.attrs
    return eqn.primitive.name in ELEMENTWISE
