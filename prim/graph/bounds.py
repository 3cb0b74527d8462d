"""The least and the greatest number that each variable of a jaxpr can hold, NaN aside."""

import math

from jax import lax

from prim.graph.constants import Constants
from prim.graph.dataflow import is_complex, is_copy, is_inexact
from prim.graph.equations import our_op, traits_of
from prim.graph.traits import Layout, Selects, Singular
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Var

Interval = tuple[float, float]

_ANY, _NOT_NEGATIVE = (-math.inf, math.inf), (0.0, math.inf)
_FIXED = {
    **dict.fromkeys([lax.sin_p, lax.cos_p, lax.tanh_p, lax.erf_p, lax.sign_p], (-1.0, 1.0)),
    lax.logistic_p: (0.0, 1.0),
    lax.rsqrt_p: _NOT_NEGATIVE,
    lax.cosh_p: (1.0, math.inf),
}


class Bounds:
    """Interval arithmetic, for the few equations by which code keeps away from a singular point."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._constants = Constants(jaxpr)
        self._known: dict[Var, Interval] = {}
        self._multiples: dict[Var, tuple[Atom, Interval]] = {}  # of a value, and by how much
        for eqn in jaxpr.eqns:
            if eqn.outvars and all(_is_real(v) and v not in self._constants for v in eqn.outvars):
                self._known.update(dict.fromkeys(eqn.outvars, self._of_result(eqn)))

    def __getitem__(self, atom: Atom) -> Interval:
        if atom not in self._constants:
            return self._known.get(atom, _ANY)
        value = self._constants.narrow(atom, if_cheap=True)
        if value is None or is_complex(atom.aval) or not value.size:
            return _ANY
        return _hull(float(value.min()), float(value.max()))

    def _of_result(self, eqn: Eqn) -> Interval:
        primitive, row = eqn.primitive, traits_of(eqn)
        if primitive is lax.dot_general_p:
            return _NOT_NEGATIVE if is_square(eqn) else _ANY
        xs = [self[atom] if is_inexact(atom.aval) else _ANY for atom in eqn.invars]
        if row.layout is Layout.MOVES:
            fill = [float(eqn.params.get("fill_value") or 0)] * (primitive is lax.gather_p)
            return _hull(*(end for x in xs[row.data] for end in x), *fill)
        if is_square(eqn):
            return _NOT_NEGATIVE
        if is_copy(eqn) or primitive is lax.stop_gradient_p:
            return xs[0]
        if our_op(eqn) == "_with_value":
            return xs[1]
        if row.selects is Selects.POSITIVE:
            return _NOT_NEGATIVE
        if row.singular is Singular.ORIGIN and row.op in ("norm", "hypot"):
            return _NOT_NEGATIVE
        match lax.sqrt_p if our_op(eqn) == "sqrt" else primitive:
            case lax.abs_p:
                return max(xs[0][0], -xs[0][1], 0), max(map(abs, xs[0]))
            case lax.neg_p:
                self._multiples[eqn.outvars[0]] = eqn.invars[0], (-1.0, -1.0)
                return -xs[0][1], -xs[0][0]
            case lax.add_p:
                return _hull(xs[0][0] + xs[1][0], xs[0][1] + xs[1][1])
            case lax.sub_p:
                return _hull(xs[0][0] - xs[1][1], xs[0][1] - xs[1][0])
            case lax.mul_p:
                return self._of_a_product(eqn)
            case lax.div_p if xs[1][0] >= 0:
                low, high = (1 / x if x else math.inf for x in xs[1][::-1])
                return _product(xs[0], (low, high))
            case lax.max_p | lax.min_p:
                low, high = map(max if primitive is lax.max_p else min, *xs)
                return low, high
            case lax.clamp_p:
                return min(xs[0][0], xs[2][0]), xs[2][1]
            case lax.select_n_p:
                return _hull(*(end for x in xs[1:] for end in x))
            case lax.sqrt_p:
                return math.sqrt(max(xs[0][0], 0)), math.sqrt(max(xs[0][1], 0))
            case lax.exp_p:
                return 0.0, math.exp(xs[0][1]) if xs[0][1] < 700 else math.inf
            case lax.reduce_sum_p | lax.scatter_add_p if min(x[0] for x in xs[row.data]) >= 0:
                return _NOT_NEGATIVE
        return _FIXED.get(primitive, _ANY)

    def _of_a_product(self, eqn: Eqn) -> Interval:
        """Python reads `-0.5 * x * x` as a multiple of x, times x."""
        for a, b in (eqn.invars, eqn.invars[::-1]):
            if isinstance(a, Literal):
                self._multiples[eqn.outvars[0]] = b, self[a]
            elif a in self._multiples and self._multiples[a][0] is b:
                return _product(self._multiples[a][1], _NOT_NEGATIVE)
        return _product(*map(self.__getitem__, eqn.invars))


def is_square(eqn: Eqn) -> bool:
    """Whether it is an even power of its first operand, or a sum of its squares."""
    primitive, xs = eqn.primitive, eqn.invars
    if primitive is lax.integer_pow_p:
        return eqn.params["y"] > 0 and eqn.params["y"] % 2 == 0
    if primitive is lax.pow_p:
        return isinstance(xs[1], Literal) and not xs[1].aval.ndim and xs[1].val in (2, 4)
    if primitive is lax.dot_general_p and xs[0] is xs[1]:
        (left, right), (first, second) = eqn.params["dimension_numbers"]
        is_whole = len(left) + len(first) == xs[0].aval.ndim
        return is_whole and (*left, *first) == (*right, *second)
    return primitive is lax.square_p or (primitive is lax.mul_p and xs[0] is xs[1])


def _is_real(var: Var) -> bool:
    return is_inexact(var.aval) and not is_complex(var.aval)


def _hull(*ends: float) -> Interval:
    return _ANY if any(map(math.isnan, ends)) else (min(ends), max(ends))


def _product(a: Interval, b: Interval) -> Interval:
    return _hull(*(x * y if x and y else 0.0 for x in a for y in b))
