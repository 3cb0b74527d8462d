"""Write a function, and then its linear map, in the few equations that `linear.py` knows."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import bodies, index_maps, jaxprs, tracing, walker
from prim.graph.axes import factors_of
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import call_of, is_region
from prim.graph.constants import Constants, with_decisions
from prim.graph.cse import cse
from prim.graph.dataflow import among, is_constant, is_inexact
from prim.graph.traits import Form
from prim.graph.types import Array, Eqn, Flat, Jaxpr, Mask, Value, Values, Var
from prim.graph.values import merge, selected, spread
from prim.sparse import limits, linearize, loops, windows
from prim.sparse.linear import is_known_here
from prim.sparse.pattern import by_its_impl
from prim.sparse.regions import with_regions

_SMALL_WINDOW = 64
_IDENTITIES = (
    lax.stop_gradient_p,
    lax.reduce_precision_p,
    lax.optimization_barrier_p,
    lax.device_put_p,
)

Lowering = Callable[[Eqn, Mask], Flat | None]  # of an equation, and which of its operands move


def _lowered(
    jaxpr: Jaxpr, args: Sequence[Value], active: Mask, lowering: Lowering
) -> tuple[Values, Mask]:
    """Run a jaxpr, with other code for some equations that move: (its results, which move)."""
    reached = set(selected(jaxpr.invars, active))

    def apply(eqn: Eqn, xs: Values) -> Values:
        live = among(eqn.invars, reached)
        floats = [var for var in eqn.outvars if is_inexact(var.aval)]
        f = lowering(eqn, live) if any(live) and floats else None
        if f is None:
            is_cut = lowering in (_of_a_function, _outside_regions) and is_constant(eqn)
            reached.update(floats if any(live) and not is_cut else ())
            return jaxprs.bind(eqn, xs)
        with limits.blaming(eqn):
            inner = tracing.trace(f, [atom.aval for atom in eqn.invars]).jaxpr
        outs, still_active = _lowered(inner, xs, live, lowering)
        reached.update(selected(eqn.outvars, still_active))
        return outs

    outs = jaxprs.evaluate(jaxpr, args, jaxprs.keeping_sources(apply))
    return outs, among(jaxpr.outvars, reached)


def _traced(jaxpr: Jaxpr, active: Mask, lowering: Lowering) -> Jaxpr:
    run = lambda *xs: _lowered(jaxpr, xs, active, lowering)[0]
    return tracing.trace(run, jaxpr.in_avals).jaxpr


def inline_control_flow(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """The same function, with its calls opened, and its loops over independent steps mapped."""
    return cse(_without_diagonals(with_decisions(_traced(jaxpr, active, _of_a_function))))


def _without_diagonals(jaxpr: Jaxpr) -> Jaxpr:
    """A product with a constant diagonal matrix only scales, and then XLA can fuse it.

    Equivariant networks are full of them: a scalar's coupling coefficients are such a matrix.
    """
    constants, scalings = Constants(jaxpr), dict[Var, tuple[int, np.ndarray]]()
    for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive is lax.dot_general_p):
        for i, (atom, (paired, free, summed)) in enumerate(zip(eqn.invars, factors_of(eqn))):
            size = math.prod(atom.aval.shape[axis] for axis in summed)
            is_square = not paired and size > 1 and size**2 == atom.aval.size
            if is_square and (value := constants.folded(atom)) is not None:
                matrix = value.transpose(*summed, *free).reshape(size, size)
                if np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()):
                    scalings[eqn.outvars[0]] = 1 - i, matrix.diagonal().copy()

    def apply(eqn: Eqn, xs: Values) -> Values:
        if not eqn.outvars or eqn.outvars[0] not in scalings:
            return jaxprs.bind(eqn, xs)
        (i, diagonal), out = scalings[eqn.outvars[0]], eqn.outvars[0].aval
        _, free, summed = factors_of(eqn)[i]
        rows = jnp.transpose(xs[i], (*free, *summed)).astype(out.dtype)
        rows = lax.collapse(rows, len(free)) * diagonal.astype(out.dtype)
        return [(jnp.moveaxis(rows, -1, 0) if i else rows).reshape(out.shape)]

    run = lambda *xs: jaxprs.evaluate(jaxpr, xs, jaxprs.keeping_sources(apply))
    return jaxprs.dce(tracing.trace(run, jaxpr.in_avals).jaxpr) if scalings else jaxpr


def for_assembly(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """With its row-wise regions closed, and what is left as straight-line code if it may be."""
    if any(bodies.form_of(eqn) is Form.WHILE for eqn in walker.equations(jaxpr)):
        run = lambda *xs: walker.walk(jaxpr, xs, linearize.with_reverse_mode)
        jaxpr = tracing.trace(run, jaxpr.in_avals).jaxpr
    return cse(_traced(with_regions(jaxpr, active), active, _outside_regions))


def _as_function(body: Jaxpr | None) -> Flat | None:
    return body and (lambda *xs: jaxprs.evaluate(body, xs))


def _of_a_function(eqn: Eqn, active: Mask) -> Flat | None:
    if bodies.is_plain(eqn):
        return lambda *xs: jaxprs.evaluate(bodies.bodies_of(eqn)[0], xs, _at_its_source(eqn))
    # JAX's rule for a maximum in windows has no pattern of its own.
    if windows.is_pooling(eqn) and math.prod(eqn.params["window_dimensions"]) <= _SMALL_WINDOW:
        return _as_function(windows.as_slices(eqn))
    return loops.without_loop(eqn, active)


def _outside_regions(eqn: Eqn, active: Mask) -> Flat | None:
    if eqn.primitive is lax.conv_general_dilated_p:
        return _as_function(windows.as_slices(eqn))
    return None if is_region(eqn) else _of_a_function(eqn, active) or loops.all_branches(eqn)


def _at_its_source(eqn: Eqn) -> Value:
    """An op's body was traced once, at some other line."""
    return jaxprs.keeping_sources() if bodies.is_group(eqn) else jaxprs.bind


def linearized(
    jaxpr: Jaxpr, active: Mask, is_own: Callable[[Eqn], bool] = lambda _: False
) -> Jaxpr:
    return simplified(linearize.forward(jaxpr, active), len(active), is_own)


def simplified(linear: Jaxpr, fixed: int, is_own: Callable[[Eqn], bool] = lambda _: False) -> Jaxpr:
    """A map that is linear after its first `fixed` inputs, in the equations that `linear.py` knows.

    Those for which `is_own` holds are left to the caller.
    """
    lowering = lambda eqn, live: None if is_own(eqn) else _of_a_linear_map(eqn, live)
    return _traced(linear, tuple(i >= fixed for i in range(len(linear.invars))), lowering)


def _of_a_linear_map(eqn: Eqn, active: Mask) -> Flat | None:
    """Its values may be differentiated again, so a rule that knows more than its body stays."""
    primitive, form, call = eqn.primitive, bodies.form_of(eqn), call_of(eqn)
    if is_known_here(eqn):
        return None
    if primitive in _IDENTITIES:
        return lambda *xs: xs
    if primitive in (lax.scatter_p, lax.scatter_sub_p):
        return partial(_as_an_addition, eqn)
    is_closed = call and (call.unmapped().role == "region" or call.holds_floats_constant())
    if form in (Form.CALL, Form.WRAPPER) and not is_closed and not (call and has_own_rule(eqn)):
        with limits.needing_forward_mode(eqn):
            (body,) = bodies.bodies_of(eqn)
        if not any(bodies.form_of(e) is Form.WHILE for e in body.eqns):
            return _as_function(body)
    found = _as_function(by_its_impl(eqn)) or (not is_closed and _outside_regions(eqn, active))
    return found or partial(_by_matrices, eqn, active)


def _by_matrices(eqn: Eqn, active: Mask, *xs: Value) -> Values:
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
    with limits.needing_forward_mode(eqn):
        found = linearize.by_matrices(
            eqn, active, linear, selected(xs, fixed), selected(xs, active), floats
        )
    if all(y is not None for y in found):
        return found
    # JAX's forward mode may compute values in the same equation as their tangents.
    at_zero = run(merge(map(jnp.zeros_like, selected(xs, active)), active, xs))
    return [value if y is None else y for y, value in zip(found, at_zero)]


def _as_an_addition(eqn: Eqn, x: Array, indices: Array, updates: Array) -> Values:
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
