"""The one JAX primitive that every op and rule is an equation of.

`jax.custom_vjp` alone has no forward mode, and `scan` can drop a `custom_jvp` wrapper at order 2.
An equation of our own primitive survives every transformation, with its name and its rules. Its
only parameter is a `BoundCall`, which knows its body and its derivatives. Each of those is traced
once, when first needed, and is made of further calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import Effect
from jax.interpreters import ad, mlir

from prim.core.products import bind_flattened
from prim.graph import autodiff, jaxprs, tracing, walker
from prim.graph.calls import Call, call_of, op_p
from prim.graph.compat import Settings
from prim.graph.tracing import Traced
from prim.graph.types import Aval, Flat, Jaxpr, Mask, Values
from prim.graph.values import masked, present

Method = TypeVar("Method", bound=Callable[..., Any])


def memoized(method: Method) -> Method:
    """Keep a method's results on the instance, so that they are freed with it."""

    @functools.wraps(method)
    def lookup(self: Any, *args: Any) -> Any:
        memo, key = vars(self).setdefault("_memo", {}), (method, *args)
        if key not in memo:
            memo[key] = method(self, *args)
        return memo[key]

    return lookup  # type: ignore[return-value]


class BoundCall(Call):
    """A call that JAX can bind, differentiate and lower. By default its body is differentiated."""

    settings: Settings
    effects: frozenset[Effect] = frozenset()

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *xs: Any) -> Values:
        return op_p.bind(*xs, call=self)

    def evaluate(self, *xs: Any) -> Values:
        """Run the body in the call's place."""
        return jaxprs.evaluate(self.body(), xs)

    def trace(self, f: Flat, avals: Sequence[Aval | None]) -> Traced:
        with self.settings.lenient().entered():
            return tracing.trace(f, avals)

    @memoized
    def jvp(self, live: Mask) -> Traced:
        """(operands, their tangents) -> (results, their tangents)."""
        n = len(live)

        def jvp(*args: Any) -> Values:
            outs, tangents = self.push_forward(args[:n], args[n:])
            return [*outs, *tangents]

        return self.trace(jvp, [*self.in_avals, *autodiff.tangent_avals(self.in_avals, live)])

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        """The results and their tangents."""
        n = len(self.out_avals)
        results = self._body_jvp(present(tangents))(*xs, *tangents)
        return results[:n], results[n:]

    @memoized
    def _body_jvp(self, live: Mask) -> Traced:
        n = len(live)

        def jvp(*args: Any) -> Values:
            outs, tangents = autodiff.push_forward(self.evaluate, args[:n], args[n:])
            return [*outs, *tangents]

        avals = [*self.in_avals, *autodiff.tangent_avals(self.in_avals, live)]
        return self.trace(jvp, avals).without_zeros(first=len(self.out_avals))

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        """(the other operands, cotangents) -> the cotangents of the operands it is linear in."""
        return self.trace(*self.transposition(self, linear, seeded)).without_zeros()

    def transposition(self, f: Flat, linear: Mask, seeded: Mask) -> tuple[Any, Values]:
        """The transpose of f, which has this call's type, and the types of its operands."""

        def transpose(*args: Any) -> Values:  # a linear map has the same derivative everywhere
            xs = autodiff.or_zeros(args, self.in_avals)
            return autodiff.pull_back(f, xs, linear, args[len(linear) :])

        known = masked(self.in_avals, [not is_linear for is_linear in linear])
        return transpose, [*known, *autodiff.tangent_avals(self.out_avals, seeded)]

    def batch(self, size: Any, batched: Mask) -> tuple[Flat, Values] | None:
        """If it has its own way to take many examples: that, and their axis in each result."""
        return None

    @memoized
    def flat(self) -> Jaxpr:
        return walker.inline(self.body(), lambda eqn: call_of(eqn) is not None)

    def run(self, *xs: Any) -> Values:
        with self.settings.entered():
            return jaxprs.evaluate(self.flat(), xs, bind_flattened)

    @memoized
    def compiled(self) -> Callable[..., Values]:
        return jax.jit(self.run)


def _jvp(xs: Sequence[Any], tangents: Sequence[Any], *, call: BoundCall) -> tuple[Values, Values]:
    live = [smooth and type(t) is not ad.Zero for t, smooth in zip(tangents, call.differentiable())]
    if any(live):
        outs, moved = call.push_forward(xs, masked(tangents, live))
    else:
        outs, moved = call(*xs), [None] * len(call.out_avals)
    zero = lambda out: ad.Zero(jax.typeof(out).to_tangent_aval())
    return outs, [zero(out) if t is None else t for out, t in zip(outs, moved)]


def _transpose(cotangents: Sequence[Any], *xs: Any, call: BoundCall) -> Values:
    seeded = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(seeded):
        return [None] * len(xs)
    return call.transpose(tuple(map(ad.is_undefined_primal, xs)), seeded)(*xs, *cotangents)


op_p.def_impl(lambda *xs, call: call.compiled()(*xs))
op_p.def_effectful_abstract_eval(lambda *_, call: (list(call.out_avals), call.effects))
mlir.register_lowering(op_p, mlir.lower_fun(lambda *xs, call: call.run(*xs), multiple_results=True))
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
