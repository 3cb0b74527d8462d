"""The one JAX primitive that every op and rule is an equation of.

`jax.custom_vjp` alone has no forward mode, and `scan` can drop a `custom_jvp` wrapper at order 2.
An equation of our own primitive survives every transformation, with its name and its rules. Its
only parameter is a `Call`, which knows its body and its derivatives. Each of those is traced
once, when first needed, and is made of further calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, mlir

from prim.core import autodiff, jaxprs
from prim.core.compat import Aval, Settings
from prim.core.dataflow import is_inexact
from prim.core.jaxprs import Traced
from prim.core.products import bind_flattened
from prim.core.values import Mask, Values, masked, present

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


class Call:
    """A named function of flat arrays of fixed types. By default its body is differentiated."""

    name: str
    role: str  # "op", "grad", "double_grad", "tangent" or "region"
    settings: Settings
    in_avals: Sequence[Aval]
    out_avals: Sequence[Aval]
    effects: Any = frozenset()

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *xs: Any) -> Values:
        return op_p.bind(*xs, call=self)

    def body(self) -> ClosedJaxpr:
        """What the call computes, in JAX's primitives and other calls."""
        raise NotImplementedError

    def evaluate(self, *xs: Any) -> Values:
        """Run the body in the call's place."""
        return jaxprs.evaluate(self.body(), xs)

    def differentiable(self) -> Mask:
        """The operands that the results have a derivative in. The others are constants."""
        return tuple(map(is_inexact, self.in_avals))

    def holds_floats_constant(self) -> bool:
        """Whether it ignores a derivative that its body would pass on."""
        return self.differentiable() != tuple(map(is_inexact, self.in_avals))

    def trace(self, f: autodiff.Flat, avals: Sequence[Aval | None]) -> Traced:
        with self.settings.lenient().entered():
            return jaxprs.trace(f, avals)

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

    def transposition(self, f: autodiff.Flat, linear: Mask, seeded: Mask) -> tuple[Any, Values]:
        """The transpose of f, which has this call's type, and the types of its operands."""

        def transpose(*args: Any) -> Values:  # a linear map has the same derivative everywhere
            xs = autodiff.or_zeros(args, self.in_avals)
            return autodiff.pull_back(f, xs, linear, args[len(linear) :])

        known = masked(self.in_avals, [not is_linear for is_linear in linear])
        return transpose, [*known, *autodiff.tangent_avals(self.out_avals, seeded)]

    @memoized
    def flat(self) -> ClosedJaxpr:
        """The body in JAX's primitives alone."""
        return jaxprs.prune(jaxprs.inline(self.body(), _flat_body))

    def run(self, *xs: Any) -> Values:
        with self.settings.entered():
            return jaxprs.evaluate(self.flat(), xs, bind_flattened)

    @memoized
    def compiled(self) -> Callable[..., Values]:
        return jax.jit(self.run)


def call_of(eqn: JaxprEqn) -> Call | None:
    """The call that an equation stands for, if it is one of ours."""
    return eqn.params["call"] if eqn.primitive is op_p else None


def _flat_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    call = call_of(eqn)
    return call.flat() if call else None


def _jvp(xs: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Values, Values]:
    live = [smooth and type(t) is not ad.Zero for t, smooth in zip(tangents, call.differentiable())]
    if any(live):
        outs, moved = call.push_forward(xs, masked(tangents, live))
    else:
        outs, moved = call(*xs), [None] * len(call.out_avals)
    zero = lambda out: ad.Zero(jax.typeof(out).to_tangent_aval())
    return outs, [zero(out) if t is None else t for out, t in zip(outs, moved)]


def _transpose(cotangents: Sequence[Any], *xs: Any, call: Call) -> Values:
    seeded = tuple(type(cotangent) is not ad.Zero for cotangent in cotangents)
    if not any(seeded):
        return [None] * len(xs)
    return call.transpose(tuple(map(ad.is_undefined_primal, xs)), seeded)(*xs, *cotangents)


op_p = Primitive("prim")
op_p.multiple_results = True
op_p.def_impl(lambda *xs, call: call.compiled()(*xs))
op_p.def_effectful_abstract_eval(lambda *_, call: (list(call.out_avals), call.effects))
mlir.register_lowering(op_p, mlir.lower_fun(lambda *xs, call: call.run(*xs), multiple_results=True))
ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
