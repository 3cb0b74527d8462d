"""Put a formula's series in its place: at its point, and near it where the two agree."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import jaxprs
from prim.graph.bounds import is_square
from prim.graph.dataflow import among, is_copy
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.traits import Selects
from prim.graph.types import Array, Atom, Eqn, Value, Var
from prim.graph.values import add_all
from prim.ops._scalar import with_errors
from prim.rewriting import identities
from prim.rewriting.limits import radius
from prim.rewriting.limits.expand import Formulas, LocalSeries, Point, viewed
from prim.rewriting.limits.powers import sum_of_powers, without_derivatives
from prim.rewriting.limits.series import (
    ONE,
    Applied,
    Laurent,
    Monomial,
    NoSeries,
    is_sign,
    product,
    raised,
)
from prim.rewriting.straight_through import choose, straight_through

_TERMS = 32  # of a series with numbers for coefficients
_MOST_PARTS = 4  # such series to a formula. With more, its coefficients are computed as it runs.

_SLACK = 32  # a series agrees with its formula within this many bounds on the rounding error

Sum = Iterable[tuple[Monomial, float]]


def smoothness(local: LocalSeries, point: Point) -> float:
    """The lowest order of derivative that does not exist at the point."""
    right = local.sides[0]
    if right.lowest < 0 or right.end <= 1 or not (local.at or point.is_root):
        return 0
    try:
        jumps = local.at and (local.at - right.coefficient(0)).terms
        return 0 if jumps else min((k for k, _ in _halves(local)[1].terms), default=math.inf)
    except NoSeries:  # a coefficient overflows
        return 0


def _halves(local: LocalSeries) -> tuple[Laurent, Laurent]:
    """The smooth terms, and those that are also multiplied by the sign of h."""
    right, left = local.sides[0], local.sides[-1]
    turned = left.of((((k, m), -c if k % 2 else c) for (k, m), c in left.terms.items()), left.end)
    return (right + turned) * right.term(0.5), (right - turned) * right.term(0.5)


def _radii(local: LocalSeries, dtype: np.dtype) -> radius.Radii:
    right = local.sides[0]
    first = min((k for k, _ in right.terms if k), default=0)
    limits = [*local.limits, *map(radius.of_a_result, local.sides)]
    return radius.radii(limits, max(2, min(right.end - first, right.width)), dtype)


def unit_for(local: LocalSeries, dtype: np.dtype) -> float:
    """A size of h at which the terms are alike, so that their factors stay in range."""
    radii, terms = _radii(local, dtype), local.sides[0].terms
    alone = (abs(c) ** (-1 / k) for (k, _), c in terms.items() if k > 0)  # where each one is 1
    return radii.get(ONE, min(radii.values() or alone, default=1.0))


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
        step: the largest that this scaled h gets, or None if each part is a single power.
        steps: the formula's equations.
    """

    point: Point
    local: LocalSeries
    unit: float
    scale: Monomial
    parts: list[_Part]
    radii: radius.Radii
    step: float | None
    steps: list[Eqn]

    def applied(
        self, y: Array, around: Environment, active: Container[Var], is_noisy: bool
    ) -> Array:
        """y with the series' derivatives, and if it `is_noisy` with the series' value too."""
        point, local, power = self.point, self.local, 1 + self.point.is_root
        x, size = self._variable(around)
        v, size = (viewed(z, local.view).astype(y.dtype) for z in (x, size * self.unit**-power))
        frozen, symbols = lax.stop_gradient(v) * size, _Symbols(around, y.dtype)
        near = symbols.within(self.radii, abs(frozen), power) & (point.is_bounded or frozen >= 0)
        for limit, is_signed in local.limits:
            lead = limit.coefficient(limit.lowest) if is_signed else None
            if lead and lead.number() is None:
                near &= symbols.sum((m, c) for (_, m), c in lead.terms.items()) > 0
        near &= symbols.checked([(self.scale, 1), *(t for p in self.parts for t in p.factor)])
        step, end = self.step or 1, local.sides[0].end / power

        def terms_at(v: Array, size: Value) -> list[Value]:
            z, found = v * (size * symbols.monomial(self.scale) * step**-power), list[Value]()
            for factor, terms, is_signed in self.parts:
                powers = {k / power: c * step**k for k, c in terms.items()}
                part = sum_of_powers(z, powers, end if self.step or not found else math.inf)
                if is_signed and not point.is_root:
                    part *= jnp.sign(frozen)
                found.append(symbols.sum(factor) * part)
            return found or [jnp.zeros_like(y)]

        trial, value = lax.stop_gradient((add_all(terms_at(frozen, 1.0)), y))
        near &= (frozen == 0) | (jnp.isfinite(trial) & ~(abs(trial - value) > self._loss(around)))
        size = jnp.where(near, size, 0) if size.ndim else size
        total = terms_at(choose(near, v, jnp.zeros_like(frozen)), size)
        if (kink := self._kink(x, around, active)) is not None:
            total.append(viewed(kink, local.view).astype(y.dtype))
        value = jnp.where(near & jnp.isfinite(value), trial, value) if is_noisy else value
        return straight_through(choose(near, add_all(total), y, local.at is not None), value)

    def _loss(self, around: Environment) -> Value:
        """A bound on the rounding error in the formula's value."""
        start = jnp.asarray(around.frozen(self.point.var))
        info, errors = jnp.finfo(start.dtype), {self.point.var: abs(start)}
        for eqn in self.steps:
            known = among(eqn.invars, errors)
            xs = [(around.frozen(x), errors[x] if k else None) for x, k in zip(eqn.invars, known)]
            if (error := with_errors(eqn, xs)[0][1]) is not None:
                underflows = eqn.primitive in (lax.mul_p, lax.integer_pow_p, lax.pow_p)
                errors[eqn.outvars[0]] = error + float(info.tiny / info.eps) * underflows
        return errors.get(self.steps[-1].outvars[0], 0) * (_SLACK * float(info.eps))

    def _variable(self, around: Environment) -> tuple[Array, Value]:
        """h, or for a root its square, as two factors. The second has no derivative."""
        var, centre, power, is_root, _ = self.point
        if is_root and power == 1:
            return identities.radicand(var, around)(True)  # type: ignore[misc]
        centre = centre if isinstance(centre, float) else around.read(centre)
        return jnp.asarray(around.read(var) if is_root else around.read(var) - centre), np.ones(())

    def _kink(self, x: Array, around: Environment, active: Container[Var]) -> Array | None:
        """r ** k has k - 1 derivatives if r is the root of a sum of squares, and else half that."""
        point, k = self.point, smoothness(self.local, self.point)
        if point.power == 2 and _is_clipped(point.var, around, active):
            return without_derivatives(x, jnp.array(2), 2)
        if k == math.inf:
            return None
        least = int(k) if point.power == 1 else math.ceil(k / 2)
        is_flat = point.power == 1 or _flat_zeros(point.var, around, active)
        return without_derivatives(x, jnp.where(is_flat, int(k), least), least)


def patch_for(point: Point, var: Var, formulas: Formulas, unit: float) -> Patch:
    """For the formula that ends in `var`."""
    info, power = jnp.finfo(var.aval.dtype), 1 + point.is_root
    local, steps = formulas.series_of(var, point, 16 if info.bits > 32 else 12, unit)
    scale = _scale(local, point)
    is_simple = len(_parts(local, point, scale)) <= _MOST_PARTS
    local, steps = formulas.series_of(var, point, _TERMS, unit) if is_simple else (local, steps)
    if smoothness(local, point) <= 1 or not float(info.tiny) < unit**-power < float(info.max):
        raise NoSeries
    radii = _radii(local, var.aval.dtype)
    if is_simple:
        key = frozenset((s, e / power) for s, e in scale)
        step = radii.get(key, 1.0) if local.sides[0].end == math.inf else radii.setdefault(key, 1.0)
        return Patch(point, local, unit, scale, _parts(local, point, scale), radii, step, steps)
    parts = [
        _Part([(m, c) for (j, m), c in half.terms.items() if j == k], {k: 1.0}, bool(is_signed))
        for is_signed, half in enumerate(_halves(local))
        for k in sorted({k for k, _ in half.terms})
    ]
    return Patch(point, local, unit, ONE, parts, radii, None, steps)


def _scale(local: LocalSeries, point: Point) -> Monomial:
    """The monomial that goes with each power of h, or for a root with each power of its square."""
    monomials = {k: m for k, m in local.sides[0].terms if k}
    monomials = monomials if len(monomials) > 1 else {0: ONE} | monomials
    if len(monomials) == 1:
        return ONE
    low, high = sorted(monomials)[:2]
    ratio = product((monomials[high], 1), (monomials[low], -1))
    whole = ((s, int(e * (1 + point.is_root) / (high - low))) for s, e in ratio)
    return frozenset((s, e) for s, e in whole if e and not is_sign(s))


def _parts(local: LocalSeries, point: Point, scale: Monomial) -> list[_Part]:
    found: dict[tuple[Monomial, bool], dict[int, float]] = defaultdict(dict)
    for is_signed, half in enumerate(_halves(local)):
        for (k, monomial), c in half.terms.items():
            factor = product((monomial, 1), (raised(scale, k / (1 + point.is_root)), -1))
            found[factor, bool(is_signed)][k] = c
    return [
        _Part([(factor, 1.0)], terms, is_signed) for (factor, is_signed), terms in found.items()
    ]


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
        """A quotient's derivatives stay in range for longer than a negative power's."""
        ordered = sorted(monomial, key=lambda pair: self._rank(pair[0]))
        bases = ((self.value(s) if e > 0 else 1 / self.value(s), abs(e)) for s, e in ordered)
        return math.prod(x ** (e if e % 1 else int(e)) for x, e in bases)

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

    def within(self, radii: radius.Radii, size: Array, power: int) -> Value:
        """Where h is within all the radii. `size` is that of h to the power."""
        near = size <= radii[ONE] ** power if ONE in radii else np.True_
        if not (keys := [key for key in radii if key]):
            return near
        symbols = sorted({s for key in keys for s, _ in key}, key=self._rank)
        dtype = jnp.promote_types(self._dtype, np.float32)
        rates: Value = -np.log([radii[key] for key in keys]).astype(dtype)
        for symbol in symbols:
            x = jnp.maximum(abs(lax.stop_gradient(self.value(symbol))), jnp.finfo(dtype).tiny)
            rates = rates + jnp.log(x)[..., None] * np.array(
                [dict(k).get(symbol, 0) for k in keys], dtype
            )
        return near & (size <= jnp.exp(-power * rates.max(-1)))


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
        return jaxprs.bind(eqn, [flat(xs[0])])[0] if is_copy(eqn) else False

    return flat(atom)
