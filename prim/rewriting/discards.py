"""Which values have entries that a select, a slice or a mask keeps from reaching the result.

This plan is made from the jaxpr's structure alone. `masks.py` finds the entries themselves.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core import compat, jaxprs
from prim.core.dataflow import among, smooth_variables
from prim.core.equations import name_of, op_of
from prim.core.primitive import call_of
from prim.core.values import Mask
from prim.rewriting import hazards, regions
from prim.rewriting.structure import MOVES, is_elementwise, mixed_axes, reaches_outside

EXTREMES = {"max": jnp.greater, "min": jnp.less, "reduce_max": jnp.greater, "reduce_min": jnp.less}
WRITES = frozenset({"scatter", "scatter-add"})
_DROPPING = frozenset("slice gather dynamic_slice dynamic_update_slice split unstack".split())


class Discard(IntEnum):
    """What the discarded entries of a value may hold."""

    NONE = 0
    NUMBERS = 1  # a zero factor or a maximum discards them, and would let a NaN through
    ANYTHING = 2
    ALL = 3  # no derivative of the value reaches the result


def is_partial(level: Discard) -> bool:
    return Discard.NONE < level < Discard.ALL


def is_relu(eqn: JaxprEqn) -> bool:
    return name_of(eqn) == "relu" and is_elementwise(eqn)


def _opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """Our linear ops and composites discard entries too, which shows only in their bodies."""
    op, call = op_of(eqn), call_of(eqn)
    is_plain = op and op.is_ours and op.kind in ("linear", "bilinear", "composite")
    if call and is_plain and not call.holds_floats_constant():
        return call.body()
    return jaxprs.jit_body(eqn)


class Region(NamedTuple):
    bodies: list["Discards"]
    levels: list[Discard]  # of its operands


class Discards:
    """The plan for a jaxpr, given which inputs may be differentiated and its outputs' levels.

    `exposed` says whether what comes before the jaxpr can make a NaN.

    Attributes:
        jaxpr: the jaxpr, opened.
        uses: for each variable, the equations that take its derivative on, with its place in them.
        inner: the plans for its regions of control flow.
    """

    def __init__(
        self, jaxpr: ClosedJaxpr, smooth: Mask, out_levels: Sequence[Discard], exposed: bool = False
    ) -> None:
        self.jaxpr = jaxpr = jaxprs.prune(jaxprs.inline(jaxpr, _opened))
        self.smooth, self.out_levels = smooth_variables(jaxpr, smooth), out_levels
        self.uses: dict[Var, list[tuple[JaxprEqn, int]]] = defaultdict(list)
        self.inner: dict[JaxprEqn, Region] = {}
        self._constants = dict(zip(jaxpr.constvars, jaxpr.consts))
        self._exposed = self.smooth if exposed else hazards.exposed(jaxpr)
        self._levels: dict[Var, Discard] = {}
        for atom, level in zip(jaxpr.outvars, out_levels):
            self._lower(atom, level)
        for eqn in reversed(jaxpr.eqns):
            if self.outputs(eqn):
                for i, level in enumerate(self._levels_of_operands(eqn)):
                    if self._lower(eqn.invars[i], level):
                        self.uses[eqn.invars[i]].append((eqn, i))

    def _lower(self, atom: Any, level: Discard) -> bool:
        """Take note of a use. Returns whether a derivative passes through it."""
        passes = level < Discard.ALL and not isinstance(atom, Literal) and atom in self.smooth
        if passes:
            self._levels[atom] = min(level, self.level_of(atom))
        return passes

    def level_of(self, var: Var) -> Discard:
        return self._levels.get(var, Discard.ALL)

    def level(self, eqn: JaxprEqn) -> Discard:
        return min(map(self.level_of, eqn.outvars), default=Discard.ALL)

    def outputs(self, eqn: JaxprEqn) -> list[Var]:
        """Those whose derivatives reach the result."""
        return [var for var in eqn.outvars if var in self._levels]

    def _levels_of_operands(self, eqn: JaxprEqn) -> list[Discard]:
        if not regions.is_region(eqn):
            return [self._level_of_use(eqn, i) for i in range(len(eqn.invars))]
        plan = _plan_scan if eqn.primitive.name == "scan" else _plan_branches
        exposed = any(among(eqn.outvars, self._exposed))
        outs = _crossing(map(self.level_of, eqn.outvars), exposed)
        bodies, levels = plan(eqn, among(eqn.invars, self.smooth), outs, exposed)
        self.inner[eqn] = Region(bodies, _crossing(levels, exposed))
        return self.inner[eqn].levels

    def in_levels(self) -> list[Discard]:
        return list(map(self.level_of, self.jaxpr.invars))

    def _level_of_use(self, eqn: JaxprEqn, i: int) -> Discard:
        name, inherited = eqn.primitive.name, self.level(eqn)
        if reaches_outside(eqn):
            return Discard.NONE
        if name == "select_n" or name in _DROPPING or (name == "scatter" and i == 0):
            return Discard.ANYTHING
        if (
            name in (*EXTREMES, "clamp")
            or is_relu(eqn)
            or (name == "mul" and self.may_be_zero(eqn.invars[1 - i]))
        ):
            return max(inherited, Discard.NUMBERS)
        if inherited == Discard.NONE or (name == "dot_general" and inherited < Discard.ANYTHING):
            return Discard.NONE
        is_known = (
            name in (*MOVES, *WRITES, "dot_general")
            or is_elementwise(eqn)
            or mixed_axes(eqn) is not None
        )
        is_whole = all(getattr(var.aval, "size", 0) == 1 for var in eqn.outvars)
        return inherited if is_known or is_whole else Discard.NONE

    def may_be_zero(self, factor: Any) -> bool:
        """Whether a factor is a mask. One that may be differentiated is not: its zero can move."""
        if isinstance(factor, Literal):
            return not np.all(factor.val)
        if factor in self._constants:
            return not np.all(np.asarray(self._constants[factor]))
        return factor not in self.smooth


def _crossing(levels: Iterable[Discard], exposed: bool) -> list[Discard]:
    """Masks cost a loop half its time again, so they cross only where f itself can make a NaN."""
    return [Discard.NONE if is_partial(level) and not exposed else level for level in levels]


def _of_any_branch(levels: Sequence[Discard]) -> Discard:
    """A branch that discards nothing of an operand does not hide what the one that runs does."""
    unused_by_some = Discard.ANYTHING if Discard.ALL in levels else Discard.NONE
    return min(filter(is_partial, levels), default=max(min(levels), unused_by_some))


def _plan_branches(eqn: JaxprEqn, smooth: Mask, levels: list[Discard], exposed: bool) -> Region:
    index = [Discard.ALL] * (eqn.primitive.name == "cond")
    plans = [Discards(body, smooth[len(index) :], levels, exposed) for body in regions.bodies(eqn)]
    return Region(plans, index + list(map(_of_any_branch, zip(*map(Discards.in_levels, plans)))))


def _plan_scan(eqn: JaxprEqn, smooth: Mask, levels: list[Discard], exposed: bool) -> Region:
    """What a step carries is used by the next step, as well as after the last."""
    fixed, carried = compat.scan_arity(eqn)
    carry = slice(fixed, fixed + carried)
    smooth = (*smooth[:fixed], *[True] * carried, *smooth[carry.stop :])
    while True:
        plan = Discards(eqn.params["jaxpr"], smooth, levels, exposed)
        operands = plan.in_levels()
        lowered = [*_crossing(map(min, operands[carry], levels), exposed), *levels[carried:]]
        if lowered == levels:  # a carry that no step reads still needs its masks passed along
            operands[carry] = [a if a < Discard.ALL else b for a, b in zip(operands[carry], levels)]
            return Region([plan], operands)
        levels = lowered
