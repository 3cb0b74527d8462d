"""Dense Jacobians and Hessians, a few rows or columns at a time."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import jaxprs, tracing, walker
from prim.graph.bodies import CONTROL, bodies_of, form_of
from prim.graph.dataflow import is_inexact
from prim.graph.types import Array, Flat, Jaxpr, Mask, Values
from prim.graph.values import merge, selected
from prim.sparse.limits import NotSparse
from prim.sparse.lowering import with_forward_mode

_CACHED = 2**21  # numbers that one block may always compute


def size_of(jaxpr: Jaxpr) -> int:
    """How many floats one run computes."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(size_of, bodies_of(eqn))) if form_of(eqn) in CONTROL else 0
        own = sum(var.aval.size for var in eqn.outvars if is_inexact(var.aval))
        total += max(own, inner * eqn.params.get("length", 1))
    return total


def derivatives(jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> Values:
    """For each result and each tuple of moving inputs, in that order, the derivative."""
    for k in range(order):
        step = lambda *xs, jaxpr=jaxpr, k=k: _jacobians(jaxpr, list(xs), active, is_first=not k)
        jaxpr = tracing.trace(step, jaxpr.in_avals).jaxpr
    return jaxprs.evaluate(jaxpr, args)


def _jacobians(jaxpr: Jaxpr, args: Values, active: Mask, is_first: bool) -> Values:
    """As in JAX, the first order is by reverse mode and the others by forward mode.

    The other mode takes its turn where it needs far fewer passes, or where the first fails.
    """
    xs, outs = selected(args, active), jaxpr.out_avals
    columns, rows = (sum(a.size for a in arrays) for arrays in (xs, outs))
    # Most of what a pass computes is fused away.
    block = max(1, max(_CACHED, rows * columns // 2) // max(1, size_of(jaxpr) + rows + columns))

    def reverse() -> Values:
        f = lambda *some: jaxprs.evaluate(jaxpr, merge(some, active, args))
        pullback = jax.vjp(f, *xs)[1]
        found = _on_each_unit(lambda *seeds: pullback(list(seeds)), outs, block)
        return [
            y.reshape(out.shape + x.shape) for out, ys in zip(outs, found) for x, y in zip(xs, ys)
        ]

    def forward() -> Values:
        f = lambda *some: walker.walk(jaxpr, merge(some, active, args), with_forward_mode)
        found = _on_each_unit(jax.linearize(f, *xs)[1], list(map(jax.typeof, xs)), block)
        return [
            jnp.moveaxis(ys[k], 0, -1)
            .reshape(out.shape + x.shape)
            .astype(x.dtype if is_first else out.dtype)
            for k, out in enumerate(outs)
            for x, ys in zip(xs, found)
        ]

    first, second = (reverse, forward) if is_first and rows <= 4 * columns else (forward, reverse)
    try:
        return first()
    except (ValueError, TypeError, NotImplementedError, NotSparse):  # a while_loop, or a callback
        return second()


def _on_each_unit(linear: Flat, avals: Values, block: int) -> list[Values]:
    """For each of a linear map's operands, its results at each unit vector there."""
    starts = list(itertools.accumulate((aval.size for aval in avals), initial=0))

    def at_unit(k: Array) -> Values:
        units = [jnp.arange(start, start + aval.size) == k for aval, start in zip(avals, starts)]
        return list(linear(*(u.reshape(a.shape).astype(a.dtype) for u, a in zip(units, avals))))

    count = starts[-1]
    if count <= block:
        found = jax.vmap(at_unit)(jnp.arange(count))
    else:  # the last block overlaps the one before

        def fill(step: Array, found: Values) -> Values:
            start = jnp.minimum(step * block, count - block)
            some = jax.vmap(at_unit)(start + jnp.arange(block))
            return [
                lax.dynamic_update_slice_in_dim(y, new, start, 0) for y, new in zip(found, some)
            ]

        empty = [jnp.zeros((count, *y.shape), y.dtype) for y in jax.eval_shape(at_unit, 0)]
        found = lax.fori_loop(0, -(-count // block), fill, empty)
    return [[y[start:stop] for y in found] for start, stop in itertools.pairwise(starts)]
