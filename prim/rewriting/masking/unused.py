"""Which values have entries that a select, a slice or a mask keeps from reaching the result.

This plan is made from the jaxpr's structure alone. `masks.py` finds the entries themselves.
"""

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np
from jax import lax

from prim.graph import compat, index_maps, walker
from prim.graph.batch_axes import batch_axes_of
from prim.graph.bodies import bodies_of, form_of, is_plain
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.dataflow import active_variables, among
from prim.graph.equations import reaches_outside, traits_of
from prim.graph.traits import Form, Layout, Selects, Singular
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Mask, Value, Var
from prim.rewriting.masking import regions
from prim.rewriting.masking.coverage import covered
from prim.rewriting.masking.zeros import Zeros
from prim.rewriting.straight_through import is_choice


class Discard(IntEnum):
    """What the discarded entries of a value may hold."""

    NONE = 0
    NUMBERS = 1  # a zero factor or a maximum discards them, and would let a NaN through
    ANYTHING = 2
    ALL = 3  # no derivative of the value reaches the result


def is_partial(level: Discard) -> bool:
    return Discard.NONE < level < Discard.ALL


def _opens(eqn: Eqn) -> bool:
    """Ops discard entries too, which shows only in their bodies. A region must stay recomputed."""
    call = call_of(eqn)
    return is_plain(eqn) and (call is None or call.role == "op")


class Region(NamedTuple):
    bodies: list["Discards"]
    levels: list[Discard]  # of its operands


class Discards:
    """The plan for a jaxpr, given which inputs may be differentiated and its outputs' levels.

    Attributes:
        jaxpr: the jaxpr, opened.
        uses: for each variable, the equations that take its derivative on, with its place in them.
        inner: the plans for its regions of control flow.
    """

    def __init__(self, jaxpr: Jaxpr, active: Mask, out_levels: Sequence[Discard]) -> None:
        self.jaxpr = jaxpr = walker.inline(jaxpr, _opens)
        self.active, self.out_levels = active_variables(jaxpr, active), out_levels
        self.uses: dict[Var, list[tuple[Eqn, int]]] = defaultdict(list)
        self.inner: dict[Eqn, Region] = {}
        self.zeros, self._constants = Zeros(jaxpr, self.active), Constants(jaxpr)
        is_matrix = lambda eqn: traits_of(eqn).singular is Singular.MATRIX
        self._mixed = {var for eqn in filter(is_matrix, jaxpr.eqns) for var in eqn.outvars}
        self._levels: dict[Var, Discard] = {}
        self._sure: dict[Var, np.ndarray] = defaultdict(lambda: np.zeros((), bool))
        for atom, level in zip(jaxpr.outvars, out_levels):
            self._lower(atom, level)
        for eqn in reversed(jaxpr.eqns):
            if self.outputs(eqn):
                for i, level in enumerate(self._levels_of_operands(eqn)):
                    if self._lower(eqn.invars[i], level):
                        self.uses[eqn.invars[i]].append((eqn, i))
                        self._cover(eqn, i)

    def _lower(self, atom: Atom, level: Discard) -> bool:
        """Take note of a use. Returns whether a derivative passes through it."""
        passes = level < Discard.ALL and not isinstance(atom, Literal) and atom in self.active
        if passes:
            self._levels[atom] = min(level, self.level_of(atom))
        return passes

    def _cover(self, eqn: Eqn, i: int) -> None:
        """Nothing is discarded of an operand whose uses, taken together, surely reach all of it."""
        var, selects = eqn.invars[i], traits_of(eqn).selects
        chosen: Value = np.True_
        if not is_partial(self.level_of(var)):
            return
        if selects is Selects.CASE and var in self._mixed and eqn.invars[0] in self._constants:
            chosen = self._constants.value(eqn.invars[0]) == i - 1  # the triangle of a factor
        elif selects not in (None, Selects.PLACES):
            return
        if self.has_zero_factor(eqn, i) or self.has_masked_logits(eqn, i):
            return
        for result, out in enumerate(eqn.outvars):
            sure = np.ones((), bool) if self.level_of(out) == Discard.NONE else self._sure[out]
            self._sure[var] = self._sure[var] | covered(
                eqn, i, result, sure & chosen, self._constants
            )
        if self._sure[var].all():
            self._levels[var] = Discard.NONE

    def level_of(self, var: Var) -> Discard:
        return self._levels.get(var, Discard.ALL)

    def level(self, eqn: Eqn) -> Discard:
        return min(map(self.level_of, eqn.outvars), default=Discard.ALL)

    def outputs(self, eqn: Eqn) -> list[Var]:
        """Those whose derivatives reach the result."""
        return [var for var in eqn.outvars if var in self._levels]

    def _levels_of_operands(self, eqn: Eqn) -> list[Discard]:
        if not regions.is_region(eqn):
            active = enumerate(among(eqn.invars, self.active))
            return [self._level_of_use(eqn, i) if s else Discard.ALL for i, s in active]
        plan = _plan_scan if form_of(eqn) is Form.SCAN else _plan_branches
        outs = [
            Discard.NONE if self._reads_every_step(eqn, j) else self.level_of(var)
            for j, var in enumerate(eqn.outvars)
        ]
        self.inner[eqn] = plan(eqn, among(eqn.invars, self.active), outs)
        return self.inner[eqn].levels

    def _reads_every_step(self, eqn: Eqn, j: int) -> bool:
        """Whether the j-th result stacks a scan's states, and the last of each row is surely used.

        That one comes from all the others, unless a step can drop its state.
        """
        var = eqn.outvars[j]
        if form_of(eqn) is not Form.SCAN or not self._sure[var].any():
            return False
        (body,), carried = bodies_of(eqn), regions.carried(eqn)
        if j < carried or not any(body.outvars[j] is state for state in body.outvars[:carried]):
            return False
        if any(traits_of(e).selects not in (None, Selects.PLACES) for e in walker.equations(body)):
            return False
        rows = {b for batch_axes in batch_axes_of(eqn)[j].values() for b, _ in batch_axes} - {0}
        last = np.broadcast_to(self._sure[var], var.aval.shape)[0 if eqn.params["reverse"] else -1]
        return bool(last.any(tuple(a for a in range(last.ndim) if a + 1 not in rows)).all())

    def in_levels(self) -> list[Discard]:
        return list(map(self.level_of, self.jaxpr.invars))

    def _level_of_use(self, eqn: Eqn, i: int) -> Discard:
        selects, inherited = traits_of(eqn).selects, self.level(eqn)
        if reaches_outside(eqn):
            return Discard.NONE
        if selects is Selects.PLACES:
            return (
                Discard.ANYTHING
                if self._may_skip(eqn, i)
                else max(map(self.level_of, self.outputs(eqn)))
            )
        if i == 2 and is_choice(eqn):
            return inherited
        if selects is Selects.CASE and not is_choice(eqn, is_finite=True):
            return Discard.ANYTHING
        by_value = selects or self.has_zero_factor(eqn, i) or self.has_masked_logits(eqn, i)
        return max(inherited, Discard.NUMBERS) if by_value else inherited

    def has_zero_factor(self, eqn: Eqn, i: int) -> bool:
        """Whether a mask may multiply the i-th operand, or its reciprocal."""
        is_product = eqn.primitive in (lax.mul_p, lax.dot_general_p)
        is_divisor = eqn.primitive is lax.div_p and i == 1
        return (is_product or is_divisor) and self.zeros.may(eqn.invars[1 - i])

    def has_masked_logits(self, eqn: Eqn, i: int) -> bool:
        """Whether the i-th operand may have logits whose exponentials a mask holds at 0."""
        x, out = eqn.invars[i], eqn.outvars[0]
        return (
            self.zeros.may(out) and traits_of(eqn).is_exponential and x.aval.shape == out.aval.shape
        )

    def _may_skip(self, eqn: Eqn, i: int) -> bool:
        """Whether a move or a write may leave out some entries of its i-th operand."""
        primitive, read = eqn.primitive, self._constants.value
        if primitive is lax.pad_p:
            return min(map(min, eqn.params["padding_config"]), default=0) < 0
        if traits_of(eqn).layout is Layout.WRITES and primitive is not lax.scatter_p:
            if i == 0 or not index_maps.skips_out_of_range(eqn):
                return False
            return not self._has_known_indices(eqn) or not index_maps.targets(eqn, read).valid.all()
        results = (r for r, var in enumerate(eqn.outvars) if var in self._levels)
        seen = (covered(eqn, i, r, np.ones((), bool), self._constants) for r in results)
        return not reduce(np.logical_or, seen).all()

    def _has_known_indices(self, eqn: Eqn) -> bool:
        sizes = [n for atom in (*eqn.invars, *eqn.outvars) for n in atom.aval.shape]
        return eqn.invars[1] in self._constants and all(isinstance(n, int) and n for n in sizes)


def _of_any_branch(levels: Sequence[Discard]) -> Discard:
    """A branch that discards nothing of an operand does not hide what the one that runs does."""
    unused_by_some = Discard.ANYTHING if Discard.ALL in levels else Discard.NONE
    return min(filter(is_partial, levels), default=max(min(levels), unused_by_some))


def _plan_branches(eqn: Eqn, active: Mask, levels: list[Discard]) -> Region:
    index = [Discard.ALL] * (form_of(eqn) is Form.COND)
    plans = [Discards(body, active[len(index) :], levels) for body in bodies_of(eqn)]
    return Region(plans, index + list(map(_of_any_branch, zip(*map(Discards.in_levels, plans)))))


def _plan_scan(eqn: Eqn, active: Mask, levels: list[Discard]) -> Region:
    """What a step carries is used by the next step, as well as after the last."""
    fixed, carried = compat.scan_arity(eqn)
    carry = slice(fixed, fixed + carried)
    active = (*active[:fixed], *[True] * carried, *active[carry.stop :])
    while True:
        plan = Discards(bodies_of(eqn)[0], active, levels)
        operands = plan.in_levels()
        lowered = [*map(min, operands[carry], levels), *levels[carried:]]
        if lowered == levels:  # a carry that no step reads still needs its masks passed along
            operands[carry] = [a if a < Discard.ALL else b for a, b in zip(operands[carry], levels)]
            return Region([plan], operands)
        levels = lowered
