"""Find the rule behind a failed comparison."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking import derivatives
from prim.checking.report import Row
from prim.checking.subject import Subject
from prim.core.batching import Mapped
from prim.core.binding import Application, Site
from prim.core.definition import Definition
from prim.core.signature import function_name
from prim.graph import tracing, walker
from prim.graph.calls import Call, call_of
from prim.graph.types import Eqn, Values

_NOT_OF_RULES = ("kind", "derivative", "laplacian")


def blamed(op: Definition | None, rows: list[Row]) -> list[Row]:
    """Reverse mode at order 1 runs only the grad rule. All else runs the double-grad rule too."""
    if op is None or not op.rules or (op.is_ours and op.kind == "composite"):
        return rows
    first = [row for row in rows if row.order == 1 and row.mode not in ("fwd", *_NOT_OF_RULES)]
    grad_is_wrong = any(row.status == "failed" for row in first)
    role = "grad" if grad_is_wrong or "double_grad" not in op.rules else "double_grad"
    rule = f"{op.name}_{role}"
    if (own := function_name(op.rules[role].function)) != f"{op.short_name}_{role}":
        rule += f" ({own})"
    is_of_a_rule = lambda row: row.status == "failed" and row.mode not in _NOT_OF_RULES
    return [replace(row, rule=rule) if is_of_a_rule(row) else row for row in rows]


def ops_inside(f: Subject, order: int) -> list[Subject]:
    """The ops that f and its derivatives call, at their first arguments: the user's, if any."""
    found: dict[Site, Values] = {}

    def keep(call: Call, *operands: Any) -> None:
        xs = [np.asarray(x) for x in operands]
        while isinstance(call, Mapped):
            xs, call = [x[0] if batched else x for x, batched in zip(xs, call.batched)], call.inner
        if (
            isinstance(call, Application)
            and call.site.op is not f.op
            and (call.site.rules or call.kind)
        ):
            found.setdefault(call.site, xs)

    def record(eqn: Eqn, operands: Values) -> None:
        if call := call_of(eqn):
            if call.role == "op":
                jax.debug.callback(partial(keep, call), *operands)
            walker.walk(call.body(), operands, record)

    def derivative(k: int, inputs: Values) -> Any:
        point = [*inputs, *map(jnp.ones_like, f(inputs))]
        return derivatives.reverse(f, len(inputs), k)(point, list(map(jnp.ones_like, point)))

    for k in (order - 1, 0):  # a rule may be what raises
        try:
            jax.jit(tracing.transformed(partial(derivative, k), record))(f.inputs)
            jax.effects_barrier()
            break
        except Exception:
            continue
    # One call of each of our ops is enough. A user's may be wrong only for some arguments.
    chosen = {site.op if site.op.is_ours else site: site for site in reversed(found)}
    sites = sorted(chosen.values(), key=lambda site: site.op.is_ours)
    if sites and not sites[0].op.is_ours:
        sites = [site for site in sites if not site.op.is_ours]
    return [Subject(site.op, list(site.arguments(found[site]).values()), {}) for site in sites]
