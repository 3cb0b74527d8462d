"""A user's scalar function as an op's attribute, with its derivatives and its rounding error."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import autodiff, compat, fingerprint, jaxprs, walker
from prim.graph.cse import cse
from prim.graph.dataflow import is_constant, is_inexact
from prim.graph.equations import traits_of
from prim.graph.traits import Layout
from prim.graph.types import Array, Aval, Eqn, Jaxpr, Mask, Value, Values
from prim.graph.values import add_all, present
from prim.ops._precision import as_dtype

Parameters = tuple[Array, ...]


@dataclass(frozen=True)
class Scalar:
    """f(x, *parameters). Two that compute alike are equal, so a new lambda is not compiled anew."""

    jaxpr: Jaxpr = field(compare=False, repr=False)
    steps: Hashable = field(repr=False)

    def __call__(self, x: Array, parameters: Parameters) -> Array:
        """f at each entry of x."""
        each = lambda x: jaxprs.evaluate(self.jaxpr, [x, *parameters])[0]
        return jax.vmap(each)(x.ravel()).reshape(x.shape)

    def noise(self, x: Array, parameters: Parameters) -> Array:
        """A running bound on f's rounding error at each entry of a vector x, in units of eps.

        `exp(x) - 1` near 0 is far less accurate than its size suggests.
        """
        return jax.vmap(lambda x: _noise(self.jaxpr, x, parameters))(x)


def staged(f: Callable[..., Value], *avals: Aval) -> tuple[Scalar, Parameters]:
    """f with the arrays that it closes over as its last parameters, and those arrays."""
    jaxpr = cse(walker.inline(jax.make_jaxpr(f)(*avals)))  # or each order repeats more
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    body = compat.build_jaxpr(jaxpr, {}, inputs, jaxpr.outvars, jaxpr.eqns)
    return Scalar(body, fingerprint.of_jaxpr(body)), tuple(jaxpr.consts)


def varying(f: Scalar, axes: frozenset[str]) -> Scalar:
    """f for operands that all vary along these axes of a `shard_map`, as an op's do."""

    def apply(eqn: Eqn, xs: Values) -> Values:
        xs = [compat.vary(x, axes) for x in xs]
        return xs if eqn.primitive.name == "pvary" else jaxprs.bind(eqn, xs)

    zeros = lambda: [compat.vary(autodiff.zeros(aval), axes) for aval in f.jaxpr.in_avals]
    avals = jax.make_jaxpr(zeros)().out_avals
    return closed(lambda *xs: jaxprs.evaluate(f.jaxpr, xs, apply)[0], avals)


def _moved(f: Scalar, place: int, xs: Sequence[Value], tangent: Value) -> Value:
    def apply(eqn: Eqn, pairs: Values) -> Values:
        values, tangents = zip(*map(_pair, pairs)) if pairs else ((), ())
        return list(zip(jaxprs.bind(eqn, values), _pushed(eqn, values, tangents)))

    pairs = [(x, tangent if i == place else None) for i, x in enumerate(xs)]
    y, slope = _pair(jaxprs.evaluate(f.jaxpr, pairs, apply)[0])
    return jnp.zeros_like(y) if slope is None else slope


def _pair(x: Value) -> tuple[Value, Value]:
    return x if isinstance(x, tuple) else (x, None)


def _pushed(eqn: Eqn, xs: Sequence[Value], tangents: Sequence[Value]) -> Values:
    """The tangents of an equation's results, even if it has only a backward rule."""
    live = present(tangents)
    if not any(live) or is_constant(eqn) or not any(is_inexact(v.aval) for v in eqn.outvars):
        return [None] * len(eqn.outvars)
    return _tangent_map(_Step(eqn), live)(*xs, *tangents)


class _Step:
    """An equation as a key."""

    def __init__(self, eqn: Eqn) -> None:
        self.eqn, self.key = eqn, (jaxprs.identity(eqn), *(atom.aval for atom in eqn.invars))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Step) and other.key == self.key


@lru_cache(maxsize=1024)
def _tangent_map(step: _Step, live: Mask) -> Callable[..., Values]:
    return autodiff.tangent_map(step.eqn, live)


def closed(f: Callable[..., Value], avals: Sequence[Aval]) -> Scalar:
    """`staged`, for a function whose only constants are those of some rule."""
    found, constants = staged(f, *avals)
    body, n = found.jaxpr, len(avals)
    bound = dict(zip(body.invars[n:], constants))
    body = compat.build_jaxpr(body, bound, body.invars[:n], body.outvars, body.eqns)
    return Scalar(body, (found.steps, *map(jaxprs.Same, constants)))


@lru_cache(maxsize=512)
def derivative(f: Scalar, order: int = 1) -> Scalar:
    """In x."""
    if order != 1:
        return derivative(derivative(f, order - 1)) if order else f
    return closed(lambda *xs: _moved(f, 0, xs, jnp.ones_like(xs[0])), f.jaxpr.in_avals)


@lru_cache(maxsize=512)
def along(f: Scalar, index: int) -> Scalar:
    """The derivative in one parameter, along a direction that is one more parameter."""
    avals = [*f.jaxpr.in_avals, f.jaxpr.in_avals[index + 1]]
    return closed(lambda *xs: _moved(f, index + 1, xs[:-1], xs[-1]), avals)


def _noise(jaxpr: Jaxpr, x: Array, parameters: Parameters) -> Array:
    y, error = _pair(jaxprs.evaluate(jaxpr, [(x, jnp.abs(x)), *parameters], with_errors)[0])
    return jnp.abs(y) if error is None else jnp.where(jnp.isfinite(error), error, jnp.abs(y))


def with_errors(eqn: Eqn, pairs: Values) -> Values:
    """Run an equation on values with bounds on their errors, which are in units of eps or None.

    It rounds its result, and passes on each operand's error times the slope's size.
    """
    xs, errors = zip(*map(_pair, pairs)) if pairs else ((), ())
    outs, terms = jaxprs.bind(eqn, xs), []
    for i in (i for i, error in enumerate(errors) if error is not None):
        seeds: Values = [None] * len(xs)
        seeds[i] = as_dtype(errors[i], eqn.invars[i].aval.dtype)
        terms.append(_pushed(eqn, xs, seeds))
    if traits_of(eqn).layout is Layout.MOVES and len(terms) == 1:
        return list(zip(outs, terms[0]))
    return list(map(partial(_with_error, terms), outs, range(len(outs))))


def _with_error(terms: Sequence[Values], out: Value, i: int) -> tuple[Value, Value]:
    passed = [term[i] for term in terms if term[i] is not None]
    return out, add_all(map(lax.abs, [out, *passed])) if passed else None
