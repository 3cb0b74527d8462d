"""What an equation stands for: one of our ops, a library function or a primitive."""

import re
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import jaxprs
from prim.core.batching import unmapped
from prim.core.binding import Application
from prim.core.definition import Definition
from prim.core.primitive import call_of


def application_of(eqn: JaxprEqn) -> Application | None:
    """The call of an op or a rule on one example, under however many `vmap`s."""
    call = call_of(eqn)
    inner = call and unmapped(call)
    return inner if isinstance(inner, Application) else None


def op_of(eqn: JaxprEqn) -> Definition | None:
    """The op that an equation calls. A call of a rule has none."""
    inner = application_of(eqn)
    return inner.site.op if inner and inner.role == "op" else None


def is_our_op(eqn: JaxprEqn, *names: str) -> bool:
    op = op_of(eqn)
    return op is not None and op.is_ours and op.name in names


def attributes_of(eqn: JaxprEqn) -> dict[str, Any]:
    """The static attributes of the op or the rule that an equation calls."""
    inner = application_of(eqn)
    return inner.site.attributes() if inner else {}


def name_of(eqn: JaxprEqn) -> str:
    """The name of the op, the library function or the primitive."""
    if call := call_of(eqn):
        return call.name
    body = body_of(eqn)
    return body.jaxpr.debug_info.func_name.lstrip("_") if body else eqn.primitive.name


def scope_for_derivatives(eqn: JaxprEqn) -> Any:
    """A context that marks new equations as this one's derivatives, for `explain` and profiles."""
    return jax.named_scope(f"taylor[{name_of(eqn)}]")


def differentiated_by(eqn: JaxprEqn) -> str | None:
    """The name of the equation whose derivatives this one helps to compute, if it is so marked."""
    return next(iter(re.findall(r"taylor\[(.*?)\]", str(eqn.source_info.name_stack))[::-1]), None)


def body_of(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of a `jit` or of a function with a custom rule."""
    is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    return eqn.params["call_jaxpr"] if is_custom else jaxprs.jit_body(eqn)


def library_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body, if the equation calls one of JAX's own functions."""
    body = body_of(eqn)
    return body if body and jaxprs.is_library(body) else None


def uses_references(eqn: JaxprEqn) -> bool:
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in (*eqn.invars, *eqn.outvars))
