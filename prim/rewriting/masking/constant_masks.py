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
from prim.graph.dependence import Entries, along_batch_axes, either, moved_on
from prim.graph.equations import our_op, traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout, Selects
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Literal, Value, Values, Var
from prim.rewriting.masking.constant import COMPARISONS, Constancy, Held, absorbs, picks
from prim.rewriting.masking.gate import widened
from prim.rewriting.masking.regions import is_region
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


def _whole(mask: Entries, atom: Atom) -> Entries:
    return None if mask is None else jnp.broadcast_to(mask, shape_of(atom))


def _gate(constant: Entries, x: Array) -> Array:
    return x if constant is None else choose(~constant, x, lax.stop_gradient(x))


class _Run:
    def __init__(self, plan: Constancy, args: Sequence[Pair]) -> None:
        self.plan, self.values = plan, jaxprs.Bindings(plan.jaxpr, [x for x, _ in args])
        self.masks: dict[Var, Entries] = {
            var: mask for var, (_, mask) in zip(plan.jaxpr.invars, args) if mask is not None
        }

    def results(self) -> list[Pair]:
        plan = self.plan
        outs = self.values.run(plan.jaxpr, jaxprs.keeping_sources(self._apply))
        wanted = [isinstance(a, Literal) or a in plan.wanted for a in plan.jaxpr.outvars]
        masks = (_whole(self.mask(a), a) if w else None for a, w in zip(plan.jaxpr.outvars, wanted))
        return list(zip(outs, masks))

    def mask(self, atom: Atom) -> Entries:
        if isinstance(atom, Literal):
            return np.True_
        return self.masks.get(atom, None if atom in self.plan.active else np.True_)

    def _frozen(self, atom: Atom) -> Array:
        return lax.stop_gradient(jnp.asarray(self.values.read(atom)))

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
        masks = self._of_results(eqn)
        self.masks.update(zip(eqn.outvars, masks))
        if eqn not in plan.hazards:
            return ys
        active, is_entrywise = among(eqn.invars, plan.active), len(ys) == 1 and _is_entrywise(eqn)
        if is_entrywise and (run := widened(eqn)):  # an operand is gated after it is broadcast
            whole = _whole(masks[0], eqn.outvars[0])
            ys = run([_gate(whole, x) if s else x for x, s in zip(xs, active)])
        else:
            given = zip(eqn.invars, xs, active)
            ys = jaxprs.bind(eqn, [_gate(self.mask(a), x) if s else x for a, x, s in given])
        return [_gate(m, y) if v in plan.active else y for v, m, y in zip(eqn.outvars, masks, ys)]

    def _through(self, eqn: Eqn, xs: Values) -> Values:
        plans = dict(zip((body.jaxpr for body in bodies.bodies_of(eqn)), self.plan.inner[eqn]))
        is_given = lambda atom: isinstance(atom, Literal) or atom in self.plan.wanted
        masks = [_whole(self.mask(a), a) if is_given(a) else None for a in eqn.invars]
        if is_region(eqn):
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
            a, b = [*map(self._frozen, eqn.invars), 0][:2]
            return either([a != b, _all(masks)])
        if all(mask is np.True_ for mask in masks) or any(among(eqn.invars, self.plan.active)):
            return np.True_
        if eqn.primitive in (lax.and_p, lax.or_p) and eqn.outvars[0].aval.dtype == bool:
            is_or = eqn.primitive is lax.or_p  # one operand may settle it
            settled = (m & (self._frozen(a) == is_or) for a, m in zip(eqn.invars, masks))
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
        if eqn.primitive is lax.reduce_sum_p and jnp.ndim(masks[0]):
            return [masks[0].all(eqn.params["axes"])]
        active = [
            _whole(np.True_ if mask is None else ~mask, atom) if atom_moves else None
            for mask, atom, atom_moves in zip(masks, eqn.invars, (m is not np.True_ for m in masks))
        ]
        if eqn.primitive is lax.broadcast_in_dim_p and masks[0] is not None:
            new = set(range(len(eqn.params["shape"]))) - set(eqn.params["broadcast_dimensions"])
            return [jnp.expand_dims(masks[0], tuple(new)) if jnp.ndim(masks[0]) else masks[0]]
        if row.layout is Layout.MOVES:
            return [~out for out in moved_on(eqn, active, self._frozen)]
        if row.layout is Layout.WRITES:
            return [~_written(eqn, active, self._frozen(eqn.invars[1]))]
        if row.layout is Layout.RUNNING:
            chosen = jnp.asarray(active[0], np.int8)
            return [lax.cummax(chosen, eqn.params["axis"], eqn.params["reverse"]) == 0]
        reached = lambda entries, batch_axes, var: along_batch_axes(
            entries, BatchAxes(t[::-1] for t in batch_axes), shape_of(var)
        )
        outs = [
            _all(
                [
                    ~reached(active[i], batch_axes, var)
                    for i, batch_axes in sources.items()
                    if active[i] is not None
                ]
            )
            for var, sources in zip(eqn.outvars, batch_axes_of(eqn))
        ]
        if eqn.primitive is lax.dot_general_p:  # a row of constant zeros
            (out,), (sources,) = eqn.outvars, batch_axes_of(eqn)
            for i, atom in enumerate(eqn.invars):
                if Held.ZERO in self.plan.held(atom) and masks[i] is not None:
                    outs[0] |= ~reached(~(masks[i] & (self._frozen(atom) == 0)), sources[i], out)
        return outs

    def _settled(self, eqn: Eqn, masks: list[Entries]) -> Entries:
        """Where an elementwise result is constant although an operand is not."""
        selects, xs = traits_of(eqn).selects, list(map(self._frozen, eqn.invars))
        both = lambda i, entries: _all([masks[i], entries])
        if is_choice(eqn):
            return either([both(1, ~xs[0]), both(2, xs[0])])
        if selects is Selects.CASE:
            cases = (both(i, xs[0].astype(int) == i - 1) for i in range(1, len(xs)))
            return both(0, either(cases))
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
            if (held := self.plan.held(atom) & absorbs(eqn)) and len(xs) > 1:
                y = self._frozen(eqn.outvars[0])
                zero = xs[i] == 0 if Held.ZERO in held else None
                infinite = jnp.isinf(xs[i]) if held & Held.INFINITE else None
                found.append(both(i, either([zero, infinite]) & ((y == 0) | jnp.isinf(y))))
        return either(found)


def _is_entrywise(eqn: Eqn) -> bool:
    return traits_of(eqn).layout is Layout.ENTRYWISE


def _written(eqn: Eqn, active: list[Entries], indices: Array) -> Array:
    """The entries of a write's result that a moving entry goes to."""
    x, updates = (
        jnp.zeros(shape_of(eqn.invars[i]), np.int8)
        if active[i] is None
        else active[i].astype(np.int8)
        for i in data_places(eqn)
    )
    is_set = eqn.primitive is lax.scatter_p and active[0] is not None
    write = lax.scatter if is_set else lax.scatter_max
    return write(x, indices, updates, eqn.params["dimension_numbers"], mode=eqn.params["mode"]) > 0
