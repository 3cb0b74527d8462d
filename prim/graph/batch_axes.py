"""Which axes an equation does not mix, through its bodies and its rules.

`axes.py` says what a batch axis is. They hold for values, and so for derivatives of every order.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax import lax

from prim.graph import autodiff, axes, bodies, library
from prim.graph.calls import Call, call_of
from prim.graph.dataflow import is_inexact, shape_of
from prim.graph.equations import our_op, traits_of
from prim.graph.traits import FUNCTIONS, Form, Layout
from prim.graph.types import Eqn, Jaxpr, Literal, Mask, Var
from prim.graph.values import selected, spread

BatchAxes = frozenset[tuple[int, int]]  # pairs (the result's axis, the operand's), of sizes above 1
Sources = dict[int, BatchAxes]  # of one value, by the places of the operands that it depends on

_STEP = -1  # in a scan's body, the axis of the steps


class _Within(NamedTuple):
    rules: int = 2  # how many more to read. A rule may call its own function, so none is the last.
    is_ours: bool = False  # the branches in our ops are only ways of computing the same thing


_TOP = _Within()


def batch_axes_of(eqn: Eqn, within: _Within = _TOP) -> list[Sources]:
    """For each result."""
    row, form, call = traits_of(eqn), bodies.form_of(eqn), call_of(eqn)
    if row.layout is not Layout.BODY and (call is None or call.is_ours):
        return _by_table(eqn, axes.entrywise if row.layout is Layout.ENTRYWISE else row.batch_axes)
    if form is Form.SHARD_MAP:
        return _by_table(eqn, axes.none)
    if call and (mapping := call.mapping()):
        return _of_examples(eqn, *mapping, within)
    if (declared := FUNCTIONS.get(our_op(eqn) or "")) and declared.layout is Layout.ROWS:
        return _by_table(eqn, declared.batch_axes)
    if eqn.primitive is lax.linear_solve_p:
        return _of_a_solve(eqn, within)
    if form in (Form.CUSTOM, Form.CALL):
        within = within._replace(is_ours=call is not None and call.is_ours)
        found = _of_a_function(eqn, within)
        if row.layout is Layout.BODY:
            return found
        # A user's op promises this of the operands that it is differentiated in.
        smooth, promised = autodiff.differentiable(eqn), _by_table(eqn, axes.entrywise)
        return [a | {i: b[i] for i in b if smooth[i]} for a, b in zip(found, promised)]
    xs = _themselves(eqn)
    if form in (Form.SCAN, Form.WHILE):
        return _of_a_loop(eqn, xs, within)
    index = xs[: form is Form.COND]
    branches = [_through(body, xs[len(index) :], within) for body in bodies.bodies_of(eqn)]
    return [_merged([*outs, *index * (not within.is_ours)]) for outs in zip(*branches)]


def is_entrywise(eqn: Eqn) -> bool:
    """Whether it works entry by entry, on operands that broadcast as in NumPy."""
    layout = traits_of(eqn).layout
    if layout is not Layout.BODY or bodies.form_of(eqn) not in (Form.CUSTOM, Form.CALL):
        return layout is Layout.ENTRYWISE
    for var, sources, lined_up in zip(
        eqn.outvars, batch_axes_of(eqn), _by_table(eqn, axes.entrywise)
    ):
        for i, pairs in sources.items():
            axes_of_operand = sum(n != 1 for n in shape_of(eqn.invars[i]))
            if (
                pairs != lined_up[i]
                or len(pairs) < axes_of_operand
                or var.aval.ndim < eqn.invars[i].aval.ndim
            ):
                return False
    return len({shape_of(var) for var in eqn.outvars}) == 1


def common_axes(
    eqn: Eqn, chosen: Mask, results: Mask | None = None
) -> list[tuple[list[int], list[int]]]:
    """The axes that run through all the chosen operands and results, by default the floats.

    Each is given by its place in each of those operands, and in each of those results.
    """
    places = selected(range(len(chosen)), chosen)
    outs = selected(batch_axes_of(eqn), results or [is_inexact(v.aval) for v in eqn.outvars])
    if not outs or not all(i in sources for sources in outs for i in places):
        return []
    found = []
    for _, first in sorted(outs[0][places[0]]):
        bs = [{a: b for b, a in sources[places[0]]}.get(first) for sources in outs]
        rows = {tuple(dict(sources[i]).get(b) for i in places) for sources, b in zip(outs, bs)}  # type: ignore[arg-type]
        if len(rows) == 1 and None not in (row := rows.pop()):
            found.append((list(row), bs))
    return found  # type: ignore[return-value]


def has_own_rule(eqn: Eqn) -> bool:
    """Whether its derivative is a rule that may depend on more than its body does.

    That of a private op of ours may: a determinant is read off factors, and moves with the matrix.
    """
    if call := call_of(eqn):
        return call.has_rule and (not call.is_ours or call.name.startswith("_"))
    return eqn.primitive is not lax.linear_solve_p and not library.has_jax_rule(eqn)


def _by_table(eqn: Eqn, rule: axes.AxisRule) -> list[Sources]:
    return [
        {
            i: BatchAxes((int(b), int(a)) for b, a in rule(eqn, i, x, out) if out[b] == x[a] != 1)
            if x and out
            else BatchAxes()
            for i, x in enumerate(map(shape_of, eqn.invars))
        }
        for out in map(shape_of, eqn.outvars)
    ]


def _themselves(eqn: Eqn) -> list[Sources]:
    shapes = enumerate(map(shape_of, eqn.invars))
    return [{i: BatchAxes((a, a) for a, n in enumerate(shape) if n != 1)} for i, shape in shapes]


def _merged(several: Iterable[Sources]) -> Sources:
    """Of a value that depends on all that these do."""
    merged: Sources = {}
    for sources in several:
        for i, pairs in sources.items():
            merged[i] = merged.get(i, pairs) & pairs
    return merged


def _after(step: Iterable[tuple[int, int]], sources: Sources) -> Sources:
    links = [*step, (_STEP, _STEP)]
    return {
        i: BatchAxes((c, a) for c, middle in links for b, a in pairs if b == middle)
        for i, pairs in sources.items()
    }


def _through(jaxpr: Jaxpr, xs: Sequence[Sources], within: _Within) -> list[Sources]:
    known = dict(zip(jaxpr.invars, xs))
    read = lambda atom: {} if isinstance(atom, Literal) else known.get(atom, {})
    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if any(operands):
            for var, steps in zip(eqn.outvars, batch_axes_of(eqn, within)):
                known[var] = _merged(_after(step, operands[i]) for i, step in steps.items())
    return list(map(read, jaxpr.outvars))


@bodies.once_for_each_body
def _of_a_function(eqn: Eqn, within: _Within) -> list[Sources]:
    xs, smooth = _themselves(eqn), autodiff.differentiable(eqn)
    try:
        outs = _through(bodies.bodies_of(eqn)[0], xs, within)
        if not within.rules or not has_own_rule(eqn) or not any(smooth):
            return outs
        rule = autodiff.tangent_map(eqn, smooth)
        deeper = within._replace(rules=within.rules - 1)
        slopes = spread(_through(rule.jaxpr, xs + selected(xs, smooth), deeper), rule.outputs)
    except Exception:  # a user's rule may raise anything, and JAX cannot transpose every one
        return _by_table(eqn, axes.none)
    outs = [_merged([out, slope or {}]) for out, slope in zip(outs, slopes)]
    # An operand that shows nowhere may still be there for a rule of a higher order.
    unseen = {
        i: BatchAxes() for i, s in enumerate(smooth) if s and not any(i in out for out in outs)
    }
    return [out | unseen for out in outs]


def _of_a_solve(eqn: Eqn, within: _Within) -> list[Sources]:
    """Its derivatives apply the matrix, its inverse and their transposes, in any order."""
    xs, lengths = _themselves(eqn), eqn.params["const_lengths"]
    ends, count = list(itertools.accumulate(lengths, initial=0)), len(xs) - sum(lengths)
    outs = xs[ends[-1] :] + [{}] * (len(eqn.outvars) - count)
    while True:
        before = list(outs)
        for jaxpr, start, stop in zip(eqn.params["jaxprs"], ends, ends[1:]):
            found = _through(jaxpr, xs[start:stop] + outs[:count], within) if jaxpr else []
            outs[: len(found)] = map(_merged, zip(outs, found))
        if outs == before:
            return outs


def _of_examples(
    eqn: Eqn, each: Call, batched: Mask, summed: Mask, within: _Within
) -> list[Sources]:
    invars, outvars = (list(map(Var, avals)) for avals in (each.in_avals, each.out_avals))
    found = batch_axes_of(
        eqn.replace(invars=invars, outvars=outvars, params={"call": each}), within
    )

    def widened(pairs: BatchAxes, i: int, is_total: bool) -> BatchAxes:
        is_batched = batched[i] and not is_total and shape_of(eqn.invars[i])[0] != 1
        return BatchAxes(
            [(b + (not is_total), a + batched[i]) for b, a in pairs] + [(0, 0)] * is_batched
        )

    return [{i: widened(pairs, i, s) for i, pairs in out.items()} for out, s in zip(found, summed)]


def _of_a_loop(eqn: Eqn, xs: list[Sources], within: _Within) -> list[Sources]:
    (constants, carry, others), (step, *test) = bodies.loop_parts(eqn, xs), bodies.bodies_of(eqn)
    items = [] if test else [{i: BatchAxes((b - 1, a) for b, a in x[i]) for i in x} for x in others]
    while True:
        outs = _through(step, constants + carry + items, within)
        going = _through(test[0], others + carry, within) if test else []
        grown = [
            {
                i: BatchAxes(pair for pair in pairs if pair[0] != _STEP)
                for i, pairs in merged.items()
            }
            for merged in (_merged([old, new, *going]) for old, new in zip(carry, outs))
        ]
        if grown == carry:
            stacked = outs[len(carry) :]
            return carry + [{i: BatchAxes((b + 1, a) for b, a in y[i]) for i in y} for y in stacked]
        carry = grown
