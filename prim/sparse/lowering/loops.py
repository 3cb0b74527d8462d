"""Control flow as straight-line code, in which each entry's dependence shows."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from prim.core.batching import Axis, map_jaxpr
from prim.graph import autodiff, bodies, jaxprs, tracing, walker
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.dataflow import among, dependents, is_inexact, variables
from prim.graph.dependence import moved_on
from prim.graph.equations import is_random, is_threefry, reaches_outside
from prim.graph.index_maps import has_plain_shapes
from prim.graph.linearity import data_places
from prim.graph.traits import OPAQUE, Form, Layout, primitive_traits
from prim.graph.types import Array, Arrays, Eqn, Flat, Jaxpr, Mask, Var
from prim.graph.values import masked, merge, selected
from prim.sparse.lowering.foreign import implementation_of

_DEEPEST = 32  # steps of a lag. A longer one stays a loop.


def without_loop(eqn: Eqn, active: Mask) -> Flat | None:
    """The equation as a function with no control flow of its own, if that is no more work.

    `active` says which operands depend on the inputs.
    """
    form, inner = bodies.form_of(eqn), bodies.bodies_of(eqn)
    if form in (Form.GROUP, Form.CHECKPOINT) or eqn.primitive is primitives.jit_p:
        return lambda *xs: _run(inner[0], xs)
    if eqn.params.get("branches_platforms") == bodies.FOR_PALLAS:
        return lambda _, *xs: _run(inner[1], xs)
    return _as_a_map(eqn, active) if form is Form.SCAN and _may_be_mapped(eqn) else None


def _may_be_mapped(eqn: Eqn, is_guarded: bool = False) -> bool:
    """Whether `vmap` of the equation is the equation on each example.

    It is not for random bits other than Threefry's, which depend on the batch, nor for a primitive
    that we do not know. And `vmap` runs a branch that is not taken, where a loop may never end.
    """
    form, call = bodies.form_of(eqn), call_of(eqn)
    if reaches_outside(eqn) or (form is Form.WHILE and is_guarded) or "rule" in eqn.params:
        return False
    if primitive_traits(eqn) is OPAQUE and not call and eqn.primitive.name != "platform_index":
        return is_threefry(eqn) or (not is_random(eqn) and implementation_of(eqn) is not None)
    inner = [] if call and call.is_ours else bodies.bodies_of(eqn)
    is_guarded |= form in (Form.COND, Form.WHILE)
    return all(_may_be_mapped(step, is_guarded) for body in inner for step in body.eqns)


def _run(jaxpr: Jaxpr, xs: Sequence[Array]) -> Arrays:
    return jaxprs.evaluate(jaxpr, xs, jaxprs.keeping_sources())


def all_branches(eqn: Eqn) -> Flat | None:
    """A `cond` as a select. A branch that is not taken passes no derivative on, even a NaN."""
    is_branch = bodies.form_of(eqn) is Form.COND and not eqn.params.get("branches_platforms")
    if not is_branch or not _may_be_mapped(eqn):
        return None
    branches = bodies.bodies_of(eqn)

    def run(index: Array, *xs: Array) -> Arrays:
        outs, floats = [], tuple(is_inexact(atom.aval) for atom in eqn.invars[1:])
        for k, branch in enumerate(branches):
            gated = [jnp.where(index == k, x, lax.stop_gradient(x)) for x in selected(xs, floats)]
            outs.append(_run(branch, merge(gated, floats, xs)))
        return [lax.select_n(index, *map(jnp.asarray, cases)) for cases in zip(*outs)]

    return run


def _as_a_map(eqn: Eqn, active: Mask) -> Flat | None:
    """A scan as a `vmap` of its steps, if all that they carry of the inputs is totals and lags.

    A *lag* is made from the last few steps' items alone, so all its values are a `vmap` too.
    """
    step, length = walker.inline(bodies.bodies_of(eqn)[0]), eqn.params["length"]
    fixed, varying, items = bodies.loop_parts(eqn, list(active))
    while True:
        reached = among(step.outvars, dependents(step, (*fixed, *varying, *items)))
        if (grown := [a or b for a, b in zip(varying, reached)]) == varying:
            break
        varying = grown
    starts, turn = bodies.loop_parts(eqn, list(step.invars))[1], -1 if eqn.params["reverse"] else 1
    totals = tuple(v and _only_adds(step, starts[k], k) for k, v in enumerate(varying))
    counters, kept = tuple(not v for v in varying), tuple(not t for t in totals)
    lags = _lags(step, starts, [k for k, v in enumerate(varying) if v and not totals[k]])
    if not length or lags is None:
        return None
    counting = jaxprs.dce(step, counters + (False,) * (len(step.outvars) - len(totals)))
    used = {
        *(var for e in counting.eqns for var in variables(e.invars)),
        *variables(counting.outvars),
    }

    def from_zero(outputs: Mask, *args: Array) -> Arrays:
        state, items = args[len(fixed) :][: sum(kept)], args[len(fixed) + sum(kept) :]
        zeros = [autodiff.zeros(var.aval) for var in starts]
        return _run(
            jaxprs.dce(step, outputs), [*args[: len(fixed)], *merge(state, kept, zeros), *items]
        )

    def run(*xs: Array) -> Arrays:
        constants, carry, sequences = bodies.loop_parts(eqn, list(xs))
        needed = bodies.loop_parts(eqn, masked(xs, among(step.invars, used)))
        axis = Axis(length, None)

        def count(state: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
            return _run(counting, [*needed[0], *merge(state, counters, carry), *items]), state

        def mapped(outputs: Mask, summed: Sequence[bool]) -> Arrays:
            inputs = selected(step.in_avals, (*[True] * len(fixed), *kept, *[True] * len(items)))
            one = tracing.trace(partial(from_zero, outputs), inputs).jaxpr
            batched = [i >= len(fixed) for i in range(len(inputs))]
            args = [*constants, *selected(states, kept), *sequences]
            return map_jaxpr(one, axis, args, batched, summed)

        last, each = bodies.scan_like(eqn, count, selected(carry, counters), needed[2])
        last, states = merge(last, counters, carry), merge(each, counters, map(axis.repeat, carry))
        for k in lags:
            (new,) = mapped(tuple(i == k for i in range(len(step.outvars))), [False])
            parts = [jnp.asarray(carry[k])[None], new[:-1] if turn > 0 else new[1:]]
            states[k], last[k] = jnp.concatenate(parts[::turn]), new[-1 if turn > 0 else 0]
        stacked = len(step.outvars) - len(totals)
        outs = mapped(totals + (True,) * stacked, [True] * sum(totals) + [False] * stacked)
        sums = [start + out for start, out in zip(selected(carry, totals), outs)]
        return merge(sums, totals, last) + outs[len(sums) :]

    return run


def _lags(step: Jaxpr, starts: list[Var], places: list[int]) -> list[int] | None:
    """An order in which to compute these carries, or None if one depends on its own far past.

    One that shifts its own entries along is listed once for each step that an entry stays.
    """
    own = {k: jaxprs.dce(step, tuple(i == k for i in range(len(step.outvars)))) for k in places}
    reads = lambda k: {*variables([x for e in own[k].eqns for x in e.invars] + own[k].outvars)}
    order: list[int] = []
    while own:
        ready = (k for k in own if reads(k).isdisjoint(starts[j] for j in own if j != k))
        if (k := next(ready, None)) is None or not (depth := _depth(own.pop(k), starts[k])):
            return None
        order += [k] * depth
    return order


def _depth(update: Jaxpr, carried: Var) -> int | None:
    """After how many steps no entry is left of a carry that is only moved about."""
    constants, left = Constants(update), np.ones(carried.aval.shape, bool)
    for depth in range(1, _DEEPEST + 1):
        old = {carried: left}
        for eqn in (eqn for eqn in update.eqns if any(among(eqn.invars, old))):
            indices = eqn.invars[len(data_places(eqn)) :]
            is_move = primitive_traits(eqn).layout is Layout.MOVES and has_plain_shapes(eqn)
            if not is_move or not all(index in constants for index in indices):
                return None
            chosen = [
                old[x] if is_old else None for x, is_old in zip(eqn.invars, among(eqn.invars, old))
            ]
            old.update(zip(eqn.outvars, moved_on(eqn, chosen, constants.value)))
        if not any(among(update.outvars, old)) or not (left := old[update.outvars[0]]).any():
            return depth
    return None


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
