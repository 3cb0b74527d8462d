"""Put a formula's series in its place, as far from the point as that is the more accurate."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph.bounds import is_square
from prim.graph.dataflow import among, is_copy
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.traits import Selects
from prim.graph.types import Array, Atom, Value, Var
from prim.graph.values import add_all
from prim.rewriting import identities
from prim.rewriting.limits.expand import LocalSeries, Point, viewed
from prim.rewriting.limits.powers import sum_of_powers, without_derivatives
from prim.rewriting.limits.series import ONE, Applied, Laurent, Monomial, NoSeries, product, raised
from prim.rewriting.straight_through import choose, straight_through

_TERMS = 32  # of a series with numbers for coefficients
_MOST_PARTS = 4  # such series to a formula. With more, its coefficients are computed as it runs.

Sum = Iterable[tuple[Monomial, float]]


def smoothness(germ: LocalSeries, point: Point) -> float:
    """The lowest order of derivative that does not exist at the point."""
    right = germ.sides[0]
    if right.lowest < 0 or right.end <= 1 or not (germ.at or point.is_root):
        return 0
    if germ.at and (germ.at - right.coefficient(0)).terms:
        return 0
    return min((k for k, _ in _halves(germ)[1].terms), default=math.inf)


def _halves(germ: LocalSeries) -> tuple[Laurent, Laurent]:
    """The smooth terms, and those that are also multiplied by the sign of h."""
    right, left = germ.sides[0], germ.sides[-1]
    turned = left.of((((k, m), -c if k % 2 else c) for (k, m), c in left.terms.items()), left.end)
    return (right + turned) * right.term(0.5), (right - turned) * right.term(0.5)


def unit_for(germ: LocalSeries) -> float:
    """A size of h at which the terms are alike, so that their factors stay in range."""
    sizes = {k: abs(c) for (k, _), c in germ.sides[0].terms.items() if k > 0}
    sizes = sizes if len(sizes) > 1 else {0: 1.0} | sizes
    low, high = min(sizes), max(sizes)
    return math.exp((math.log(sizes[low]) - math.log(sizes[high])) / (high - low or 1))


class _Part(NamedTuple):
    """A factor, times a sum of powers of the scaled h, and perhaps times h's sign."""

    factor: Sum
    terms: dict[int, float]
    is_signed: bool


@dataclass
class Patch:
    """
    Attributes:
        scale: the series are in `scale * h / unit`, or for a root in `scale * (h / unit) ** 2`.
        radius: in that scaled h, or None if it depends on the factors.
    """

    point: Point
    germ: LocalSeries
    unit: float
    scale: Monomial
    parts: list[_Part]
    radius: float | None

    def applied(self, y: Array, around: Environment, active: Container[Var]) -> Array:
        point, germ, power = self.point, self.germ, 1 + self.point.is_root
        x = self._variable(around)
        v = (viewed(x, germ.view) * self.unit**-power).astype(y.dtype)
        frozen, symbols = lax.stop_gradient(v), _Symbols(around, y.dtype)
        is_sound = symbols.checked([(self.scale, 1), *(t for p in self.parts for t in p.factor)])
        scale, factors = symbols.monomial(self.scale), [symbols.sum(p.factor) for p in self.parts]
        radius: Value = self.radius
        end = germ.sides[0].end
        if radius is None:
            sizes = [(min(p.terms), abs(lax.stop_gradient(f))) for p, f in zip(self.parts, factors)]
            radius = _radius_of_any(sizes, y.dtype)
        near = is_sound & (abs(frozen * lax.stop_gradient(scale)) < radius**power)
        near &= point.is_bounded or frozen >= 0
        for limit in germ.limits:
            near &= symbols.keeps_its_sign(limit, abs(frozen), power)
        near = jnp.broadcast_to(near, jnp.broadcast_shapes(jnp.shape(near), v.shape))
        step = 1 if self.radius in (None, math.inf) else self.radius
        z = choose(near, v, jnp.zeros_like(frozen)) * (scale * step**-power)
        total: list[Value] = []
        for factor, (_, terms, is_signed) in zip(factors, self.parts):
            powers = {k / power: c * step**k for k, c in terms.items()}
            part = sum_of_powers(z, powers, end / power if self.radius or not total else math.inf)
            if is_signed and not point.is_root:
                part *= jnp.sign(frozen)
            total.append(factor * part)
        if (kink := self._kink(x, around, active)) is not None:
            total.append(viewed(kink, germ.view).astype(y.dtype))
        series = add_all(total) if total else jnp.zeros_like(y)
        return straight_through(choose(near, series, y, germ.at is not None), lax.stop_gradient(y))

    def _variable(self, around: Environment) -> Array:
        """h, or for a root its square."""
        var, centre, power, is_root, _ = self.point
        if is_root:
            return around.read(var) if power == 2 else identities.radicand(var, around)()  # type: ignore[misc]
        centre = centre if isinstance(centre, float) else around.read(centre)
        return jnp.asarray(around.read(var) - centre)

    def _kink(self, x: Array, around: Environment, active: Container[Var]) -> Array | None:
        """r ** k has k - 1 derivatives if r is the root of a sum of squares, and else half that."""
        point, k = self.point, smoothness(self.germ, self.point)
        if point.power == 2 and _is_clipped(point.var, around, active):
            return without_derivatives(x, jnp.array(2), 2)
        if k == math.inf:
            return None
        least = int(k) if point.power == 1 else math.ceil(k / 2)
        is_flat = point.power == 1 or _flat_zeros(point.var, around, active)
        return without_derivatives(x, jnp.where(is_flat, int(k), least), least)


def patch_for(
    point: Point, dtype: np.dtype, expand: Callable[[int, float], LocalSeries], unit: float
) -> Patch:
    """`expand` gives the formula's series, to a number of terms and in a unit of h."""
    info = jnp.finfo(dtype)
    germ = expand(16 if info.bits > 32 else 12, unit)
    scale = _scale(germ, point)
    is_simple = len(_parts(germ, point, scale)) <= _MOST_PARTS
    germ = expand(_TERMS, unit) if is_simple else germ
    if smoothness(germ, point) <= 1:
        raise NoSeries
    if is_simple:
        parts, end = _parts(germ, point, scale), germ.sides[0].end
        radius = min(
            (_radius(part.terms, end, float(info.eps)) for part in parts), default=math.inf
        )
        radius = 0.25 if end < radius == math.inf else radius
        patch = Patch(point, germ, unit, scale, parts, radius)
    else:
        parts = [
            _Part([(m, c) for (j, m), c in half.terms.items() if j == k], {k: 1.0}, bool(is_signed))
            for is_signed, half in enumerate(_halves(germ))
            for k in sorted({k for k, _ in half.terms})
        ]
        patch = Patch(point, germ, unit, ONE, parts, None)
    if not float(info.tiny) < unit ** -(1 + point.is_root) < float(info.max):
        raise NoSeries
    return patch


def _scale(germ: LocalSeries, point: Point) -> Monomial:
    """The monomial that goes with each power of h, or for a root with each power of its square."""
    monomials = {k: m for k, m in germ.sides[0].terms if k}
    monomials = monomials if len(monomials) > 1 else {0: ONE} | monomials
    if len(monomials) == 1:
        return ONE
    low, high = sorted(monomials)[:2]
    ratio = product((monomials[high], 1), (monomials[low], -1))
    whole = ((s, int(e * (1 + point.is_root) / (high - low))) for s, e in ratio)
    is_sign = lambda s: isinstance(s, Applied) and s.function == "sign"
    return frozenset((s, e) for s, e in whole if e and not is_sign(s))


def _parts(germ: LocalSeries, point: Point, scale: Monomial) -> list[_Part]:
    found: dict[tuple[Monomial, bool], dict[int, float]] = defaultdict(dict)
    for is_signed, half in enumerate(_halves(germ)):
        for (k, monomial), c in half.terms.items():
            factor = product((monomial, 1), (raised(scale, k / (1 + point.is_root)), -1))
            found[factor, bool(is_signed)][k] = c
    return [
        _Part([(factor, 1.0)], terms, is_signed) for (factor, is_signed), terms in found.items()
    ]


def _radius(terms: dict[int, float], end: float, eps: float) -> float:
    """Within it the terms fall by a third each, and the last are lost in a sixth derivative's
    rounding. The formula itself has lost few digits at that distance."""
    first, *later = sorted(k for k in terms if k) or [0]
    reach = lambda k, margin: (margin * abs(terms[first] / terms[k])) ** (1 / (k - first))
    tail = [reach(k, eps / k ** (6 if eps < 1e-10 else 4)) for k in later if k >= end - 4]
    return min([reach(k, 1) / 3 for k in later] + tail, default=math.inf)


def _radius_of_any(sizes: list[tuple[int, Array]], dtype: np.dtype) -> Array:
    """That for coefficients known only as it runs, any of which may be 0."""
    sizes = sorted(sizes, key=lambda pair: pair[0])
    reach = lambda j, a, k, b: jnp.where(b == 0, jnp.inf, (a / b) ** (1 / (k - j)))
    reaches = [
        _least(reach(j, a, k, b) for k, b in sizes[-3:] if k > j)
        for j, a in sizes[:3]
        if j < sizes[-1][0]
    ]
    largest = reduce(jnp.maximum, reaches, jnp.finfo(dtype).tiny ** 0.25)
    return jnp.minimum(largest / (24 if jnp.finfo(dtype).bits > 32 else 8), jnp.finfo(dtype).max)


def _least(sizes: Iterable[Value]) -> Value:
    return reduce(jnp.minimum, [np.inf, *sizes])


class _Symbols:
    """Their values in one run."""

    def __init__(self, around: Environment, dtype: np.dtype) -> None:
        self._around, self._dtype = around, dtype
        self._is_sound: Value = np.True_
        self.value = cache(self._value)

    def _value(self, symbol: Value) -> Array:
        if isinstance(symbol, Applied):
            return getattr(jnp, symbol.function)(self.sum(symbol.terms))
        x = viewed(jnp.asarray(self._around.read(symbol.var), self._dtype), symbol.view)
        return x if self._is_sound is np.True_ else choose(self._is_sound, x, jnp.ones((), x.dtype))

    def monomial(self, monomial: Monomial) -> Value:
        ordered = sorted(monomial, key=lambda pair: self._rank(pair[0]))
        return math.prod(self.value(s) ** (e if e % 1 else int(e)) for s, e in ordered)

    def _rank(self, symbol: Value) -> Value:
        """Sets have no order, and the same program must round in the same way each time."""
        if isinstance(symbol, Applied):
            ranks = (sorted((self._rank(s), e) for s, e in m) for m, _ in symbol.terms)
            return 1, symbol.function, sorted(ranks)
        return 0, list(self._around).index(symbol.var), len(symbol.view)

    def sum(self, terms: Sum) -> Value:
        ordered = sorted(terms, key=lambda t: sorted((self._rank(s), e) for s, e in t[0]))
        return add_all(c * self.monomial(m) for m, c in ordered)

    def checked(self, terms: Sum) -> Value:
        """Where these are all in range. Elsewhere the symbols are 1 from now on."""
        extremes: dict[Hashable, list[float]] = defaultdict(list)
        for symbol, exponent in (pair for monomial, _ in terms for pair in monomial):
            extremes[symbol].append(exponent)
        info = jnp.finfo(self._dtype)
        for symbol in sorted(extremes, key=self._rank):
            x = lax.stop_gradient(self.value(symbol))
            for e in {min(extremes[symbol]), max(extremes[symbol])}:
                size = abs(x ** (e if e % 1 else int(e)))
                self._is_sound &= (size < info.max) & ((size > info.tiny) | (x == 0))
        self.value = cache(self._value)
        return self._is_sound

    def keeps_its_sign(self, limit: Laurent, size: Array, power: int) -> Value:
        """Where the lowest term of a series is positive and outweighs the next. `size` is that of
        h to the power."""
        first, *later = sorted({k for k, _ in limit.terms})[:4]
        of = lambda k: lax.stop_gradient(
            self.sum((m, c) for (j, m), c in limit.terms.items() if j == k)
        )
        lead = of(first)
        reaches = ((lead / abs(of(k)) / 3 ** (k - first)) ** (power / (k - first)) for k in later)
        return (lead > 0) & (size < _least(reaches))


def _is_clipped(atom: Atom, around: Environment, active: Container[Var]) -> bool:
    """Whether it is a multiple of a maximum, which at 0 has a tie and a slope of its own."""
    while eqn := around.producer(atom):
        if traits_of(eqn).selects in (Selects.GREATEST, Selects.POSITIVE, Selects.BETWEEN):
            return True
        moves = among(eqn.invars, active)
        if not any(moves) or not (is_copy(eqn) or eqn.primitive in (lax.mul_p, lax.div_p)):
            break
        atom = eqn.invars[moves.index(True)]
    return False


def _flat_zeros(atom: Atom, around: Environment, active: Container[Var]) -> Value:
    """Where it is 0 with a slope of 0, as far as its being a sum of products shows."""
    is_zero = lambda atom: lax.stop_gradient(jnp.asarray(around.read(atom))) == 0
    known: dict[Var, Value] = {}

    def flat(atom: Atom) -> Value:
        if not any(among([atom], active)):
            return is_zero(atom)
        if atom not in known:
            known[atom] = jnp.broadcast_to(of_result(atom), atom.aval.shape)
        return known[atom]

    def of_result(var: Var) -> Value:
        if (eqn := around.producer(var)) is None or len(eqn.outvars) > 1:
            return False
        xs = eqn.invars
        if is_square(eqn):
            return is_zero(var)
        match eqn.primitive:
            case lax.mul_p:
                return flat(xs[0]) | flat(xs[1]) | (is_zero(xs[0]) & is_zero(xs[1]))
            case lax.add_p | lax.sub_p:
                return flat(xs[0]) & flat(xs[1])
            case lax.div_p | lax.neg_p | lax.abs_p | lax.convert_element_type_p:
                return flat(xs[0])
            case lax.reduce_sum_p:
                return flat(xs[0]).all(eqn.params["axes"])
            case lax.dot_general_p:
                axes = eqn.params["dimension_numbers"]
                count = lambda a, b: lax.dot_general(np.float32(1) * a, np.float32(1) * b, axes)
                (a, b), (c, d) = map(flat, xs), map(is_zero, xs)
                return count(~a, ~b) == count(~a & c, ~b & d)
        return eqn.primitive.bind(flat(xs[0]), **eqn.params) if is_copy(eqn) else False

    return flat(atom)
