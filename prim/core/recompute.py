"""A call that keeps only its operands for the backward pass, at every order.

`jax.checkpoint` does that for one order: the forward pass it leaves behind is not checkpointed.
"""

from collections.abc import Sequence
from typing import Any

from prim.core.primitive import BoundCall, memoized
from prim.graph import autodiff
from prim.graph.compat import Settings
from prim.graph.tracing import Traced
from prim.graph.types import Flat, Jaxpr, Mask, Values
from prim.graph.values import compact, narrowed, present, spread


class Recomputed(BoundCall):
    name, role = "recomputed", "region"

    def __init__(self, body: Jaxpr, settings: Settings) -> None:
        self._body, self.settings = body, settings
        self.in_avals, self.out_avals, self.effects = body.in_avals, body.out_avals, body.effects

    def body(self) -> Jaxpr:
        return self._body

    def traced_for_call(self, f: Flat, avals: Values) -> Traced:
        """The body of a derivative's call."""
        return self.trace(f, avals)

    def tangents(self, xs: Sequence[Any], tangents: Sequence[Any]) -> Values:
        return autodiff.push_forward(self.evaluate, xs, tangents)[1]

    def _as_one_call(self, f: Flat, avals: Values, kind: Any = None) -> Traced:
        inner = self.traced_for_call(f, avals).without_zeros()
        call = kind(inner) if kind else Recomputed(inner.jaxpr, self.settings)
        return self.trace(lambda *args: spread(call(*compact(args)), inner.outputs), avals)

    @memoized
    def _tangent(self, live: Mask) -> Traced:
        n = len(live)
        tangent = lambda *args: self.tangents(args[:n], args[n:])
        avals = [*self.in_avals, *autodiff.tangent_avals(self.in_avals, live)]
        return self._as_one_call(tangent, avals, lambda inner: _Tangent(inner, self, live))

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        return self(*xs), self._tangent(present(tangents))(*xs, *tangents)

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        return self._as_one_call(*self.transposition(self.evaluate, linear, seeded))


class _Tangent(Recomputed):
    """Its transpose is taken from the region itself, in which a `custom_vjp` is still whole."""

    def __init__(self, tangent: Traced, of: Recomputed, live: Mask) -> None:
        super().__init__(tangent.jaxpr, of.settings)
        self.of, self.live, self.active = of, live, tangent.outputs

    def traced_for_call(self, f: Flat, avals: Values) -> Traced:
        return self.of.traced_for_call(f, avals)

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        n = len(self.live)
        if any(linear[:n]):
            return super().transpose(linear, seeded)
        wanted = narrowed(self.live, linear[n:])

        def pull(*args: Any) -> Values:
            seeds = spread(args[len(linear) :], self.active)
            grads = autodiff.pull_back(self.of.evaluate, args[:n], wanted, seeds)
            return [None] * n + [grad for grad, is_live in zip(grads, self.live) if is_live]

        avals = [*self.of.in_avals, *[None] * (len(linear) - n)]
        return self._as_one_call(pull, [*avals, *autodiff.tangent_avals(self.out_avals, seeded)])
