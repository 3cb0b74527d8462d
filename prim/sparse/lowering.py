"""Write a function, and then its linear map, in the few equations that `linear.py` knows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import autodiff, bodies, cse, index_maps, jaxprs, tracing, walker
from prim.graph.batch_axes import common_axes
from prim.graph.calls import call_of
from prim.graph.dataflow import among, is_complex, is_constant, is_inexact
from prim.graph.traits import Calculus, Form, Layout, primitive_traits
from prim.graph.types import Array, Eqn, Flat, Jaxpr, Mask, Value, Values
from prim.graph.values import add_all, merge, selected
from prim.sparse import limits, loops
from prim.sparse.linear import is_known_here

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
            is_cut = lowering is _of_a_function and is_constant(eqn)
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


def straight(jaxpr: Jaxpr, active: Mask) -> Jaxpr:
    """The same function, with as few loops, calls and windows as may be."""
    return _traced(jaxpr, active, _of_a_function)


def _of_a_function(eqn: Eqn, active: Mask) -> Flat | None:
    if bodies.is_plain(eqn):
        return lambda *xs: jaxprs.evaluate(bodies.bodies_of(eqn)[0], xs, _at_its_source(eqn))
    return _by_offsets(eqn) or loops.straightened(eqn, active)


def _at_its_source(eqn: Eqn) -> Value:
    """An op's body was traced once, at some other line."""
    return jaxprs.keeping_sources() if bodies.is_group(eqn) else jaxprs.bind


def with_forward_mode(eqn: Eqn, xs: Values) -> Values | None:
    """For the walker: a `custom_vjp` as a function whose JVP is its backward pass, transposed."""
    if autodiff.has_forward_mode(eqn):
        return None
    f = jax.custom_jvp(lambda *xs: jaxprs.bind(eqn, xs))

    @partial(f.defjvp, symbolic_zeros=True)
    def _(xs: Values, tangents: Values) -> tuple[Values, Values]:
        live = tuple(type(t) is not jax.custom_derivatives.SymbolicZero for t in tangents)
        with limits.needing_forward_mode(eqn):
            moved = autodiff.tangent_map(eqn, live)(*xs, *tangents)
        zero = lambda var: jax.custom_derivatives.SymbolicZero(var.aval.to_tangent_aval())
        return f(*xs), [zero(var) if t is None else t for var, t in zip(eqn.outvars, moved)]

    return f(*xs)


def linearized(jaxpr: Jaxpr, active: Mask, is_own: Callable[[Eqn], bool]) -> Jaxpr:
    """(the inputs, the tangents of the moving ones) -> the tangents of the results.

    Equations for which `is_own` holds are left to the caller.
    """
    count = len(active)

    def tangents(*args: Value) -> Values:
        f = lambda *some: walker.walk(jaxpr, merge(some, active, args[:count]), with_forward_mode)
        return jax.linearize(f, *selected(args[:count], active))[1](*args[count:])

    linear = tracing.trace(tangents, [*jaxpr.in_avals, *selected(jaxpr.in_avals, active)]).jaxpr
    linear = cse.cse(linear)
    lowering = lambda eqn, live: None if is_own(eqn) else _of_a_linear_map(eqn, live)
    return _traced(linear, (False,) * count + (True,) * sum(active), lowering)


def _of_a_linear_map(eqn: Eqn, active: Mask) -> Flat | None:
    """Only its values matter, so every rule may be opened."""
    primitive, form = eqn.primitive, bodies.form_of(eqn)
    if is_known_here(eqn):
        return None
    if primitive in (
        lax.stop_gradient_p,
        lax.reduce_precision_p,
        lax.optimization_barrier_p,
        lax.device_put_p,
    ):
        return lambda *xs: xs
    if primitive in (lax.scatter_p, lax.scatter_sub_p):
        return partial(_as_an_addition, eqn)
    if _is_ours(eqn) and any(bodies.form_of(e) is Form.WHILE for e in call_of(eqn).flat().eqns):  # type: ignore[union-attr]
        return partial(_by_matrices, eqn, active)
    if form in (Form.CALL, Form.CUSTOM, Form.WRAPPER) and primitive is not lax.linear_solve_p:
        with limits.needing_forward_mode(eqn):
            (body,) = bodies.bodies_of(eqn)
        return lambda *xs: jaxprs.evaluate(body, xs)
    return _by_offsets(eqn) or loops.straightened(eqn, active) or partial(_by_matrices, eqn, active)


def _is_ours(eqn: Eqn) -> bool:
    return bool((call := call_of(eqn)) and call.is_ours)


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


def _shifted(
    x: Array, fill: float, window: Sequence[int], geometry: Values, out: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each offset in a window: that offset, and the entry there for each window."""
    strides, padding, spacing, dilation = geometry
    x = lax.pad(x, np.array(fill, x.dtype), [(*p, s - 1) for p, s in zip(padding, spacing)])
    for offset in itertools.product(*map(range, window)):
        starts = [k * d for k, d in zip(offset, dilation)]
        yield (
            offset,
            lax.slice(
                x, starts, [k + (n - 1) * s + 1 for k, n, s in zip(starts, out, strides)], strides
            ),
        )


def _by_offsets(eqn: Eqn) -> Flat | None:
    """A convolution or a pooling, as one slice for each offset in its window."""
    row, params = primitive_traits(eqn), eqn.params
    if (
        row.layout is not Layout.WINDOW
        or row.calculus is Calculus.UNKNOWN
        or not eqn.outvars[0].aval.size
    ):
        return None
    if eqn.primitive is lax.conv_general_dilated_p:
        return partial(_convolved, eqn) if params["batch_group_count"] == 1 else None
    fill, combine = {
        lax.reduce_window_sum_p: (0, lax.add),
        lax.reduce_window_max_p: (-np.inf, lambda a, b: jnp.where((a >= b) | (a != a), a, b)),
        lax.reduce_window_min_p: (np.inf, lambda a, b: jnp.where((a <= b) | (a != a), a, b)),
    }[eqn.primitive]
    geometry = [
        params[k] for k in ("window_strides", "padding", "base_dilation", "window_dilation")
    ]
    slices = partial(
        _shifted,
        fill=fill,
        window=params["window_dimensions"],
        geometry=geometry,
        out=eqn.outvars[0].aval.shape,
    )
    return lambda x: [reduce(combine, (y for _, y in slices(x)))]


def _convolved(eqn: Eqn, x: Array, kernel: Array) -> Values:
    params, aval = eqn.params, eqn.outvars[0].aval
    (image, taps, result), groups = params["dimension_numbers"], params["feature_group_count"]
    x, kernel, out = x.transpose(image), kernel.transpose(taps), [aval.shape[a] for a in result]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    geometry = [[rest, rest, *params[name]] for name, rest in zip(names, (1, (0, 0), 1, 1))]
    terms = []
    for offset, y in _shifted(x, 0, (1, 1, *kernel.shape[2:]), geometry, (*x.shape[:2], *out[2:])):
        weights = kernel[:, :, *offset[2:]].reshape(groups, -1, kernel.shape[1])
        y = y.reshape(len(y), groups, -1, *y.shape[2:])
        terms.append(jnp.einsum("ngi...,goi->ngo...", y, weights, precision=params["precision"]))
    return [add_all(terms).reshape(out).transpose(np.argsort(result).tolist()).astype(aval.dtype)]


def _by_matrices(eqn: Eqn, active: Mask, *xs: Array) -> Values:
    """Any linear equation, as a dense matrix for each position on the axes that it does not mix."""
    row = primitive_traits(eqn)
    is_unknown = row.layout is Layout.BODY or row.calculus is Calculus.UNKNOWN
    if is_unknown and eqn.primitive is not lax.linear_solve_p and not _is_ours(eqn):
        limits.note_opaque(eqn)
    zeros = merge(map(jnp.zeros_like, selected(xs, active)), active, xs)
    floats = tuple(is_inexact(var.aval) for var in eqn.outvars)
    totals: Values = [None] * sum(floats)
    for i in selected(range(len(xs)), active):
        common, x = common_axes(eqn, tuple(j == i for j in range(len(xs)))), xs[i]
        rows = [a for (a,), _ in common]
        mixed = [axis for axis in range(x.ndim) if axis not in rows]
        count = math.prod(x.shape[axis] for axis in mixed)
        limits.spend(count, max(atom.aval.size for atom in (*eqn.invars, *eqn.outvars)), False)
        places_ = jnp.arange(count).reshape([n if a in mixed else 1 for a, n in enumerate(x.shape)])

        def column(k: Array, unit: complex, i: int = i, at: Array = places_) -> Values:
            basis = jnp.broadcast_to(jnp.where(at == k, unit, 0), xs[i].shape).astype(xs[i].dtype)
            return selected(jaxprs.bind(eqn, [*zeros[:i], basis, *zeros[i + 1 :]]), floats)

        # A map of complex numbers may be linear only in their two real parts.
        for unit, y in [(1, x.real), (1j, x.imag)] if is_complex(jax.typeof(x)) else [(1, x)]:
            with limits.needing_forward_mode(eqn):
                matrices = jax.vmap(partial(column, unit=unit))(jnp.arange(count))
            for r, matrix in enumerate(matrices):
                labels = {a: bs[r] for (a,), bs in common}
                own = [labels.get(axis, matrix.ndim + axis) for axis in range(x.ndim)]
                matrix = matrix.reshape(*(x.shape[axis] for axis in mixed), *matrix.shape[1:])
                out = list(range(matrix.ndim - len(mixed)))
                term = jnp.einsum(
                    y, own, matrix, [*(own[a] for a in mixed), *out], out, precision="highest"
                )
                totals[r] = add_all([totals[r], term.astype(matrix.dtype)])
    return merge(totals, floats, [autodiff.zeros(var.aval) for var in eqn.outvars])
