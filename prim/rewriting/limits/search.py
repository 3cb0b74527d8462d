"""Find the formulas that are smoother at a point than the chain rule can tell.

The points are where a root is 0 and where a guard such as `t == 0` holds. Round each, every
elementwise function of that value is expanded. One is repaired where singular terms have just
cancelled in it, as the odd powers of r do in `cos(r)` and the jump does in a guarded quotient.
"""

import math
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple

import jax
from jax import lax

from prim.graph import jaxprs, library
from prim.graph.bodies import bodies_of, is_group
from prim.graph.bounds import Bounds
from prim.graph.cse import cse
from prim.graph.dataflow import active_variables, among, is_complex, is_copy, is_inexact, variables
from prim.graph.environment import Environment
from prim.graph.equations import our_op, traits_of
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Jaxpr, Value, Values, Var
from prim.rewriting import identities
from prim.rewriting.limits.expand import Formulas, LocalSeries, Point
from prim.rewriting.limits.series import NoSeries
from prim.rewriting.limits.substitute import Patch, patch_for, smoothness, unit_for
from prim.rewriting.straight_through import straight_through

Steps = list[tuple[Eqn, LocalSeries]]

_FIRST_LOOK = 8  # terms, which show whether some cancel
_ORDERINGS = (lax.lt_p, lax.le_p, lax.gt_p, lax.ge_p)
_CANCELLING = (lax.add_p, lax.sub_p, lax.log_p)
_SQUARES = (lax.mul_p, lax.dot_general_p, lax.integer_pow_p, lax.square_p)
_SIZES = (*_SQUARES, lax.abs_p, lax.reduce_sum_p, lax.reduce_max_p, lax.broadcast_in_dim_p)


class _Found(NamedTuple):
    point: Point
    local: LocalSeries
    cancels: bool  # whether the formula's own value loses digits near the point


def with_series(jaxpr: Jaxpr) -> Jaxpr:
    """The same values. Near such a point, a formula takes its derivatives from its series."""
    if not any(_is_root(eqn) or _is_test(eqn) for eqn in jaxpr.eqns):
        return jaxpr
    body = cse(jaxpr)
    found, guarded = _search(body)
    formulas, patches = Formulas(body, found), dict[Var, Patch]()
    for var, (point, local, _) in found.items():
        with suppress(NoSeries, OverflowError):
            patches[var] = patch_for(point, var, formulas, unit_for(local, var.aval.dtype))
    if not patches and not guarded:
        return jaxpr
    active = active_variables(body, (True,) * len(body.invars))
    noisy = {var for var in patches if found[var].cancels and not body.effects}

    def run(*args: Value) -> Values:
        # Derivatives need a noisy formula's true value too. So what follows runs on that, and
        # once more on the values that f itself has, for its results and its tests.
        around, own = Environment(body, args), dict[Var, Value]()

        def apply(eqn: Eqn, xs: Values) -> Values:
            outs = plain = jaxprs.bind(eqn, xs)
            if any(among(eqn.outvars, guarded)):  # opened and wrapped, so that no repair knows it
                (y,) = jaxprs.evaluate(bodies_of(eqn)[0], xs) if is_group(eqn) else outs
                outs = plain = [straight_through(y, lax.stop_gradient(y))]
            if any(differs := among(eqn.invars, own)):
                given = zip(eqn.invars, differs, lax.stop_gradient(xs))
                plain = jaxprs.bind(eqn, [own[v] if is_own else x for v, is_own, x in given])
            for k, var in enumerate(eqn.outvars):
                if not is_inexact(var.aval):
                    outs[k] = plain[k]
                elif any(differs) or var in noisy:
                    own[var] = lax.stop_gradient(plain[k])
            around.update(pairs := list(zip(eqn.outvars, outs)))
            patched = lambda v, y: patches[v].applied(y, around, active, v in noisy)
            return [patched(v, y) if v in patches else y for v, y in pairs]

        outs = around.run(body, jaxprs.keeping_sources(apply))
        results = zip(outs, body.outvars, among(body.outvars, own))
        return [straight_through(y, own[v]) if differs else y for y, v, differs in results]

    return jax.make_jaxpr(run)(*body.in_avals)


def _search(jaxpr: Jaxpr) -> tuple[dict[Var, _Found], set[Var]]:
    """The formulas to repair, but for those that serve only another, and the guarded roots."""
    formulas, bounds = Formulas(jaxpr), Bounds(jaxpr)
    active = active_variables(jaxpr, (True,) * len(jaxpr.invars))
    zeros = {eqn: list(_zeros_of_roots(eqn, formulas, bounds, active)) for eqn in jaxpr.eqns}
    roots, expanded = [p for points in zeros.values() for p in points], dict[Point, Steps]()
    guards = [p for eqn in jaxpr.eqns for p in _guarded_points(eqn, formulas, bounds, active)]
    found, functions = dict[Var, _Found](), dict[Point, set[Var]]()
    order = lambda found: smoothness(found.local, found.point)
    for point in dict.fromkeys(roots + guards):
        if not point.is_root and any(point.var in functions[root] for root in roots):  # it is done
            continue
        steps = expanded[point] = formulas.expand(point, _FIRST_LOOK)
        functions[point] = {point.var, *(eqn.outvars[0] for eqn, _ in steps)}
        for var, new in _improved(point, steps, formulas.around).items():
            if var not in found or order(new) > order(found[var]):
                found[var] = new
    guarded, source = set[Var](), lambda x: id(formulas.around.before(x, *_SIZES))
    at_zero = [e for e in jaxpr.eqns if _is_test(e) and formulas.number(e.invars[1]) == 0]
    for eqn in (e for e in jaxpr.eqns if zeros[e] or library.function_of(e) == "norm"):
        sizes = set(map(source, (*eqn.invars, *eqn.outvars)))
        tests = {e.outvars[0] for e in at_zero if source(e.invars[0]) in sizes}
        steps = [step for point in zeros[eqn] for step in expanded[point]]
        if (kept := _beside_a_guard(eqn.outvars[0], tests, steps, found, formulas)) is not None:
            found = {var: f for var, f in found.items() if f.point not in zeros[eqn] or var in kept}
            guarded.add(eqn.outvars[0])
    for point in dict.fromkeys(f.point for f in found.values()):
        compares = lambda f: any(limit.is_signed for limit in f.local.limits)
        whole = {var for var, f in found.items() if f.point == point and not compares(f)}
        inside = functions[point] - _needed(jaxpr, whole)
        found = {var: f for var, f in found.items() if f.point != point or var not in inside}
    return found, guarded


def _beside_a_guard(
    root: Var, tests: set[Var], steps: Steps, found: Container[Var], formulas: Formulas
) -> set[Var] | None:
    """`u / where(r > 0, r, 1)` hides a pole, against which a repaired 0 in `tanh(r)` would win.

    If the root is used beside a test of its 0 that no series takes in: the series that take one in.
    """
    jumps = (e for e, x in steps if x.at and x.at.number() != x.sides[0].number())
    tests |= {e.outvars[0] for e in jumps if _is_test(e) or e.primitive is lax.sign_p}
    after, jaxpr = set(tests), formulas.jaxpr
    for eqn in jaxpr.eqns if tests else ():
        after.update(eqn.outvars if any(among(eqn.invars, after)) else ())
    kept = {var for var in after if var in found}
    if not tests or tests.isdisjoint(_needed(jaxpr, kept)):
        return None
    own = lambda e: any(among([formulas.around.source(e.invars[0])], tests))
    chosen = {e.outvars[0] for e in jaxpr.eqns if e.primitive is lax.select_n_p and own(e)}
    return kept if root in _needed(jaxpr, kept | tests | chosen) else None


def _improved(point: Point, steps: Steps, around: Environment) -> dict[Var, _Found]:
    """The results that have more derivatives at the point than the chain rule gives them."""
    right = {point.var: 1 if point.is_root and point.power == 1 else math.inf}  # below this order
    found, lowest, cancelled = {}, dict[Var, float](), set[Var]()
    for eqn, local in steps:
        var, exists, series = eqn.outvars[0], smoothness(local, point), local.sides[0]
        given = min(right.get(x, math.inf) for x in variables(eqn.invars)) if local.at else 0
        before = min(lowest.get(x, math.inf) for x in variables(eqn.invars))
        lowest[var] = series.lowest
        is_small = before < series.lowest and series.end < math.inf
        if any(among(eqn.invars, cancelled)) or (is_small and eqn.primitive in _CANCELLING):
            cancelled.add(var)
        if not is_inexact(var.aval):
            given = exists
        elif exists > max(given, 1):
            if not identities.squares_a_root(eqn, around):
                found[var] = _Found(point, local, var in cancelled)
            given = exists
        right[var] = min(given, exists)
    return found


def _needed(jaxpr: Jaxpr, cut: Container[Var]) -> set[Var]:
    """The variables that reach the result by another way than through those that are cut."""
    needed = set(variables(jaxpr.outvars))
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(var in needed and var not in cut for var in eqn.outvars):
            needed.update(variables(eqn.invars))
    return needed


def _is_root(eqn: Eqn) -> bool:
    return eqn.primitive in (lax.rsqrt_p, lax.pow_p) or identities.is_root(eqn)


def _is_test(eqn: Eqn) -> bool:
    return eqn.primitive in (lax.eq_p, lax.ne_p, *_ORDERINGS)


def _zeros_of_roots(
    eqn: Eqn, formulas: Formulas, bounds: Bounds, active: Container[Var]
) -> Iterator[Point]:
    """What is under the root comes first, and then whatever that is a multiple of."""
    if not _is_root(eqn) or eqn.outvars[0] not in active or is_complex(eqn.outvars[0].aval):
        return
    if eqn.primitive is lax.pow_p and (formulas.number(eqn.invars[1]) or 0) % 1 != 0.5:
        return
    if eqn.primitive not in (lax.sqrt_p, lax.rsqrt_p, lax.pow_p) and our_op(eqn) != "sqrt":
        yield Point(eqn.outvars[0], is_root=True)
        return
    atom = eqn.invars[0]
    while bounds[atom][0] <= 0:
        yield Point(atom, power=2, is_root=True, is_bounded=bounds[atom][0] == 0)
        inner = formulas.around.producer(atom)
        scales = inner and inner.primitive in (lax.mul_p, lax.div_p, lax.select_n_p)
        if not inner or not (scales or is_copy(inner)):
            return
        factors = inner.invars[: 1 if inner.primitive is lax.div_p else None]
        operands = [x for x, moves in zip(factors, among(factors, active)) if moves]
        if len(operands) > 1:
            operands = [x for x in operands if bounds[x][0] == 0]
        if not operands:
            return
        atom = max(operands, key=lambda x: x.aval.ndim)


def _guarded_points(
    eqn: Eqn, formulas: Formulas, bounds: Bounds, active: Container[Var]
) -> Iterator[Point]:
    if not _is_test(eqn) or not any(among(eqn.invars, active)) or is_complex(eqn.invars[0].aval):
        return
    var, centre = eqn.invars[:: 1 if among(eqn.invars, active)[0] else -1]
    if eqn.primitive in _ORDERINGS and not formulas.number(centre) == 0 == bounds[var][0]:
        return
    yield from _solutions(var, centre, formulas, active)


def _solutions(
    var: Var, centre: Atom | float, formulas: Formulas, active: Container[Var]
) -> Iterator[Point]:
    """`var == centre`, and then what that may mean for the value that `var` is a function of."""
    while True:
        if not isinstance(centre, float) and (number := formulas.number(centre)) is not None:
            centre = number
        yield Point(var, centre)
        eqn = formulas.around.producer(var)
        if eqn is None or not (is_copy(eqn) or traits_of(eqn).layout is Layout.ENTRYWISE):
            return
        moves = among(eqn.invars, active)
        var, others = eqn.invars[moves.index(True)], eqn.invars[moves.index(True) - 1]
        if is_complex(var.aval) or not isinstance(centre, float):
            return
        if is_copy(eqn):
            continue
        if centre:
            return
        if eqn.primitive is lax.sub_p:
            centre = others
        elif eqn.primitive is lax.add_p and (number := formulas.number(others)) is not None:
            centre = -number
        elif eqn.primitive is lax.log_p:
            centre = 1.0
        elif eqn.primitive not in (lax.mul_p, lax.div_p) and len(eqn.invars) > 1:
            return
