"""An op's rules, traced at one call, for `prim show` and the table of ops."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax

from prim.core.binding import Application, Key
from prim.core.op import Op
from prim.graph import walker
from prim.graph.calls import call_of
from prim.graph.dataflow import is_inexact
from prim.graph.equations import our_op
from prim.graph.values import selected
from prim.program.listing import listed


class Origin(Enum):
    """How a rule came about. Each value completes "The rule ..."."""

    HAND = "is written by hand"
    CLOSED_FORM = "comes from a closed form"
    COMPOSITE = "comes from differentiating the composite"
    ZERO = "is zero"
    NONE = "does not exist"


def origins(op: Op, calls: Sequence[Application]) -> list[Origin]:
    """Of the grad rule and the double-grad rule, read from the op's `applications`."""
    if len(calls) == 1:
        return [Origin.COMPOSITE if op.wrt else Origin.NONE] * 2
    return [*map(_origin, calls[1:]), Origin.ZERO][:2]


def _origin(rule: Application) -> Origin:
    if not rule.out_keys:
        return Origin.ZERO
    called = set(map(our_op, walker.equations(rule.body())))
    return Origin.CLOSED_FORM if called & {"_derivative", "_partial"} else Origin.HAND


def applications(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Application]:
    """The op's call, then its grad rule's and its double-grad rule's, with all cotangents given.

    A composite has only the first, since its rules are those of its parts.
    """
    calls = map(call_of, walker.equations(jax.make_jaxpr(lambda: op(*args, **kwargs))()))
    found = [call for call in calls if isinstance(call, Application)]
    found = [next((call for call in found if call.site.op.name == op.name), found[-1])]
    while (last := found[-1]).backward and last.out_keys:
        site, keys = last.site, [*last.in_keys, *(last.out_keys if last.role == "op" else ())]
        smooth = selected(last.out_keys, map(is_inexact, last.out_avals))
        keys += map(site.cotangent_key, smooth)
        wanted = selected(last.in_keys, last.differentiable())
        found.append(site.rule_call(last.backward_role, keys, tuple(wanted)))
    return found


def shown(call: Application) -> str:
    def name(key: Key) -> str:
        return key[0] if len(call.site.keys(key[0])) == 1 else f"{key[0]}[{key[1]}]"

    def result(names: list[Any]) -> Any:
        if call.role == "op":
            return names[0] if len(names) == 1 else tuple(names)
        return dict(zip(map(name, call.out_keys), names)) or None

    return listed(call.name, call.body(), list(map(name, call.in_keys)), result)
