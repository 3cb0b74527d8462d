"""Derivatives as a sparse matrix plus one of low rank.

A sum over many inputs that goes on into something nonlinear is a narrow *cut* in the program. With
the cuts s held fixed, the rest is sparse, and the chain rule through s has the rank of their width.
Any choice of cuts gives the same matrix.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import bodies, jaxprs, walker
from prim.graph.axes import factors_of
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables, among, variables
from prim.graph.traits import Calculus, Form, Layout, primitive_traits
from prim.graph.types import Array, Eqn, Jaxpr, Mask, PyTree, Var
from prim.graph.values import merge, selected
from prim.sparse.lowering import inlining

Function = Callable[..., PyTree]
Derive = Callable[[Function, int, bool], Function]  # (f, order, whether sparse) -> in argument 0


def _terms(eqn: Eqn, live: Mask, var: Var) -> float:
    """About how many entries of its live operands go into an entry of one result."""
    if eqn.primitive is lax.dot_general_p:
        return math.prod(eqn.invars[0].aval.shape[axis] for axis in factors_of(eqn)[0].contracted)
    if primitive_traits(eqn).layout in (Layout.ENTRYWISE, Layout.MOVES):
        return 1
    return max(1, *(x.aval.size / max(var.aval.size, 1) for x in selected(eqn.invars, live)))


def _filling(jaxpr: Jaxpr, varying: set[Var], order: int) -> set[Var]:
    """The variables that go on to be copied, or in a Hessian to be bent."""
    found = set[Var]()
    for eqn in reversed(jaxpr.eqns):
        row, live = primitive_traits(eqn), among(eqn.invars, varying)
        is_product = row.calculus in (Calculus.BILINEAR, Calculus.QUOTIENT)
        is_scaled = is_product and sum(live) == 1 and (live[0] or eqn.primitive is not lax.div_p)
        is_placed = row.layout is Layout.WRITES or eqn.primitive in (lax.concatenate_p, lax.pad_p)
        if order == 2:
            fills = not is_scaled and row.calculus not in (Calculus.LINEAR, Calculus.PIECEWISE)
        else:
            sizes = [x.aval.size for x in selected(eqn.invars, live)]
            fills = not is_placed and any(y.aval.size > n for y in eqn.outvars for n in sizes)
        if not varying.isdisjoint(eqn.outvars) and (fills or not found.isdisjoint(eqn.outvars)):
            found.update(variables(eqn.invars))
    return found


def _cuts(jaxpr: Jaxpr, active: Mask, order: int) -> list[Var]:
    """An entry that depends on k inputs fills k² places, and as a cut it takes 4 columns."""
    varying, inputs = active_variables(jaxpr, active), selected(jaxpr.in_avals, active)
    size, filling = sum(aval.size for aval in inputs), _filling(jaxpr, varying, order)
    reach, cuts = dict.fromkeys(selected(jaxpr.invars, active), 1.0), list[Var]()
    for eqn in jaxpr.eqns:
        live = among(eqn.invars, reach)
        for var in selected(eqn.outvars, among(eqn.outvars, varying)) if any(live) else ():
            count = _terms(eqn, live, var) * max(reach[x] for x in selected(eqn.invars, live))
            if count**2 >= 4 * size >= 16 * var.aval.size > 0 and var in filling:
                cuts += [var] * (var.aval.dtype.kind != "c")
            if var not in cuts[-1:]:
                reach[var] = count
    return cuts


def _may_hide_a_sum(eqn: Eqn, size: int) -> bool:
    """One of our ops, such as `logsumexp`, is opened only if it has a long sum inside."""
    if not (call := call_of(eqn)):
        return bodies.is_group(eqn) or bodies.form_of(eqn) is Form.CHECKPOINT
    is_long = lambda e: e.invars[0].aval.size ** 2 >= 4 * size * e.outvars[0].aval.size ** 2
    steps = list(walker.equations(call.body(), walker.ALL))
    is_own = call.is_ours and not call.holds_floats_constant()
    is_plain = is_own and not any(
        "callback" in e.params or bodies.form_of(e) is Form.WHILE for e in steps
    )
    return is_plain and any(e.primitive is lax.reduce_sum_p and is_long(e) for e in steps)


@dataclass(frozen=True)
class _Cut:
    """A function of x, of one flat vector s for its cuts, and of its other arguments."""

    jaxpr: Jaxpr
    active: Mask
    cuts: Sequence[Var]

    def run(
        self, xs: list[Array], s: Array, args: list[Array], holds: bool
    ) -> tuple[list[Array], Array]:
        """Its results and the cuts' values. After a cut comes s if it `holds`, else their sum."""
        given, values = dict(zip(self.cuts, lax.split(s, [v.aval.size for v in self.cuts]))), []

        def crossed(var: Var, y: Array) -> Array:
            values.append(y.ravel().astype(s.dtype))
            own = given[var].reshape(y.shape).astype(y.dtype)
            return own if holds else y + own

        def apply(eqn: Eqn, operands: list[Array]) -> list[Array]:
            ys = jaxprs.bind(eqn, operands)
            return [crossed(var, y) if var in given else y for var, y in zip(eqn.outvars, ys)]

        outs = jaxprs.evaluate(
            self.jaxpr, merge(xs, self.active, args), jaxprs.keeping_sources(apply)
        )
        return outs, jnp.concatenate(values)


def split(
    jaxpr: Jaxpr, args: list[Array], active: Mask, order: int, derive: Derive
) -> tuple[PyTree, Array, Array]:
    """Nested lists of the sparse part's blocks, and the two flat factors of the rest."""
    xs = selected(args, active)
    size, dtype = sum(x.size for x in xs), jnp.result_type(*xs)
    opened = walker.inline(jaxpr, lambda eqn: _may_hide_a_sum(eqn, size))
    opened = inlining.lowered(opened, active)
    cut = _Cut(opened, active, _cuts(opened, active, order))
    if not cut.cuts:
        whole = derive(lambda xs: jaxprs.evaluate(jaxpr, merge(xs, active, args)), order, True)(xs)
        rows = size if order == 2 else sum(aval.size for aval in jaxpr.out_avals)
        return whole, jnp.zeros((rows, 0), dtype), jnp.zeros((size, 0), dtype)
    zeros = jnp.zeros(sum(var.aval.size for var in cut.cuts), dtype)
    flat = lambda ys: jnp.concatenate([jnp.ravel(y) for y in ys])
    columns = lambda f: jnp.hstack([m.reshape(len(m), -1) for m in derive(f, 1, False)(xs)]).T
    if order == 1:
        s = cut.run(xs, zeros, args, False)[1]
        sparse = derive(lambda xs: cut.run(xs, s, args, True)[0], 1, True)(xs)
        left = derive(lambda step: flat(cut.run(xs, step, args, False)[0]), 1, False)(zeros)
        return sparse, left, columns(lambda xs: cut.run(xs, s, args, True)[1])

    def backward(xs: list[Array]) -> tuple[Array, Array]:
        """The cuts and their cotangents, as the inner `jax.grad` of a Hessian has them."""

        def total(xs: list[Array], step: Array) -> tuple[Array, Array]:
            (y,), s = cut.run(xs, step, args, False)
            return y.sum(), s

        (_, cotangents), s = jax.grad(total, (0, 1), has_aux=True)(xs, zeros)
        return s, cotangents

    s, cotangents = backward(xs)

    def lagrangian(xs: list[Array], s: Array) -> Array:
        (y,), values = cut.run(xs, s, args, True)
        return y + (cotangents * values).sum().astype(y.dtype)

    # The gradient is the Lagrangian's in x. It moves with x itself, with s and with the cotangents.
    slopes = lambda s: flat(jax.grad(lambda xs: lagrangian(xs, s).sum())(xs))
    lefts = [columns(lambda xs: cut.run(xs, s, args, True)[1])]
    rights = [columns(lambda xs: backward(xs)[1])]
    if _depends(slopes, s):
        lefts.append(derive(slopes, 1, False)(s))
        rights.append(columns(lambda xs: backward(xs)[0]))
    sparse = derive(lambda xs: [lagrangian(xs, s)], 2, True)(xs)
    return sparse, jnp.hstack(lefts), jnp.hstack(rights)


def _depends(f: Callable[[Array], Array], x: Array) -> bool:
    traced = walker.inline(jax.make_jaxpr(f)(x))
    return any(among(traced.outvars, active_variables(traced, (True,))))
