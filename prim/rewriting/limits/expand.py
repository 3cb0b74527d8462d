"""Expand the elementwise functions of one value as series round one point of that value.

Every other array that they take is a symbol. That is always sound: it keeps its own derivatives.
"""

import math
import operator
from collections.abc import Callable, Container, Hashable, Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from prim.core.op import registry
from prim.core.series import Line, Series, Tangents
from prim.graph import jaxprs, library, walker
from prim.graph.bodies import bodies_of, form_of
from prim.graph.constants import Constants
from prim.graph.dataflow import is_complex, is_copy, is_inexact, shape_of, variables
from prim.graph.environment import Environment
from prim.graph.equations import our_op, traits_of
from prim.graph.traits import Calculus, Form, Layout, Selects
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Shape, Value, Values, Var
from prim.graph.values import compact
from prim.rewriting.limits import radius
from prim.rewriting.limits.radius import Limit
from prim.rewriting.limits.series import Laurent, NoSeries, sign_of

_ARITHMETIC: dict[Primitive, Callable[..., Laurent]] = {
    lax.add_p: operator.add,
    lax.sub_p: operator.sub,
    lax.mul_p: operator.mul,
    lax.neg_p: operator.neg,
    lax.div_p: lambda x, y: x * y**-1,
    lax.square_p: lambda x: x * x,
    lax.sqrt_p: lambda x: x**0.5,
    lax.rsqrt_p: lambda x: x**-0.5,
    lax.pow_p: lambda x, y: x ** y.number(),
    lax.log_p: Laurent.log,
}
_LOGIC: dict[Primitive, Callable[..., Laurent]] = {
    lax.not_p: lambda x: x.term(1.0) - x,
    lax.and_p: operator.mul,
    lax.or_p: lambda x, y: x + y - x * y,
}
_ORDERINGS = {lax.lt_p: (-1,), lax.le_p: (-1, 0), lax.gt_p: (1,), lax.ge_p: (0, 1)}
_FURTHEST = 8  # equations back, in which a parameter shows as a multiple or a power of another


class Move(NamedTuple):
    """An equation that moves entries. Arrays go through it with their axes of size 1 kept."""

    primitive: Primitive
    params: tuple[tuple[str, object], ...]
    shape: Shape  # of the operand. For a broadcast, the result's with 1 on the new axes, else -1.

    def __call__(self, x: Value) -> Value:
        if self.primitive is lax.broadcast_in_dim_p:
            return jnp.expand_dims(x, [axis for axis, n in enumerate(self.shape) if n == 1])
        y = self.primitive.bind(jnp.broadcast_to(x, self.shape), **dict(self.params))
        return y[0] if self.primitive.multiple_results else y  # a split into one piece


View = tuple[Move, ...]


def _view(eqn: Eqn) -> View:
    shape, out = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if traits_of(eqn).layout is not Layout.MOVES:
        return ()
    if eqn.primitive is not lax.broadcast_in_dim_p:
        return (Move(eqn.primitive, tuple(eqn.params.items()), shape),)
    axes = tuple(-1 if a in eqn.params["broadcast_dimensions"] else 1 for a in range(len(out)))
    return (Move(eqn.primitive, (), axes),) * (len(shape) < len(out))


def viewed(x: Value, view: View) -> Value:
    return reduce(lambda x, move: move(x), view, x) if jnp.ndim(x) else x


class Leaf(NamedTuple):
    """The symbol for an array."""

    var: Var
    view: View = ()


def _moved(series: Laurent, view: View) -> Laurent:
    move = lambda leaf: Leaf(leaf.var, leaf.view + view) if shape_of(leaf.var) else leaf
    return series.renamed(move) if view else series


class Point(NamedTuple):
    """Where `var` is `centre + h ** power`. For a root, h is its value and is never negative."""

    var: Var
    centre: Atom | float = 0.0
    power: int = 1
    is_root: bool = False
    is_bounded: bool = True  # false if `var` may be negative, where its root has no value

    @property
    def shape(self) -> Shape:
        centre = () if isinstance(self.centre, float) else shape_of(self.centre)
        return jnp.broadcast_shapes(shape_of(self.var), centre)


class LocalSeries(NamedTuple):
    """A variable round the point.

    Attributes:
        sides: its series on the right of the point, and then on the left if there is one.
        at: its value at the point itself, if it has one.
        view: how h has been moved on the way.
        limits: how far from the point they hold.
    """

    sides: tuple[Laurent, ...]
    at: Laurent | None
    view: View = ()
    limits: tuple[Limit, ...] = ()


class Formulas:
    """What all the expansions in one jaxpr share. Symbols are not traced back past `opaque`."""

    def __init__(self, jaxpr: Jaxpr, opaque: Container[Var] = ()) -> None:
        self.jaxpr, self._opaque = jaxpr, opaque
        self.around = Environment(jaxpr, [None] * len(jaxpr.invars))
        self._constants, self._tables = Constants(jaxpr), list[Var]()
        self._places: dict[Var, list[int]] = {}
        for place, eqn in enumerate(jaxpr.eqns):
            for atom in eqn.invars:
                if not isinstance(atom, Literal):
                    self._places.setdefault(atom, []).append(place)

    def number(self, atom: Atom) -> float | None:
        """Its value, if that is one real number and is known."""
        atom = self.around.before(atom, lax.broadcast_in_dim_p)
        if atom not in self._constants or atom.aval.size != 1 or is_complex(atom.aval):
            return None
        return float(np.ravel(self._constants.value(atom))[0])  # type: ignore[arg-type]

    def expand(self, point: Point, width: int, unit: float = 1) -> list[tuple[Eqn, LocalSeries]]:
        """The equations that are functions of the point's value, in order. h is in `unit`s."""
        tolerance = min(16 * float(jnp.finfo(point.var.aval.dtype).eps), 2**-7)
        zero, centre = Laurent(width, tolerance, {}), point.centre
        try:
            start = zero.term(centre) if isinstance(centre, float) else self._fixed(centre, zero)
            steps = [zero.term(s * unit, 1) ** point.power for s in (1, -1)[: 2 - point.is_root]]
        except NoSeries:
            return []
        known = {point.var: LocalSeries(tuple(start + step for step in steps), start)}
        pending, found = set(self._places.get(point.var, ())), []
        while pending:
            pending.remove(place := min(pending))
            eqn = self.jaxpr.eqns[place]
            try:
                local = self._of_result(eqn, known, point, zero)
            except NoSeries:
                continue
            known[eqn.outvars[0]] = local
            found.append((eqn, local))
            pending.update(self._places.get(eqn.outvars[0], ()))
        return found

    def series_of(
        self, var: Var, point: Point, width: int, unit: float
    ) -> tuple[LocalSeries, list[Eqn]]:
        """That of one variable, and the equations that lead from the point's value to it."""
        found, wanted, steps = dict(self.expand(point, width, unit)), {var}, list[Eqn]()
        for eqn in reversed(found):
            if eqn.outvars[0] in wanted:
                wanted.update(variables(eqn.invars))
                steps.append(eqn)
        if not steps:
            raise NoSeries
        return found[steps[0]], steps[::-1]

    def _of_result(
        self, eqn: Eqn, known: dict[Var, LocalSeries], point: Point, zero: Laurent
    ) -> LocalSeries:
        given = [None if isinstance(atom, Literal) else known.get(atom) for atom in eqn.invars]
        sides, _, view, _ = next(filter(None, given))
        if not _is_elementwise(eqn):
            raise NoSeries
        if not (view or _covers(eqn.invars[0] if is_copy(eqn) else eqn.outvars[0], point.shape)):
            raise NoSeries
        if is_copy(eqn) and given[0]:
            more, (_, at, _, limits) = _view(eqn), given[0]
            _step(eqn, [sides[0]], [])
            move, view = partial(_moved, view=more), view + more if point.shape else ()
            limits = tuple(limit._replace(series=move(limit.series)) for limit in limits)
            return LocalSeries((*map(move, sides),), at and move(at), view, limits)

        def operand(atom: Atom, local: LocalSeries | None) -> LocalSeries:
            if local and local.view == view:
                return local
            fixed = self._fixed(atom, zero)
            return LocalSeries((fixed,) * len(sides), fixed)

        xs = list(map(operand, eqn.invars, given))
        found = list({limit: None for x in xs for limit in x.limits})
        sides = tuple(_step(eqn, column, found) for column in zip(*(x.sides for x in xs)))
        try:
            at = _step(eqn, [x.at for x in xs], [])
        except NoSeries:
            at = None
        jumps = at is None or at.number() != sides[0].number()
        if eqn.primitive in _ORDERINGS and jumps and not point.is_bounded:
            raise NoSeries  # it may be a real kink, with the other branch below 0
        return LocalSeries(sides, at, view, tuple(found))

    def _fixed(self, atom: Atom, zero: Laurent, depth: int = _FURTHEST) -> Laurent:
        """An array that is not a function of the point's value, as a number or a monomial."""
        if (number := self.number(atom)) is not None:
            return zero.term(number)
        if isinstance(atom, Literal) or is_complex(atom.aval):
            raise NoSeries
        eqn = self.around.producer(atom)
        if eqn is None and atom in self._constants:
            return self._table(atom, zero)
        if eqn and depth and atom not in self._opaque and _is_plain_arithmetic(eqn):
            try:
                found = _step(eqn, [self._fixed(x, zero, depth - 1) for x in eqn.invars], [])
                if len(found.terms) <= 1:
                    return _moved(found, _view(eqn))
            except NoSeries:
                pass
        return zero.symbol(Leaf(atom))

    def _table(self, var: Var, zero: Laurent) -> Laurent:
        """A constant array, as a multiple of the first that it is one of."""
        own = np.asarray(self._constants.value(var), float)
        for first in self._tables:
            other = np.asarray(self._constants.value(first), float)
            if other.shape == own.shape and other.any():
                factor = own.flat[abs(other).argmax()] / other.flat[abs(other).argmax()]
                if np.allclose(own, factor * other, zero.tolerance / 8, 0):
                    return zero.term(float(factor)) * zero.symbol(Leaf(first))
        self._tables.append(var)
        return zero.symbol(Leaf(var))


def _covers(atom: Atom, shape: Shape) -> bool:
    own = shape_of(atom)
    return not shape or (len(own) == len(shape) and all(n in (1, m) for n, m in zip(shape, own)))


def _is_plain_arithmetic(eqn: Eqn) -> bool:
    if len(eqn.outvars) > 1 or not all(is_inexact(atom.aval) for atom in eqn.invars):
        return False
    is_sum = eqn.primitive in (lax.add_p, lax.sub_p)
    is_known = eqn.primitive in (*_ARITHMETIC, lax.integer_pow_p, lax.exp_p)
    return is_copy(eqn) or (is_known and not is_sum)


def _is_elementwise(eqn: Eqn) -> bool:
    if len(eqn.outvars) != 1 or eqn.effects or is_complex(eqn.outvars[0].aval):
        return False
    if form_of(eqn) is Form.COND:
        return "branches_platforms" not in eqn.params
    return is_copy(eqn) or traits_of(eqn).layout is Layout.ENTRYWISE


def _sign(x: Laurent, limits: list[Limit]) -> int:
    """Its sign near the point. That of a symbol is taken to be +, and is checked when it runs."""
    if x.number() == 0:
        return 0
    sign = 1 if sum(x.coefficient(x.lowest).terms.values()) >= 0 else -1
    if x.number() is None:
        limits.append(Limit(x if sign > 0 else -x, is_signed=True))
    return sign


def _size(x: Laurent, limits: list[Limit]) -> Laurent:
    if x.terms:  # so that it holds for either sign of a symbol
        x *= x.term(1.0, 0, sign_of(min(x.terms, key=lambda key: key[0])[1]))
    return x * x.term(_sign(x, limits))


def _step(eqn: Eqn, operands: Sequence[Laurent | None], limits: list[Limit]) -> Laurent:
    """One equation, on one side of the point. An operand that has no value there is None."""
    found = _series_of(eqn, operands, limits)
    if found.end < math.inf:
        is_sum = eqn.primitive in (lax.add_p, lax.sub_p)
        limits.append(radius.of_a_result(found, compact(operands) if is_sum else ()))
    return found


def _series_of(eqn: Eqn, operands: Sequence[Laurent | None], limits: list[Limit]) -> Laurent:
    primitive, first, row = eqn.primitive, operands[0], traits_of(eqn)
    if primitive in (lax.select_n_p, lax.cond_p):
        if first is None or (case := first.number()) is None:
            raise NoSeries
        if primitive is lax.cond_p:
            return _through(bodies_of(eqn)[int(case)], operands[1:], first, limits)
        operands = [operands[1 + int(case)]]
    xs = [x for x in operands if x is not None]
    if len(xs) < len(operands) or any(is_complex(atom.aval) for atom in eqn.invars):
        raise NoSeries
    x, dtypes = xs[0], (eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)
    if primitive is lax.select_n_p or (is_copy(eqn) and dtypes[0] in (dtypes[1], bool)):
        return x
    if dtypes[0] == np.bool_ and primitive in _LOGIC:
        return _LOGIC[primitive](*xs)
    if not is_inexact(eqn.invars[0].aval):
        raise NoSeries
    if primitive in (lax.eq_p, lax.ne_p):
        gap = x - xs[1]
        if gap.lowest <= 0:
            _sign(gap, limits)
        return x.term(float((gap.number() == 0) == (primitive is lax.eq_p)))
    if primitive in _ORDERINGS:
        return x.term(float(_sign(x - xs[1], limits) in _ORDERINGS[primitive]))
    if primitive in (lax.sqrt_p, lax.rsqrt_p, lax.pow_p) and x.lowest > 0 and len(x.terms) > 1:
        _sign(x, limits)  # past its next zero, a root is minus its series
    if primitive is lax.pow_p and xs[1].number() is None:
        limits.append(radius.of_a_result(logarithm := x.log()))
        primitive, x = lax.exp_p, xs[1] * logarithm
    if primitive is lax.exp_p:
        limits.append(radius.of_an_argument(x))
        return x.exp()
    if primitive in _ARITHMETIC:
        return _ARITHMETIC[primitive](*xs)
    greater = lambda a, b: a if _sign(a - b, limits) >= 0 else b
    match primitive:
        case lax.integer_pow_p:
            return x ** eqn.params["y"]
        case lax.abs_p:
            return _size(x, limits)
        case lax.sign_p:
            return x.term(_sign(x, limits))
        case lax.max_p:
            return greater(*xs)
        case lax.min_p:
            return -greater(-x, -xs[1])
        case lax.clamp_p:
            return -greater(-greater(x, xs[1]), -xs[2])
        case lax.atan2_p if xs[1].lowest <= 0 and _sign(xs[1], limits) > 0:
            return _function(lax.atan_p, (), x * xs[1] ** -1, limits)
    if row.selects is Selects.POSITIVE:
        return greater(x, x.term(0.0))
    if our_op(eqn) and not our_op(eqn).startswith("_"):  # type: ignore[union-attr]
        return _through(bodies_of(eqn)[0], xs, x, limits)
    if len(xs) == 1 and row.calculus is Calculus.SMOOTH and form_of(eqn) is None:
        return _function(primitive, tuple(eqn.params.items()), x, limits)
    if len(xs) == 1 and row.op and library.function_of(eqn):
        return _function(row.op, (), x, limits)
    raise NoSeries


def _through(
    body: Jaxpr, xs: Sequence[Laurent | None], like: Laurent, limits: list[Limit]
) -> Laurent:
    def series(x: Value) -> Laurent | None:
        if x is None or isinstance(x, Laurent):
            return x
        if isinstance(x, jax.core.Tracer) or np.size(x) != 1 or np.iscomplexobj(x):
            raise NoSeries
        return like.term(float(np.ravel(x)[0]))

    def apply(eqn: Eqn, operands: Sequence[Value]) -> list[Laurent | None]:
        if not _is_elementwise(eqn) or (shape_of(eqn.invars[0]) and _view(eqn)):
            raise NoSeries
        try:
            return [_step(eqn, list(map(series, operands)), limits)]
        except NoSeries:  # it may be in a case that is not selected
            return [None]

    if (found := series(jaxprs.evaluate(walker.inline(body), xs, apply)[0])) is None:
        raise NoSeries
    return found


def _function(
    function: Primitive | str, params: Hashable, x: Laurent, limits: list[Limit]
) -> Laurent:
    start, rest = x.split()
    limits.append(radius.of_an_argument(x))
    if (number := start.number()) is None:
        raise NoSeries
    count = 1 if rest.number() == 0 else 1 + math.ceil(x.width / rest.lowest)
    if (coefficients := _taylor(function, params, number, count)) is None:
        raise NoSeries
    return rest.composed(coefficients)


@lru_cache(maxsize=256)
def _taylor(function: Primitive | str, params: Value, x: float, count: int) -> list[float] | None:
    """A function's first Taylor coefficients at x, from its rule. None if x is a kink or a pole."""

    def loop(*_: object) -> list[Series]:
        raise NoSeries

    bound = lambda primitive: partial(primitive.bind, **dict(params))
    f = registry()[function] if isinstance(function, str) else bound(function)

    def coefficients() -> Values:
        line, at = Line(Tangents(loop, False)), jnp.full((), x, np.float64)
        nodes, (y,) = line.graph(
            jax.make_jaxpr(lambda x: f(x))(at), [Series([at, jnp.ones_like(at)])]
        )
        for node in nodes:
            node.extend(count - 1)
        return [jnp.stack([0.0 if y[k] is None else y[k] for k in range(count)] + [f(at + step)])]

    step = 2.0**-30
    with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
        jaxpr = jax.make_jaxpr(coefficients)()
        *found, beside = Constants(jaxpr, decides=True).value(jaxpr.outvars[0]).tolist()
    slope = (beside - found[0]) / step
    is_kink = count > 1 and not math.isclose(slope, found[1], rel_tol=1e-3, abs_tol=1e-3)
    return found if all(map(math.isfinite, found)) and not is_kink else None
