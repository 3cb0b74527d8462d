"""Which values have entries that a select, a slice or a mask keeps from reaching the result.

This plan is made from the jaxpr's structure and its constants, and holds the masks that those
decide. `unused_masks.py` computes the others as the program runs.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import compat, index_maps, walker
from prim.graph.axes import factors_of
from prim.graph.batch_axes import batch_axes_of
from prim.graph.bodies import bodies_of, form_of, is_plain
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.dataflow import active_variables, among
from prim.graph.dependence import Entries, along_batch_axes, has_inside, is_case, needed, with_rank
from prim.graph.equations import reaches_outside, traits_of
from prim.graph.traits import Form, Layout, Selects
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Mask, Reader, Var
from prim.rewriting.masking import control_flow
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


class _Dynamic(Exception):
    """A mask depends on more than constants."""


_BEATS = {Selects.GREATEST: operator.gt, Selects.LEAST: operator.lt}


class Inner(NamedTuple):
    bodies: list["Discards"]
    levels: list[Discard]  # of its operands


class Discards:
    """The plan for a jaxpr, given which inputs may be differentiated and its outputs' levels.

    Attributes:
        jaxpr: the jaxpr, opened.
        uses: for each variable, the equations that take its derivative on.
        inner: the plans for its control flow.
        sure: the entries of each variable that reach the result in every run.
        dynamic: for each variable, the uses through which more of them may.
    """

    def __init__(self, jaxpr: Jaxpr, active: Mask, out_levels: Sequence[Discard]) -> None:
        self.jaxpr = jaxpr = walker.inline(jaxpr, _opens)
        self.active, self.out_levels = active_variables(jaxpr, active), out_levels
        self.uses: dict[Var, list[Eqn]] = defaultdict(list)
        self.dynamic: dict[Var, list[tuple[Eqn, int] | None]] = defaultdict(list)
        self.sure: dict[Var, Entries] = defaultdict(lambda: np.False_)
        self.inner: dict[Eqn, Inner] = {}
        self.constants = Constants(jaxpr)
        self.zeros = Zeros(jaxpr, self.active, self.constants)
        self._known_zeros = partial(self.zeros.entries, read=self._read, known={})
        self._levels: dict[Var, Discard] = {}
        for atom, level in zip(jaxpr.outvars, out_levels):
            if self._lower(atom, level):
                self.dynamic[atom].append(None)
        for eqn in reversed(jaxpr.eqns):
            for i, level in enumerate(self._levels_of_operands(eqn) if self.outputs(eqn) else ()):
                if self._lower(eqn.invars[i], level):
                    self.uses[eqn.invars[i]].append(eqn)
                    self._cover(eqn, i)

    def _read(self, atom: Atom) -> np.ndarray:
        if (known := self.constants.folded(atom)) is None:
            raise _Dynamic
        return known

    def _lower(self, atom: Atom, level: Discard) -> bool:
        """Take note of a use. Returns whether a derivative passes through it."""
        passes = level < Discard.ALL and not isinstance(atom, Literal) and atom in self.active
        if passes:
            self._levels[atom] = min(level, self.level_of(atom))
        return passes

    def _cover(self, eqn: Eqn, i: int) -> None:
        """Nothing is discarded of an operand whose uses, taken together, surely reach all of it."""
        var, outs = eqn.invars[i], self.outputs(eqn)
        if not is_partial(self.level_of(var)):
            return
        is_whole = lambda out: self.level_of(out) == Discard.NONE
        sure = [
            np.True_ if is_whole(v) else self.sure[v] if v in outs else None for v in eqn.outvars
        ]
        seen = self._known_mask(eqn, i, sure)
        if seen is None or any(self.dynamic[out] and not is_whole(out) for out in outs):
            self.dynamic[var].append((eqn, i))
        self.sure[var] = self.sure[var] | (seen is not None and seen)
        if self.sure[var].all():
            self._levels[var] = Discard.NONE

    def _known_mask(self, eqn: Eqn, i: int, outs: list[Entries]) -> Entries:
        is_plain = index_maps.has_plain_shapes(eqn) and traits_of(eqn).layout is not Layout.WINDOW
        if is_plain and eqn not in self.inner and not has_inside(eqn):
            with suppress(_Dynamic):
                return self.kept_by(eqn, i, outs, self._read, self._known_zeros)
        return None

    def kept_by(
        self, eqn: Eqn, i: int, outs: list[Entries], read: Reader, zeros: Reader
    ) -> Entries:
        """Which entries of the i-th operand reach the result through these of the results."""
        row, rank = traits_of(eqn), eqn.invars[i].aval.ndim
        if row.layout is Layout.ENTRYWISE and (row.selects or self.has_zero_factor(eqn, i)):
            outs = [outs[0] & _taken(eqn, i, read, zeros)]
        if (kept := needed(eqn, i, outs, read)) is None:
            return np.False_
        if self.has_masked_logits(eqn, i):
            return kept & ~zeros(eqn.outvars[0])
        if row.layout is Layout.ROWS and row.selects in _BEATS:
            extreme = jnp.expand_dims(read(eqn.outvars[0]), eqn.params["axes"])
            return kept & ~_BEATS[row.selects](extreme, read(eqn.invars[0]))
        if eqn.primitive is lax.dot_general_p and self.has_zero_factor(eqn, i):
            other = needed(eqn, 1 - i, outs, read) & ~zeros(eqn.invars[1 - i])
            other = with_rank(other, eqn.invars[1 - i].aval.ndim)
            theirs, own = ([*f.paired, *f.contracted] for f in factors_of(eqn)[:: 1 if i else -1])
            return kept & along_batch_axes(other, zip(theirs, own), rank)
        return kept

    def level_of(self, var: Var) -> Discard:
        return self._levels.get(var, Discard.ALL)

    def level(self, eqn: Eqn) -> Discard:
        return min(map(self.level_of, eqn.outvars), default=Discard.ALL)

    def outputs(self, eqn: Eqn) -> list[Var]:
        """Those whose derivatives reach the result."""
        return [var for var in eqn.outvars if var in self._levels]

    def _levels_of_operands(self, eqn: Eqn) -> list[Discard]:
        if not control_flow.can_run_twice(eqn):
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
        if form_of(eqn) is not Form.SCAN or not self.sure[var].any():
            return False
        (body,), carried = bodies_of(eqn), control_flow.carried(eqn)
        if j < carried or not any(body.outvars[j] is state for state in body.outvars[:carried]):
            return False
        if any(traits_of(e).selects not in (None, Selects.PLACES) for e in walker.equations(body)):
            return False
        rows = {b for batch_axes in batch_axes_of(eqn)[j].values() for b, _ in batch_axes} - {0}
        last = np.broadcast_to(self.sure[var], var.aval.shape)[0 if eqn.params["reverse"] else -1]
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
        is_added = traits_of(eqn).layout is Layout.WRITES and eqn.primitive is not lax.scatter_p
        if is_added and (i == 0 or eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP):
            return False
        outs = [np.True_ if var in self._levels else None for var in eqn.outvars]
        seen = self._known_mask(eqn, i, outs)
        return seen is None or not seen.all()


def _taken(eqn: Eqn, i: int, read: Reader, zeros: Reader) -> Entries:
    """Where an elementwise equation's result owes something to its i-th operand."""
    selects, operand = traits_of(eqn).selects, lambda i: read(eqn.invars[i])
    if selects is Selects.CASE:
        return np.True_ if i == 2 and is_choice(eqn) else is_case(operand(0), i - 1)
    if selects in _BEATS:
        return ~_BEATS[selects](operand(1 - i), operand(i))
    if selects is Selects.BETWEEN:
        low, x, high = map(operand, range(3))
        return ~[(x > low) | (low > high), (x < low) | (x > high), (x < high) & (low < high)][i]
    return ~(operand(0) < 0 if selects is Selects.POSITIVE else zeros(eqn.invars[1 - i]))


def _of_any_branch(levels: Sequence[Discard]) -> Discard:
    """A branch that discards nothing of an operand does not hide what the one that runs does."""
    unused_by_some = Discard.ANYTHING if Discard.ALL in levels else Discard.NONE
    return min(filter(is_partial, levels), default=max(min(levels), unused_by_some))


def _plan_branches(eqn: Eqn, active: Mask, levels: list[Discard]) -> Inner:
    index = [Discard.ALL] * (form_of(eqn) is Form.COND)
    plans = [Discards(body, active[len(index) :], levels) for body in bodies_of(eqn)]
    return Inner(plans, index + list(map(_of_any_branch, zip(*map(Discards.in_levels, plans)))))


def _plan_scan(eqn: Eqn, active: Mask, levels: list[Discard]) -> Inner:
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
            return Inner([plan], operands)
        levels = lowered
