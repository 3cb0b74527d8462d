"""Calls under `vmap`.

The gradient of an operand that all examples share is a sum over the examples. Computing each
example's gradient and then adding them up would copy a weight matrix or a lookup table once per
example. So a mapped call can have *summed* results, and the sum is moved back through the linear
steps of its body until it becomes one contraction or one scatter. The derivatives of a mapped
call are mapped calls again, so this holds at every order and in both modes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives, unmapped_aval
from jax.interpreters import batching

from prim.core.errors import RuleError
from prim.core.primitive import BoundCall, memoized
from prim.graph import autodiff, compat, jaxprs
from prim.graph.calls import Call, call_of, op_p
from prim.graph.dataflow import among, dependents, is_inexact, zero_test
from prim.graph.linearity import is_linear
from prim.graph.tracing import Traced
from prim.graph.traits import Layout, primitive_traits
from prim.graph.types import Aval, Eqn, Flat, Jaxpr, Literal, Mask, Values, Var
from prim.graph.values import masked, present, selected, spread


class Axis(NamedTuple):
    """The axis of the examples. It is the first axis of every batched value."""

    size: Any
    mesh_axis: Any

    def widen(self, aval: Aval) -> Aval:
        return unmapped_aval(self.size, 0, aval, self.mesh_axis)

    def repeat(self, x: Any) -> Any:
        return batching.broadcast(x, self.size, 0, self.mesh_axis)


class Mapped(BoundCall):
    """`inner` for each example. An operand is batched or shared; a result is batched or summed."""

    def __init__(self, inner: BoundCall, axis: Axis, batched: Mask, summed: Mask) -> None:
        self.inner, self.axis, self.batched, self.summed = inner, axis, batched, summed
        self.name, self.role, self.settings = inner.name, inner.role, inner.settings
        self.kind = None if any(summed) else inner.kind
        self.is_ours, self.has_rule, self.effects = inner.is_ours, inner.has_rule, inner.effects
        self.in_avals = [axis.widen(a) if b else a for a, b in zip(inner.in_avals, batched)]
        self.out_avals = [a if s else axis.widen(a) for a, s in zip(inner.out_avals, summed)]

    def mapping(self) -> tuple[Call, Mask, Mask]:
        return self.inner, self.batched, self.summed

    def attributes(self) -> dict[str, object]:
        return self.inner.attributes()

    def differentiable(self) -> Mask:
        return self.inner.differentiable()

    @memoized
    def body(self) -> Jaxpr:
        each = self.inner.body()
        mapped = lambda *xs: map_jaxpr(each, self.axis, xs, self.batched, self.summed)
        return self.trace(mapped, self.in_avals).jaxpr

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        each, n = self.inner.jvp(present(tangents)), len(self.summed)
        results = self._map(each, [*xs, *tangents], self.batched * 2, self.summed * 2)
        return results[:n], results[n:]

    @memoized
    def transpose(self, linear: Mask, seeded: Mask) -> Traced:
        each = self.inner.transpose(linear, seeded)
        batched = self.batched + tuple(not summed for summed in self.summed)
        summed = tuple(not batched for batched in self.batched)
        avals = [*self.in_avals, *autodiff.tangent_avals(self.out_avals, seeded)]
        mapped = lambda *args: self._map(each, args, batched, summed)
        return self.trace(mapped, masked(avals, each.inputs))

    def _map(self, each: Traced, args: Sequence[Any], batched: Mask, summed: Mask) -> Values:
        args, given = selected(args, each.inputs), selected(batched, each.inputs)
        wanted = selected(summed, each.outputs)
        return spread(map_jaxpr(each.jaxpr, self.axis, args, given, wanted), each.outputs)


@memoized
def mapped(call: BoundCall, axis: Axis, batched: Mask, summed: Mask) -> Mapped:
    return Mapped(call, axis, batched, summed)


class _Step(NamedTuple):
    """One way of running an equation for all the examples."""

    eqn: Eqn
    way: Callable[..., Values]
    takes_totals: Mask  # for each operand
    gives_totals: Mask  # for each result


def _plan(jaxpr: Jaxpr, varies: set[Var], summed: Sequence[bool]) -> list[_Step]:
    """Works out, backwards, which values are needed example by example and which as a total."""
    need_each: set[Var] = set()
    need_total: set[Var] = set()
    steps, is_zero = [], zero_test(jaxpr)

    def need(atoms: Sequence[Any], as_totals: Sequence[bool]) -> None:
        for atom, is_total in zip(atoms, as_totals):
            if not isinstance(atom, Literal):
                (need_total if is_total and atom in varies else need_each).add(atom)

    need(jaxpr.outvars, summed)
    for eqn in reversed(jaxpr.eqns):
        as_totals, one_by_one = among(eqn.outvars, need_total), among(eqn.outvars, need_each)
        is_needed = jaxprs.has_side_effects(eqn) or any(one_by_one)
        if any(as_totals):
            zero = tuple(map(is_zero, eqn.invars))
            way, takes_totals = _way_to_total(eqn, among(eqn.invars, varies), zero)
            gives_totals = (True,) * len(as_totals)
            if way is _call:  # one call can total some results and give the others one by one
                way, gives_totals = partial(_call, summed=as_totals), as_totals
                is_needed = any(a and b for a, b in zip(as_totals, one_by_one))
            steps.append(_Step(eqn, way, takes_totals, gives_totals))
            need(eqn.invars, takes_totals)
        if is_needed:
            steps.append(_Step(eqn, _each, (False,) * len(eqn.invars), (False,) * len(as_totals)))
            need(eqn.invars, steps[-1].takes_totals)
    return steps[::-1]


def map_jaxpr(
    jaxpr: Jaxpr,
    axis: Axis,
    args: Sequence[Any],
    batched: Sequence[bool],
    summed: Sequence[bool],
) -> Values:
    """Run the jaxpr for each example, and add up the `summed` outputs over the examples."""
    varies = dependents(jaxpr, tuple(batched))
    values, totals = jaxprs.Bindings(jaxpr, args), dict[Var, Any]()

    def read(atom: Any, as_total: bool) -> Any:
        if not as_total:
            return values.read(atom)
        if isinstance(atom, Literal) or atom not in varies:
            return _times(values.read(atom), axis.size)
        return totals[atom] if atom in totals else _sum(values[atom])

    for eqn, way, takes_totals, gives_totals in _plan(jaxpr, varies, summed):
        run: Flat = partial(_run, way, eqn, axis, among(eqn.invars, varies))
        if axis.mesh_axis is not None and way in (_contract, _scatter_all, _transposed_twice):
            run = compat.with_automatic_axes(run, [var.aval for var in eqn.outvars])
        results = run(*map(read, eqn.invars, takes_totals))
        for var, result, is_total in zip(eqn.outvars, results, gives_totals):
            (totals if is_total else values)[var] = result

    outs = map(read, jaxpr.outvars, summed)
    wide = among(jaxpr.outvars, varies)
    return [out if s or w else axis.repeat(out) for out, s, w in zip(outs, summed, wide)]


def _run(way: Callable[..., Values], eqn: Eqn, axis: Axis, active: Mask, *xs: Any) -> Values:
    return way(eqn, axis, list(xs), active)


def _way_to_total(eqn: Eqn, active: Mask, zero: Mask) -> tuple[Any, Mask]:
    """How to total an equation's results, and which operands that takes as totals themselves."""
    primitive, none, atoms = eqn.primitive, (False,) * len(active), (*eqn.invars, *eqn.outvars)
    if primitive in (lax.add_p, primitives.add_jaxvals_p, lax.sub_p):
        return _on_totals, (True, True)
    if is_linear(eqn, active, zero):
        return _on_totals, active
    if call_of(eqn):
        return _call, none
    if primitive is lax.dot_general_p and all(active):
        return _contract, none
    if primitive is lax.scatter_add_p and active[1]:
        return _scatter_all, (not zero[0], False, False)
    is_placement = primitive is lax.dynamic_update_slice_p and zero[0] and active[1]
    is_convolution = primitive is lax.conv_general_dilated_p and all(active)
    if is_placement or (is_convolution and len({a.aval.dtype for a in atoms}) == 1):
        return _transposed_twice, none
    return _each_then_sum, none


def _each(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    if not any(active):
        return jaxprs.bind(eqn, xs)
    if call_of(eqn):
        return _call(eqn, axis, xs, active, (False,) * len(eqn.outvars))
    in_axes = [0 if batched else None for batched in active]
    is_indexed = eqn.primitive is lax.gather_p or primitive_traits(eqn).layout is Layout.WRITES
    if axis.mesh_axis is not None and is_indexed:
        indexed = jax.vmap(lambda *xs: [eqn.primitive.bind(*xs, **eqn.params)], in_axes)
        return compat.with_automatic_axes(indexed, [axis.widen(eqn.outvars[0].aval)])(*xs)
    return jax.vmap(lambda xs: jaxprs.bind(eqn, xs), (in_axes,))(xs)


def _each_then_sum(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    results = _each(eqn, axis, xs, active)
    return [_sum(r) if is_inexact(v.aval) else None for r, v in zip(results, eqn.outvars)]


def _on_totals(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    return jaxprs.bind(eqn, xs)


def _call(eqn: Eqn, axis: Axis, xs: Values, active: Mask, summed: Mask) -> Values:
    return mapped(eqn.params["call"], axis, active, summed)(*xs)


def _contract(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    """A sum of matrix products is one product that also contracts the examples."""
    contracted, paired = eqn.params["dimension_numbers"]
    numbers: Any = (tuple((0, *_shift(dims)) for dims in contracted), tuple(map(_shift, paired)))
    options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}
    return [lax.dot_general(xs[0], xs[1], numbers, **options)]


def _scatter_all(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    """A sum of scatters is one scatter of all the examples' updates."""
    operand, indices, updates = xs
    numbers = eqn.params["dimension_numbers"]
    numbers = numbers._replace(
        update_window_dims=_shift(numbers.update_window_dims),
        scatter_indices_batching_dims=_shift(numbers.scatter_indices_batching_dims),
    )
    updates = updates if active[2] else axis.repeat(updates)
    return [lax.scatter_add(operand, indices, updates, numbers, mode=eqn.params["mode"])]


def _transposed_twice(eqn: Eqn, axis: Axis, xs: Values, active: Mask) -> Values:
    """For an equation linear in its second operand: a sum is the transpose of sharing."""

    def adjoint(xs: Values, shared: Any) -> Any:
        linear = lambda second: jaxprs.bind(eqn, [xs[0], second, *xs[2:]])[0]
        return jax.linear_transpose(linear, xs[1])(shared)[0]

    adjoints = jax.vmap(adjoint, ([0 if batched else None for batched in active], None))
    shared = autodiff.zeros(eqn.outvars[0].aval)
    return list(jax.linear_transpose(lambda shared: adjoints(xs, shared), shared)(xs[1]))


def _shift(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(dim + 1 for dim in dims)


def _sum(x: Any) -> Any:
    return jnp.sum(x, 0).astype(x.dtype)


def _times(x: Any, count: Any) -> Any:
    dtype = jax.typeof(x).dtype
    wide = np.promote_types(dtype, np.float32)  # the count may not fit 16 bits
    return lax.mul(jnp.astype(x, wide), jnp.asarray(count).astype(wide)).astype(dtype)


def _batch(axis_data: Any, xs: Values, dims: Sequence[int | None], *, call: BoundCall) -> Any:
    count = len(call.out_avals)
    if any(getattr(effect, "name", None) == axis_data.name for effect in call.effects):
        raise RuleError(
            f"{call.name} uses the vmap axis {axis_data.name!r}, but an op sees one example at a "
            "time. Call the collective outside the op."
        )
    if all(dim is None for dim in dims):
        return call(*xs), [None] * count
    xs = [jnp.moveaxis(x, dim, 0) if dim else x for x, dim in zip(xs, dims)]
    axis = Axis(axis_data.size, axis_data.explicit_mesh_axis)
    if axis.mesh_axis is None and (own := call.batch(axis.size, present(dims))):
        return own[0](*xs), own[1]
    return mapped(call, axis, present(dims), (False,) * count)(*xs), [0] * count


batching.fancy_primitive_batchers[op_p] = _batch
