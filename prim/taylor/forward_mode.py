"""A forward mode for each `custom_vjp` in an operator, whose reverse mode stays the user's own."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax

from prim.core.primitive import memoized
from prim.core.recompute import Recomputed
from prim.graph import autodiff, jaxprs, tracing, walker
from prim.graph.compat import Settings
from prim.graph.fingerprint import has_users_rule
from prim.graph.tracing import Traced
from prim.graph.types import Eqn, Flat, Jaxpr, Mask, Value, Values
from prim.graph.values import present, selected
from prim.taylor.interpreter import runs_a_solver

Result = TypeVar("Result")


class _CustomVjp(Recomputed):
    """Its tangent is its backward pass, transposed. That transposed is the pass as written."""

    def __init__(self, eqn: Eqn) -> None:
        body = tracing.trace(lambda *xs: jaxprs.bind(eqn, xs), [a.aval for a in eqn.invars]).jaxpr
        super().__init__(body, Settings.current())
        self.eqn = eqn

    def traced_for_call(self, f: Flat, avals: Values) -> Traced:
        return self.trace(tracing.transformed(f, _as_a_call), avals)

    def tangents(self, xs: Sequence[Value], tangents: Sequence[Value]) -> Values:
        return autodiff.tangent_map(self.eqn, present(tangents))(*xs, *tangents)

    @memoized
    def _forward_pass(self, live: Mask) -> Traced:
        some = lambda xs: autodiff.of_live(self.evaluate, xs, live)
        run = lambda *xs: list(jax.vjp(some(xs), *selected(xs, live))[0])
        return self.traced_for_call(run, list(self.in_avals))

    def push_forward(self, xs: Sequence[Value], tangents: Sequence[Value]) -> tuple[Values, Values]:
        live = present(tangents)
        return self._forward_pass(live)(*xs), self._tangent(live)(*xs, *tangents)


def _as_a_call(eqn: Eqn, xs: Values) -> Values | None:
    if autodiff.has_forward_mode(eqn):
        return None
    closed_over = eqn.params.get("num_consts", 0)  # a rule has no derivative in those
    live = tuple(
        smooth and i >= closed_over for i, smooth in enumerate(autodiff.differentiable(eqn))
    )
    try:
        rule = autodiff.tangent_map(eqn, live).jaxpr
    except Exception:  # a backward pass may raise anything. Then it has JAX's modes alone.
        return None
    is_closed = not jaxprs.without_tracers(rule)[1] and not eqn.effects
    return _CustomVjp(eqn)(*xs) if is_closed and not runs_a_solver(rule, len(xs)) else None


def in_both_modes(operator: Callable[[], Result], f: Jaxpr) -> Result:
    """The result of an operator on f."""
    if not has_users_rule(f) or all(
        map(autodiff.has_forward_mode, walker.equations(f, walker.ALL))
    ):
        return operator()
    return tracing.transformed(operator, _as_a_call)()
