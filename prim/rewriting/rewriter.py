"""Rewrite a jaxpr: the same values, with derivatives by our rules."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import compat, jaxprs, walker
from prim.core.compat import Settings
from prim.core.dataflow import smooth_variables
from prim.core.equations import body_of, library_body, name_of
from prim.core.primitive import call_of
from prim.core.recompute import SHORTCUT, Recomputed
from prim.core.values import Values
from prim.rewriting import identities, library
from prim.rewriting.regions import is_region
from prim.rewriting.shields import shielded
from prim.rewriting.stand_in import standing_in
from prim.rewriting.surroundings import Surroundings


def _opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """All calls are opened, but for those that are to be replaced whole."""
    body = body_of(eqn)
    if body and eqn.primitive.name == "custom_jvp_call":  # some versions give logsumexp a rule
        is_logsumexp = name_of(eqn) == "logsumexp_impl" and library_body(eqn) is not None
        return body if is_logsumexp or name_of(eqn) == SHORTCUT else None
    return None if body and library.op_for(eqn) else jaxprs.jit_body(eqn)


def rewritten(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr of the same type and values: first with ops and identities put in, then shielded."""
    body, tracers = jaxprs.without_tracers(jaxpr)
    with Settings.current().lenient().entered():
        body = shielded(jax.make_jaxpr(lambda *xs: _substitute(body, xs))(*body.in_avals))
    constants = dict(zip([*body.constvars, *body.invars], [*body.consts, *tracers]))
    return compat.build_jaxpr(
        jaxpr, constants, body.invars[len(tracers) :], body.outvars, body.eqns
    )


def _run_rewritten(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> Values:
    return jaxprs.evaluate(rewritten(jaxpr), args)


def _substitute(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> Values:
    jaxpr = jaxprs.prune(jaxprs.inline(jaxpr, _opened))
    smooth, around = smooth_variables(jaxpr, (True,) * len(args)), Surroundings(jaxpr, args)

    def replace(eqn: JaxprEqn, xs: Values) -> Values:
        if smooth.isdisjoint(eqn.outvars):
            return jaxprs.bind(eqn, xs)
        if isinstance(call := call_of(eqn), Recomputed):
            return Recomputed(rewritten(call.body()), call.settings)(*xs)
        equals = (identity(eqn, around) for identity in identities.ALL)
        better = next((equal for equal in equals if equal is not None), None)
        if better is None and (op := library.op_for(eqn)):
            better = op(*xs)
            if library.computes_the_same_bits(eqn.primitive.name, tuple(map(jax.typeof, xs))):
                return [better]
        if better is None:  # a region is shielded together with what is around it
            return walker.bind_with_bodies(
                eqn, xs, _substitute if is_region(eqn) else _run_rewritten
            )
        return [standing_in(better, *jaxprs.bind(eqn, lax.stop_gradient(xs)))]

    return around.run(jaxpr, walker.keeping_sources(replace))
