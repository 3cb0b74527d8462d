"""Keep a NaN or an infinity in a discarded entry out of the derivatives.

A discarded entry gets a zero cotangent, and zero times infinity is NaN. Letting the zero win would
give wrong numbers elsewhere. So the entries that are provably discarded are cut off with a select,
as users do by hand with a second `where`. No value changes.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core import dispatch
from prim.core.binding import Application
from prim.graph import bodies, jaxprs, walker
from prim.graph.batch_axes import batch_axes_of
from prim.graph.calls import call_of
from prim.graph.dataflow import among, is_inexact, uses_references
from prim.graph.dependence import Entries, is_by_rows
from prim.graph.equations import has_constant_slopes, is_regular, our_op, reaches_outside, traits_of
from prim.graph.index_maps import numpy_for
from prim.graph.traits import Calculus, Form, Layout
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Literal, Value, Values, Var
from prim.graph.values import compact, merge, selected
from prim.rewriting.masking.unused import Discard, Discards, is_partial
from prim.rewriting.masking.unused_masks import Masks
from prim.rewriting.straight_through import straight_through


def _needs_mask(eqn: Eqn, plan: Discards) -> bool:
    if eqn in plan.inner:
        return any(map(_has_masks, plan.inner[eqn].bodies))
    if not is_partial(level := plan.level(eqn)) or has_constant_slopes(eqn) or reaches_outside(eqn):
        return False
    return (level == Discard.ANYTHING or not is_regular(eqn)) and not _is_a_scaling(eqn, plan)


def _is_a_scaling(eqn: Eqn, plan: Discards) -> bool:
    """Whether it is a product with finite constants, whose slopes are those constants."""
    if eqn.primitive not in (lax.mul_p, lax.div_p, lax.dot_general_p):
        return False
    is_quotient = eqn.primitive is lax.div_p
    factors = compact(plan.constants.narrow(x, if_cheap=True) for x in eqn.invars[is_quotient:])
    return any(np.isfinite(x).all() and (x.all() or not is_quotient) for x in factors)


def _has_masks(plan: Discards) -> bool:
    return any(_needs_mask(eqn, plan) for eqn in plan.jaxpr.eqns)


def mask_unused(jaxpr: Jaxpr) -> Jaxpr:
    if any(map(uses_references, walker.equations(jaxpr))):  # a write is a use that no result shows
        return jaxpr
    count = len(jaxpr.outvars)
    plan = Discards(jaxpr, (True,) * len(jaxpr.invars), [Discard.NONE] * count)
    if not _has_masks(plan):
        return jaxpr
    return jax.make_jaxpr(lambda *args: _run(plan, args, [None] * count))(*jaxpr.in_avals)


def _run(plan: Discards, args: Sequence[Value], kept: Values) -> Values:
    masks, chains = Masks(plan, args, kept), set[Var]()
    for eqn in plan.jaxpr.eqns:
        is_joined = any(among(eqn.invars, chains)) and not traits_of(eqn).selects
        if (_needs_mask(eqn, plan) or is_joined) and _is_a_link(eqn, plan):
            chains.add(eqn.outvars[0])

    def apply(eqn: Eqn, xs: Values) -> Values:
        if plan.active.isdisjoint(eqn.outvars) and any(among(eqn.outvars, masks.values)):
            return list(map(masks.values.read, eqn.outvars))  # a mask needed it early
        if any(among(eqn.outvars, chains)):
            return _link(eqn, xs, masks, chains)
        return _mask_gradient(eqn, xs, masks) if _needs_mask(eqn, plan) else jaxprs.bind(eqn, xs)

    outs = masks.values.run(plan.jaxpr, jaxprs.keeping_sources(apply))
    is_unused = [level == Discard.ALL for level in plan.out_levels]
    return merge(lax.stop_gradient(selected(outs, is_unused)), is_unused, outs)


def gate(kept: Entries, x: Array) -> Array:
    """x, with no derivative passing in either direction where it is not kept."""
    if numpy_for(kept) is np and kept.all():
        return x
    kept, x = jnp.broadcast_arrays(kept, x)
    return lax.select(kept, x, lax.stop_gradient(x))


def _is_a_link(eqn: Eqn, plan: Discards) -> bool:
    """Whether it can be one of a chain of elementwise equations that share a mask."""
    is_entrywise = traits_of(eqn).layout is Layout.ENTRYWISE and len(eqn.outvars) == 1
    if not is_entrywise or not is_partial(plan.level(eqn)) or reaches_outside(eqn):
        return False
    shapes = {x.aval.shape for x in selected(eqn.invars, among(eqn.invars, plan.active))}
    return shapes == {eqn.outvars[0].aval.shape} or widened(eqn) is not None


def _link(eqn: Eqn, xs: Values, masks: Masks, chains: set[Var]) -> Values:
    """A NaN stays in its entry along a chain, so only the chain's ends need gates.

    An operand that is broadcast is gated after it, or its sum would take in the NaN.
    """
    plan, (out,) = masks.plan, eqn.outvars
    kept = masks.kept(out)

    def is_joined(var: Var) -> bool:
        if var not in chains or var.aval.shape != out.aval.shape:
            return False
        other = masks.kept(var)
        return other is kept or (numpy_for(other, kept) is np and np.array_equal(other, kept))

    def gated(atom: Atom, x: Value) -> Value:
        return gate(kept, x) if any(among([atom], plan.active)) and not is_joined(atom) else x

    xs = list(map(gated, eqn.invars, xs))
    is_same = all(jnp.shape(x) == atom.aval.shape for x, atom in zip(xs, eqn.invars))
    (y,) = jaxprs.bind(eqn, xs) if is_same else widened(eqn)(xs)  # type: ignore[misc]
    is_inside = None not in plan.dynamic[out] and all(
        is_joined(e.outvars[0]) for e in plan.uses[out]
    )
    return [y if is_inside else gate(kept, y)]


def _mask_gradient(eqn: Eqn, xs: Values, masks: Masks) -> Values:
    plan = masks.plan
    if eqn in plan.inner:
        plans = dict(zip((b.jaxpr for b in bodies.bodies_of(eqn)), plan.inner[eqn].bodies))
        run = lambda body, xs: _run(
            plans[body.jaxpr], xs[: len(body.invars)], xs[len(body.invars) :]
        )
        return bodies.rebuild(eqn, xs, run, extra=masks.inside(eqn))
    active, wanted = among(eqn.invars, plan.active), plan.outputs(eqn)
    if _shares_entries(eqn):
        clean = jaxprs.bind(eqn, [_cleaned(eqn, i, x, masks) for i, x in enumerate(xs)])
        outs = jaxprs.bind(eqn, lax.stop_gradient(xs))
        outs = [
            straight_through(a, b) if v in wanted else b
            for v, a, b in zip(eqn.outvars, clean, outs)
        ]
        if traits_of(eqn).calculus is Calculus.BILINEAR:
            return outs
    else:
        gated = lambda i, x: gate(masks.kept_by(eqn, i), x) if active[i] else x
        outs = jaxprs.bind(eqn, [gated(i, x) for i, x in enumerate(xs)])
    return [gate(masks.kept(v), y) if v in wanted else y for v, y in zip(eqn.outvars, outs)]


def widened(eqn: Eqn) -> Callable[[Values], Values] | None:
    """An elementwise equation as a function of operands of its result's shape, if it can be one."""
    if bodies.form_of(eqn) is None:
        return partial(jaxprs.bind, eqn)
    call = call_of(eqn)
    if our_op(eqn) and isinstance(inner := call.unmapped(), Application):  # type: ignore[union-attr]
        op = inner.site.op
        if len(op.wrt) == len(eqn.invars) and not op.attrs:
            return lambda xs: [dispatch.call(op, xs)]
    return None


def _shares_entries(eqn: Eqn) -> bool:
    """Whether a kept entry may meet a discarded one, as a layer's weights meet a padded row.

    A gate does not help there: the kept entry's own gradient takes in 0 times NaN.
    """
    row = traits_of(eqn)
    if row.calculus is Calculus.BILINEAR or row.layout not in (
        Layout.ROWS,
        Layout.BODY,
        Layout.ENTRYWISE,
    ):
        return True
    floats = [i for i, atom in enumerate(eqn.invars) if is_inexact(atom.aval)]
    rows = {frozenset(dict(out[i])) for out in batch_axes_of(eqn) for i in floats if i in out}
    is_function = bodies.form_of(eqn) in (Form.CUSTOM, Form.CALL)
    return (len(floats) > 1 and len(rows) > 1) or (is_function and not is_by_rows(eqn))


def _cleaned(eqn: Eqn, i: int, x: Value, masks: Masks) -> Value:
    """The operand, with harmless constants for its discarded entries.

    0 harms no primitive that shares entries. A function's domain is unknown, but holds a kept row.
    """
    if not is_inexact(eqn.invars[i].aval) or isinstance(eqn.invars[i], Literal):
        return x
    if numpy_for(kept := masks.kept_by(eqn, i)) is np and kept.all():
        return x
    kept, frozen = jnp.broadcast_to(kept, jnp.shape(x)), lax.stop_gradient(jnp.asarray(x))
    if bodies.form_of(eqn) is None or not frozen.size:
        return lax.select(kept, x, jnp.zeros_like(x))
    rows = {a for out in batch_axes_of(eqn) for _, a in out.get(i, ())}
    fill = _first_kept(frozen, kept, rows)
    if not is_by_rows(eqn):  # that row may be only partly kept
        entry = _first_kept(frozen, kept, range(frozen.ndim))
        fill = jnp.where(_first_kept(kept, kept, rows), fill, entry)
    return jnp.where(kept, x, fill)


def _first_kept(x: Array, kept: Array, axes: Collection[int]) -> Array:
    """The first row along these axes that has a kept entry."""
    rows = kept.any([a for a in range(x.ndim) if a not in axes], keepdims=True)
    is_first = jnp.arange(rows.size).reshape(rows.shape) == rows.argmax()
    return jnp.where(is_first, x, jnp.zeros_like(x)).sum(tuple(axes), keepdims=True, dtype=x.dtype)
