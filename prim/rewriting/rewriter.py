"""`prim.rewrite`: the same values, with derivatives by our rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import compat, jaxprs, templates, walker
from prim.core.compat import Settings
from prim.core.jaxprs import Values
from prim.rewriting import identities, library
from prim.rewriting.shields import shielded
from prim.rewriting.stand_in import standing_in
from prim.rewriting.structure import body_of, name_of, smooth_variables

_CACHED = 256  # signatures for each rewritten function


def _opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """All calls are opened, but for those that are to be replaced whole."""
    body = body_of(eqn)
    if body and eqn.primitive.name == "custom_jvp_call":  # some versions give logsumexp a rule
        is_logsumexp = name_of(eqn) == "logsumexp_impl" and jaxprs.is_library(body)
        return body if is_logsumexp else None
    return None if body and library.op_for(eqn) else jaxprs.jit_body(eqn)


def rewritten(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr of the same type and values: first with ops and identities put in, then shielded."""
    body, tracers = jaxprs.without_tracers(jaxpr)
    with Settings.current().lenient().entered():
        body = jaxprs.prune(jaxprs.inline(body, _opened))
        body = shielded(jax.make_jaxpr(functools.partial(_substitute, body))(*body.in_avals))
    constants = dict(zip([*body.constvars, *body.invars], [*body.consts, *tracers]))
    return compat.build_jaxpr(
        jaxpr, constants, body.invars[len(tracers) :], body.outvars, body.eqns
    )


def _substitute(jaxpr: ClosedJaxpr, *args: Any) -> Values:
    smooth, around = smooth_variables(jaxpr), identities.Surroundings(jaxpr, args)

    def replace(eqn: JaxprEqn, xs: Values) -> Values:
        if smooth.isdisjoint(eqn.outvars):
            return jaxprs.bind(eqn, xs)
        equals = (identity(eqn, around) for identity in identities.ALL)
        better = next((equal for equal in equals if equal is not None), None)
        if better is None and (op := library.op_for(eqn)):
            better = op(*xs)
            if library.computes_the_same_bits(eqn.primitive.name, tuple(map(jax.typeof, xs))):
                return [better]
        if better is None:
            return walker.bind_with_bodies(eqn, xs, lambda b, xs: jaxprs.evaluate(rewritten(b), xs))
        return [standing_in(better, *jaxprs.bind(eqn, lax.stop_gradient(xs)))]

    def apply(eqn: JaxprEqn, xs: Values) -> Values:
        with walker.at_source(eqn):
            outs = replace(eqn, xs)
        around.values.update(zip(eqn.outvars, outs))
        return outs

    return jaxprs.evaluate(jaxpr, args, apply)


class _Staged:
    """f, traced at one signature."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, is_traced: Any) -> None:
        self.jaxpr, _, self.build = walker.stage(f, args, kwargs, is_traced)
        self.closes_over_tracers = _any_tracer(self.jaxpr.consts)

    @functools.cached_property
    def _better(self) -> Callable[..., Values]:
        better = rewritten(self.jaxpr)
        return jax.jit(lambda *xs: jaxprs.evaluate(better, xs), inline=compat.INLINE_EARLY)

    def __call__(self, xs: Values) -> Any:
        if self.closes_over_tracers or _any_tracer(xs):
            return self.build(self._better(*xs))
        return self.build(jaxprs.evaluate(self.jaxpr, xs))  # no derivative is being taken


def _any_tracer(values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def rewrite(f: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with derivatives that are finite and accurate in more places.

    f is traced once for each signature, as by `jax.jit`. Arguments that are not arrays or floats
    are static. The function's own custom rules are kept.

    >>> import jax, jax.numpy as jnp, prim
    >>> f = lambda t: jnp.where(t > 0, jnp.sqrt(t), 3 * t)
    >>> print(jax.grad(f)(-2.0), jax.grad(prim.rewrite(f))(-2.0))
    nan 3.0
    """
    if not callable(f):
        raise TypeError(f"rewrite: f must be a function, but is {f!r}.")
    cache: dict[Any, _Staged | None] = {}

    def call(
        args: Any, kwargs: Any, is_traced: Callable[[Any], bool], fall_back: Any = None
    ) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        try:
            kinds = tuple(jax.typeof(x) if is_traced(x) else templates.static(x) for x in leaves)
            key: Any = tree, kinds, Settings.current()
            hash(key)
        except (templates.NotStatic, TypeError):
            key = None
        if key in cache:
            staged = cache[key]
        else:
            try:
                staged = _Staged(f, args, kwargs, is_traced)
            except (jax.errors.JAXTypeError, TypeError):
                if fall_back is None:
                    raise
                staged = None
            if key is not None and not (staged and staged.closes_over_tracers):
                if len(cache) >= _CACHED:
                    cache.clear()
                cache[key] = staged
        return staged([x for x in leaves if is_traced(x)]) if staged else fall_back()

    @functools.wraps(f, updated=())
    def rewritten_f(*args: Any, **kwargs: Any) -> Any:
        with_static_floats = lambda: call(args, kwargs, walker.is_array)
        if not any(type(leaf) is float for leaf in jax.tree.leaves((args, kwargs))):
            return with_static_floats()
        # A Python float is usually data. If f needs its value, as for a dropout rate, it is static.
        return call(
            args, kwargs, lambda x: type(x) is float or walker.is_array(x), with_static_floats
        )

    return rewritten_f
