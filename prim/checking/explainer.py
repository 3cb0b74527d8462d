"""`prim.explain`: where a NaN or an infinity in a derivative was born."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from prim.checking import derivatives
from prim.checking.boundaries import Tie, find_ties
from prim.checking.remedies import FOR_AN_OVERFLOW, FOR_REPEATS, for_an_input, remedy_for
from prim.checking.subject import Flat, Subject
from prim.checking.suspects import Evidence, disarmed, find_suspects, is_users_group
from prim.graph import jaxprs, walker
from prim.graph.equations import differentiated_by, name_of
from prim.graph.types import Eqn, Jaxpr, Values

Entry = tuple[int, ...]

_MOST_SUSPECTS = 12  # each takes one more run of f to rule out


@dataclass(frozen=True)
class Explanation:
    """The result of `prim.explain`.

    Attributes:
        ok: whether the value and all derivatives up to `order` are finite.
        order: if not ok, the lowest order that is not finite. The value is order 0.
        op, source: the op at fault, and the file and line that call it.
        input, entry: the first entry of f's inputs whose derivative is not finite, or at order 0
            the first such entry of the op's operand.
        ties: each selection that is exactly on its boundary, with its `op`, `source` and `entry`.
    """

    ok: bool
    order: int
    op: str | None = None
    source: str | None = None
    input: str | None = None
    entry: tuple[int, ...] | None = None
    detail: str = ""
    remedy: str = ""
    ties: tuple[Tie, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join([self._verdict(), *map(str, self.ties)])

    def _verdict(self) -> str:
        if self.ok:
            return f"All is finite: the value, and the derivatives up to order {self.order}."
        what = f"The derivative of order {self.order}" if self.order else "The value (order 0)"
        where = f": it starts in {self.op}, at {self.source}" if self.op else ""
        lines = [
            f"{what} is not finite{where}.",
            self.input and f"Input: {self.input}, entry {self.entry}.",
            self.detail,
            f"Remedy: {self.remedy}",
        ]
        return "\n".join(line for line in lines if line)


def explain(f: Callable[..., Any], *args: Any, order: int = 1) -> Explanation:
    """Find the first op at which f's value or a derivative, up to `order`, turns non-finite.

    It looks inside `jit`, `scan`, `cond` and `while_loop`, and passes over an infinity that does no
    harm, such as a masked logit. It also lists the ties, where a finite derivative may be wrong.

    >>> import jax.numpy as jnp, prim
    >>> found = prim.explain(lambda x: jnp.sqrt(x).sum(), jnp.array([1.0, 0.0]))
    >>> found.op, found.order, found.input, found.entry
    ('sqrt', 1, 'x', (1,))
    """
    if isinstance(order, bool) or not isinstance(order, (int, np.integer)) or order < 0:
        raise ValueError(f"explain: order is {order!r}. Give a whole number, 0 or more.")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError(
            "explain: args are being traced. Call it outside jit, on the jitted function."
        )
    subject = Subject(f, args, {})
    inputs = list(map(jnp.asarray, subject.inputs))
    jaxpr = walker.inline(jax.make_jaxpr(subject)(inputs), is_users_group)
    with jax.debug_nans(False), jax.debug_infs(False):
        found = _search(subject, jaxpr, inputs, int(order))
        return replace(found, ties=find_ties(jaxpr, inputs) if order else ())


def _search(f: Subject, jaxpr: Jaxpr, inputs: Values, order: int) -> Explanation:
    for k in range(order + 1):
        try:
            results = _derivative(partial(jaxprs.evaluate, jaxpr), inputs, k)
        except NotImplementedError:
            if (eqn := next(filter(_repeats_factors, walker.equations(jaxpr)), None)) is None:
                raise
            source = source_info_util.summarize(eqn.source_info)
            detail = "JAX raises: it has no derivative for a product whose indices may repeat."
            return Explanation(False, k, name_of(eqn), source, detail=detail, remedy=FOR_REPEATS)
        if not _finite(results):
            return _explained(f, jaxpr, inputs, k, results)
    return Explanation(True, order)


def _repeats_factors(eqn: Eqn) -> bool:
    return eqn.primitive is jax.lax.scatter_mul_p and not eqn.params["unique_indices"]


def _finite(arrays: Any) -> bool:
    return all(bool(jnp.isfinite(array).all()) for array in arrays)


def _first(mask: Any) -> Entry:
    return tuple(map(int, np.argwhere(np.asarray(mask))[0]))


def _derivative(f: Flat, inputs: Values, order: int) -> Values:
    """In reverse mode, which meets every NaN that forward mode does, if f allows it."""
    if order == 0:
        return jax.jit(lambda xs: f(xs))(inputs)
    count = len(inputs)
    point = [*inputs, *map(derivatives.uneven, jax.eval_shape(f, inputs))]
    direction = list(map(derivatives.uneven, point))
    try:
        return jax.jit(derivatives.reverse(f, count, order))(point, direction)[-1][:count]
    except ValueError:  # a while_loop
        return jax.jit(derivatives.forward(f, order))(inputs, direction[:count])[-1]


def _explained(
    f: Subject, jaxpr: Jaxpr, inputs: Values, order: int, results: Values
) -> Explanation:
    matches_inputs = order > 0 and [r.shape for r in results] == [x.shape for x in inputs]
    name, entry = _first_fault(f.names, results if matches_inputs else inputs)
    failure = partial(Explanation, False, order, input=name, entry=entry)
    suspects = find_suspects(jaxpr, inputs, order) or find_suspects(jaxpr, inputs, order, True)
    if not suspects:
        if given := _first_fault(f.names, inputs)[0]:
            return failure(detail=f"{given} is not finite as given.", remedy=for_an_input(jaxpr))
        detail = "No op is at fault: a constant is not finite, or a product of slopes overflows."
        return failure(detail=detail, remedy=FOR_AN_OVERFLOW)

    def is_enough(eqn: Eqn) -> bool:
        return not _finite(_derivative(disarmed(jaxpr, set(suspects) - {eqn}), inputs, order))

    first = list(suspects)[:_MOST_SUSPECTS]
    eqn = first[0] if len(first) == 1 else next(filter(is_enough, first), first[0])
    op, source = differentiated_by(eqn) or name_of(eqn), source_info_util.summarize(eqn.source_info)
    if name is None:
        failure = partial(
            failure, input=f"the operand of {op}", entry=_first(suspects[eqn].entries)
        )
    if differentiated_by(eqn):
        detail = f"A high-order operator takes derivatives of {op} there."
    else:
        detail = _detail(op, suspects[eqn])
    entries, operands = suspects[eqn]
    is_infinite = any(np.any(np.isinf(x) & entries) for x in operands)
    return failure(op, source, detail=detail, remedy=remedy_for(eqn, is_infinite))


def _first_fault(names: Sequence[str], arrays: Values) -> tuple[str | None, Entry | None]:
    for name, array in zip(names, arrays):
        if not _finite([array]):
            return name, _first(~jnp.isfinite(array))
    return None, None


def _detail(op: str, evidence: Evidence) -> str:
    entries, operands = evidence
    if entries.ndim:
        entry = _first(entries)
        there = ", ".join(f"{np.broadcast_to(x, entries.shape)[entry]:.6g}" for x in operands)
        return f"At entry {entry}, {op} is given {there}."
    brief = partial(np.array2string, threshold=12, edgeitems=1, precision=4)
    return " ".join(f"{op} is given {', '.join(map(brief, operands))}.".split())
