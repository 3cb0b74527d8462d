"""Series in a small h, with negative powers too, worked out while tracing.

A coefficient is a sum of monomials in symbols, which stand for arrays such as a length scale. So
it is known before the program runs which terms cancel, whatever those arrays hold.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

Monomial = frozenset[tuple[Hashable, float]]  # symbols, with their exponents
Terms = dict[tuple[int, Monomial], float]  # the factor of each power of h times a monomial

ONE: Monomial = frozenset()

_MOST_TERMS = 200  # more take minutes to differentiate


class NoSeries(Exception):
    """There is no such series, or none that we can work out."""


class Applied(NamedTuple):
    """The symbol for a function of a coefficient. The function is named as in `jax.numpy`."""

    function: str
    terms: frozenset[tuple[Monomial, float]]


def product(*factors: tuple[Monomial, float]) -> Monomial:
    """Of monomials, each to a power."""
    exponents: dict[Hashable, float] = defaultdict(int)
    for monomial, power in factors:
        for symbol, exponent in monomial:
            exponents[symbol] += exponent * power
    reduced = ((s, e % 2 if is_sign(s) else e) for s, e in exponents.items())
    return frozenset((s, e) for s, e in reduced if e)


def is_sign(symbol: Hashable) -> bool:
    return isinstance(symbol, Applied) and symbol.function == "sign"


def sign_of(monomial: Monomial) -> Monomial:
    sign = lambda s: s if is_sign(s) else Applied("sign", frozenset({(frozenset({(s, 1)}), 1.0)}))
    return product(*((frozenset({(sign(s), 1)}), 1) for s, e in monomial if e % 2 == 1))


def raised(monomial: Monomial, power: float) -> Monomial:
    """A monomial to a power. The root of a square is its size."""
    found = product((monomial, power))
    return found if power % 1 == 0 else product((found, 1), (sign_of(found), 1))


@dataclass(frozen=True, eq=False)
class Laurent:
    """
    Attributes:
        width: how many powers of h are kept, from the lowest on.
        tolerance: a sum is 0 if it is this much smaller than its terms, as constants are rounded.
        end: the lowest power that is not known.
    """

    width: int
    tolerance: float
    terms: Terms
    end: float = math.inf

    def of(self, terms: Iterable[tuple[tuple[int, Monomial], float]], end: float) -> "Laurent":
        """The sum of these terms."""
        sums, sizes = defaultdict[tuple[int, Monomial], float](float), defaultdict(float)  # type: ignore[var-annotated]
        for key, factor in terms:
            sums[key] += factor
            sizes[key] = max(sizes[key], abs(factor))
        if not all(map(math.isfinite, sums.values())):
            raise NoSeries
        kept = {key: c for key, c in sums.items() if abs(c) > self.tolerance * sizes[key]}
        powers = [k for k, _ in kept]
        if powers and max(powers) >= min(powers) + self.width:
            end = min(end, min(powers) + self.width)
        kept = {key: c for key, c in kept.items() if key[0] < end}
        if len(kept) > _MOST_TERMS:
            raise NoSeries
        return replace(self, terms=kept, end=end)

    def term(self, factor: float, power: int = 0, monomial: Monomial = ONE) -> "Laurent":
        return self.of([((power, monomial), factor)], math.inf)

    def symbol(self, symbol: Hashable) -> "Laurent":
        return self.term(1.0, 0, frozenset({(symbol, 1)}))

    @property
    def lowest(self) -> float:
        """The lowest power that may be there."""
        return min((k for k, _ in self.terms), default=self.end)

    def coefficient(self, power: float) -> "Laurent":
        if power >= self.end:
            raise NoSeries
        terms = {(0, m): c for (k, m), c in self.terms.items() if k == power}
        return replace(self, terms=terms, end=math.inf)

    def number(self) -> float | None:
        """The series as a number, if it is just one."""
        is_number = self.end == math.inf and self.terms.keys() <= {(0, ONE)}
        return self.terms.get((0, ONE), 0.0) if is_number else None

    def renamed(self, rename: Callable[[Hashable], Hashable]) -> "Laurent":
        """With other symbols for the arrays."""

        def symbol(s: Hashable) -> Hashable:
            if isinstance(s, Applied):
                return Applied(s.function, frozenset((monomial(m), c) for m, c in s.terms))
            return rename(s)

        monomial = lambda m: frozenset((symbol(s), e) for s, e in m)
        return self.of((((k, monomial(m)), c) for (k, m), c in self.terms.items()), self.end)

    def __add__(self, other: "Laurent") -> "Laurent":
        return self.of([*self.terms.items(), *other.terms.items()], min(self.end, other.end))

    def __neg__(self) -> "Laurent":
        return replace(self, terms={key: -c for key, c in self.terms.items()})

    def __sub__(self, other: "Laurent") -> "Laurent":
        return self + -other

    def __mul__(self, other: "Laurent") -> "Laurent":
        end = min(self.end + other.lowest, other.end + self.lowest)
        last = min(end, self.lowest + other.lowest + self.width)
        pairs = [(a, b) for a in self.terms.items() for b in other.terms.items()]
        terms = [
            ((j + k, product((m, 1), (n, 1)) if m and n else m or n), c * d)
            for ((j, m), c), ((k, n), d) in pairs
            if j + k < last
        ]
        return self.of(terms, end if len(terms) == len(pairs) else last)

    def composed(self, coefficients: Iterable[float]) -> "Laurent":
        """The power series with these coefficients, of this series, which must be 0 at h = 0."""
        if self.lowest <= 0:
            raise NoSeries
        terms, power, end = [], self.term(1.0), math.inf
        for c in coefficients:
            if power.lowest >= self.width + self.lowest:
                break
            terms += [(key, c * d) for key, d in power.terms.items()]
            end, power = min(end, power.end) if c else end, power * self
        return self.of(terms, min(end, power.lowest))

    def split(self) -> tuple["Laurent", "Laurent"]:
        """Its value at h = 0, and the rest."""
        if self.lowest < 0:
            raise NoSeries
        rest = {key: c for key, c in self.terms.items() if key[0]}
        return self.coefficient(0), replace(self, terms=rest)

    def applied(self, function: str) -> "Laurent":
        """A function of a series that does not vary with h."""
        if (number := self.number()) is None:
            terms = frozenset((m, c) for (_, m), c in self.terms.items())
            return self.symbol(Applied(function, terms))
        try:
            return self.term(getattr(math, function)(number))
        except (ValueError, OverflowError):
            raise NoSeries from None

    def __pow__(self, p: float) -> "Laurent":
        if p % 1 == 0 and 0 <= p <= self.width:
            return math.prod([self] * int(p), start=self.term(1.0))
        if self.number() == 0 and p > 0:
            return self
        if not self.terms or (self.lowest * p) % 1:
            raise NoSeries
        k, lead = int(self.lowest), self.coefficient(self.lowest)
        ((_, monomial), c), *others = lead.terms.items()
        if others:
            ((_, monomial), c), *_ = lead.applied("positive").terms.items()
        if c < 0 and p % 1:
            raise NoSeries
        rest = replace(self, terms={key: d for key, d in self.terms.items() if key[0] > k})
        ratio, binomials = rest * self.term(1 / c, -k, raised(monomial, -1)), [1.0]
        for j in range(self.width):
            binomials.append(binomials[-1] * (p - j) / (j + 1))
        try:
            return self.term(c**p, int(k * p), raised(monomial, p)) * ratio.composed(binomials)
        except OverflowError:
            raise NoSeries from None

    def exp(self) -> "Laurent":
        start, rest = self.split()
        return start.applied("exp") * rest.composed(
            1 / math.factorial(k) for k in range(self.width + 1)
        )

    def log(self) -> "Laurent":
        start, rest = self.split()
        slopes = ((-1) ** (k + 1) / k if k else 0 for k in range(self.width + 1))
        return start.applied("log") + (rest * start**-1).composed(slopes)
