"""Replace equations by simpler code: calls by their bodies, and loops by `vmap`."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import bodies, compat, jaxprs, tracing
from prim.graph.axes import factors_of
from prim.graph.constants import Constants, with_decisions
from prim.graph.cse import cse
from prim.graph.dataflow import active_variables, among, is_constant, is_inexact, variables
from prim.graph.types import Array, Arrays, Eqn, Flat, Jaxpr, Mask, Var
from prim.graph.values import selected
from prim.sparse import limits
from prim.sparse.lowering import loops, windows

# Other code for an equation, given which of its operands are active. None leaves it as it is.
Rule = Callable[[Eqn, Mask], Flat | None]


def lowered(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """The same function, with its calls inlined, and its loops over independent steps mapped."""
    return cse(_without_diagonals(with_decisions(replaced(jaxpr, active, simpler))))


def simpler(eqn: Eqn, active: Mask) -> Flat | None:
    if bodies.is_plain(eqn):  # an op's body was traced once, at some other line
        apply = jaxprs.keeping_sources() if bodies.is_group(eqn) else jaxprs.bind
        return lambda *xs: jaxprs.evaluate(bodies.bodies_of(eqn)[0], xs, apply)
    if windows.is_small_pooling(eqn):  # JAX's rule for a maximum has no pattern of its own
        return as_function(windows.as_slices(eqn))
    return loops.without_loop(eqn, active)


def as_function(body: Jaxpr | None) -> Flat | None:
    return body and (lambda *xs: jaxprs.evaluate(body, xs))


def replaced(jaxpr: Jaxpr, active: Mask, rule: Rule, is_linear: bool = False) -> Jaxpr:
    """With the rule applied to each active equation, and to the code that it gives.

    If the jaxpr `is_linear` in its active inputs, they pass through `stop_gradient` too.
    """
    varying = set[Var]() if is_linear else active_variables(jaxpr, active)
    if not is_linear and not any(rule(e, among(e.invars, varying)) for e in jaxpr.eqns):
        return jaxpr

    def run(jaxpr: Jaxpr, args: Sequence[Array], active: Mask) -> tuple[Arrays, Mask]:
        reached = set(selected(jaxpr.invars, active))

        def apply(eqn: Eqn, xs: Arrays) -> Arrays:
            live = among(eqn.invars, reached)
            floats = [v for v in eqn.outvars if is_inexact(v.aval)]
            if (f := rule(eqn, live) if any(live) and floats else None) is None:
                reached.update(floats if any(live) and (is_linear or not is_constant(eqn)) else ())
                return jaxprs.bind(eqn, xs)
            with limits.blaming(eqn):
                inner = tracing.trace(f, [atom.aval for atom in eqn.invars]).jaxpr
            outs, still_active = run(inner, xs, live)
            reached.update(selected(eqn.outvars, still_active))
            return outs

        outs = jaxprs.evaluate(jaxpr, args, jaxprs.keeping_sources(apply))
        return outs, among(jaxpr.outvars, reached)

    return tracing.trace(lambda *xs: run(jaxpr, xs, active)[0], jaxpr.in_avals).jaxpr


def _without_diagonals(jaxpr: Jaxpr) -> Jaxpr:
    """A product with a constant diagonal matrix only scales, and then XLA can fuse it.

    Equivariant networks are full of them: a scalar's coupling coefficients are such a matrix.
    """
    constants, scalings = Constants(jaxpr), dict[Var, tuple[int, np.ndarray]]()
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.dot_general_p):
        for i, (atom, (paired, free, summed)) in enumerate(zip(eqn.invars, factors_of(eqn))):
            size = math.prod(atom.aval.shape[axis] for axis in summed)
            is_square = not paired and size > 1 and size**2 == atom.aval.size
            if is_square and (value := constants.folded(atom)) is not None:
                matrix = value.transpose(*summed, *free).reshape(size, size)
                if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
                    scalings[eqn.outvars[0]] = 1 - i, matrix.diagonal().copy()

    def apply(eqn: Eqn, xs: Arrays) -> Arrays:
        if not eqn.outvars or eqn.outvars[0] not in scalings:
            return jaxprs.bind(eqn, xs)
        (i, diagonal), out = scalings[eqn.outvars[0]], eqn.outvars[0].aval
        _, free, summed = factors_of(eqn)[i]
        rows = jnp.transpose(xs[i], (*free, *summed)).astype(out.dtype)
        rows = lax.collapse(rows, len(free)) * diagonal.astype(out.dtype)
        return [(jnp.moveaxis(rows, -1, 0) if i else rows).reshape(out.shape)]

    run = lambda *xs: jaxprs.evaluate(jaxpr, xs, jaxprs.keeping_sources(apply))
    return jaxprs.dce(tracing.trace(run, jaxpr.in_avals).jaxpr) if scalings else jaxpr


def with_reshaped_inputs(jaxpr: Jaxpr, args: Arrays, active: Mask) -> tuple[Jaxpr, Arrays]:
    """An input that is only ever reshaped, as SciPy's flat vectors are, is taken in that shape."""
    views: dict[Var, Eqn] = {}
    users = defaultdict[Var, list[Eqn]](list)
    for eqn in jaxpr.eqns:
        for var in variables(eqn.invars):
            users[var].append(eqn)
    for var in selected(jaxpr.invars, active):
        uses = users[var]
        is_view = len(uses) == 1 and uses[0].primitive is lax.reshape_p
        if (
            is_view
            and uses[0].params["dimensions"] is None
            and all(a is not var for a in jaxpr.outvars)
        ):
            views[var] = uses[0]
    invars = [views[var].outvars[0] if var in views else var for var in jaxpr.invars]
    eqns = [eqn for eqn in jaxpr.eqns if not any(among(eqn.invars, views))]
    args = [
        jnp.reshape(x, new.aval.shape) if new is not old else x
        for x, new, old in zip(args, invars, jaxpr.invars)
    ]
    return compat.build_jaxpr(jaxpr, invars=invars, eqns=eqns), args
