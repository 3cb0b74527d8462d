"""Which values may have entries that stay as they are all round the point, and where that matters.

Such an entry has a slope of 0, which an infinite slope after it would turn into NaN. It comes from
a constant, the flat side of a selection, a value less itself, or a constant 0 or infinity that
absorbs what it meets. This plan is made from the jaxpr's structure.
`constant_masks.py` runs it.
"""

import operator
from collections.abc import Iterable, Sequence
from enum import Flag, auto
from functools import reduce

import numpy as np
from jax import lax

from prim.graph import compat, walker
from prim.graph.axes import factors_of
from prim.graph.bodies import bodies_of, form_of, is_plain, once_for_each_body
from prim.graph.bounds import Bounds
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.cse import cse
from prim.graph.dataflow import active_variables, among, is_copy, is_inexact, variables
from prim.graph.environment import Environment
from prim.graph.equations import (
    has_constant_slopes,
    is_regular,
    name_of,
    our_op,
    reaches_outside,
    traits_of,
)
from prim.graph.sameness import Sameness
from prim.graph.traits import Calculus, Form, Layout, Selects, Singular
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Mask, Value, Var
from prim.rewriting.masking.control_flow import can_run_twice
from prim.rewriting.straight_through import is_choice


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
_PRODUCTS = (lax.mul_p, lax.square_p, lax.integer_pow_p, lax.abs_p, lax.dot_general_p)
_AT_POLES = (Singular.POLE, Singular.LOGARITHM, Singular.POWER)
_AT_ZERO = (Singular.POLE, Singular.ROOT, Singular.POWER, Singular.ORIGIN)


def _union(several: Iterable[Held]) -> Held:
    return reduce(operator.or_, several, Held.NONE)


def _in_constant(value: Value) -> Held:
    if value is None:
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


def _keeps_zeros(eqn: Eqn) -> bool:
    """Whether its result is 0 only where a factor is, as with a product, a power or a norm."""
    return eqn.primitive in _PRODUCTS or traits_of(eqn).singular in _AT_ZERO


@once_for_each_body
def _has_only_selections(eqn: Eqn) -> bool:
    steps = [e for e in walker.equations(bodies_of(eqn)[0], walker.ALL) if form_of(e) is None]
    return all(map(has_constant_slopes, steps))


def only_selects(eqn: Eqn) -> bool:
    """An op of ours, or a function of JAX's, that only selects and moves shows in its body how."""
    name = our_op(eqn) or ("relu6" if name_of(eqn) == "relu6" and is_regular(eqn) else "_")
    return not name.startswith("_") and _has_only_selections(eqn)


class Constancy:
    """The plan for a jaxpr, given which inputs may be differentiated and what they hold.

    Attributes:
        inner: the plans for the bodies of its control flow, and of the ops that only select.
        hazards: the equations whose slopes may not be finite at a constant entry.
        unbounded: the inputs that are looked at for infinities, as the bounds of a distribution.
        wanted: the variables whose constant entries are needed, once `want` has been called.
    """

    def __init__(self, jaxpr: Jaxpr, active: Mask, given: Sequence[Held] | None = None) -> None:
        self.jaxpr = jaxpr = cse(walker.inline(jaxpr, lambda e: is_plain(e) and not call_of(e)))
        self.active, self._bounds = active_variables(jaxpr, active), Bounds(jaxpr)
        self._around = Environment(jaxpr, [None] * len(jaxpr.invars))
        self.constants = Constants(jaxpr)
        self.inner: dict[Eqn, list[Constancy]] = {}
        self.same: dict[Eqn, Sameness] = {}
        self.hazards: set[Eqn] = set()
        self.wanted: set[Var] = set()
        self.unbounded = set(self._bounds_of_distributions() if given is None else ())
        if given is None:
            given = [Held.INFINITE if var in self.unbounded else Held.NONE for var in jaxpr.invars]
        self._held = dict(zip(jaxpr.invars, given))
        self._frozen: set[Var] = set()
        for eqn in jaxpr.eqns:
            if not all(var in self.constants for var in eqn.outvars):
                self._held.update(zip(eqn.outvars, self._of_results(eqn)))

    def held(self, atom: Atom) -> Held:
        if isinstance(atom, Literal):
            return _in_constant(atom.val)
        if atom not in self._held:
            self._held[atom] = _in_constant(self.constants.narrow(atom, if_cheap=True))
        return self._held[atom] or (Held.NONE if atom in self.active else Held.FINITE)

    def want(self, outputs: Mask) -> bool:
        """Take note of the outputs that are asked about. Returns whether it has hazards."""
        is_asked = lambda var: var not in self.constants and self.held(var)
        ask = lambda atoms: self.wanted.update(v for v in variables(atoms) if is_asked(v))
        ask(atom for atom, chosen in zip(self.jaxpr.outvars, outputs) if chosen)
        for eqn in reversed(self.jaxpr.eqns):
            chosen = among(eqn.outvars, self.wanted)
            if form_of(eqn) is Form.SCAN and eqn in self.inner:  # a step hands its carry on
                carried = compat.scan_arity(eqn)[1]
                if self.inner[eqn][0].want(chosen) or any(chosen):
                    chosen = (*[True] * carried, *chosen[carried:])
            inside = [plan.want(chosen) for plan in self.inner.get(eqn, ())]
            if any(inside) and can_run_twice(eqn):
                self.hazards.add(eqn)
            if eqn in self.hazards:
                ask(eqn.outvars if eqn not in self.inner else ())
            if eqn in self.hazards or any(chosen):
                ask(eqn.invars)
        return bool(self.hazards)

    def _of_results(self, eqn: Eqn) -> list[Held]:
        xs, count, row = list(map(self.held, eqn.invars)), len(eqn.outvars), traits_of(eqn)
        if self.active.isdisjoint(eqn.outvars):
            return [self._of_a_constant(eqn, xs)] * count
        if can_run_twice(eqn) or only_selects(eqn):
            return self._of_bodies(eqn, xs)
        is_split = any(compat.is_split(a.aval) or compat.varying_axes(a.aval) for a in eqn.invars)
        if is_split and row.layout is not Layout.ENTRYWISE:
            return [Held.NONE] * count
        held = self._of_a_result(eqn, xs)
        is_difference = eqn.primitive is lax.sub_p or our_op(eqn) == "subtract"
        if is_difference and (same := Sameness(eqn, self._around, self.active, self.constants)):
            self.same[eqn], held = same, held | Held.ZERO
        if held and reaches_outside(eqn):
            return [Held.NONE] * count
        if row.singular is Singular.MATRIX and Held.ZERO not in xs:  # other constants are regular
            return [Held.NONE] * count
        if held and self._is_hazard(eqn, xs):
            self.hazards.add(eqn)
        low, high = self._bounds[eqn.outvars[0]]
        if Held.ZERO in held and not low <= 0 <= high:
            held = held & ~Held.ZERO | Held.OTHER
        return [held] * count

    def _of_a_constant(self, eqn: Eqn, xs: list[Held]) -> Held:
        """Only an infinity that is written out counts. A value that is merely frozen is no mask."""
        is_frozen = any(among(eqn.invars, self._frozen))
        if is_frozen or (
            eqn.primitive is lax.stop_gradient_p and any(among(eqn.invars, self.active))
        ):
            self._frozen.update(var for var in eqn.outvars if is_inexact(var.aval))
            if not self._frozen.isdisjoint(eqn.outvars):
                return Held.OTHER
        if is_copy(eqn) or (form_of(eqn) is None and (picks(eqn) or eqn.primitive in _AFFINE)):
            return self._of_a_result(eqn, xs) & (_union(xs) | Held.FINITE | _negated(_union(xs)))
        return Held.OTHER if xs == [Held.OTHER] and _keeps_zeros(eqn) else Held.FINITE

    def _of_a_result(self, eqn: Eqn, xs: list[Held]) -> Held:
        row, primitive = traits_of(eqn), eqn.primitive
        if is_choice(eqn):  # its cases are two ways to the same value
            return xs[2] or xs[1] if all(among(eqn.invars[1:], self.active)) else xs[2]
        if our_op(eqn) == "_with_value":
            return xs[0]
        if row.selects is Selects.POSITIVE:
            return xs[0] | Held.ZERO
        if primitive is lax.select_n_p:
            return _union(
                x & ~Held.ZERO if self._guards(eqn, i) else x for i, x in enumerate(xs[1:])
            )
        if picks(eqn) or is_copy(eqn):
            return _union(xs[row.data])
        if row.calculus is Calculus.BILINEAR and row.layout is not Layout.ENTRYWISE:
            # Nothing finite comes of an infinity in a matrix product.
            xs = [x & Held.FINITE for x in xs]
        if primitive is lax.dot_general_p and not all(xs):  # then only a whole row of zeros counts
            i = int(not xs[0])
            known = self.constants.narrow(eqn.invars[i], if_cheap=True)
            if np.ndim(known) and np.any(known, factors_of(eqn)[i].contracted).all():
                return Held.NONE
        if primitive in (lax.sub_p, lax.neg_p):
            xs = [*xs[:-1], _negated(xs[-1])]
        if not all(xs) and not _union(xs) & absorbs(eqn):
            return Held.NONE
        if primitive in (lax.add_p, lax.sub_p):
            finite = [x & Held.FINITE for x in xs]
            sums = _union(finite) if Held.ZERO in finite else Held.FINITE
            sums = Held.OTHER if set(finite) == {Held.ZERO, Held.OTHER} else sums
            return _union(xs) & Held.INFINITE | (sums if all(finite) else Held.NONE)
        if primitive in (lax.neg_p, lax.reduce_sum_p):
            return xs[0]
        if primitive in (lax.reduce_max_p, lax.reduce_min_p):
            return xs[0] & Held.FINITE
        if row.is_exponential:
            low, number = xs[0] & Held.LOW, xs[0] & Held.FINITE
            return (low and Held.ZERO) | (number and Held.OTHER) | xs[0] & Held.HIGH
        if primitive in (lax.mul_p, lax.div_p) and 0 < self._bounds[eqn.invars[1]][0] < np.inf:
            return xs[0]
        at_a_pole = row.singular in _AT_POLES and self._meets_its_singularity(eqn, xs)
        is_infinite = at_a_pole or _union(xs) & Held.INFINITE
        if not _keeps_zeros(eqn):
            return Held.FINITE | (Held.INFINITE if is_infinite else Held.NONE)
        zero = _union(xs[: 1 if primitive is lax.div_p else None]) & Held.ZERO
        other = Held.OTHER if all(Held.OTHER in x for x in xs) else Held.NONE
        return zero | other | (Held.INFINITE | Held.ZERO if is_infinite else Held.NONE)

    def _guards(self, eqn: Eqn, case: int) -> bool:
        """Whether a select takes this case only where it is not 0, as in `where(x == 0, 1, x)`."""
        test = self._around.producer(self._around.source(eqn.invars[0]), *COMPARISONS)
        if test is None or self._around.number(test.invars[1]) != 0:
            return False
        is_tested = self._around.source(test.invars[0]) is self._around.source(eqn.invars[1 + case])
        return is_tested and case != (test.primitive in (lax.eq_p, lax.le_p, lax.ge_p))

    def _is_hazard(self, eqn: Eqn, xs: list[Held]) -> bool:
        if traits_of(eqn).is_exponential or traits_of(eqn).singular is Singular.NO_LOGITS:
            return Held.HIGH in _union(xs)
        if eqn.primitive in (lax.mul_p, lax.div_p):
            active = among(eqn.invars, self.active)
            is_infinite = any(x & Held.INFINITE and other for x, other in zip(xs, active[::-1]))
            return is_infinite or self._meets_its_singularity(eqn, xs)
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
        x = eqn.invars[i]
        is_known = x in self.constants or x in self.active
        return Held.ZERO in xs[i] and self._bounds[x][0] <= 0 and (is_known or not i)

    def _of_bodies(self, eqn: Eqn, xs: list[Held]) -> list[Held]:
        first = form_of(eqn) is Form.COND
        active, xs = among(eqn.invars, self.active)[first:], xs[first:]
        fixed, carried = compat.scan_arity(eqn) if form_of(eqn) is Form.SCAN else (0, 0)
        carry = slice(fixed, fixed + carried)
        active = (*active[:fixed], *[True] * carried, *active[carry.stop :])
        while True:
            self.inner[eqn] = plans = [Constancy(body, active, xs) for body in bodies_of(eqn)]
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
            if not any(among([atom], self.active)) or key in seen:
                continue
            seen.add(key)
            if (eqn := self._around.producer(atom)) is None:
                yield from [atom] * is_scaled
            elif eqn.primitive is lax.div_p:
                pending.append((eqn.invars[0], is_scaled or among(eqn.invars, self.active)[1]))
            elif eqn.primitive in _AFFINE or is_copy(eqn):
                pending += [(x, is_scaled) for x in eqn.invars]
