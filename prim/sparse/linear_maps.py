"""A jaxpr's linear map and its transpose, also where JAX has only one of the two."""

import itertools
import math
from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.source_info_util import summarize

from prim.core.recompute import Recomputed
from prim.graph import autodiff, bodies, jaxprs, tracing, walker
from prim.graph.batch_axes import batch_axes_of, common_axes
from prim.graph.calls import is_region
from prim.graph.cse import cse
from prim.graph.dataflow import is_complex
from prim.graph.dependence import with_rank
from prim.graph.index_maps import as_its_transpose, with_mode
from prim.graph.traits import Form
from prim.graph.types import Array, Arrays, Eqn, Flat, Jaxpr, Mask, Numbers
from prim.graph.values import add_all, compact, merge, present, selected, spread
from prim.sparse import costs, limits
from prim.sparse.pattern.propagation import Pattern

_SMALL = 16  # columns of a solve, past which its matrix may have components worth finding
WIDEST_ROW = 64  # inputs and results of a row that is differentiated whole


def _of_active(jaxpr: Jaxpr, active: Mask, args: Arrays, handler: walker.Handler) -> Flat:
    return lambda *some: walker.walk(jaxpr, merge(some, active, args), handler)


def forward(jaxpr: Jaxpr, active: Mask, like_jax: bool = False) -> Jaxpr:
    """(the inputs, the tangents of the active ones) -> the tangents of the results.

    If it is `like_jax`, a `custom_vjp` raises later, unless its tangents are never used.
    """
    count, avals = len(active), [*jaxpr.in_avals, *selected(jaxpr.in_avals, active)]

    def tangents(at_once: bool, *args: Array) -> Arrays:
        handler = (lambda *_: None) if like_jax else _with_forward_mode
        f = _of_active(jaxpr, active, list(args[:count]), handler)
        xs, seeds = selected(args[:count], active), list(args[count:])
        return jax.jvp(f, xs, seeds)[1] if at_once else jax.linearize(f, *xs)[1](*seeds)

    # `jvp` traces faster, but leaves the values of control flow in one equation with the tangents.
    # `linearize` fails on a reducer of the user's own.
    at_once = any("jaxpr" in e.params and not bodies.form_of(e) for e in walker.equations(jaxpr))
    at_once |= like_jax or all(
        bodies.form_of(e) in (None, Form.CALL, Form.CUSTOM) for e in jaxpr.eqns
    )
    with nullcontext() if like_jax else limits.differentiating():
        return cse(tracing.trace(partial(tangents, at_once), avals).jaxpr)


def reverse(jaxpr: Jaxpr, active: Mask, like_jax: bool) -> Jaxpr:
    """(the inputs, the cotangents of the results) -> the cotangents of the active inputs.

    Unless it is `like_jax`, it is the transpose of `forward` even at an index out of range.
    """
    count = len(active)

    def handler(eqn: Eqn, xs: Arrays) -> Arrays | None:
        if like_jax or (exact := with_mode(eqn, clips=eqn.primitive is lax.gather_p)) is eqn:
            return with_reverse_mode(eqn, xs)
        return jaxprs.bind(exact, xs)

    def cotangents(*args: Array) -> Arrays:
        f = _of_active(jaxpr, active, list(args[:count]), handler)
        return list(jax.vjp(f, *selected(args[:count], active))[1](list(args[count:])))

    with limits.differentiating():
        return cse(tracing.trace(cotangents, [*jaxpr.in_avals, *jaxpr.out_avals]).jaxpr)


def with_jvp(function: Flat, rule: Flat) -> Flat:
    """With `rule(operands, tangents or None)` for the tangents of its results."""
    f: Flat = autodiff.with_jvp(function, lambda xs, tangents: (f(*xs), rule(xs, tangents)))
    return f


def with_rule(eqn: Eqn, xs: Arrays, rule: Flat) -> Arrays:
    return list(with_jvp(lambda *xs: jaxprs.bind(eqn, xs), rule)(*xs))


def with_transposed_modes(jaxpr: Jaxpr) -> Jaxpr:
    """The same values. Each gather and scatter moves its tangents as its transpose would."""

    def handler(eqn: Eqn, xs: Arrays) -> Arrays | None:
        if is_region(eqn):
            call = eqn.params["call"]
            return Recomputed(with_transposed_modes(call.body()), call.settings)(*xs)
        other = as_its_transpose(eqn)
        rule = lambda xs, tangents: autodiff.tangent_map(other, present(tangents))(*xs, *tangents)
        return None if other is eqn else with_rule(eqn, xs, rule)

    return tracing.retraced(jaxpr, handler)


def _with_forward_mode(eqn: Eqn, xs: Arrays) -> Arrays | None:
    """For the walker: a `custom_vjp` as a function whose JVP is its backward pass, transposed."""

    def rule(xs: Arrays, tangents: list[Array | None]) -> Arrays:
        with limits.differentiating(eqn):
            return autodiff.tangent_map(eqn, tuple(t is not None for t in tangents))(*xs, *tangents)

    return None if autodiff.has_forward_mode(eqn) else with_rule(eqn, xs, rule)


def with_reverse_mode(eqn: Eqn, xs: Arrays) -> Arrays | None:
    """For the walker: a `while_loop` whose JVP is a product with the small Jacobian of each row."""

    def rule(xs: Arrays, tangents: list[Array | None]) -> Arrays:
        live = tuple(t is not None for t in tangents)
        linear = autodiff.tangent_map(eqn, live)
        with limits.analysing(WIDEST_ROW * max(v.aval.size for v in eqn.outvars)) as analysis:
            jaxpr = in_both_modes(linear.jaxpr)  # for the next order
            found = by_matrices(eqn, live, jaxpr, xs, compact(tangents), linear.outputs)
        limits.current().opaque += analysis.opaque
        return found

    return with_rule(eqn, xs, rule) if bodies.form_of(eqn) is Form.WHILE else None


def in_both_modes(jaxpr: Jaxpr) -> Jaxpr:
    """The same values, with a reverse mode of any order for each `while_loop`."""
    if not any(bodies.form_of(eqn) is Form.WHILE for eqn in walker.equations(jaxpr)):
        return jaxpr
    return tracing.retraced(jaxpr, with_reverse_mode)


def by_matrices(
    eqn: Eqn, active: Mask, linear: Jaxpr, fixed: Arrays, xs: Arrays, outputs: Mask
) -> Arrays:
    """A linear map, as a dense matrix for each position on the axes that an equation does not mix.

    `linear` takes `fixed` and the xs, which stand for the equation's active operands, and gives
    those of its results that are `outputs`. The others are None.
    """
    operands = []  # for each: where its rows' axes lie in each result, and its columns' numbers
    count, sources = 0, batch_axes_of(eqn)
    for i, x in zip(selected(range(len(active)), active), xs):
        reached = tuple(o and i in s for o, s in zip(outputs, sources))
        common = common_axes(eqn, tuple(j == i for j in range(len(active))), reached)
        rows = {a: selected(spread(bs, reached), outputs) for (a,), bs in common}
        sizes = [1 if axis in rows else n for axis, n in enumerate(jnp.shape(x))]
        operands.append((rows, count + np.arange(math.prod(sizes)).reshape(sizes)))
        count += math.prod(sizes)
    widest = max(var.aval.size for var in (*eqn.outvars, *linear.invars[len(fixed) :]))
    if count * widest > limits.LARGEST // 8:  # several such arrays are held at once, in no tiles
        raise limits.TooFull(count * widest)
    limits.spend(count, widest, False)
    size = costs.size_of(linear)
    if costs.numbers_in(costs.of_products(size, count).to_run) > limits.current().total:
        raise limits.TooFull(count * size.numbers)
    pattern = Pattern(count)
    limits.current().is_loose |= count > _SMALL and eqn.primitive is lax.linear_solve_p
    found = pattern.of(linear, [*[None] * len(fixed), *(columns for _, columns in operands)])
    limits.current().opaque += [
        e if summarize(e.source_info) else e.replace(source_info=eqn.source_info)
        for e in pattern.opaque
    ]
    supports = [np.zeros((count, sets.size), bool) for sets in found]
    for support, sets in zip(supports, found):
        support[pattern.sets.members(sets.ravel())[::-1]] = True
    is_used = np.any([support.any(1) for support in supports], 0)
    used = np.concatenate([np.zeros(0, int), *(c.ravel() for _, c in operands if is_used[c].any())])

    def column(unit: complex, k: Numbers) -> Arrays:
        seeds = (jnp.where(columns == k, unit, 0) for _, columns in operands)
        seeds = (
            jnp.broadcast_to(s, x.shape).astype(x.dtype)
            for s, x in zip(seeds, linear.in_avals[len(fixed) :])
        )
        return jaxprs.evaluate(linear, [*fixed, *seeds], jaxprs.keeping_sources())

    totals: list[Array | None] = [None] * len(linear.outvars)
    # A map of complex numbers may be linear only in their two real parts.
    units = [(1, jnp.real), (1j, jnp.imag)][: 1 + any(is_complex(jax.typeof(x)) for x in xs)]
    for unit, side in units if len(used) else ():
        with limits.differentiating(eqn):
            matrices = jax.vmap(partial(column, unit))(used.astype(np.int32))
        for (x, (rows, columns)), r in itertools.product(zip(xs, operands), range(len(totals))):
            support = supports[r][columns.ravel()].reshape(
                -1, *with_rank(found[r], matrices[r].ndim - 1).shape
            )
            if not support.any():
                continue
            start = int(np.searchsorted(used, columns.flat[0]))
            mixed = [a for a in range(columns.ndim) if a not in rows]
            matrix = matrices[r][start : start + columns.size]
            matrix = matrix if support.all() else jnp.where(support, matrix, 0)
            out = list(range(matrix.ndim - 1))
            own = [rows[a][r] if a in rows else len(out) + a for a in range(columns.ndim)]
            matrix = matrix.reshape(*(columns.shape[a] for a in mixed), *matrix.shape[1:])
            term = jnp.einsum(
                side(x), own, matrix, [*(own[a] for a in mixed), *out], out, precision="highest"
            )
            totals[r] = add_all([totals[r], term.astype(matrix.dtype)])
    return spread(totals, outputs)
