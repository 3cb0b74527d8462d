"""Which values may have entries that stay as they are all round the point, and where that matters.

Such an entry has a slope of 0, which an infinite slope after it would turn into NaN. It comes from
a constant, the flat side of a selection, a value less itself, or a constant 0 or infinity that
absorbs what it meets. This plan is made from the jaxpr's structure. `plateaus.py` runs it.
"""

import operator
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from functools import reduce

import jax
import numpy as np
from jax import lax

from prim.graph import compat, walker
from prim.graph.bodies import bodies_of, form_of, is_plain, once_for_each_body
from prim.graph.bounds import Bounds
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.dataflow import among, is_copy, smooth_variables, variables
from prim.graph.equations import (
    has_constant_slopes,
    is_regular,
    name_of,
    our_op,
    reaches_outside,
    traits_of,
)
from prim.graph.merging import merged
from prim.graph.sameness import Sameness
from prim.graph.surroundings import Surroundings
from prim.graph.traits import Form, Layout, Selects, Singular
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Mask, Value, Var
from prim.rewriting.regions import is_region
from prim.rewriting.stand_in import is_choice


class Held(Flag):
    """What the constant entries of a value may hold."""

    NONE = 0
    ZERO = auto()
    OTHER = auto()
    HIGH = auto()  # +inf
    LOW = auto()
    FINITE = ZERO | OTHER
    INFINITE = HIGH | LOW


COMPARISONS = (lax.eq_p, lax.ne_p, lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p)

_AFFINE = (lax.add_p, lax.sub_p, lax.mul_p, lax.div_p, lax.neg_p, lax.abs_p)
_DISTRIBUTIONS = ("erf", "erfc", "ndtr", "log_ndtr", "sigmoid", "atan")
_AT_ZERO = (Singular.POLE, Singular.ROOT, Singular.POWER, Singular.ORIGIN)


def _union(several: Iterable[Held]) -> Held:
    return reduce(operator.or_, several, Held.NONE)


def _in_constant(value: Value) -> Held:
    if isinstance(value, jax.core.Tracer) or not isinstance(jax.typeof(value).dtype, np.dtype):
        return Held.FINITE
    x = np.asarray(value)
    found = x == 0, np.isfinite(x) & (x != 0), x == np.inf, x == -np.inf
    return _union(held for held, entries in zip(Held, found) if entries.any()) or Held.OTHER


def _negated(held: Held) -> Held:
    return held ^ Held.INFINITE if held & Held.INFINITE in (Held.HIGH, Held.LOW) else held


def absorbs(eqn: Eqn) -> Held:
    """The constants that make its result constant, whatever its other operand does."""
    if eqn.primitive in (lax.add_p, lax.sub_p) or our_op(eqn) in ("add", "subtract"):
        return Held.INFINITE
    if traits_of(eqn).layout is Layout.ENTRYWISE:
        is_product = traits_of(eqn).singular in (Singular.POLE, Singular.POWER)
        if is_product or eqn.primitive is lax.mul_p or our_op(eqn) == "multiply":
            return Held.ZERO | Held.INFINITE
    return Held.ZERO if eqn.primitive is lax.dot_general_p else Held.NONE


def picks(eqn: Eqn) -> bool:
    """Whether an entry of its result can come from one operand alone."""
    row = traits_of(eqn)
    selects = row.layout is Layout.ENTRYWISE and row.selects is not None
    return selects or row.layout in (Layout.MOVES, Layout.WRITES)


@once_for_each_body
def _only_selects(eqn: Eqn) -> bool:
    steps = [e for e in walker.equations(bodies_of(eqn)[0], walker.ALL) if form_of(e) is None]
    return all(map(has_constant_slopes, steps))


def _is_read_inside(eqn: Eqn) -> bool:
    """An op of ours, or a function of JAX's, that only selects and moves shows in its body how."""
    name = our_op(eqn) or ("relu6" if name_of(eqn) == "relu6" and is_regular(eqn) else "_")
    return not name.startswith("_") and _only_selects(eqn)


class Constancy:
    """The plan for a jaxpr, given which inputs may be differentiated and what they hold.

    Attributes:
        inner: the plans for the bodies of its control flow, and of the ops that only select.
        hazards: the equations whose slopes may not be finite at a constant entry.
        unbounded: the inputs that are looked at for infinities, as the bounds of a distribution.
        wanted: the variables whose constant entries are needed, once `want` has been called.
    """

    def __init__(self, jaxpr: Jaxpr, smooth: Mask, given: Sequence[Held] | None = None) -> None:
        self.jaxpr = jaxpr = merged(walker.opened(jaxpr, lambda e: is_plain(e) and not call_of(e)))
        self.smooth, self._bounds = smooth_variables(jaxpr, smooth), Bounds(jaxpr)
        self._around = Surroundings(jaxpr, [None] * len(jaxpr.invars))
        self._constants = Constants(jaxpr)
        self.inner: dict[Eqn, list[Constancy]] = {}
        self.same: dict[Eqn, Sameness] = {}
        self.hazards: set[Eqn] = set()
        self.wanted: set[Var] = set()
        self.unbounded = set(self._bounds_of_distributions() if given is None else ())
        if given is None:
            given = [Held.INFINITE if var in self.unbounded else Held.NONE for var in jaxpr.invars]
        self._held = dict(zip(jaxpr.invars, given))
        self._raw = dict(zip(jaxpr.constvars, jaxpr.consts))
        for eqn in jaxpr.eqns:
            self._held.update(zip(eqn.outvars, self._of_results(eqn)))

    def held(self, atom: Atom) -> Held:
        if isinstance(atom, Literal):
            return _in_constant(atom.val)
        if atom not in self._held:
            self._held[atom] = _in_constant(self._raw[atom])
        return self._held[atom] or (Held.NONE if atom in self.smooth else Held.FINITE)

    def want(self, outputs: Mask) -> bool:
        """Take note of the outputs that are asked about. Returns whether it has hazards."""
        ask = lambda atoms: self.wanted.update(v for v in variables(atoms) if self.held(v))
        ask(atom for atom, chosen in zip(self.jaxpr.outvars, outputs) if chosen)
        for eqn in reversed(self.jaxpr.eqns):
            chosen = among(eqn.outvars, self.wanted)
            if form_of(eqn) is Form.SCAN and eqn in self.inner:  # a step hands its carry on
                carried = compat.scan_arity(eqn)[1]
                if self.inner[eqn][0].want(chosen) or any(chosen):
                    chosen = (*[True] * carried, *chosen[carried:])
            inside = [plan.want(chosen) for plan in self.inner.get(eqn, ())]
            if any(inside) and is_region(eqn):
                self.hazards.add(eqn)
            if eqn in self.hazards:
                ask(eqn.outvars if eqn not in self.inner else ())
            if eqn in self.hazards or any(chosen):
                ask(eqn.invars)
        return bool(self.hazards)

    def _of_results(self, eqn: Eqn) -> list[Held]:
        xs, count = list(map(self.held, eqn.invars)), len(eqn.outvars)
        if self.smooth.isdisjoint(eqn.outvars):  # only an infinity that is written out counts
            keeps = picks(eqn) or is_copy(eqn) or eqn.primitive in _AFFINE
            return [
                self._of_a_result(eqn, xs) if keeps and form_of(eqn) is None else Held.NONE
            ] * count
        if is_region(eqn) or _is_read_inside(eqn):
            return self._of_bodies(eqn, xs)
        is_split = any(compat.is_split(a.aval) or compat.varying_axes(a.aval) for a in eqn.invars)
        if is_split and traits_of(eqn).layout is not Layout.ENTRYWISE:
            return [Held.NONE] * count
        held = self._of_a_result(eqn, xs)
        is_difference = eqn.primitive is lax.sub_p or our_op(eqn) == "subtract"
        if is_difference and (same := Sameness(eqn, self._around, self.smooth, self._constants)):
            self.same[eqn], held = same, held | Held.ZERO
        if held and reaches_outside(eqn):
            held = Held.NONE
        if held and self._is_hazard(eqn, xs, held):
            self.hazards.add(eqn)
        return [held] * count

    def _of_a_result(self, eqn: Eqn, xs: list[Held]) -> Held:
        row, primitive = traits_of(eqn), eqn.primitive
        if is_choice(eqn):  # its cases are two ways to the same value
            return xs[2] or xs[1] if all(among(eqn.invars[1:], self.smooth)) else xs[2]
        if our_op(eqn) == "_with_value":
            return xs[0]
        if row.selects is Selects.POSITIVE:
            return xs[0] | Held.ZERO
        if picks(eqn) or is_copy(eqn):
            return _union(xs[row.data])
        if primitive is lax.sub_p:
            xs = [xs[0], _negated(xs[1])]
        absorbed = _union(xs) & absorbs(eqn)
        if not all(xs) and not absorbed:
            return Held.NONE
        infinite = _union(xs) & Held.INFINITE
        if primitive in (lax.add_p, lax.sub_p):
            return infinite | (Held.FINITE if all(x & Held.FINITE for x in xs) else Held.NONE)
        if primitive is lax.neg_p:
            return _negated(xs[0])
        if primitive is lax.reduce_sum_p:
            return xs[0]
        if primitive in (lax.reduce_max_p, lax.reduce_min_p):
            return xs[0] & Held.FINITE
        if primitive is lax.exp_p:
            low, finite = xs[0] & Held.LOW, xs[0] & Held.FINITE
            return (low and Held.ZERO) | (finite and Held.OTHER) | xs[0] & Held.HIGH
        if primitive in (lax.mul_p, lax.div_p) and 0 < self._bounds[eqn.invars[1]][0] < np.inf:
            return xs[0]
        is_pole = row.singular in (Singular.POLE, Singular.LOGARITHM, Singular.POWER)
        is_infinite = infinite or (is_pole and self._meets_its_singularity(eqn, xs))
        finite = Held.FINITE if all(xs) and xs != [Held.ZERO] * 2 else Held.ZERO
        return finite | (Held.INFINITE if is_infinite else Held.NONE)

    def _is_hazard(self, eqn: Eqn, xs: list[Held], held: Held) -> bool:
        if eqn.primitive is lax.exp_p:
            return Held.HIGH in held
        if eqn.primitive in (lax.mul_p, lax.div_p) and _union(xs) & Held.INFINITE:
            moving = among(eqn.invars, self.smooth)
            return any(x & Held.INFINITE and other for x, other in zip(xs, moving[::-1]))
        if has_constant_slopes(eqn):
            return False
        return bool(_union(xs) & Held.INFINITE) or self._meets_its_singularity(eqn, xs)

    def _meets_its_singularity(self, eqn: Eqn, xs: list[Held]) -> bool:
        singular = traits_of(eqn).singular
        if singular in (Singular.NOWHERE, Singular.OVERFLOW, Singular.NO_LOGITS):
            return False
        if singular not in _AT_ZERO and eqn.primitive is not lax.log_p:
            return True
        i = len(xs) - 1 if singular is Singular.POLE else 0
        if i and xs == [Held.ZERO] * 2:  # 0 / 0 has no value, as in a softmax of no logits
            return False
        is_moving = eqn.invars[i] in self.smooth if variables([eqn.invars[i]]) else False
        may_be_zero = Held.ZERO in xs[i] and self._bounds[eqn.invars[i]][0] <= 0
        return may_be_zero and (is_moving or eqn.invars[i] in self._constants)

    def _of_bodies(self, eqn: Eqn, xs: list[Held]) -> list[Held]:
        first = form_of(eqn) is Form.COND
        smooth, xs = among(eqn.invars, self.smooth)[first:], xs[first:]
        fixed, carried = compat.scan_arity(eqn) if form_of(eqn) is Form.SCAN else (0, 0)
        carry = slice(fixed, fixed + carried)
        smooth = (*smooth[:fixed], *[True] * carried, *smooth[carry.stop :])
        while True:
            self.inner[eqn] = plans = [Constancy(body, smooth, xs) for body in bodies_of(eqn)]
            outs = list(map(_union, zip(*(map(p.held, p.jaxpr.outvars) for p in plans))))
            grown = list(map(operator.or_, xs[carry], outs))
            if grown == xs[carry]:
                return outs
            xs[carry] = grown

    def _bounds_of_distributions(self) -> Iterable[Var]:
        """The inputs x in `cdf((x - mean) / scale)`."""
        ends = (eqn for eqn in self.jaxpr.eqns if name_of(eqn) in _DISTRIBUTIONS)
        pending, seen = [(eqn.invars[0], False) for eqn in ends], set()
        while pending:
            atom, is_scaled = key = pending.pop()
            if not any(among([atom], self.smooth)) or key in seen:
                continue
            seen.add(key)
            if (eqn := self._around.maker(atom)) is None:
                yield from [atom] * is_scaled
            elif eqn.primitive is lax.div_p:
                pending.append((eqn.invars[0], is_scaled or among(eqn.invars, self.smooth)[1]))
            elif eqn.primitive in _AFFINE or is_copy(eqn):
                pending += [(x, is_scaled) for x in eqn.invars]
