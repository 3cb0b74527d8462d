"""A call that keeps only its operands for the backward pass, at every order.

`jax.checkpoint` does that for one order: the forward pass it leaves behind is not checkpointed.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr

from prim.core import autodiff, jaxprs
from prim.core.compat import Settings
from prim.core.jaxprs import Mask, Traced, Values, compact, spread
from prim.core.primitive import Call, memoized


class Recomputed(Call):
    name, role = "recomputed", "region"

    def __init__(self, body: ClosedJaxpr, settings: Settings) -> None:
        self._body, self.settings = body, settings
        self.in_avals, self.out_avals, self.effects = body.in_avals, body.out_avals, body.effects

    def body(self) -> ClosedJaxpr:
        return self._body

    def _evaluate(self, *xs: Any) -> Values:
        return jaxprs.evaluate(self._body, xs)

    def _as_one_call(self, f: autodiff.Flat, avals: Values) -> Traced:
        inner = self.trace(f, avals).without_zeros()
        call = Recomputed(inner.jaxpr, self.settings)
        return self.trace(lambda *args: spread(call(*compact(args)), inner.outputs), avals)

    @memoized
    def _tangent(self, live: Mask) -> Traced:
        n = len(live)
        tangent = lambda *args: autodiff.push_forward(self._evaluate, args[:n], args[n:])[1]
        avals = [*self.in_avals, *autodiff.tangent_avals(self.in_avals, live)]
        return self._as_one_call(tangent, avals)

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        return self(*xs), self._tangent(jaxprs.present(tangents))(*xs, *tangents)

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        return self._as_one_call(*self.transposition(self._evaluate, linear, seeded))
