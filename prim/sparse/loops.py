"""Control flow as straight-line code, in which each entry's dependence shows."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives

from prim.core.batching import Axis, map_jaxpr
from prim.graph import autodiff, bodies, jaxprs, tracing, walker
from prim.graph.calls import call_of
from prim.graph.dataflow import among, dependents, is_inexact, variables
from prim.graph.equations import is_random, is_threefry, reaches_outside
from prim.graph.traits import OPAQUE, Form, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Mask, Value, Values, Var
from prim.graph.values import masked, merge, selected
from prim.sparse.pattern import by_its_impl


def without_loop(eqn: Eqn, active: Mask) -> Callable[..., Values] | None:
    """The equation as a function with no control flow of its own, if that is no more work.

    `active` says which operands depend on the inputs.
    """
    form, inner = bodies.form_of(eqn), bodies.bodies_of(eqn)
    if form in (Form.GROUP, Form.CHECKPOINT) or eqn.primitive is primitives.jit_p:
        return lambda *xs: _run(inner[0], xs)
    if eqn.params.get("branches_platforms") == bodies.FOR_PALLAS:
        return lambda _, *xs: _run(inner[1], xs)
    return _at_once(eqn, active) if form is Form.SCAN and _may_be_mapped(eqn) else None


def _may_be_mapped(eqn: Eqn, is_guarded: bool = False) -> bool:
    """Whether `vmap` of the equation is the equation on each example.

    It is not for random bits other than Threefry's, which depend on the batch, nor for a primitive
    that we do not know. And `vmap` runs a branch that is not taken, where a loop may never end.
    """
    form, call = bodies.form_of(eqn), call_of(eqn)
    if reaches_outside(eqn) or (form is Form.WHILE and is_guarded) or "rule" in eqn.params:
        return False
    if primitive_traits(eqn) is OPAQUE and not call and eqn.primitive.name != "platform_index":
        return is_threefry(eqn) or (not is_random(eqn) and by_its_impl(eqn) is not None)
    inner = [] if call and call.is_ours else bodies.bodies_of(eqn)
    is_guarded |= form in (Form.COND, Form.WHILE)
    return all(_may_be_mapped(step, is_guarded) for body in inner for step in body.eqns)


def _run(jaxpr: Jaxpr, xs: Values | tuple[Value, ...]) -> Values:
    return jaxprs.evaluate(jaxpr, xs, jaxprs.keeping_sources())


def all_branches(eqn: Eqn) -> Callable[..., Values] | None:
    """A `cond` as a select. A branch that is not taken passes no derivative on, even a NaN."""
    is_branch = bodies.form_of(eqn) is Form.COND and not eqn.params.get("branches_platforms")
    if not is_branch or not _may_be_mapped(eqn):
        return None
    branches = bodies.bodies_of(eqn)

    def run(index: Value, *xs: Value) -> Values:
        outs, floats = [], tuple(is_inexact(atom.aval) for atom in eqn.invars[1:])
        for k, branch in enumerate(branches):
            gated = [jnp.where(index == k, x, lax.stop_gradient(x)) for x in selected(xs, floats)]
            outs.append(_run(branch, merge(gated, floats, xs)))
        return [lax.select_n(index, *map(jnp.asarray, cases)) for cases in zip(*outs)]

    return run


def _at_once(eqn: Eqn, active: Mask) -> Callable[..., Values] | None:
    """A scan as a `vmap` of its steps, if all that they carry of the inputs is totals."""
    step, length = walker.inline(bodies.bodies_of(eqn)[0]), eqn.params["length"]
    fixed, totals, items = bodies.loop_parts(eqn, list(active))
    while True:
        reached = among(step.outvars, dependents(step, (*fixed, *totals, *items)))
        if (grown := [a or b for a, b in zip(totals, reached)]) == totals:
            break
        totals = grown
    starts = bodies.loop_parts(eqn, list(step.invars))[1]
    if not length or not all(_only_adds(step, starts[k], k) for k, t in enumerate(totals) if t):
        return None
    counters = tuple(not is_total for is_total in totals)
    counting = jaxprs.dce(step, counters + (False,) * (len(step.outvars) - len(totals)))
    used = {var for e in counting.eqns for var in variables(e.invars)} | {
        *variables(counting.outvars)
    }

    def run(*xs: Value) -> Values:
        constants, carry, sequences = bodies.loop_parts(eqn, list(xs))
        needed = bodies.loop_parts(eqn, masked(xs, among(step.invars, used)))

        def count(state: Values, items: Values) -> tuple[Values, Values]:
            return _run(counting, [*needed[0], *merge(state, counters, carry), *items]), state

        last, each = bodies.scan_like(eqn, count, selected(carry, counters), needed[2])

        def from_zero(*args: Value) -> Values:
            zeros = [autodiff.zeros(var.aval) for var in starts]
            state, items = args[len(fixed) :][: len(each)], args[len(fixed) + len(each) :]
            outs = _run(step, [*args[: len(fixed)], *merge(state, counters, zeros), *items])
            return selected(outs[: len(carry)], totals) + outs[len(carry) :]

        avals = [
            v.aval
            for v in selected(step.invars, (*[True] * len(fixed), *counters, *[True] * len(items)))
        ]
        one = tracing.trace(from_zero, avals).jaxpr
        batched = [i >= len(fixed) for i in range(len(avals))]
        summed = [i < sum(totals) for i in range(len(one.outvars))]
        outs = map_jaxpr(one, Axis(length, None), [*constants, *each, *sequences], batched, summed)
        sums = [start + out for start, out in zip(selected(carry, totals), outs)]
        return merge(sums, totals, merge(last, counters, carry)) + outs[len(sums) :]

    return run


def _only_adds(step: Jaxpr, var: Var, place: int) -> bool:
    """Whether all that a step does with a carried value is to add to it and carry it on."""
    while is_inexact(var.aval):
        uses = [(e, i) for e in step.eqns for i, atom in enumerate(e.invars) if atom is var]
        outs = [k for k, atom in enumerate(step.outvars) if atom is var]
        if outs or len(uses) != 1:
            return outs == [place] and not uses
        (eqn, i), like = uses[0], (var.aval.shape, var.aval.dtype)
        either = eqn.primitive in (lax.add_p, primitives.add_jaxvals_p)
        first = eqn.primitive in (lax.sub_p, lax.scatter_add_p, lax.convert_element_type_p)
        var = eqn.outvars[0]
        if not (either or (first and i == 0)) or (var.aval.shape, var.aval.dtype) != like:
            break
    return False
