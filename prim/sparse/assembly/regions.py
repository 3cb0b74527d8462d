"""Make one call of each long stretch of code that does the same to every row of its arrays.

Its derivatives are calls too, with any loops, branches and rules inside them. The assembly
takes each as a small matrix for each row.
"""

from collections import defaultdict

from jax import lax

from prim.core.recompute import Recomputed
from prim.graph import autodiff, bodies, compat, jaxprs, walker
from prim.graph.batch_axes import common_axes
from prim.graph.calls import call_of, op_p
from prim.graph.constants import Constants
from prim.graph.dataflow import among, dependents, is_inexact, variables
from prim.graph.equations import reaches_outside
from prim.graph.types import Eqn, Jaxpr, Mask, Var
from prim.graph.values import selected
from prim.sparse.linear_maps import WIDEST_ROW

# Equations. A shorter stretch, or one in a short function, runs faster one equation at a time.
_LONG = 24


def with_regions(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """An equation's stage counts the equations that mix rows on the way to it. So those of one
    stage that are joined by their operands can run together."""
    varying = dependents(jaxpr, active)
    stages: dict[Var, int] = defaultdict(int)
    axes: dict[Var, int] = {}  # of the rows, in each result of a region
    leaders: dict[Var, Var] = {}

    def leader(var: Var) -> Var:
        while leaders[var] is not var:
            leaders[var] = leaders[leaders[var]]
            var = leaders[var]
        return var

    order = []
    for eqn in jaxpr.eqns:
        operands = selected(eqn.invars, among(eqn.invars, varying))
        stage = max((stages[var] for var in operands), default=-1)
        joined = {var for var in operands if var in axes and stages[var] == stage}
        rows = _rows(eqn, varying, {var: axes[var] for var in joined}) if operands else None
        if rows is not None and (joined or eqn.primitive not in (lax.add_p, lax.sub_p)):
            axes.update(zip(eqn.outvars, rows))
            first = leaders[eqn.outvars[0]] = eqn.outvars[0]
            leaders.update(dict.fromkeys([*map(leader, joined), *eqn.outvars], first))
        order.append((stage, eqn.outvars[0] not in axes if eqn.outvars else True, eqn))
        stages.update(dict.fromkeys(eqn.outvars, stage + order[-1][1]))
    groups: dict[Var, list[Eqn]] = {}
    for _, is_mixing, eqn in sorted(order, key=lambda item: item[:2]):
        groups.setdefault(eqn if is_mixing else leader(eqn.outvars[0]), []).append(eqn)
    users = defaultdict(set, {var: {None} for var in variables(jaxpr.outvars)})
    for key, eqns in groups.items():
        for var in (var for eqn in eqns for var in variables(eqn.invars)):
            users[var].add(key)
    constants = Constants(jaxpr)
    fixed, eqns = [e for e in jaxpr.eqns if all(v in constants for v in e.outvars)], list[Eqn]()
    for key, group in groups.items():
        made = {var: None for eqn in group for var in eqn.outvars}
        steps = [e for eqn in group for e in _inside(eqn)] if key in axes else []
        is_long = len(steps) >= _LONG and len(jaxpr.eqns) >= 4 * _LONG
        if not is_long and not any(bodies.form_of(e) in bodies.CONTROL for e in steps):
            eqns += group
            continue
        taken = {
            v: None
            for eqn in group
            for v in variables(eqn.invars)
            if v not in made and v not in constants
        }
        results, size = [var for var in made if users[var] - {key}], key.aval.shape[axes[key]]
        if (
            sum(v.aval.size for v in (*taken, *results) if v in varying and is_inexact(v.aval))
            > WIDEST_ROW * size
        ):
            eqns += group
            continue
        own = {var: value for var, value in zip(jaxpr.constvars, jaxpr.consts) if var in constants}
        body = jaxprs.dce(compat.build_jaxpr(jaxpr, own, [*taken], results, fixed + group))
        call = {"call": Recomputed(body, compat.Settings.current())}
        eqns.append(
            group[-1].replace(primitive=op_p, invars=[*taken], outvars=results, params=call)
        )
    return jaxprs.dce(compat.build_jaxpr(jaxpr, eqns=eqns))


def _inside(eqn: Eqn) -> list[Eqn]:
    inner = [] if call_of(eqn) else bodies.bodies_of(eqn)
    return [eqn, *(step for body in inner for step in walker.equations(body))]


def _rows(eqn: Eqn, varying: set[Var], given: dict[Var, int]) -> list[int] | None:
    """The longest axis that runs through it and agrees with the given ones, in each result."""
    if reaches_outside(eqn) or not all(map(autodiff.has_forward_mode, _inside(eqn))):
        return None
    chosen = among(eqn.invars, varying)
    operands, best, longest = selected(eqn.invars, chosen), None, 0
    for ins, outs in common_axes(eqn, chosen, (True,) * len(eqn.outvars)):
        size = operands[0].aval.shape[ins[0]]
        widths = (var.aval.size / max(size, 1) for var in operands if var not in given)
        if not given and (max(widths) > size or eqn.primitive is lax.gather_p):
            continue  # these are the features of rows that it mixes
        if size > longest and all(given.get(var, a) == a for var, a in zip(operands, ins)):
            best, longest = outs, size
    return best
