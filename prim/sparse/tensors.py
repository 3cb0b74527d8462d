"""A jaxpr's derivative tensors of any order, as terms and as BCOO arrays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import compat, jaxprs, tracing
from prim.graph.dataflow import among, variables
from prim.graph.index_maps import grid, numpy_for, unraveled
from prim.graph.types import Array, Eqn, Jaxpr, Mask, Shape, Value, Values, Var
from prim.graph.values import selected
from prim.sparse import assembly, limits, lowering, methods
from prim.sparse.blocks import Blocks, Input, by_entries, joined, merged
from prim.sparse.forward_only import with_reverse_mode
from prim.sparse.indices import is_known, take
from prim.sparse.linear import Jacobian, Linear
from prim.sparse.products import FEW, Products


def derivatives(
    jaxpr: Jaxpr, args: Values, active: Mask, order: int, exact: bool
) -> list[list[Blocks]]:
    """For each result, the terms of its derivative of this order in the active inputs.

    Unless the pattern must be `exact`, a term may be one dense block.
    """
    jaxpr, args = _in_groups(lowering.inline_control_flow(jaxpr, active), args, active)
    return _of_order(jaxpr, args, active, order, exact)


def gradient(jaxpr: Jaxpr, args: Values, active: Mask) -> Array:
    """Of a scalar, in one input."""
    (x,), terms = selected(args, active), _of_order(jaxpr, args, active, 1, False, True)[0]
    return terms[0].data.reshape(jnp.shape(x)) if terms else jnp.zeros_like(x)


def _in_groups(jaxpr: Jaxpr, args: Values, active: Mask) -> tuple[Jaxpr, Values]:
    """An input that is only ever reshaped, as SciPy's flat vectors are, is taken in that shape."""
    views: dict[Var, Eqn] = {}
    users = defaultdict[Var, list[Eqn]](list)
    for eqn in jaxpr.eqns:
        for var in variables(eqn.invars):
            users[var].append(eqn)
    for var in selected(jaxpr.invars, active):
        uses = users[var]
        is_view = len(uses) == 1 and uses[0].primitive is lax.reshape_p
        if (
            is_view
            and uses[0].params["dimensions"] is None
            and all(a is not var for a in jaxpr.outvars)
        ):
            views[var] = uses[0]
    invars = [views[var].outvars[0] if var in views else var for var in jaxpr.invars]
    eqns = [eqn for eqn in jaxpr.eqns if not any(among(eqn.invars, views))]
    args = [
        jnp.reshape(x, new.aval.shape) if new is not old else x
        for x, new, old in zip(args, invars, jaxpr.invars)
    ]
    return compat.build_jaxpr(jaxpr, invars=invars, eqns=eqns), args


def _of_order(
    jaxpr: Jaxpr,
    args: Values,
    active: Mask,
    order: int,
    exact: bool,
    is_gradient: bool = False,
    is_sparse: bool = False,
) -> list[list[Blocks]]:
    seeds = lambda: methods.seeds_for(selected(jaxpr.in_avals, active))
    rows, columns = (
        sum(a.size for a in x) for x in (jaxpr.out_avals, selected(jaxpr.in_avals, active))
    )
    # Products take little more memory than a dense result, so its assembly may take no more.
    largest = limits.LARGEST if exact or is_gradient else max(2**23, 2 * rows * columns**order)
    if order == 1:

        def jacobian(short: Jaxpr) -> list[list[Blocks]]:
            linear = lowering.linearized(short, active)
            run = Linear(linear, args + [Jacobian([term]) for term in seeds()])
            return list(map(run.jacobian, linear.outvars))

        def plan() -> tuple[Products, Callable[[], list[list[Blocks]]]]:
            products = Products(jaxpr, active, exact, is_gradient)
            return products, lambda: products.terms(args)

        is_narrow = rows <= max(methods.FEW_COLOURS, columns // 8)
        if not is_narrow:
            return methods.cheapest(jaxpr, active, exact, largest, jacobian, plan, is_sparse)
        products, by_products = plan()
        if (
            is_gradient
            and rows == 1
            and products.passes > FEW
            and (cut := with_reverse_mode(jaxpr, active))
        ):
            return Products(cut, active, False, True).terms(args)
        return methods.by_cones(jaxpr, args, active, products) or by_products()

    def hessian(short: Jaxpr) -> list[list[Blocks]]:
        count, found = len(short.outvars), []
        for k, aval in enumerate(short.out_avals):
            alone = jaxprs.dce(short, tuple(i == k for i in range(count)))
            lifted = lambda x, shape=aval.shape: x.reshape(*x.shape, *shape)
            terms = assembly.hessian(alone, args, active, seeds())
            found.append(
                [
                    replace(p, shape=aval.shape, data=lifted(p.data), support=lifted(p.support))
                    for p in terms
                ]
            )
        return found

    def plan_from_gradient() -> tuple[Products, Callable[[], list[list[Blocks]]]]:
        data, raised, _ = _lower_order(jaxpr, args, active, order)
        products = Products(data, active, exact, False)
        return products, lambda: raised(products.terms(args))

    if order == 2 and all(aval.size == 1 for aval in jaxpr.out_avals):
        return methods.cheapest(jaxpr, active, exact, largest, hessian, plan_from_gradient)
    data, raised, is_sparse = _lower_order(jaxpr, args, active, order)
    data = lowering.inline_control_flow(data, active)
    return raised(_of_order(data, args, active, 1, exact, is_sparse=is_sparse))


def _lower_order(
    jaxpr: Jaxpr, args: Values, active: Mask, order: int
) -> tuple[Jaxpr, Callable[[list[list[Blocks]]], list[list[Blocks]]], bool]:
    """Each order is the Jacobian of the data of the order before, taken before that is added up.

    Returns the jaxpr of that data, the function from its Jacobian to this order's terms, and
    whether that order is sparse.
    """
    lower: list[tuple[int, Blocks]] = []

    def data_and_indices(*xs: Value) -> Values:
        results = _of_order(jaxpr, list(xs), active, order - 1, False, True)
        lower.extend((k, term) for k, terms in enumerate(results) for term in terms)
        indices = [index for _, term in lower for index in term.indices if not is_known(index)]
        return [term.data for _, term in lower] + indices

    both = tracing.trace(data_and_indices, jaxpr.in_avals).jaxpr
    is_data = tuple(i < len(lower) for i in range(len(both.outvars)))

    def raised(slopes: list[list[Blocks]]) -> list[list[Blocks]]:
        traced = iter(jaxprs.evaluate(jaxprs.dce(both, tuple(not d for d in is_data)), args))
        found: list[list[Blocks]] = [[] for _ in jaxpr.outvars]
        for (k, term), some in zip(lower, slopes):
            indices = [index if is_known(index) else next(traced) for index in term.indices]
            found[k] += [_raised(term, indices, slope) for slope in some]
        lower.clear()
        return list(map(merged, found))

    return jaxprs.dce(both, is_data), raised, any(len(term) > 1 for _, term in lower)


def _raised(term: Blocks, indices: Values, slope: Blocks) -> Blocks:
    """A term of the next order, from a term of the Jacobian of another's data."""
    order, slope = len(term.inputs), slope.with_sparse([0])
    is_kept = lambda k: slope.support.size > 1 and term.inputs[k].width <= methods.WIDEST
    slope = slope.with_dense(k + 1 for k in range(order) if is_kept(k))  # a group stays dense
    data, support = slope.data, slope.support
    blocks = slope.at.get(0, np.zeros(len(slope), np.int32))
    if 0 not in slope.at:
        data, support = data[:, :, 0], support[:, 0]
    indices, inputs = [take(index, blocks) for index in indices], list(term.inputs)
    at, columns = dict(zip(term.axes, indices)), indices[len(term.at) :]
    split = tuple(k for k in range(order) if k + 1 in slope.at)
    for k in split:
        columns[k] = columns[k] * inputs[k].width + slope.at[k + 1]
        inputs[k] = Input(inputs[k].place, inputs[k].count * inputs[k].width, 1)
    at |= {term.dense[a - 1 - order]: c for a, c in slope.at.items() if a > order}
    own = np.expand_dims(term.support.any(tuple(a - 1 for a in slope.at if a)), split)
    data, support = (
        jnp.expand_dims(data, [k + 2 for k in split]),
        np.expand_dims(support, tuple(k + 1 for k in split)),
    )
    return Blocks(
        term.shape,
        at,
        (*inputs, *slope.inputs),
        (*columns, *slope.columns),
        jnp.moveaxis(data, 1, order + 1),
        np.moveaxis(support & own, 0, order),
        slope.summed_at or term.summed_at,
    )


def as_array(terms: Sequence[Blocks]) -> Array | None:
    """The derivative with its inputs flat, if its one term is one dense block."""
    if len(terms) != 1 or terms[0].at or any(x.count != 1 for x in terms[0].inputs):
        return None
    (term,), order = terms, len(terms[0].inputs)
    if len(term) != 1 or not term.support.all():
        return None
    return jnp.moveaxis(term.data[0], range(order), range(-order, 0))


def coordinates(terms: Sequence[Blocks], shapes: Sequence[Shape]) -> tuple[Array, Value, bool]:
    """(the entries, their indices, whether none repeats), for terms in inputs of these shapes."""
    stored = sum(len(term) * term.support.size for term in terms)
    needed = sum(len(term) * np.count_nonzero(term.support) for term in terms)
    if needed < 0.9 * stored or len({term.inputs for term in terms}) > 1:
        terms = list(map(by_entries, terms))
    term = joined(terms, by_diagonals=True)
    rank = len(term.shape) + sum(map(len, shapes))
    limits.spend(term.data.size, 1 + rank, is_new=False)
    lifted = lambda index: index.reshape(-1, *[1] * term.support.ndim)
    within = [c[None] for c in grid(term.support.shape)]
    axes = [
        lifted(term.at[axis]) if axis in term.at else within[term.place_of(axis)]
        for axis in range(len(term.shape))
    ]
    for column, x, shape, inner in zip(term.columns, term.inputs, shapes, within):
        if shape[-1:] == (x.width,):
            axes += [*unraveled(lifted(column), shape[:-1]), inner]
        else:
            axes += unraveled(lifted(column) * x.width + inner, shape)
    xp = numpy_for(*axes)
    wide = [xp.broadcast_to(axis, term.data.shape).astype(np.int32) for axis in axes]
    indices = xp.stack(wide, -1) if wide else np.zeros((term.data.size, 0), np.int32)
    return term.data.ravel(), indices.reshape(term.data.size, rank), xp is np
