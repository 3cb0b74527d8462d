"""Which entries of a value reach the result. Each mask is computed when first asked for."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np

from prim.graph.dependence import Entries, either, has_inside, needed_inside
from prim.graph.environment import Environment
from prim.graph.types import Array, Atom, Eqn, Value, Values, Var
from prim.graph.values import compact
from prim.rewriting.masking import control_flow
from prim.rewriting.masking.unused import Discard, Discards, is_partial


class Masks:
    """For one run of a plan's jaxpr, given the masks of those outputs that are partly discarded.

    A predicate may come after what it discards, or from it. Then it is computed early.
    """

    def __init__(self, plan: Discards, args: Sequence[Value], outs: Sequence[Entries]) -> None:
        self.plan, self.values = plan, Environment(plan.jaxpr, args)
        self._given = [(a, m) for a, m in zip(plan.jaxpr.outvars, outs) if m is not None]
        self._zeros = partial(plan.zeros.entries, read=self._value, known={})
        self._masks: dict[Var, Entries] = {}
        self._inner: dict[Eqn, tuple[Values, Values]] = {}
        self._functions: dict[Eqn, list[Entries]] = {}

    def _value(self, atom: Atom) -> Value:
        known = self.plan.constants.folded(atom)
        return jnp.asarray(self.values.frozen(atom)) if known is None else known

    def kept(self, var: Var) -> Entries:
        """Which of a variable's entries reach the result."""
        plan, pending = self.plan, [var]
        while pending:
            if (top := pending.pop()) in self._masks:
                continue
            if not is_partial(level := plan.level_of(top)):
                self._masks[top] = np.bool_(level == Discard.NONE)
                continue
            uses = compact(plan.dynamic[top])
            if later := [v for eqn, _ in uses for v in plan.outputs(eqn) if v not in self._masks]:
                pending += [top, *later]
                continue
            masks = [self.kept_by(*use) for use in uses] + [m for a, m in self._given if a is top]
            self._masks[top] = either(
                masks + [plan.sure[top]] * bool(plan.sure[top].any() or not masks)
            )
        return self._masks[var]

    def whole(self, var: Var) -> Array:
        return jnp.broadcast_to(self.kept(var), var.aval.shape)

    def kept_by(self, eqn: Eqn, i: int) -> Entries:
        """Which entries of an equation's i-th operand reach the result through it."""
        if eqn in self.plan.inner:
            return self._through(eqn)[0][i]
        wanted = self.plan.outputs(eqn)
        outs: Values = [self.kept(var) if var in wanted else None for var in eqn.outvars]
        kept = self.plan.kept_by(eqn, i, outs, self._value, self._zeros)
        if not has_inside(eqn):
            return kept
        if eqn not in self._functions:
            self._functions[eqn] = needed_inside(eqn, outs, self._value)
        return kept if (inside := self._functions[eqn][i]) is None else kept & inside

    def inside(self, eqn: Eqn) -> Values:
        """The masks that control flow's bodies take for their results."""
        outs, carried = self._of_results(eqn), control_flow.carried(eqn)
        return self._through(eqn)[1] if compact(outs[:carried]) else outs

    def _of_results(self, eqn: Eqn) -> Values:
        pairs = zip(eqn.outvars, self.plan.inner[eqn].bodies[0].out_levels)
        return [self.whole(var) if is_partial(level) else None for var, level in pairs]

    def _through(self, eqn: Eqn) -> tuple[Values, Values]:
        if eqn not in self._inner:
            (plans, levels), outs = self.plan.inner[eqn], self._of_results(eqn)
            nothing = [
                jnp.zeros(atom.aval.shape, bool) if is_partial(level) else None
                for atom, level in zip(eqn.invars, levels)
            ]
            functions = [partial(_of_operands, plan) for plan in plans]
            xs = list(map(self._value, eqn.invars))
            self._inner[eqn] = control_flow.backwards(eqn, functions, xs, outs, nothing)
        return self._inner[eqn]


def _of_operands(plan: Discards, args: Values, outs: Values) -> Values:
    return list(map(Masks(plan, args, outs).whole, plan.jaxpr.invars))
