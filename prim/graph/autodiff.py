"""`jax.jvp` and `jax.vjp` for functions of flat values, with None for a zero."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import primitives
from jax.interpreters import ad

from prim.graph import compat, jaxprs
from prim.graph.calls import call_of
from prim.graph.dataflow import is_inexact
from prim.graph.tracing import Traced, trace
from prim.graph.types import Array, Aval, Eqn, Flat, Mask, Value, Values
from prim.graph.values import compact, masked, merge, present, selected, spread


def zeros(aval: Aval) -> Array:
    """Unlike `jnp.zeros`, this keeps the sharding and the varying axes."""
    return ad.zeros_like_aval(aval)


def or_zeros(values: Sequence[Value], avals: Sequence[Aval]) -> Values:
    """A value for each type, with zeros for those that are absent."""
    return [zeros(aval) if value is None else value for value, aval in zip(values, avals)]


def any_cotangent(aval: Aval) -> Array:
    """A point at which to transpose a rule. Not 0, where a rule may guard against 0 * NaN."""
    return zeros(aval) + np.ones((), aval.dtype)


def tangent_avals(avals: Sequence[Aval], mask: Mask) -> Values:
    return [aval.to_tangent_aval() if keep else None for aval, keep in zip(avals, mask)]


def of_live(f: Flat, xs: Sequence[Value], live: Mask) -> Flat:
    """f as a function of its live operands alone."""
    return lambda *some: f(*merge(some, live, xs))


def push_forward(f: Flat, xs: Sequence[Value], tangents: Sequence[Value]) -> tuple[Values, Values]:
    """f's results and their tangents."""
    live = present(tangents)
    outs, moved = jax.jvp(of_live(f, xs, live), selected(xs, live), compact(tangents))
    smooth = [out is not None and is_inexact(jax.typeof(out)) for out in outs]
    return list(outs), masked(moved, smooth)


def pull_back(f: Flat, xs: Sequence[Value], live: Mask, cotangents: Sequence[Value]) -> Values:
    """The cotangents of f's live operands."""
    partial, seeded = of_live(f, xs, live), present(cotangents)
    _, pullback = jax.vjp(lambda *some: selected(partial(*some), seeded), *selected(xs, live))
    return spread(pullback(compact(cotangents)), live)


def with_jvp(function: Flat, rule: Callable[[Values, Values], Sequence[Sequence[Value]]]) -> Flat:
    """With `rule(operands, tangents)` for its results and their tangents. None is a zero."""
    f = jax.custom_jvp(lambda *xs: list(function(*xs)))

    def jvp(xs: Values, tangents: Values) -> tuple[Values, Values]:
        outs, moved = rule(list(xs), [None if type(t) is SymbolicZero else t for t in tangents])
        zero = lambda y: SymbolicZero(jax.typeof(y).to_tangent_aval())
        return list(outs), [zero(y) if t is None else t for y, t in zip(outs, moved)]

    f.defjvp(jvp, symbolic_zeros=True)
    return f


def differentiable(eqn: Eqn) -> Mask:
    """The operands that an equation's results have a derivative in."""
    call = call_of(eqn)
    return call.differentiable() if call else tuple(is_inexact(a.aval) for a in eqn.invars)


def has_forward_mode(eqn: Eqn) -> bool:
    return compat.primitive_of(eqn) is not primitives.custom_vjp_call_p


def tangent_map(eqn: Eqn, live: Mask) -> Traced:
    """(operands, tangents of the live ones) -> tangents of the results, by the equation's rule."""
    f, n = lambda *xs: jaxprs.bind(eqn, xs), len(live)
    avals, outs = ([atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars))

    def jvp(*args: Value) -> Values:
        if has_forward_mode(eqn):
            return push_forward(f, args[:n], args[n:])[1]
        smooth = tuple(map(is_inexact, outs))  # transpose its backward pass
        origin = spread(map(any_cotangent, selected(outs, smooth)), smooth)
        return pull_back(
            lambda *seeds: pull_back(f, args[:n], live, seeds), origin, smooth, args[n:]
        )

    return trace(jvp, [*avals, *tangent_avals(avals, live)]).without_zeros()
