"""Series of a function whose custom rules compute their own primal results.

Nested derivatives use such a rule once. After that they differentiate the code that it ran for the
primal, whose derivative may be another, as a straight-through estimator's is. One series for each
value cannot hold both, so the first derivative is taken by `jax.jvp`, and then that is expanded.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from prim.core.series import scaled
from prim.graph import autodiff, bodies, fingerprint, jaxprs, tracing, walker
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables, among
from prim.graph.traits import Form
from prim.graph.types import Eqn, Jaxpr, Mask, Value, Values
from prim.graph.values import present, selected, spread
from prim.rewriting.transform import rewritten
from prim.taylor import slots
from prim.taylor.interpreter import Interpreter, runs_a_solver
from prim.taylor.jet import Jet, Space, jet_or_array, value_of

_AT_ONCE = 64  # directions


def has_plain_primal(jaxpr: Jaxpr, active: Mask, order: int) -> bool:
    """Whether so many derivatives meet a user's rule that does not call its function for it."""
    varying = active_variables(jaxpr, active)
    return order > 0 and any(
        _has_plain_primal(eqn, among(eqn.invars, varying), order)
        for eqn in jaxpr.eqns
        if not varying.isdisjoint(eqn.outvars)
    )


def _has_plain_primal(eqn: Eqn, active: Mask, order: int) -> bool:
    inside = lambda body, order: has_plain_primal(body, (True,) * len(body.invars), order)
    if not _is_users(eqn):
        is_opened = bodies.form_of(eqn) in bodies.CONTROL or bodies.is_plain(eqn)
        is_opened &= not getattr(call_of(eqn), "is_ours", False)
        return is_opened and any(inside(body, order) for body in bodies.bodies_of(eqn))
    closed_over = eqn.params.get("num_consts", 0)  # a rule has no derivative in those
    live = tuple(is_active and i >= closed_over for i, is_active in enumerate(active))
    try:
        rule = _rule(eqn, live)
        if not autodiff.has_forward_mode(eqn) and runs_a_solver(rule, len(live)):
            return False  # it is taken by nested `jax.grad`
        primal = jaxprs.dce(rule, tuple(i < len(eqn.outvars) for i in range(len(rule.outvars))))
        if _calls_itself(eqn, live, primal, rule):
            return inside(rule, order - 1)
        moved = live + (True,) * sum(live)
        jax.eval_shape(_jvp(primal, moved), *rule.in_avals, *selected(rule.in_avals, moved))
    except Exception:  # a rule may raise anything. Then JAX has no second derivative to agree with.
        return False
    return True


def _is_users(eqn: Eqn) -> bool:
    is_custom = bodies.form_of(eqn) is Form.CUSTOM and bodies.source_of(eqn) is not None
    return is_custom and has_own_rule(eqn) and not bodies.is_plain(eqn)


def _rule(eqn: Eqn, live: Mask) -> Jaxpr:
    """(the operands, the live ones' tangents) -> (the results, their tangents)."""
    avals = [atom.aval for atom in eqn.invars]

    def rule(*args: Value) -> Values:
        outs, tangents = _push(eqn, list(args[: len(live)]), spread(args[len(live) :], live))
        return outs + tangents

    return tracing.trace(rule, avals + selected(avals, live)).jaxpr


def _calls_itself(eqn: Eqn, live: Mask, primal: Jaxpr, rule: Jaxpr) -> bool:
    def key(jaxpr: Jaxpr) -> Hashable:
        return fingerprint.of_jaxpr(jaxprs.without_tracers(jaxpr)[0], rules=False)

    if len(primal.eqns) != 1 or not _is_users(call := primal.eqns[0]):
        return False
    is_same = (call.invars, call.outvars) == (primal.invars[: len(eqn.invars)], primal.outvars)
    return is_same and key(_rule(call, live)) == key(rule)


def _push(eqn: Eqn, xs: Values, tangents: Values) -> tuple[Values, Values]:
    """As `jax.jvp` gives them. For a `custom_vjp`, by its two passes."""
    f, live = lambda *xs: jaxprs.bind(eqn, xs), present(tangents)
    if autodiff.has_forward_mode(eqn):
        return autodiff.push_forward(f, xs, tangents)
    outs, _ = jax.vjp(autodiff.of_live(f, xs, live), *selected(xs, live))
    return list(outs), autodiff.tangent_map(eqn, live)(*xs, *tangents)


def _jvp(jaxpr: Jaxpr, live: Mask) -> Value:
    """(the inputs, the live ones' tangents) -> (the results, their tangents or None)."""

    def with_forward_mode(eqn: Eqn, xs: Values) -> Sequence[Value] | None:
        if autodiff.has_forward_mode(eqn):
            return None
        return autodiff.with_jvp(lambda *xs: jaxprs.bind(eqn, xs), lambda *a: _push(eqn, *a))(*xs)

    def jvp(*args: Value) -> Values:
        f = lambda *xs: walker.walk(jaxpr, xs, with_forward_mode)
        outs, tangents = autodiff.push_forward(
            f, args[: len(live)], spread(args[len(live) :], live)
        )
        return outs + tangents

    return jvp


def by_first_derivative(space: Space, jaxpr: Jaxpr, args: Values, wanted: int) -> Values:
    """What `Interpreter.run` gives: y' is the JVP of f along x', and is expanded one order less."""
    values, count = list(map(value_of, args)), space.count or 1
    live, order = tuple(isinstance(x, Jet) for x in args), space.order
    dense = lambda x: slots.realigned(x, None, count).map_along(space.rows, None).along
    lines = [[*dense(x), None][:order] for x in selected(args, live)]
    traced = tracing.trace(_jvp(jaxpr, live), [*jaxpr.in_avals, *selected(jaxpr.in_avals, live)])
    jvp, lower = rewritten(traced.jaxpr), Space(order - 1)
    jvp, closed_over = jaxprs.without_tracers(jvp)
    size = len(jaxpr.outvars)

    def one(lines: list[Values]) -> list[Values]:
        xs, slopes = list(values), []
        for i, line in zip(selected(range(len(live)), live), lines):
            first, *rest = (scaled(c, k) for k, c in enumerate(line, 1))
            xs[i] = jet_or_array(values[i], line[:-1], None)
            slopes.append(
                jet_or_array(jnp.zeros_like(values[i]) if first is None else first, rest, None)
            )
        given = [*closed_over, *xs, *slopes]
        plain = has_plain_primal(jvp, tuple(isinstance(x, Jet) for x in given), lower.order)
        outs = (
            by_first_derivative(lower, jvp, given, len(jvp.outvars))
            if plain
            else Interpreter(lower).run(jvp, given)
        )
        series = lambda y: [y.value, *y.along] if isinstance(y, Jet) else [y, *[None] * lower.order]
        return [
            [scaled(c, 1 / k) for k, c in enumerate(series(y), 1)]
            for y in spread(outs, traced.outputs)[size:][:wanted]
        ]

    for aval in jaxpr.out_avals[:wanted]:
        slots.require_room(count, aval.shape)
    found = lax.map(one, lines, batch_size=_AT_ONCE) if count > _AT_ONCE else jax.vmap(one)(lines)
    primal = jaxprs.dce(jvp, tuple(i < size for i in range(len(jvp.outvars))))
    outs = jaxprs.evaluate(primal, [*closed_over, *values, *selected(values, live)])

    def jet(value: Value, rows: Values) -> Value:
        along = [c if c is None else space.from_rows(c) for c in rows]
        top = space.total(along[-1], None) if space.collapsed else None
        return jet_or_array(value, along[: space.depth], top)

    return [*map(jet, outs, found), *outs[wanted:]]
