"""Rewrite a jaxpr: the same values, with derivatives by our rules."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from prim.core.recompute import Recomputed
from prim.graph import compat, jaxprs, library, walker
from prim.graph.bodies import is_plain
from prim.graph.calls import call_of
from prim.graph.compat import Settings
from prim.graph.constants import Constants
from prim.graph.cse import cse
from prim.graph.dataflow import active_variables
from prim.graph.environment import Environment
from prim.graph.linearity import data_places
from prim.graph.types import Eqn, Jaxpr, Value, Values
from prim.rewriting import equivalents, identities
from prim.rewriting.eigenvalues import with_traces
from prim.rewriting.limits.search import with_series
from prim.rewriting.masking.constant_masks import mask_locally_constant
from prim.rewriting.masking.control_flow import can_run_twice
from prim.rewriting.masking.gate import mask_unused
from prim.rewriting.overflow import Overflows
from prim.rewriting.straight_through import straight_through

# The name scope of a rewritten function's equations, by which `explain` knows them.
SCOPE = "prim.rewrite"


def _opens(eqn: Eqn) -> bool:
    """All of JAX's calls are opened, but for those that are to be replaced whole."""
    if library.function_of(eqn) == "logsumexp":  # its rule fails where all the logits are -inf
        return True
    return is_plain(eqn) and not call_of(eqn) and not equivalents.op_for(eqn)


def rewritten(jaxpr: Jaxpr) -> Jaxpr:
    """A jaxpr of the same type and values: first with series, ops and identities put in, then with
    no derivative through the entries that are locally constant or are discarded."""
    body, tracers = jaxprs.without_tracers(jaxpr)
    with Settings.current().lenient().entered():
        substituted = jax.make_jaxpr(lambda *xs: _substitute(body, xs))(*body.in_avals)
        body = walker.inline(cse(mask_unused(mask_locally_constant(substituted))))
    constants = dict(zip([*body.constvars, *body.invars], [*body.consts, *tracers]))
    return compat.build_jaxpr(
        jaxpr, constants, body.invars[len(tracers) :], body.outvars, body.eqns
    )


def run_rewritten(jaxpr: Jaxpr, args: Sequence[Value]) -> Values:
    return jaxprs.evaluate(rewritten(jaxpr), args, jaxprs.keeping_sources())


def _apart(x: Value, known: Value) -> Value:
    """XLA multiplies constant factors together first, and two extreme ones may leave the range."""
    is_number = known is not None and known.size == 1 and known.dtype in (np.float32, np.float64)
    is_extreme = is_number and abs(np.frexp(known.item())[1]) > np.finfo(known.dtype).maxexp / 4
    return lax.optimization_barrier(x) if is_extreme else x


def _substitute(jaxpr: Jaxpr, args: Sequence[Value]) -> Values:
    jaxpr = with_traces(walker.inline(jaxpr, _opens), rewritten)
    jaxpr = walker.inline(with_series(jaxpr), _opens)
    active, around = active_variables(jaxpr, (True,) * len(args)), Environment(jaxpr, args)
    overflows, constants = Overflows(jaxpr, around, active), Constants(jaxpr)

    def replace(eqn: Eqn, xs: Values) -> Values:
        if eqn.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
            data = len(data_places(eqn))  # XLA wraps a constant start round in a narrow dtype
            xs[data:] = [
                lax.convert_element_type(x, np.int32) if a.aval.dtype.itemsize < 4 else x
                for x, a in zip(xs[data:], eqn.invars[data:])
            ]
        if active.isdisjoint(eqn.outvars):
            return jaxprs.bind(eqn, xs)
        if isinstance(call := call_of(eqn), Recomputed):
            return Recomputed(rewritten(call.body()), call.settings)(*xs)
        equals = (identity(eqn, around) for identity in identities.ALL)
        better = next((equal for equal in equals if equal is not None), None)
        better = overflows.repair(eqn) if better is None else better
        if better is None and (op := equivalents.op_for(eqn)):
            better = op(*xs)
            if equivalents.computes_the_same_bits(eqn, op, xs):
                return [better]
        if eqn.primitive in (lax.mul_p, lax.div_p):
            xs = [_apart(x, constants.narrow(atom, False)) for x, atom in zip(xs, eqn.invars)]
        if better is None:  # control flow is masked together with what is around it
            return walker.descend(eqn, xs, _substitute if can_run_twice(eqn) else run_rewritten)
        return [straight_through(better, *jaxprs.bind(eqn, lax.stop_gradient(xs)))]

    with jax.named_scope(SCOPE):
        return around.run(jaxpr, jaxprs.keeping_sources(replace))
