"""Each order of a derivative is the Jacobian of the blocks of the order before."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from prim.graph import jaxprs, tracing
from prim.graph.types import Array, Arrays, Jaxpr, Mask
from prim.graph.values import selected
from prim.sparse import costs, results, while_loops
from prim.sparse.assembly import preparation
from prim.sparse.assembly import terms as assembled
from prim.sparse.blocks import WIDEST, Blocks, Input, Terms, merged
from prim.sparse.choice import Choice, Finish, Request, Ways, choose
from prim.sparse.compressed import LinearMap
from prim.sparse.indices import Index, is_static, take
from prim.sparse.lowering import inlining
from prim.sparse.per_example import share_their_inputs


def derivative(request: Request) -> tuple[Terms, list[Choice]]:
    """For each result, the terms of its derivative. And the choice at each order on the way."""
    jaxpr = inlining.lowered(request.jaxpr, request.active)
    jaxpr, args = inlining.with_reshaped_inputs(jaxpr, request.args, request.active)
    choices: list[Choice] = []
    return _terms(replace(request, jaxpr=jaxpr, args=args), choices), choices


def gradient(jaxpr: Jaxpr, args: Arrays, active: Mask) -> Array:
    """Of a scalar, in one input."""
    request = Request(jaxpr, args, active, 1, "products", is_sparse=False, is_inner=True)
    (x,), (terms,) = selected(args, active), _terms(request, [])
    return terms[0].data.reshape(jnp.shape(x)) if terms else jnp.zeros_like(x)


def _terms(request: Request, choices: list[Choice]) -> Terms:
    finish: Finish = (lambda terms: terms) if request.is_inner else results.compacted
    if request.order == 1:
        ways = _of_a_jacobian(request, request.jaxpr, finish)
    elif request.order == 2 and all(aval.size == 1 for aval in request.jaxpr.out_avals):
        ways = _of_a_hessian(request, choices, finish)
    else:
        data, raise_order = _lower_order(request, choices)
        data = inlining.lowered(data, request.active)
        ways = _of_a_jacobian(request, data, lambda terms: finish(raise_order(terms)))
        ways = replace(ways, follows_assembly=choices[-1].chosen.estimate.method == "assembly")
    choices.append(choice := choose(request, ways))
    return choice.chosen.terms()  # type: ignore[misc]


def _of_a_jacobian(request: Request, jaxpr: Jaxpr, finish: Finish) -> Ways:
    args, active, rows = request.args, request.active, sum(a.size for a in jaxpr.out_avals)
    is_gradient = request.is_inner and request.order == 1
    is_narrow = 2 * rows < request.inputs and rows <= max(16, request.inputs // 8)

    def linearize() -> tuple[LinearMap, Finish]:
        linear = LinearMap(jaxpr, active, is_gradient)
        if is_gradient and rows == 1 and not linear.is_reversed:
            linear = while_loops.with_reverse_mode(jaxpr, active) or linear
        return linear, finish

    return Ways(
        lambda: jaxpr if is_narrow else preparation.for_assembly(jaxpr, active),
        lambda short: finish(
            (assembled.rows if is_narrow else assembled.jacobian)(short, args, active)
        ),
        linearize,
        costs.active_equations(jaxpr, active),
        costs.size_of(jaxpr).times(3),
        1 if share_their_inputs(jaxpr, active) else min(rows, request.inputs),
    )


def _of_a_hessian(request: Request, choices: list[Choice], finish: Finish) -> Ways:
    jaxpr, args, active = request.jaxpr, request.args, request.active

    def linearize() -> tuple[LinearMap, Finish]:
        data, raise_order = _lower_order(request, choices)
        return LinearMap(data, active, False), lambda terms: finish(raise_order(terms))

    return Ways(
        lambda: preparation.for_assembly(jaxpr, active),
        lambda short: finish(assembled.hessian(short, args, active)),
        linearize,
        costs.active_equations(jaxpr, active),
        costs.size_of(jaxpr).times(6),
        request.inputs,
    )


def _lower_order(request: Request, choices: list[Choice]) -> tuple[Jaxpr, Finish]:
    """The jaxpr of the blocks' data one order lower, before they are added up, and the function
    from the terms of its Jacobian to those of this order."""
    lower: list[tuple[int, Blocks]] = []
    is_gradient = request.order == 2 and request.results == len(request.jaxpr.outvars)
    method = "products" if is_gradient else request.method

    def data_and_indices(*args: Array) -> Arrays:
        changes = dict(args=list(args), order=request.order - 1, method=method)
        terms = _terms(replace(request, **changes, is_sparse=False, is_inner=True), choices)  # type: ignore[arg-type]
        lower.extend((k, term) for k, some in enumerate(terms) for term in some)
        indices = [index for _, term in lower for index in term.indices if not is_static(index)]
        return [term.data for _, term in lower] + indices

    both = tracing.trace(data_and_indices, request.jaxpr.in_avals).jaxpr
    is_data = tuple(i < len(lower) for i in range(len(both.outvars)))

    def raise_order(slopes: Terms) -> Terms:
        traced = iter(
            jaxprs.evaluate(jaxprs.dce(both, tuple(not d for d in is_data)), request.args)
        )
        found: Terms = [[] for _ in request.jaxpr.outvars]
        for (k, term), some in zip(lower, slopes):
            indices = [index if is_static(index) else next(traced) for index in term.indices]
            found[k] += [_raised(term, indices, slope) for slope in some]
        return list(map(merged, found))

    return jaxprs.dce(both, is_data), raise_order


def _raised(term: Blocks, indices: list[Index], slope: Blocks) -> Blocks:
    """A term of the next order, from a term of the Jacobian of another's data."""
    order, slope = len(term.inputs), slope.with_sparse([0])
    is_kept = lambda k: slope.support.size > 1 and term.inputs[k].width <= WIDEST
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
    data = jnp.expand_dims(data, [k + 2 for k in split])
    support = np.expand_dims(support, tuple(k + 1 for k in split))
    return Blocks(
        term.shape,
        at,
        (*inputs, *slope.inputs),
        (*columns, *slope.columns),
        jnp.moveaxis(data, 1, order + 1),
        np.moveaxis(support & own, 0, order),
        slope.summed_at or term.summed_at,
    )
