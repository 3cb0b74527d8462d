"""`jax.jvp` and `jax.vjp` for functions of flat values, with None for a zero."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from prim.core.compat import Aval
from prim.core.dataflow import is_inexact
from prim.core.values import Mask, Values, compact, masked, merge, present, selected, spread

Flat = Callable[..., Sequence[Any]]


def zeros(aval: Aval) -> Any:
    """Unlike `jnp.zeros`, this keeps the sharding and the varying axes."""
    return ad.zeros_like_aval(aval)


def or_zeros(values: Sequence[Any], avals: Sequence[Aval]) -> Values:
    """A value for each type, with zeros for those that are absent."""
    return [zeros(aval) if value is None else value for value, aval in zip(values, avals)]


def any_cotangent(aval: Aval) -> Any:
    """A point at which to transpose a rule. Not 0, where a rule may guard against 0 * NaN."""
    return zeros(aval) + np.ones((), aval.dtype)


def tangent_avals(avals: Sequence[Aval], mask: Mask) -> Values:
    return [aval.to_tangent_aval() if keep else None for aval, keep in zip(avals, mask)]


def _of_live(f: Flat, xs: Sequence[Any], live: Mask) -> Flat:
    """f as a function of its live operands alone."""
    return lambda *some: f(*merge(some, live, xs))


def push_forward(f: Flat, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
    """f's results and their tangents."""
    live = present(tangents)
    outs, moved = jax.jvp(_of_live(f, xs, live), selected(xs, live), compact(tangents))
    smooth = [out is not None and is_inexact(jax.typeof(out)) for out in outs]
    return list(outs), masked(moved, smooth)


def pull_back(f: Flat, xs: Sequence[Any], live: Mask, cotangents: Sequence[Any]) -> Values:
    """The cotangents of f's live operands."""
    partial, seeded = _of_live(f, xs, live), present(cotangents)
    _, pullback = jax.vjp(lambda *some: selected(partial(*some), seeded), *selected(xs, live))
    return spread(pullback(compact(cotangents)), live)
