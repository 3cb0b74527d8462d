"""Find the entries that are locally constant in one run, and let no derivative through them.

A mask of such entries broadcasts to its value. It is None where there are none.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import bodies, jaxprs, walker
from prim.graph.batch_axes import BatchAxes, batch_axes_of
from prim.graph.dataflow import among, is_copy, shape_of, uses_references
from prim.graph.dependence import (
    Entries,
    along_batch_axes,
    either,
    is_case,
    moved_on,
    needed,
    with_rank,
)
from prim.graph.environment import Environment
from prim.graph.equations import our_op, traits_of
from prim.graph.index_maps import narrowest, numpy_for, written_on
from prim.graph.linearity import data_places
from prim.graph.traits import Layout, Selects
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Literal, Value, Values, Var
from prim.rewriting.masking.constant import COMPARISONS, Constancy, Held, absorbs, picks
from prim.rewriting.masking.control_flow import can_run_twice
from prim.rewriting.masking.gate import widened
from prim.rewriting.straight_through import choose, is_choice

Pair = tuple[Value, Entries]


def mask_locally_constant(jaxpr: Jaxpr) -> Jaxpr:
    """The same values. A singular equation passes no derivative where its result is constant."""
    if any(map(uses_references, walker.equations(jaxpr))):
        return jaxpr
    plan = Constancy(jaxpr, (True,) * len(jaxpr.invars))
    if not plan.want((False,) * len(jaxpr.outvars)):
        return jaxpr

    def run(*args: Value) -> Values:
        masks = [
            jnp.isinf(x) if v in plan.unbounded else None for v, x in zip(plan.jaxpr.invars, args)
        ]
        return [y for y, _ in _Run(plan, list(zip(args, masks))).results()]

    return jax.make_jaxpr(run)(*jaxpr.in_avals)


class _Pairs(bodies.Carrier):
    def value(self, x: Pair) -> Value:
        return x[0]

    def filled(self, x: Pair, like: Pair) -> Pair:
        return (
            x if like[1] is None or x[1] is not None else (x[0], jnp.zeros(jnp.shape(x[0]), bool))
        )


def _all(masks: Sequence[Entries]) -> Entries:
    if any(mask is None for mask in masks):
        return None
    return reduce(operator.and_, [mask for mask in masks if mask is not np.True_] or [np.True_])


def _tidied(mask: Entries, var: Var) -> Entries:
    if mask is None or (numpy_for(mask) is np and not mask.any()):
        return None
    return with_rank(mask, len(shape_of(var)))


def _whole(mask: Entries, atom: Atom) -> Entries:
    return None if mask is None else jnp.broadcast_to(mask, shape_of(atom))


def _gate(constant: Entries, x: Array) -> Array:
    if constant is None or (numpy_for(constant) is np and not constant.any()):
        return x
    return choose(~constant, x, lax.stop_gradient(x))


class _Run:
    def __init__(self, plan: Constancy, args: Sequence[Pair]) -> None:
        self.plan, self.values = plan, Environment(plan.jaxpr, [x for x, _ in args])
        self.masks: dict[Var, Entries] = {
            var: mask for var, (_, mask) in zip(plan.jaxpr.invars, args) if mask is not None
        }

    def results(self) -> list[Pair]:
        plan = self.plan
        outs = self.values.run(plan.jaxpr, jaxprs.keeping_sources(self._apply))
        wanted = [a in plan.constants or a in plan.wanted for a in plan.jaxpr.outvars]
        masks = (_whole(self.mask(a), a) if w else None for a, w in zip(plan.jaxpr.outvars, wanted))
        return list(zip(outs, masks))

    def mask(self, atom: Atom) -> Entries:
        if isinstance(atom, Literal):
            return np.True_
        return self.masks.get(atom, None if atom in self.plan.active else np.True_)

    def _frozen(self, atom: Atom) -> Value:
        known = self.plan.constants.folded(atom)
        return jnp.asarray(self.values.frozen(atom)) if known is None else known

    def _narrow(self, atom: Atom) -> Value:
        return narrowest(x) if isinstance(x := self._frozen(atom), np.ndarray) else x

    def _apply(self, eqn: Eqn, xs: Values) -> Values:
        plan = self.plan
        if eqn not in plan.hazards and plan.wanted.isdisjoint(eqn.outvars):
            return jaxprs.bind(eqn, xs)
        if eqn in plan.inner:
            return self._through(eqn, xs)
        ys = jaxprs.bind(eqn, xs)
        self.values.update(zip(eqn.outvars, ys))
        if plan.active.isdisjoint(eqn.outvars):
            self.masks.update(dict.fromkeys(eqn.outvars, self._steady(eqn)))
            return ys
        masks = [_tidied(m, var) for m, var in zip(self._of_results(eqn), eqn.outvars)]
        self.masks.update(zip(eqn.outvars, masks))
        if eqn not in plan.hazards:
            return ys
        active, is_entrywise = among(eqn.invars, plan.active), len(ys) == 1 and _is_entrywise(eqn)
        if is_entrywise and (run := widened(eqn)):  # an operand is gated after it is broadcast
            ys = run([_gate(masks[0], x) if s else x for x, s in zip(xs, active)])
        else:
            given = zip(eqn.invars, xs, active)
            ys = jaxprs.bind(eqn, [_gate(self.mask(a), x) if s else x for a, x, s in given])
        return [_gate(m, y) if v in plan.active else y for v, m, y in zip(eqn.outvars, masks, ys)]

    def _through(self, eqn: Eqn, xs: Values) -> Values:
        plans = dict(zip((body.jaxpr for body in bodies.bodies_of(eqn)), self.plan.inner[eqn]))
        is_given = lambda atom: atom in self.plan.constants or atom in self.plan.wanted
        masks = [_whole(self.mask(a), a) if is_given(a) else None for a in eqn.invars]
        if can_run_twice(eqn):
            run = lambda body, pairs: _Run(plans[body.jaxpr], pairs).results()
            outs = bodies.rebuild(eqn, list(zip(xs, masks)), run, _Pairs())
        else:
            found = _Run(self.plan.inner[eqn][0], list(zip(lax.stop_gradient(xs), masks))).results()
            outs = [(y, mask) for y, (_, mask) in zip(jaxprs.bind(eqn, xs), found)]
        self.masks.update((v, mask) for v, (_, mask) in zip(eqn.outvars, outs) if mask is not None)
        return [y for y, _ in outs]

    def _steady(self, eqn: Eqn) -> Entries:
        """A predicate has no derivative, but is not constant where it is about to change."""
        masks = list(map(self.mask, eqn.invars))
        if eqn.primitive in (*COMPARISONS, lax.sign_p) and any(among(eqn.invars, self.plan.active)):
            a, b = [*map(self._narrow, eqn.invars), 0][:2]
            return either([a != b, _all(masks)])
        if all(mask is np.True_ for mask in masks) or any(among(eqn.invars, self.plan.active)):
            return np.True_
        if eqn.primitive in (lax.and_p, lax.or_p) and eqn.outvars[0].aval.dtype == bool:
            is_or = eqn.primitive is lax.or_p  # one operand may settle it
            settled = (m & (self._narrow(a) == is_or) for a, m in zip(eqn.invars, masks))
            return either([_all(masks), *settled])
        if len(eqn.outvars) == 1 and (_is_entrywise(eqn) or is_copy(eqn)):
            return self._of_results(eqn)[0]
        return np.True_

    def _of_results(self, eqn: Eqn) -> list[Entries]:
        masks, row = list(map(self.mask, eqn.invars)), traits_of(eqn)
        if our_op(eqn) == "_with_value":
            return [masks[0]]
        if _is_entrywise(eqn):
            return [either([_all(masks), self._settled(eqn, masks)])] * len(eqn.outvars)
        active = [
            None
            if mask is np.True_
            else with_rank(np.True_ if mask is None else ~mask, x.aval.ndim)
            for mask, x in zip(masks, eqn.invars)
        ]
        if row.layout is Layout.MOVES:
            return [~out for out in moved_on(eqn, active, self._frozen)]
        if row.layout is Layout.WRITES:
            return [~_written(eqn, active, self._frozen(eqn.invars[1]))]
        if row.layout is Layout.RUNNING:
            turned = eqn.replace(params=eqn.params | {"reverse": not eqn.params["reverse"]})
            return [~needed(turned, 0, active, self._frozen)]

        def unreached(entries: Entries, pairs: BatchAxes, var: Var) -> Entries:
            return ~along_batch_axes(entries, (pair[::-1] for pair in pairs), var.aval.ndim)

        outs = [
            _all([unreached(active[i], s[i], var) for i in s if active[i] is not None])
            for var, s in zip(eqn.outvars, batch_axes_of(eqn))
        ]
        if eqn.primitive is lax.dot_general_p:  # a row of constant zeros
            (out,), (sources,) = eqn.outvars, batch_axes_of(eqn)
            for i, atom in enumerate(eqn.invars):
                if Held.ZERO in self.plan.held(atom) and masks[i] is not None:
                    others = with_rank(~(masks[i] & (self._narrow(atom) == 0)), atom.aval.ndim)
                    outs[0] = outs[0] | unreached(others, sources[i], out)
        return outs

    def _settled(self, eqn: Eqn, masks: list[Entries]) -> Entries:
        """Where an elementwise result is constant although an operand is not."""
        selects, xs = traits_of(eqn).selects, list(map(self._narrow, eqn.invars))
        both = lambda i, entries: _all([masks[i], entries])
        if is_choice(eqn):
            return either([both(1, ~xs[0]), both(2, xs[0])])
        if selects is Selects.CASE:
            masked = (i for i in range(1, len(xs)) if masks[i] is not None)
            return both(0, either(both(i, is_case(xs[0], i - 1)) for i in masked))
        if selects is Selects.POSITIVE:
            return xs[0] < 0
        if selects is Selects.BETWEEN:
            low, x, high = xs
            inside = (low < x) & (x < high)
            return either([both(0, (x < low) & (low < high)), both(1, inside), both(2, x > high)])
        if picks(eqn):
            beats = jnp.greater if selects is Selects.GREATEST else jnp.less
            return either([both(0, beats(*xs)), both(1, beats(*xs[::-1]))])
        found = [self.plan.same[eqn].entries(self.values.read)] if eqn in self.plan.same else []
        for i, atom in enumerate(eqn.invars):
            if (
                (held := self.plan.held(atom) & absorbs(eqn))
                and len(xs) > 1
                and masks[i] is not None
            ):
                y = self._frozen(eqn.outvars[0])
                zero = xs[i] == 0 if Held.ZERO in held else None
                infinite = abs(xs[i]) == np.inf if held & Held.INFINITE else None
                found.append(both(i, either([zero, infinite]) & ((y == 0) | (abs(y) == np.inf))))
        return either(found)


def _is_entrywise(eqn: Eqn) -> bool:
    return traits_of(eqn).layout is Layout.ENTRYWISE


def _written(eqn: Eqn, active: list[Entries], indices: Value) -> Entries:
    """The entries of a write's result that an active entry goes to."""
    xs: Values = [np.False_ if active[i] is None else active[i] for i in data_places(eqn)]
    if numpy_for(*xs, indices) is np and eqn.primitive is lax.scatter_add_p and indices.size:
        return narrowest(written_on(eqn, xs[1], indices) | xs[0])
    x, updates = (_whole(x, eqn.invars[i]).astype(np.int8) for x, i in zip(xs, data_places(eqn)))
    is_set = eqn.primitive is lax.scatter_p and active[0] is not None
    write = lax.scatter if is_set else lax.scatter_max
    return write(x, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"]) > 0
