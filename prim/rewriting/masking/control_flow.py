"""Take the kept entries of the results of `scan`, `cond` and `checkpoint` back to their operands.

A mask is None for a value that needs none. `while_loop` has only forward mode, in which a select
discards a NaN by itself.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import jax

from prim.graph import compat, jaxprs
from prim.graph.bodies import bodies_of, form_of, loop_parts, scan_like, switch_like
from prim.graph.traits import Form
from prim.graph.types import Eqn, Value, Values

Body = Callable[[Values, Values], Values]  # of a body's operands, and the masks of its results


def can_run_twice(eqn: Eqn) -> bool:
    """Whether it is control flow that can be run twice, and whose masks need no sharding."""
    if form_of(eqn) not in (Form.SCAN, Form.COND, Form.CHECKPOINT):
        return False
    if eqn.effects or eqn.params.get("length") == 0:
        return False
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    return not any(compat.is_split(aval) or compat.varying_axes(aval) for aval in avals)


def carried(eqn: Eqn) -> int:
    return compat.scan_arity(eqn)[1] if form_of(eqn) is Form.SCAN else 0


def backwards(
    eqn: Eqn, functions: Sequence[Body], xs: Values, outs: Values, nothing: Values
) -> tuple[Values, Values]:
    """The masks of the operands, and those of each step's results, from the masks of the results.

    For each body, a function gives its operands' masks. `nothing` has a mask that keeps no entry,
    for each operand that needs one.
    """
    if form_of(eqn) is Form.COND:
        branch = lambda f: _like([None, *f(xs[1:], outs)], nothing)
        return switch_like(eqn, xs[0], [partial(branch, f) for f in functions]), outs
    if form_of(eqn) is not Form.SCAN:
        return functions[0](xs, outs), outs
    constants, start, sequences = loop_parts(eqn, xs)
    none, no_carry, _ = loop_parts(eqn, nothing)

    def record(carry: Values, items: Values) -> tuple[Values, Values]:
        results = jaxprs.evaluate(bodies_of(eqn)[0], [*constants, *carry, *items])
        return results[: len(carry)], carry

    def step(masks: Value, given: Value) -> Value:
        (so_far, later), (carry, items, stacked) = masks, given
        fixed, earlier, each = loop_parts(
            eqn, functions[0]([*constants, *carry, *items], later + stacked)
        )
        so_far = jax.tree.map(operator.or_, so_far, _like(fixed, none))
        return (so_far, _like(earlier, no_carry)), (later, each)

    carries, stacked = scan_like(eqn, record, start, sequences)[1], outs[len(start) :]
    masks, given = (none, _like(outs, no_carry)), (carries, sequences, stacked)
    (fixed, first), (each_step, each) = scan_like(eqn, step, masks, given, turned=True)
    return [*fixed, *first, *each], each_step + stacked


def _like(masks: Values, nothing: Values) -> Values:
    """Branches and steps must agree on which masks there are."""
    return [none if none is None or mask is None else mask for mask, none in zip(masks, nothing)]
