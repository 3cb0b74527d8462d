"""Keep a NaN or an infinity in a discarded entry out of the derivatives.

A discarded entry gets a zero cotangent, and zero times infinity is NaN. Letting the zero win would
give wrong numbers elsewhere. So the entries that are provably discarded are cut off with a select,
as users do by hand with a second `where`. No value changes.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from prim.core import dispatch, jaxprs, walker
from prim.core.dataflow import among, leading_to
from prim.core.equations import name_of, op_of
from prim.core.linearity import JOINTLY_LINEAR
from prim.core.primitive import call_of
from prim.core.values import Values
from prim.rewriting.discards import Discard, Discards
from prim.rewriting.stand_in import standing_in
from prim.rewriting.structure import ELEMENTWISE, is_elementwise

# Their derivatives are finite wherever their operands are.
_TAME = frozenset(
    (
        "mul square one_minus_square dot_general reduce_prod sin cos atan erf tanh sigmoid "
        "logistic softplus silu mish log_sigmoid relu relu6"
    ).split()
)
_PIECEWISE_LINEAR = frozenset("max min abs clamp reduce_max reduce_min _with_value".split())


def _needs_shield(eqn: JaxprEqn, plan: Discards) -> bool:
    name, level = name_of(eqn), plan.level(eqn)
    if not level or name in JOINTLY_LINEAR or name in _PIECEWISE_LINEAR:
        return False
    factors = {"mul": eqn.invars, "div": eqn.invars[1:]}.get(name, ())
    if any(isinstance(factor, Literal) for factor in factors):
        return False
    is_tame = name in _TAME or (name == "integer_pow" and eqn.params["y"] >= 0)
    return level == Discard.ANYTHING or not is_tame


def _opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Our linear ops and composites discard entries too, which shows only in their bodies."""
    op, call = op_of(eqn), call_of(eqn)
    is_plain = op and op.is_ours and op.kind in ("linear", "bilinear", "composite")
    if call and is_plain and not call.holds_floats_constant():
        return call.body()
    return jaxprs.jit_body(eqn)


def shielded(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    flat = jaxprs.prune(jaxprs.inline(jaxpr, _opened))
    plan = Discards(flat)
    if not any(_needs_shield(eqn, plan) for eqn in flat.eqns):
        return jaxpr
    return jax.make_jaxpr(lambda *args: _run(flat, plan, args))(*flat.in_avals)


def _run(jaxpr: ClosedJaxpr, plan: Discards, args: Any) -> Values:
    values = jaxprs.Environment(jaxpr, args)
    makers = {var: (place, eqn) for place, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}

    def frozen(atom: Any) -> Any:
        return lax.stop_gradient(values.read(atom))

    def value(atom: Any) -> Any:
        """A predicate may come after what it discards, or from it. Then it is computed early."""
        for eqn in leading_to(atom, makers, values):
            values.update(zip(eqn.outvars, jaxprs.bind(eqn, list(map(frozen, eqn.invars)))))
        return frozen(atom)

    def apply(eqn: JaxprEqn, xs: Values) -> Values:
        return _shield(eqn, xs, plan, value) if _needs_shield(eqn, plan) else jaxprs.bind(eqn, xs)

    return values.run(jaxpr, walker.keeping_sources(apply))


def _gate(kept: Any, x: Any) -> Any:
    """x, with no derivative passing in either direction where it is not kept."""
    return jnp.where(kept, x, lax.stop_gradient(x))


def _shield(eqn: JaxprEqn, xs: Values, plan: Discards, value: Any) -> Values:
    smooth, wanted = among(eqn.invars, plan.smooth), plan.outputs(eqn)
    if eqn.primitive.name == "dot_general":  # a discarded row would reach the other's gradient
        clean = [jnp.where(plan.kept_by(eqn, i, value), x, 0) for i, x in enumerate(xs)]
        return [standing_in(*jaxprs.bind(eqn, clean), *jaxprs.bind(eqn, lax.stop_gradient(xs)))]
    shapes = {atom.aval.shape for atom, s in zip(eqn.invars, smooth) if s} | {wanted[0].aval.shape}
    if is_elementwise(eqn) and len(eqn.outvars) == 1 and (len(shapes) == 1 or _can_widen(eqn)):
        # An operand that is broadcast is gated after it, or its sum would take in the NaN.
        kept = plan.kept(wanted[0], value)
        xs = [_gate(kept, x) if s else x for x, s in zip(xs, smooth)]
        op = op_of(eqn) if len(shapes) > 1 else None
        outs = [dispatch.call(op, xs)] if op else jaxprs.bind(eqn, xs)
    else:
        gated = lambda i, x: _gate(plan.kept_by(eqn, i, value), x) if smooth[i] else x
        outs = jaxprs.bind(eqn, [gated(i, x) for i, x in enumerate(xs)])
    return [_gate(plan.kept(v, value), y) if v in wanted else y for v, y in zip(eqn.outvars, outs)]


def _can_widen(eqn: JaxprEqn) -> bool:
    """Whether the equation can be run again on operands of its result's shape."""
    if op := op_of(eqn):
        return op.is_ours and len(op.wrt) == len(eqn.invars) and not op.attrs
    return eqn.primitive.name in ELEMENTWISE
