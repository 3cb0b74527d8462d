"""A jaxpr's derivative tensors of any order, as parts and as BCOO arrays."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import compat, cse, jaxprs, tracing
from prim.graph.index_maps import grid, numpy_for, unraveled
from prim.graph.types import Array, Eqn, Jaxpr, Mask, Shape, Value, Values, Var
from prim.graph.values import selected
from prim.sparse import assembly, limits, lowering
from prim.sparse.indices import is_known, take
from prim.sparse.linear import Jacobian, Linear
from prim.sparse.parts import Input, Part, by_entries, joined, merged, seed

_WIDEST = 4  # entries in a block of inputs


def derivatives(jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> list[list[Part]]:
    """For each result, the parts of its derivative of this order in the moving inputs."""
    jaxpr, args = _in_blocks(cse.cse(lowering.straight(jaxpr, active)), args, active)
    seeds = []
    for place, aval in enumerate(selected(jaxpr.in_avals, active)):
        width = aval.shape[-1] if _has_blocks(aval.shape) else 1
        seeds.append(seed(Input(place, aval.size // width, width), aval.shape, aval.dtype))
    return _of_order(jaxpr, args, active, seeds, order)


def _has_blocks(shape: Shape) -> bool:
    return len(shape) > 1 and 0 < shape[-1] <= _WIDEST < math.prod(shape[:-1])


def _in_blocks(jaxpr: Jaxpr, args: Values, active: Mask) -> tuple[Jaxpr, Values]:
    """An input that is only ever reshaped, as SciPy's flat vectors are, is taken in that shape."""
    views: dict[Var, Eqn] = {}
    for var in selected(jaxpr.invars, active):
        uses = [eqn for eqn in jaxpr.eqns if any(atom is var for atom in eqn.invars)]
        is_view = len(uses) == 1 and uses[0].primitive is lax.reshape_p
        if (
            is_view
            and uses[0].params["dimensions"] is None
            and all(a is not var for a in jaxpr.outvars)
        ):
            views[var] = uses[0]
    invars = [views[var].outvars[0] if var in views else var for var in jaxpr.invars]
    eqns = [eqn for eqn in jaxpr.eqns if eqn not in views.values()]
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    args = [
        jnp.reshape(x, new.aval.shape) if new is not old else x
        for x, new, old in zip(args, invars, jaxpr.invars)
    ]
    return compat.build_jaxpr(jaxpr, constants, invars, jaxpr.outvars, eqns), args


def _of_order(
    jaxpr: Jaxpr, args: Values, active: Mask, seeds: list[Part], order: int
) -> list[list[Part]]:
    if order == 1:
        linear = lowering.linearized(jaxpr, active, lambda _: False)
        run = Linear(linear, args + [Jacobian([part]) for part in seeds])
        return list(map(run.jacobian, linear.outvars))
    if order == 2 and all(aval.size == 1 for aval in jaxpr.out_avals):
        count = len(jaxpr.outvars)
        alone = (jaxprs.dce(jaxpr, tuple(i == k for i in range(count))) for k in range(count))
        found = (assembly.hessian(one, args, active, seeds) for one in alone)
        lifted = lambda p, shape: replace(
            p,
            shape=shape,
            data=p.data.reshape(*p.data.shape, *shape),
            support=p.support.reshape(*p.support.shape, *shape),
        )
        return [
            [lifted(p, aval.shape) for p in parts] for parts, aval in zip(found, jaxpr.out_avals)
        ]

    # Each order is the Jacobian of the data of the order before, taken before that is added up.
    lower: list[tuple[int, Part]] = []

    def data_and_indices(*xs: Value) -> Values:
        results = _of_order(jaxpr, list(xs), active, seeds, order - 1)
        lower.extend((k, part) for k, parts in enumerate(results) for part in parts)
        indices = [index for _, part in lower for index in part.indices if not is_known(index)]
        return [part.data for _, part in lower] + indices

    both = tracing.trace(data_and_indices, jaxpr.in_avals).jaxpr
    is_data = tuple(i < len(lower) for i in range(len(both.outvars)))
    traced = iter(jaxprs.evaluate(jaxprs.dce(both, tuple(not d for d in is_data)), args))
    data = lowering.straight(jaxprs.dce(both, is_data), active)
    raised: list[list[Part]] = [[] for _ in jaxpr.outvars]
    for (k, part), slopes in zip(lower, _of_order(data, args, active, seeds, 1)):
        indices = [index if is_known(index) else next(traced) for index in part.indices]
        raised[k] += [_raised(part, indices, slope) for slope in slopes]
    lower.clear()
    return list(map(merged, raised))


def _raised(part: Part, indices: Values, slope: Part) -> Part:
    """A part of the next order, from a part of the Jacobian of another's data."""
    order, slope = len(part.inputs), slope.with_sparse([0])
    slope = slope.with_dense(range(1, order + 1))  # a block stays dense
    data, support = slope.data, slope.support
    records = slope.at.get(0, np.zeros(len(slope), np.int32))
    if 0 not in slope.at:
        data, support = data[:, :, 0], support[:, 0]
    indices = [take(index, records) for index in indices]
    at = dict(zip(part.axes, indices)) | {
        part.dense[a - 1 - order]: c for a, c in slope.at.items() if a
    }
    own = part.support.any(tuple(a - 1 for a in slope.at if a))
    return Part(
        part.shape,
        at,
        part.inputs + slope.inputs,
        (*indices[len(part.at) :], *slope.columns),
        jnp.moveaxis(data, 1, order + 1),
        np.moveaxis(support & own, 0, order),
        slope.summed_at or part.summed_at,
    )


def coordinates(parts: Sequence[Part], shapes: Sequence[Shape]) -> tuple[Array, Value, bool]:
    """(the entries, their indices, whether none repeats), for parts in inputs of these shapes."""
    stored = sum(len(part) * part.support.size for part in parts)
    needed = sum(len(part) * np.count_nonzero(part.support) for part in parts)
    if needed < 0.9 * stored or len({part.inputs for part in parts}) > 1:
        parts = list(map(by_entries, parts))
    part = joined(parts, by_diagonals=True)
    rank = len(part.shape) + sum(map(len, shapes))
    limits.spend(part.data.size, 1 + rank, is_new=False)
    lifted = lambda index: index.reshape(-1, *[1] * part.support.ndim)
    within = [c[None] for c in grid(part.support.shape)]
    axes = [
        lifted(part.at[axis]) if axis in part.at else within[part.place_of(axis)]
        for axis in range(len(part.shape))
    ]
    for column, x, shape, inner in zip(part.columns, part.inputs, shapes, within):
        if shape[-1:] == (x.width,):
            axes += [*unraveled(lifted(column), shape[:-1]), inner]
        else:
            axes += unraveled(lifted(column) * x.width + inner, shape)
    xp = numpy_for(*axes)
    wide = [xp.broadcast_to(axis, part.data.shape).astype(np.int32) for axis in axes]
    indices = xp.stack(wide, -1) if wide else np.zeros((part.data.size, 0), np.int32)
    return part.data.ravel(), indices.reshape(part.data.size, rank), xp is np
