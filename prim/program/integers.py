"""Integer gradients, as in Paddle: each integer has a float twin, which JAX differentiates."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from prim.core import dispatch
from prim.core.binding import Application
from prim.graph import jaxprs
from prim.graph.calls import call_of
from prim.graph.dataflow import is_inexact
from prim.graph.equations import name_of
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Value, Values


class _Twinned(NamedTuple):
    exact: Value
    twin: Value


def _exact(x: Value) -> Value:
    return x.exact if isinstance(x, _Twinned) else x


def _float(x: Value) -> Value:
    if isinstance(x, _Twinned):
        return x.twin
    return x if is_inexact(jnp.asarray(x)) else jnp.astype(x, float)


def through_floats(
    jaxpr: Jaxpr, args: Sequence[Value], twins: Sequence[Value]
) -> tuple[Values, Values]:
    """The jaxpr's results, and each of them as a float, or None if it has no derivative."""
    args = [x if twin is None else _Twinned(x, twin) for x, twin in zip(args, twins)]
    outs = jaxprs.evaluate(jaxpr, args, jaxprs.keeping_sources(_apply))
    smooth = [isinstance(y, _Twinned) or is_inexact(a) for y, a in zip(outs, jaxpr.out_avals)]
    return list(map(_exact, outs)), [_float(y) if s else None for y, s in zip(outs, smooth)]


def _paired(y: Value, twin: Value) -> Value:
    if is_inexact(y):
        return twin.astype(y.dtype)
    return _Twinned(y, twin) if jnp.issubdtype(y.dtype, jnp.integer) and is_inexact(twin) else y


def _apply(eqn: Eqn, xs: Values) -> Values:
    exact = jaxprs.bind(eqn, list(map(_exact, xs)))
    twins = _on_twins(eqn, xs) if any(isinstance(x, _Twinned) for x in xs) else None
    return exact if twins is None else list(map(_paired, map(jnp.asarray, exact), twins))


def _on_twins(eqn: Eqn, xs: Values) -> Values | None:
    """The equation on floats. None if it takes its integers as indices, or only compares them."""
    row, call = primitive_traits(eqn), call_of(eqn)
    if isinstance(call, Application) and call.role == "op":
        op, data = call.site.op, [key[0] in call.site.op.wrt for key in call.in_keys]
        if not any(is_data and isinstance(x, _Twinned) for x, is_data in zip(xs, data)):
            return None
        arguments = call.site.arguments([_float(x) if d else _exact(x) for x, d in zip(xs, data)])
        if op.is_ours and arguments.get("dtype") is not None:
            arguments["dtype"] = jnp.result_type(float)
        return jax.tree.leaves(dispatch.run(op, *arguments.values()))
    if eqn.primitive is lax.convert_element_type_p:
        return [_float(xs[0])]
    if row.calculus in (Calculus.LINEAR, Calculus.BILINEAR):
        places = data_places(eqn)
        if not any(isinstance(xs[i], _Twinned) for i in places):
            return None
        dropped = dict.fromkeys({"preferred_element_type", "fill_value"} & set(eqn.params))
        operands = [_float(x) if i in places else _exact(x) for i, x in enumerate(xs)]
        if row.layout is Layout.WRITES:
            scatter = getattr(jax.lax, eqn.primitive.name.replace("-", "_"))
            return [scatter(*operands, eqn.params["dimension_numbers"], mode=eqn.params["mode"])]
        return jaxprs.bind(eqn.replace(params=eqn.params | dropped), operands)
    if all(var.aval.dtype == bool for var in eqn.outvars):
        return None
    raise TypeError(
        f"gradients: an integer input reaches {name_of(eqn)}, and integer gradients "
        "go only through linear ops. Make the program with that input as a float."
    )
