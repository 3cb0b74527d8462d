"""Take masks of kept entries into and out of `scan`, `cond` and `checkpoint`.

A mask is None for a value that needs none. `while_loop` has only forward mode, in which a select
discards a NaN by itself.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import compat, jaxprs
from prim.core.values import Values

Body = Callable[[Values, Values], Values]  # of a body's operands, and the masks of its results


def is_region(eqn: JaxprEqn) -> bool:
    """Whether it is control flow that can be run twice, and whose masks need no sharding."""
    if eqn.primitive.name not in ("scan", "cond", "remat2", "checkpoint"):
        return False
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or eqn.params.get("branches_platforms") or eqn.params.get("length") == 0:
        return False
    return not any(compat.is_split(aval) or compat.varying_axes(aval) for aval in avals)


def bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
    return list(map(compat.closed, eqn.params.get("branches") or [eqn.params["jaxpr"]]))


def carried(eqn: JaxprEqn) -> int:
    return compat.scan_arity(eqn)[1] if eqn.primitive.name == "scan" else 0


def backwards(
    eqn: JaxprEqn, functions: Sequence[Body], xs: Values, outs: Values, nothing: Values
) -> tuple[Values, Values]:
    """The masks of the operands, and those that `forwards` takes, from the masks of the results.

    For each body, a function gives its operands' masks. `nothing` has a mask that keeps no entry,
    for each operand that needs one.
    """
    if eqn.primitive.name == "cond":
        branch = lambda f: _like([None, *f(xs[1:], outs)], nothing)
        return lax.switch(xs[0], [partial(branch, f) for f in functions]), outs
    if eqn.primitive.name != "scan":
        return functions[0](xs, outs), outs
    (constants, start, sequences), (none, no_carry, _) = _parts(eqn, xs), _parts(eqn, nothing)

    def record(carry: Values, items: Values) -> tuple[Values, Values]:
        results = jaxprs.evaluate(eqn.params["jaxpr"], [*constants, *carry, *items])
        return results[: len(carry)], carry

    def step(masks: Any, given: Any) -> Any:
        (so_far, later), (carry, items, stacked) = masks, given
        fixed, earlier, each = _parts(
            eqn, functions[0]([*constants, *carry, *items], later + stacked)
        )
        so_far = jax.tree.map(operator.or_, so_far, _like(fixed, none))
        return (so_far, _like(earlier, no_carry)), (later, each)

    carries, stacked = _scan(eqn, record, start, sequences)[1], outs[len(start) :]
    masks, given = (none, _like(outs, no_carry)), (carries, sequences, stacked)
    (fixed, first), (each_step, each) = _scan(eqn, step, masks, given, turned=True)
    return [*fixed, *first, *each], each_step + stacked


def forwards(eqn: JaxprEqn, functions: Sequence[Body], xs: Values, masks: Values) -> Values:
    """The region, with a function in each body's place. A scan takes masks for each step."""
    if eqn.primitive.name == "cond":
        return lax.switch(xs[0], [partial(f, xs[1:], masks) for f in functions])
    if eqn.primitive.name != "scan":
        return compat.rebuild_region(eqn, lambda *xs: functions[0](list(xs), masks))(*xs)
    constants, start, sequences = _parts(eqn, xs)

    def step(carry: Values, given: Any) -> tuple[Values, Values]:
        results = functions[0]([*constants, *carry, *given[0]], given[1])
        return results[: len(carry)], results[len(carry) :]

    carry, stacked = _scan(eqn, step, start, (sequences, masks))
    return carry + stacked


def _like(masks: Values, nothing: Values) -> Values:
    """Branches and steps must agree on which masks there are."""
    return [none if none is None or mask is None else mask for mask, none in zip(masks, nothing)]


def _parts(eqn: JaxprEqn, xs: Values) -> tuple[Values, Values, Values]:
    """A scan's constants, carry and sequences."""
    fixed, carried = compat.scan_arity(eqn)
    return xs[:fixed], xs[fixed : fixed + carried], xs[fixed + carried :]


def _scan(eqn: JaxprEqn, step: Any, carry: Any, sequences: Any, turned: bool = False) -> Any:
    length, reverse, unroll = (eqn.params[name] for name in ("length", "reverse", "unroll"))
    return lax.scan(step, carry, sequences, length, reverse != turned, unroll)
