"""Prove that a sum or a product is symmetric in a matrix's eigenvalues or singular values.

An entry of an array is read back to the spectrum as a polynomial in functions of one eigenvalue.
Whatever else it takes in is a parameter, and so is a result that is already proved symmetric.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jax import lax

from prim.graph import index_maps, jaxprs
from prim.graph.batch_axes import is_entrywise
from prim.graph.constants import Constants
from prim.graph.dataflow import among, is_inexact, shape_of, variables
from prim.graph.equations import our_op, traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Value, Var

# For each axis of an array: an index, the name of the result's axis that it runs along, or EACH.
At = tuple[int | str, ...]
EACH = "each"  # the axis that a reduction runs along, as the eigenvalues do

EIGENVALUE = 0  # a function of one eigenvalue is a number in `Symmetries.steps`, and this is x
Factors = tuple[tuple[int, int], ...]  # functions, with their powers
Monomial = tuple[tuple[tuple[int, int], int], ...]  # ((which eigenvalue, function), power)
Polynomial = dict[Monomial, int]
_NONE = -1  # the eigenvalue of a parameter

_LONGEST_STACK = 16  # each of its entries is read
_HIGHEST_POWER = 4  # of a product: factor by factor, a higher one might overflow


class Entry(NamedTuple):
    atom: Atom
    at: At


class Orbit(NamedTuple):
    """`times * coefficient * functions[0](w[i]) * functions[1](w[j]) * ...`, for all i != j ..."""

    times: int
    coefficient: Factors
    functions: tuple[Factors, ...]


class Symmetric(NamedTuple):
    spectrum: Entry  # `at` is for its batch axes
    orbits: dict[Orbit, list[list[int]]]  # with the eigenvalues of each monomial
    axis: int | None = None  # the one of a reduction's axes that they run along


class _Term(NamedTuple):
    picks: frozenset[
        tuple[Entry, tuple[Hashable, ...], int | str]
    ]  # a spectrum, its order, an index in it
    function: int | None  # if there is at most one pick
    polynomial: Polynomial


def spectrum_of(eqn: Eqn) -> Var | None:
    """The result that holds all of a matrix's eigenvalues or singular values, if one does."""
    places = {"eigh": 0, "eigvalsh": 0, "svd": 1, "_thin_svd": 1}
    place = (places | {lax.linalg.eigh_p: 1, lax.linalg.svd_p: 0}).get(our_op(eqn) or eqn.primitive)
    if place is None or not all(isinstance(n, int) for n in shape_of(eqn.invars[0])[-2:]):
        return None
    values, whole = eqn.outvars[place], min(shape_of(eqn.invars[0])[-2:])
    return values if shape_of(values)[-1] == whole > 1 else None


def _monomial(powers: Iterable[tuple[tuple[int, int], int]]) -> Monomial:
    total: Counter[tuple[int, int]] = Counter()
    for factor, power in powers:
        total[factor] += power
    return tuple(sorted(item for item in total.items() if item[1]))


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: Counter[Monomial] = Counter()
    for monomial, times in terms:
        total[monomial] += times
    return {monomial: times for monomial, times in total.items() if times}


def _whole(picks: frozenset[Value], function: Value) -> _Term:
    """A function of one pick at most, as one factor."""
    index = next((i for *_, i in picks if isinstance(i, int)), _NONE)
    return _Term(picks, function, {(((index, function), 1),): 1})


def _is_of_each(term: _Term) -> bool:
    return [index for *_, index in term.picks] == [EACH]


def _reindexed(term: _Term, index: int | str, *permutation: Hashable) -> _Term:
    """The same function of another eigenvalue."""
    ((spectrum, order, _),) = term.picks
    return _whole(frozenset([(spectrum, (*order, *permutation), index)]), term.function)


def _factor(term: _Term) -> Polynomial:
    is_whole = term.function is not None and len(term.polynomial) != 1
    return (_whole(term.picks, term.function) if is_whole else term).polynomial


def _product(p: Polynomial, q: Polynomial) -> Polynomial | None:
    """Two sums are multiplied out only if both are linear, since more would cancel away digits."""
    is_linear = all(sum(i != _NONE and abs(k) for (i, _), k in m) <= 1 for m in (*p, *q))
    if min(len(p), len(q)) > 1 and not is_linear:
        return None
    return _sum((_monomial(a + b), p[a] * q[b]) for a in p for b in q)


def _power(p: Polynomial, k: Value) -> Polynomial | None:
    if k not in range(-_HIGHEST_POWER, _HIGHEST_POWER + 1) or k == 0:
        return None
    if list(p.values()) == [1]:
        return {tuple((factor, power * int(k.real)) for factor, power in next(iter(p))): 1}
    return _product(p, p) if k == 2 else None


def _expanded(eqn: Eqn, terms: list[_Term]) -> Polynomial | None:
    """The result of a step of arithmetic."""
    first, last = terms[0].polynomial, terms[-1].polynomial
    is_division = our_op(eqn) == "divide" and not eqn.params["call"].attributes()["rounding_mode"]
    match lax.div_p if is_division else eqn.primitive:
        case lax.add_p | lax.sub_p | lax.neg_p as primitive:
            kept, sign = first if len(terms) > 1 else {}, 1 if primitive is lax.add_p else -1
            return _sum([*kept.items(), *((m, sign * times) for m, times in last.items())])
        case lax.mul_p:
            return _product(*map(_factor, terms))
        case lax.div_p if inverse := _power(_factor(terms[1]), -1):
            return _product(_factor(terms[0]), inverse)
        case lax.square_p | lax.integer_pow_p:
            return _power(_factor(terms[0]), eqn.params.get("y", 2))
        case lax.pow_p if isinstance(k := eqn.invars[1], Literal) and not shape_of(k):
            return _power(_factor(terms[0]), np.asarray(k.val).item())
    return None


def _symmetric(picks: frozenset[Value], polynomial: Polynomial) -> Symmetric | None:
    """The polynomial's orbits under the permutations of one spectrum, if each is complete."""
    spectra, count = {pick[:2] for pick in picks}, len(picks)
    if len(spectra) != 1 or shape_of((spectrum := spectra.pop()[0]).atom)[-1] != count:
        return None
    orbits: dict[Orbit, list[list[int]]] = {}
    for monomial, times in polynomial.items():
        parts: dict[int, Factors] = {}
        for (i, function), power in monomial:
            parts[i] = (*parts.get(i, ()), (function, power))
        coefficient, indices = parts.pop(_NONE, ()), sorted(parts, key=parts.__getitem__)
        orbit = Orbit(times, coefficient, tuple(parts[i] for i in indices))
        orbits.setdefault(orbit, []).append(indices)
    for (*_, functions), monomials in orbits.items():
        repeats = math.prod(map(math.factorial, Counter(functions).values()))
        if len(monomials) * repeats != math.perm(count, len(functions)):
            return None
    return Symmetric(spectrum, orbits) if any(orbit.functions for orbit in orbits) else None


def _put(at: At, axis: int, index: int | str) -> At:
    return (*at[:axis], index, *at[axis + 1 :])


def _within(atom: Atom, at: Iterable[int | str]) -> At:
    return tuple(0 if n == 1 else c for c, n in zip(at, shape_of(atom), strict=True))


def _is_lined_up(eqn: Eqn) -> bool:
    is_move = eqn.primitive in (lax.broadcast_in_dim_p, lax.transpose_p)
    return is_move or (len(eqn.outvars) == 1 and bool(eqn.invars) and is_entrywise(eqn))


def _lined_up(eqn: Eqn, x: Atom, at: At) -> At:
    """The same entry in an operand of a broadcast, a transpose or an entrywise step."""
    if eqn.primitive is lax.transpose_p:
        return tuple(at[b] for b in np.argsort(eqn.params["permutation"]))
    axes = eqn.params.get("broadcast_dimensions", range(len(at) - len(shape_of(x)), len(at)))
    return _within(x, (at[b] for b in axes))


def _coordinate(array: Value, at: At, size: int) -> int | str | None:
    """One of an index map's arrays at an entry, if it is constant or runs along a whole axis."""
    array = np.array(array, ndmin=len(at))
    cut = lambda c, n: slice(c, c + 1) if isinstance(c, int) and n > 1 else slice(None)
    array = index_maps.narrowest(np.asarray(array[tuple(map(cut, at, array.shape))]))
    axes = [c for c, n in zip(at, array.shape) if n > 1]
    if len(axes) == 1 and np.array_equal(array.ravel(), np.arange(size)):
        return axes[0]
    return None if axes else int(array.item())


class Symmetries(dict[Var, Symmetric]):
    """Those of a jaxpr's variables that are symmetric sums or products.

    Attributes:
        derived: the spectra, and what is made of them by moves and entrywise steps.
        steps: each function, as a parameter or as an entrywise equation on earlier functions.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.derived: set[Var] = set()
        self.steps: list[Value] = [None]
        self._numbers: dict[Hashable, int] = {}
        self._firsts: dict[Hashable, Var] = {}  # a matrix may be decomposed once for each pick
        self._terms: dict[Entry, _Term | None] = {}
        self._varies: dict[Var, set[int]] = {}  # the axes that it was not broadcast along
        self._constants = Constants(jaxpr)
        for eqn in jaxpr.eqns:
            if (values := spectrum_of(eqn)) is not None:
                self.derived.add(values)
            elif eqn.outvars and not eqn.effects:
                self._visit(eqn)

    def parameters(self, found: Symmetric) -> dict[int, Entry]:
        """Those that its functions take in."""
        used = {n for _, c, fs in found.orbits for factors in (c, *fs) for n, _ in factors}
        for number in range(max(used), EIGENVALUE, -1):
            if number in used and not isinstance(self.steps[number], Entry):
                used.update(self.steps[number][1])
        return {n: self.steps[n] for n in sorted(used) if isinstance(self.steps[n], Entry)}

    def _visit(self, eqn: Eqn) -> None:
        out, is_derived = eqn.outvars[0], any(among(eqn.invars, self.derived))
        axes = tuple(map(str, range(len(shape_of(out)))))
        if is_derived and is_inexact(out.aval):
            with suppress(RecursionError):  # a chain too long to read keeps JAX's derivative
                is_reduction = eqn.primitive in (lax.reduce_sum_p, lax.reduce_prod_p)
                found = self._reduced(eqn) if is_reduction else self._added(eqn, _within(out, axes))
                if found:
                    self[out] = found
                    return
        if is_lined_up := _is_lined_up(eqn):
            sources = (self._canonical(x, _lined_up(eqn, x, axes)) for x in eqn.invars)
            self._varies[out] = {int(c) for at in sources for c in at if isinstance(c, str)}
        is_move = traits_of(eqn).layout is Layout.MOVES or eqn.primitive is lax.sort_p
        if is_derived and (is_lined_up or is_move):
            self.derived.update(eqn.outvars)

    def _canonical(self, atom: Atom, at: At) -> At:
        """The first entry along each axis that it was broadcast along."""
        varies = next((self._varies.get(var) for var in variables([atom])), None)
        return tuple(c if varies is None or a in varies else 0 for a, c in enumerate(at))

    def _added(self, eqn: Eqn, at: At) -> Symmetric | None:
        term = self._step(eqn, at) if _is_lined_up(eqn) else None
        return term and _symmetric(term.picks, term.polynomial)

    def _reduced(self, eqn: Eqn) -> Symmetric | None:
        (x,), shape = eqn.invars, shape_of(eqn.invars[0])
        for axis in (a for a in eqn.params["axes"] if isinstance(shape[a], int) and shape[a] > 1):
            at = _within(x, map(str, range(len(shape))))
            each, indices = self._term(x, _put(at, axis, EACH)), range(shape[axis])
            terms: list[Value] = [None]
            if each and _is_of_each(each):
                terms = [_reindexed(each, i) for i in indices]
            elif shape[axis] <= _LONGEST_STACK:
                terms = [self._term(x, _put(at, axis, i)) for i in indices]
            if not all(terms):
                continue
            polynomial: Value = _sum(item for term in terms for item in term.polynomial.items())
            if eqn.primitive is lax.reduce_prod_p:
                polynomial = _factor(terms[0])
                for term in terms[1:]:
                    polynomial = polynomial and _product(polynomial, _factor(term))
            picks = frozenset().union(*(term.picks for term in terms))
            if found := polynomial and _symmetric(picks, polynomial):
                return found._replace(axis=axis)
        return None

    def _function(self, key: Hashable, step: Value, picks: frozenset[Value]) -> _Term:
        if (number := self._numbers.setdefault(key, len(self.steps))) == len(self.steps):
            self.steps.append(step)
        return _whole(picks, number)

    def _parameter(self, atom: Atom, at: At) -> _Term | None:
        at = self._canonical(atom, at)
        name = (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
        return None if EACH in at else self._function((name, at), Entry(atom, at), frozenset())

    def _term(self, atom: Atom, at: At, parent: At = ()) -> _Term | None:
        """An entry. There is none only if it varies along EACH in some other way."""
        if not any(among([atom], self.derived)) or (EACH in parent and EACH not in at):
            return self._parameter(atom, at)
        if (entry := Entry(atom, at)) not in self._terms:
            self._terms[entry] = self._read(atom, at) or self._parameter(atom, at)
        return self._terms[entry]

    def _read(self, var: Value, at: At) -> _Term | None:
        eqn = self.producers[var]
        if spectrum_of(eqn):
            *batch, index = at
            if EACH in batch or not (index == EACH or isinstance(index, int)):
                return None
            first = self._firsts.setdefault((jaxprs.identity(eqn), *map(id, eqn.invars)), var)
            return _whole(frozenset([(Entry(first, tuple(batch)), (), index)]), EIGENVALUE)
        if eqn.primitive in (lax.broadcast_in_dim_p, lax.transpose_p):
            return self._term(eqn.invars[0], _lined_up(eqn, eqn.invars[0], at), at)
        if _is_lined_up(eqn):
            return self._step(eqn, at)
        if eqn.primitive is lax.sort_p:
            return self._permuted(eqn, at, eqn.params["dimension"])
        if eqn.primitive is lax.rev_p and [at[a] for a in eqn.params["dimensions"]] == [EACH]:
            return self._permuted(eqn, at, at.index(EACH))
        return self._moved(eqn, eqn.outvars.index(var), at)

    def _step(self, eqn: Eqn, at: At) -> _Term | None:
        terms: list[Value] = [self._term(x, _lined_up(eqn, x, at), at) for x in eqn.invars]
        if not all(terms):
            return None
        picks = frozenset().union(*(term.picks for term in terms))
        polynomial = _expanded(eqn, terms) if is_inexact(eqn.outvars[0].aval) else None
        if len(picks) > 1:
            return None if polynomial is None or EACH in at else _Term(picks, None, polynomial)
        operands = tuple(term.function for term in terms)
        term = self._function((jaxprs.identity(eqn), operands), (eqn, operands), picks)
        return term._replace(polynomial=polynomial or term.polynomial)

    def _permuted(self, eqn: Eqn, at: At, axis: int) -> _Term | None:
        """One function of each eigenvalue, in another order, is that function of other ones."""
        index, others = at[axis], _put(at, axis, 0)
        if len(eqn.invars) > 1 or EACH in others or not (index == EACH or isinstance(index, int)):
            return None
        each = self._term(eqn.invars[0], _put(at, axis, EACH))
        return _reindexed(each, index, id(eqn), others) if each and _is_of_each(each) else None

    def _moved(self, eqn: Eqn, result: int, at: At) -> _Term | None:
        places = data_places(eqn)
        sizes = [n for x in (*eqn.invars, *eqn.outvars) for n in shape_of(x)]
        is_known = all(x in self._constants for i, x in enumerate(eqn.invars) if i not in places)
        for i in places if is_known and all(isinstance(n, int) and n for n in sizes) else ():
            coordinates, valid = index_maps.origins(eqn, i, self._constants.value, result)
            found = [_coordinate(c, at, n) for c, n in zip(coordinates, shape_of(eqn.invars[i]))]
            axes = [c for c in found if isinstance(c, str)]
            if _coordinate(valid, at, 0) == 1 and None not in found and len(set(axes)) == len(axes):
                return self._term(eqn.invars[i], tuple(found), at)  # type: ignore[arg-type]
        return None
