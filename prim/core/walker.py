"""Run a function with chosen equations replaced, inside control flow too.

The checker, the bounds checks, programs, rewriting and Taylor mode all walk jaxprs through here.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from prim.core import compat, jaxprs, templates
from prim.core.jaxprs import Apply
from prim.core.primitive import call_of
from prim.core.values import Values, masked, merge, selected

# The results that replace an equation's, or None to leave it as it is.
Handler = Callable[[JaxprEqn, Values], Sequence[Any] | None]

CONTROL_FLOW = frozenset({"jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map"})


def stage(
    f: Callable[..., Any],
    args: Any,
    kwargs: Any,
    is_traced: Callable[[Any], bool] = templates.is_array,
) -> tuple[ClosedJaxpr, Values, Any]:
    """Trace f in the arrays among its arguments: (the jaxpr, those arrays, a result builder).

    Other leaves of the arguments and of the result, Python numbers included, stay as they are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = tuple(map(is_traced, leaves))
    arrays, leaves = selected(leaves, traced), masked(leaves, [not t for t in traced])
    result: dict[str, Any] = {}

    def flat(*arrays: Any) -> Values:
        args, kwargs = jax.tree.unflatten(tree, merge(arrays, traced, leaves))
        outs, result["tree"] = jax.tree.flatten(f(*args, **kwargs))
        result["traced"] = tuple(map(templates.is_array, outs))
        result["static"] = [None if templates.is_array(out) else out for out in outs]
        return [out for out in outs if templates.is_array(out)]

    def build(outs: Sequence[Any]) -> Any:
        return jax.tree.unflatten(result["tree"], merge(outs, result["traced"], result["static"]))

    return jax.make_jaxpr(flat)(*arrays), arrays, build


def keeping_sources(apply: Apply) -> Apply:
    """`apply`, such that the equations it makes point at the user's line that made the old one."""

    def at_source(eqn: JaxprEqn, operands: Values) -> Sequence[Any]:
        name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack):
            return apply(eqn, operands)

    return at_source


def walk(jaxpr: ClosedJaxpr, args: Sequence[Any], handler: Handler) -> Values:
    """Run a jaxpr, offering every equation to the handler."""

    def apply(eqn: JaxprEqn, operands: Values) -> Sequence[Any]:
        results = handler(eqn, operands)
        if results is not None:
            return results
        if body := jaxprs.jit_body(eqn):
            return walk(body, operands, handler)
        return bind_with_bodies(eqn, operands, lambda body, xs: walk(body, xs, handler))

    return jaxprs.evaluate(jaxpr, args, keeping_sources(apply))


def bind_with_bodies(
    eqn: JaxprEqn, operands: Values, run: Callable[[ClosedJaxpr, Sequence[Any]], Values]
) -> Values:
    """Run an equation. If it is control flow, its bodies are run by `run`."""
    name, params = eqn.primitive.name, eqn.params
    if name not in CONTROL_FLOW:
        return jaxprs.bind(eqn, operands)
    if name in ("remat2", "checkpoint", "shard_map"):  # their bodies cannot hold constants
        function = lambda *xs: tuple(run(compat.closed(params["jaxpr"]), xs))
        return list(compat.rebuild_region(eqn, function)(*operands))

    def retraced(body: ClosedJaxpr) -> ClosedJaxpr:
        return jax.make_jaxpr(lambda *xs: run(body, xs))(*body.in_avals)

    return jaxprs.bind(map_bodies(eqn, retraced), operands)


def map_bodies(eqn: JaxprEqn, change: Callable[[ClosedJaxpr], ClosedJaxpr]) -> JaxprEqn:
    """A control-flow equation with each body changed into another of the same type."""

    def visit(param: Any) -> Any:
        if isinstance(param, ClosedJaxpr):
            return change(param)
        if isinstance(param, Jaxpr):
            return change(compat.closed(param)).jaxpr
        return tuple(map(visit, param)) if type(param) is tuple else param

    if eqn.primitive.name not in CONTROL_FLOW:
        return eqn
    return eqn.replace(params={name: visit(param) for name, param in eqn.params.items()})


def equations(
    jaxpr: Any, into_calls: bool = False, only_control_flow: bool = False
) -> Iterator[JaxprEqn]:
    """Every equation, with those nested in it. Our calls are opened only if asked."""
    for eqn in jaxpr.eqns:
        yield eqn
        call = call_of(eqn)
        if not only_control_flow or eqn.primitive.name in CONTROL_FLOW:
            for body in [call.body()] if call and into_calls else jaxprs_in_params(eqn.params):
                yield from equations(body, into_calls, only_control_flow)


def transformed(f: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    """f, with every equation offered to the handler."""

    def run(*args: Any, **kwargs: Any) -> Any:
        jaxpr, arrays, build = stage(f, args, kwargs)
        return build(walk(jaxpr, arrays, handler))

    return run
