"""The gradient of a function with a `while_loop`, in as many passes as its pattern has colours."""

from jax import lax

from prim.graph import autodiff, bodies, compat, jaxprs, tracing, walker
from prim.graph.dataflow import active_variables, among, variables
from prim.graph.types import Array, Arrays, Jaxpr, Mask
from prim.graph.values import selected, spread
from prim.sparse import linear_maps
from prim.sparse.blocks import by_entries
from prim.sparse.compressed import LinearMap
from prim.sparse.indices import take
from prim.sparse.pattern.propagation import Pattern

_FEW = 32  # inputs, for which forward mode is as quick


def with_reverse_mode(jaxpr: Jaxpr, active: Mask) -> LinearMap | None:
    """Its VJP: up to its last `while_loop`, by a sparse Jacobian."""
    if sum(aval.size for aval in selected(jaxpr.in_avals, active)) <= _FEW:
        return None
    has_loop = lambda eqn: (
        eqn.primitive is lax.while_p
        or any(
            e.primitive is lax.while_p
            for body in bodies.bodies_of(eqn)
            for e in walker.equations(body)
        )
    )
    if not (end := max((k + 1 for k, eqn in enumerate(jaxpr.eqns) if has_loop(eqn)), default=0)):
        return None
    made = {v for e in jaxpr.eqns[:end] for v in e.outvars}
    varying = active_variables(jaxpr, active)
    used = variables([*(x for eqn in jaxpr.eqns[end:] for x in eqn.invars), *jaxpr.outvars])
    cut = [v for v in dict.fromkeys(used) if v in made]
    head = jaxprs.dce(compat.build_jaxpr(jaxpr, outvars=cut, eqns=jaxpr.eqns[:end]))
    tail = compat.build_jaxpr(jaxpr, invars=[*jaxpr.invars, *cut], eqns=jaxpr.eqns[end:])
    is_active = among(cut, varying)

    def rule(xs: Arrays, tangents: list[Array | None]) -> Arrays:
        given = autodiff.or_zeros(selected(tangents, active), selected(jaxpr.in_avals, active))
        linear = LinearMap(jaxprs.dce(head, is_active), active, False)
        slopes = linear.colored(xs, linear.sparsity(Pattern(linear.columns), 0.95))
        found = [autodiff.zeros(var.aval).ravel() for var in selected(cut, is_active)]
        for k, term in ((k, by_entries(term)) for k, some in enumerate(slopes) for term in some):
            steps = take(given[term.inputs[0].place].ravel(), term.columns[0])
            found[k] = found[k].at[term.rows()].add(term.data.ravel() * steps)
        return spread(
            (y.reshape(v.aval.shape) for y, v in zip(found, selected(cut, is_active))), is_active
        )

    first = linear_maps.with_jvp(lambda *xs: jaxprs.evaluate(head, xs), rule)
    whole = tracing.trace(lambda *xs: jaxprs.evaluate(tail, [*xs, *first(*xs)]), jaxpr.in_avals)
    return LinearMap(whole.jaxpr, active, True)
