"""A call that keeps only its operands for the backward pass, at every order.

`jax.checkpoint` does that for one order: the forward pass it leaves behind is not checkpointed.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from prim.core import autodiff
from prim.core.compat import Settings
from prim.core.jaxprs import Traced
from prim.core.primitive import Call, memoized
from prim.core.values import Mask, Values, compact, narrowed, present, spread

# The name of a custom JVP of ours that only saves work, so that its function may be opened.
SHORTCUT = "prim_shortcut"


class Recomputed(Call):
    name, role = "recomputed", "region"

    def __init__(self, body: ClosedJaxpr, settings: Settings) -> None:
        self._body, self.settings = body, settings
        self.in_avals, self.out_avals, self.effects = body.in_avals, body.out_avals, body.effects

    def body(self) -> ClosedJaxpr:
        return self._body

    def _as_one_call(self, f: autodiff.Flat, avals: Values, kind: Any = None) -> Traced:
        inner = self.trace(f, avals).without_zeros()
        call = kind(inner) if kind else Recomputed(inner.jaxpr, self.settings)
        return self.trace(lambda *args: spread(call(*compact(args)), inner.outputs), avals)

    @memoized
    def _tangent(self, live: Mask) -> Traced:
        n = len(live)
        tangent = lambda *args: autodiff.push_forward(self.evaluate, args[:n], args[n:])[1]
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
        self.of, self.live, self.moving = of, live, tangent.outputs

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        n = len(self.live)
        if any(linear[:n]):
            return super().transpose(linear, seeded)
        wanted = narrowed(self.live, linear[n:])

        def pull(*args: Any) -> Values:
            seeds = spread(args[len(linear) :], self.moving)
            grads = autodiff.pull_back(self.of.evaluate, args[:n], wanted, seeds)
            return [None] * n + [grad for grad, is_live in zip(grads, self.live) if is_live]

        avals = [*self.of.in_avals, *[None] * (len(linear) - n)]
        return self._as_one_call(pull, [*avals, *autodiff.tangent_avals(self.out_avals, seeded)])
