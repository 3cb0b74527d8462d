"""Which entries of a value reach the result. Each mask is computed when first asked for."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import lax

from prim.graph.axes import factors_of
from prim.graph.batch_axes import BatchAxes
from prim.graph.dependence import Entries, along_batch_axes, either, needed, needed_inside
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.traits import Layout, Selects
from prim.graph.types import Array, Eqn, Value, Values, Var
from prim.graph.values import compact
from prim.rewriting.masking import regions
from prim.rewriting.masking.unused import Discard, Discards, is_partial

_BEATS = {Selects.GREATEST: jnp.greater, Selects.LEAST: jnp.less}


class Masks:
    """For one run of a plan's jaxpr, given the masks of those outputs that are partly discarded.

    A predicate may come after what it discards, or from it. Then it is computed early.
    """

    def __init__(self, plan: Discards, args: Sequence[Value], outs: Sequence[Entries]) -> None:
        self.plan, self.values = plan, Environment(plan.jaxpr, args)
        self._given = [(a, m) for a, m in zip(plan.jaxpr.outvars, outs) if m is not None]
        self._value = self.values.frozen
        self._zeros = partial(plan.zeros.entries, read=self._value, known={})
        self._masks: dict[Var, Array] = {}
        self._regions: dict[Eqn, tuple[Values, Values]] = {}
        self._functions: dict[Eqn, list[Entries] | None] = {}

    def kept(self, var: Var) -> Array:
        """Which of a variable's entries reach the result."""
        plan, pending = self.plan, [var]
        while pending:
            top = pending.pop()
            if top in self._masks:
                continue
            if not is_partial(level := plan.level_of(top)):
                self._masks[top] = jnp.full(top.aval.shape, level == Discard.NONE)
                continue
            outs = (out for eqn, _ in plan.uses[top] for out in plan.outputs(eqn))
            if later := [out for out in outs if out not in self._masks]:
                pending += [top, *later]
                continue
            masks = [self.kept_by(eqn, i) for eqn, i in plan.uses[top]]
            self._masks[top] = either(masks + [m for a, m in self._given if a is top])
        return self._masks[var]

    def kept_by(self, eqn: Eqn, i: int) -> Array:
        """Which entries of an equation's i-th operand reach the result through it."""
        if eqn in self.plan.inner:
            return self._through(eqn)[0][i]
        wanted, row = self.plan.outputs(eqn), traits_of(eqn)
        outs: Values = [self.kept(var) if var in wanted else None for var in eqn.outvars]
        if eqn not in self._functions:
            self._functions[eqn] = needed_inside(eqn, outs, self._value)
        if row.layout is Layout.ENTRYWISE and (lost := self._left_out(eqn, i)) is not None:
            outs = [outs[0] & ~jnp.asarray(lost)]
        inside = self._functions[eqn]
        kept = needed(eqn, i, outs, self._value)
        if kept is None:
            return jnp.zeros(eqn.invars[i].aval.shape, bool)
        if self.plan.has_masked_logits(eqn, i):
            kept &= ~self._zeros(eqn.outvars[0])
        if inside and inside[i] is not None:
            return kept & inside[i]
        if row.layout is Layout.ROWS and row.selects in _BEATS:
            extreme = jnp.expand_dims(self._value(eqn.outvars[0]), eqn.params["axes"])
            return kept & ~_BEATS[row.selects](extreme, self._value(eqn.invars[0]))
        if eqn.primitive is lax.dot_general_p and self.plan.has_zero_factor(eqn, i):
            other = needed(eqn, 1 - i, outs, self._value) & ~self._zeros(eqn.invars[1 - i])
            theirs, own = ([*f.paired, *f.contracted] for f in factors_of(eqn)[:: 1 if i else -1])
            return kept & along_batch_axes(other, BatchAxes(zip(theirs, own)), kept.shape)
        return kept

    def _left_out(self, eqn: Eqn, i: int) -> Entries:
        """Where an elementwise equation's result owes nothing to its i-th operand."""
        selects, operand = traits_of(eqn).selects, lambda i: self._value(eqn.invars[i])
        if selects is Selects.CASE:
            return jnp.asarray(operand(0)).astype(int) != i - 1
        if selects in _BEATS:
            return _BEATS[selects](operand(1 - i), operand(i))
        if selects is Selects.BETWEEN:
            low, x, high = map(operand, range(3))
            return [(x > low) | (low > high), (x < low) | (x > high), (x < high) & (low < high)][i]
        if selects is Selects.POSITIVE:
            return operand(0) < 0
        return self._zeros(eqn.invars[1 - i]) if self.plan.has_zero_factor(eqn, i) else None

    def inside(self, eqn: Eqn) -> Values:
        """The masks that a region's bodies take for their results."""
        outs, carried = self._of_results(eqn), regions.carried(eqn)
        return self._through(eqn)[1] if compact(outs[:carried]) else outs

    def _of_results(self, eqn: Eqn) -> Values:
        pairs = zip(eqn.outvars, self.plan.inner[eqn].bodies[0].out_levels)
        return [self.kept(var) if is_partial(level) else None for var, level in pairs]

    def _through(self, eqn: Eqn) -> tuple[Values, Values]:
        if eqn not in self._regions:
            (plans, levels), outs = self.plan.inner[eqn], self._of_results(eqn)
            nothing = [
                jnp.zeros(atom.aval.shape, bool) if is_partial(level) else None
                for atom, level in zip(eqn.invars, levels)
            ]
            functions = [partial(_of_operands, plan) for plan in plans]
            xs = list(map(self._value, eqn.invars))
            self._regions[eqn] = regions.backwards(eqn, functions, xs, outs, nothing)
        return self._regions[eqn]


def _of_operands(plan: Discards, args: Values, outs: Values) -> Values:
    return list(map(Masks(plan, args, outs).kept, plan.jaxpr.invars))
