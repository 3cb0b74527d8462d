"""Write a function, and then its linear map, in the few equations that act on blocks."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import lax

from prim.graph import bodies, index_maps, jaxprs, tracing
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import call_of, is_region
from prim.graph.cse import cse
from prim.graph.dataflow import is_inexact
from prim.graph.traits import Form
from prim.graph.types import Array, Arrays, Eqn, Flat, Jaxpr, Mask
from prim.graph.values import merge, selected, spread
from prim.sparse import limits, linear_maps
from prim.sparse.assembly.jacobians import has_block_rule
from prim.sparse.assembly.regions import with_regions
from prim.sparse.lowering import loops, windows
from prim.sparse.lowering.foreign import implementation_of
from prim.sparse.lowering.inlining import as_function, replaced, simpler

_IDENTITIES = (
    lax.stop_gradient_p,
    lax.reduce_precision_p,
    lax.optimization_barrier_p,
    lax.device_put_p,
)


def for_assembly(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """With its row-wise regions as calls, and what is left as straight-line code if it may be."""
    jaxpr = linear_maps.in_both_modes(jaxpr)
    return cse(replaced(with_regions(jaxpr, active), active, _outside_regions))


def _outside_regions(eqn: Eqn, active: Mask) -> Flat | None:
    if eqn.primitive is lax.conv_general_dilated_p:
        return as_function(windows.as_slices(eqn))
    return None if is_region(eqn) else simpler(eqn, active) or loops.all_branches(eqn)


def linearized(
    jaxpr: Jaxpr, active: Mask, is_own: Callable[[Eqn], bool] = lambda _: False
) -> Jaxpr:
    return simplified(linear_maps.forward(jaxpr, active), len(active), is_own)


def simplified(linear: Jaxpr, fixed: int, is_own: Callable[[Eqn], bool] = lambda _: False) -> Jaxpr:
    """A map that is linear after its first `fixed` inputs, in equations that act on blocks.

    Those for which `is_own` holds are left to the caller.
    """
    rule = lambda eqn, live: None if is_own(eqn) else _of_a_linear_map(eqn, live)
    return replaced(linear, tuple(i >= fixed for i in range(len(linear.invars))), rule, True)


def _of_a_linear_map(eqn: Eqn, active: Mask) -> Flat | None:
    """Its values may be differentiated again, so a rule that knows more than its body stays."""
    primitive, form, call = eqn.primitive, bodies.form_of(eqn), call_of(eqn)
    if has_block_rule(eqn):
        return None
    if primitive in _IDENTITIES:
        return lambda *xs: xs
    if primitive in (lax.scatter_p, lax.scatter_sub_p):
        return partial(_as_an_addition, eqn)
    stays_whole = call and (call.unmapped().role == "region" or call.holds_floats_constant())
    if form in (Form.CALL, Form.WRAPPER) and not stays_whole and not (call and has_own_rule(eqn)):
        with limits.differentiating(eqn):
            (body,) = bodies.bodies_of(eqn)
        if not any(bodies.form_of(e) is Form.WHILE for e in body.eqns):
            return as_function(body)
    found = as_function(implementation_of(eqn)) or (
        not stays_whole and _outside_regions(eqn, active)
    )
    return found or partial(_by_matrices, eqn, active)


def _by_matrices(eqn: Eqn, active: Mask, *xs: Array) -> Arrays:
    fixed, floats = tuple(not a for a in active), tuple(is_inexact(v.aval) for v in eqn.outvars)
    avals, count = [atom.aval for atom in eqn.invars], sum(fixed)
    run = partial(jaxprs.bind, eqn)
    if is_region(eqn):  # opened, so that the code it shares with f runs once
        run = partial(jaxprs.evaluate, bodies.bodies_of(eqn)[0])
    given = lambda args: merge(args[count:], active, spread(args[:count], fixed))
    linear = tracing.trace(
        lambda *args: selected(run(given(args)), floats),
        selected(avals, fixed) + selected(avals, active),
    ).jaxpr
    with limits.differentiating(eqn):
        found = linear_maps.by_matrices(
            eqn, active, linear, selected(xs, fixed), selected(xs, active), floats
        )
    if all(y is not None for y in found):
        return found
    # JAX's forward mode may compute values in the same equation as their tangents.
    at_zero = run(merge(map(jnp.zeros_like, selected(xs, active)), active, xs))
    return [value if y is None else y for y, value in zip(found, at_zero)]


def _as_an_addition(eqn: Eqn, x: Array, indices: Array, updates: Array) -> Arrays:
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    if eqn.primitive is lax.scatter_sub_p:
        return [lax.scatter_add(x, indices, -updates, numbers, mode=mode)]
    own = jnp.arange(updates.size).reshape(updates.shape)
    writers = lax.scatter(jnp.full(x.shape, -1, own.dtype), indices, own, numbers, mode=mode)
    if not eqn.params["unique_indices"]:
        updates = jnp.where(
            writers[*index_maps.targets(eqn, lambda _: indices).coordinates] == own, updates, 0
        )
    return [lax.scatter_add(jnp.where(writers < 0, x, 0), indices, updates, numbers, mode=mode)]
