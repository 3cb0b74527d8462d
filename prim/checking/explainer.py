"""`prim.explain`: where a NaN or an infinity in a derivative was born."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.checking import derivatives
from prim.checking.remedies import remedy_for
from prim.checking.subject import Subject
from prim.core import jaxprs, walker
from prim.core.jaxprs import Values
from prim.rewriting.structure import body_of, is_elementwise, name_of, smooth_variables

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
    """

    ok: bool
    order: int
    op: str | None = None
    source: str | None = None
    input: str | None = None
    entry: tuple[int, ...] | None = None
    detail: str = ""
    remedy: str = ""

    def __repr__(self) -> str:
        if self.ok:
            return f"All is finite: the value, and the derivatives up to order {self.order}."
        what = f"The derivative of order {self.order}" if self.order else "The value (order 0)"
        lines = [
            f"{what} is not finite"
            + (f": it starts in {self.op}, at {self.source}." if self.op else "."),
            self.input and f"Input: {self.input}, entry {self.entry}.",
            self.detail,
            f"Remedy: {self.remedy}",
        ]
        return "\n".join(line for line in lines if line)


def explain(f: Callable[..., Any], *args: Any, order: int = 1) -> Explanation:
    """Find the first op at which f's value or a derivative, up to `order`, turns non-finite.

    It looks inside `jit`, `scan`, `cond` and `while_loop`, and passes over an infinity that does no
    harm, such as a masked logit.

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
    jaxpr = jaxprs.prune(jaxprs.inline(jax.make_jaxpr(subject)(inputs), _own_call))
    with jax.debug_nans(False), jax.debug_infs(False):
        for k in range(int(order) + 1):
            results = _derivative(partial(jaxprs.evaluate, jaxpr), inputs, k)
            if not _finite(results):
                return _explained(subject, jaxpr, inputs, k, results)
    return Explanation(True, int(order))


def _own_call(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The user's `jit`s are opened. JAX's library functions stay whole, under their own names."""
    body = jaxprs.jit_body(eqn)
    return body if body and not jaxprs.is_library(body) else None


def _finite(arrays: Any) -> bool:
    return all(bool(jnp.isfinite(array).all()) for array in arrays)


def _first(mask: Any) -> tuple[int, ...]:
    return tuple(map(int, np.argwhere(np.asarray(mask))[0]))


def _spread_out(like: Any) -> Any:
    """A direction whose entries all differ, so that no symmetry hides a fault."""
    return (
        (1 + jnp.sin(1 + jnp.arange(jnp.size(like))) / 2)
        .reshape(jnp.shape(like))
        .astype(like.dtype)
    )


def _derivative(f: Callable[[Sequence[Any]], Values], inputs: Values, order: int) -> Values:
    """In reverse mode, which meets every NaN that forward mode does, if f allows it."""
    if order == 0:
        return jax.jit(lambda xs: f(xs))(inputs)
    point = [*inputs, *map(_spread_out, map(jnp.zeros_like, jax.eval_shape(f, inputs)))]
    direction = list(map(_spread_out, point))
    try:
        return jax.jit(derivatives.reverse(f, len(inputs), order))(point, direction)[-1][
            : len(inputs)
        ]
    except ValueError:  # a while_loop
        return jax.jit(derivatives.forward(f, order))(inputs, direction[: len(inputs)])[-1]


def _with_leaves(
    jaxpr: ClosedJaxpr, change: Callable[[JaxprEqn, Values, Any], Values | None]
) -> Any:
    """The jaxpr as a function, with `change(eqn, operands, smooth)` for all but control flow."""

    def run(jaxpr: ClosedJaxpr, args: Sequence[Any]) -> Values:
        smooth = smooth_variables(jaxpr)

        def apply(eqn: JaxprEqn, xs: Values) -> Values:
            if body := _own_call(eqn):
                return run(body, xs)
            if eqn.primitive.name in walker.CONTROL_FLOW - {"jit"}:
                return walker.bind_with_bodies(eqn, xs, run)
            return change(eqn, xs, jaxprs.among(eqn.invars, smooth)) or jaxprs.bind(eqn, xs)

        return jaxprs.evaluate(jaxpr, args, apply)

    return partial(run, jaxpr)


def _suspects(jaxpr: ClosedJaxpr, inputs: Values, order: int) -> dict[JaxprEqn, Any]:
    """The equations that make a non-finite number of their own, in order, with their operands."""
    found: dict[JaxprEqn, Any] = {}
    places: dict[JaxprEqn, int] = {}

    def record(eqn: JaxprEqn, bad: Any, xs: Values) -> None:
        if np.any(bad):
            found.setdefault(eqn, (np.asarray(bad), list(map(np.asarray, xs))))

    def watch(eqn: JaxprEqn, xs: Values, smooth: jaxprs.Mask) -> None:
        floats = [jnp.asarray(x) for x, atom in zip(xs, eqn.invars) if jaxprs.is_inexact(atom.aval)]
        if not floats or eqn.effects or not any(jaxprs.is_inexact(v.aval) for v in eqn.outvars):
            return
        moving = [jnp.asarray(x) for x in jaxprs.compact(jaxprs.masked(xs, smooth))]

        def alone(moving: Sequence[Any]) -> Values:
            outs = jaxprs.bind(eqn, walker.merge(moving, smooth, xs))
            return [out for out in outs if jaxprs.is_inexact(jax.typeof(out))]

        outs, slopes = alone(moving), []
        if order and moving and eqn.primitive.name == "custom_vjp_call":
            point = [*moving, *map(_spread_out, outs)]
            slopes = derivatives.reverse(alone, len(moving), order)(
                point, list(map(_spread_out, point))
            )
        elif order and moving:
            slopes = derivatives.forward(alone, order)(moving, list(map(_spread_out, moving)))[1:]
        by_entry = is_elementwise(eqn) or (
            body_of(eqn) and {x.shape for x in (*floats, *outs)} - {()} == {outs[0].shape}
        )
        gather = lambda test, arrays: (
            sum(test(a) if by_entry else test(a).any() for a in arrays) > 0
        )
        is_new_infinity = gather(jnp.isinf, outs) & ~gather(jnp.isinf, floats)
        bad = (
            is_new_infinity
            | gather(jnp.isnan, outs)
            | gather(lambda a: ~jnp.isfinite(a), jax.tree.leaves(slopes))
        )
        places.setdefault(eqn, len(places))
        jax.debug.callback(partial(record, eqn), bad & ~gather(jnp.isnan, floats), floats)

    jax.jit(_with_leaves(jaxpr, watch))(inputs)
    jax.effects_barrier()
    return {eqn: found[eqn] for eqn in sorted(found, key=places.__getitem__)}


def _harmless(eqn: JaxprEqn, xs: Values, smooth: jaxprs.Mask) -> Values:
    """A stand-in for an equation, with finite values and a slope of 1."""
    moves = [x - lax.stop_gradient(x) for x in jaxprs.compact(jaxprs.masked(xs, smooth))]
    moves = [jnp.where(jnp.isfinite(move), move, 0).real for move in moves]

    def finite(out: Any) -> Any:
        if not jaxprs.is_inexact(jax.typeof(out)):
            return out
        slope = sum(move if move.shape == out.shape else move.sum() for move in moves)
        return (jnp.where(jnp.isfinite(out), out, 1) + slope).astype(out.dtype)

    return list(map(finite, jaxprs.bind(eqn, lax.stop_gradient(xs))))


def _explained(
    f: Subject, jaxpr: ClosedJaxpr, inputs: Values, order: int, results: Values
) -> Explanation:
    place: dict[str, Any] = {}
    matches_inputs = order > 0 and [r.shape for r in results] == [x.shape for x in inputs]
    for name, array in zip(f.names, results if matches_inputs else inputs):
        if not place and not _finite([array]):
            place = {"input": name, "entry": _first(~jnp.isfinite(array))}
    suspects = _suspects(jaxpr, inputs, order)

    def is_enough(eqn: JaxprEqn) -> bool:
        others = lambda other, *rest: (
            _harmless(other, *rest) if other in suspects and other is not eqn else None
        )
        return not _finite(_derivative(_with_leaves(jaxpr, others), inputs, order))

    if not suspects:
        given = [name for name, x in zip(f.names, inputs) if not _finite([x])]
        if given:
            remedy = (
                "Clean the input, or discard those entries with a where and use prim.rewrite(f)."
            )
            return Explanation(
                False, order, **place, detail=f"{given[0]} is not finite as given.", remedy=remedy
            )
        detail = "No op is at fault: a constant is not finite, or a product of slopes overflows."
        return Explanation(
            False, order, **place, detail=detail, remedy="Rescale f, or use float64."
        )
    first = list(suspects)[:_MOST_SUSPECTS]
    eqn = first[0] if len(first) == 1 else next(filter(is_enough, first), first[0])
    (bad, operands), name = suspects[eqn], name_of(eqn)
    if bad.ndim:
        there = ", ".join(f"{np.broadcast_to(x, bad.shape)[_first(bad)]:.6g}" for x in operands)
        detail = f"At entry {_first(bad)}, {name} is given {there}."
    else:
        brief = partial(np.array2string, threshold=12, edgeitems=1, precision=4)
        detail = f"{name} is given {', '.join(map(brief, operands))}."
    detail = " ".join(detail.split())
    place = place or {"input": f"the operand of {name}", "entry": _first(bad) if bad.ndim else ()}
    source = source_info_util.summarize(eqn.source_info)
    return Explanation(False, order, name, source, **place, detail=detail, remedy=remedy_for(name))
