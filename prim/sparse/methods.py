"""Choose between assembly and products by their costs. The choice changes no number."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from jax import lax

from prim.graph import bodies, walker
from prim.graph.dataflow import active_variables, among, dependents, is_inexact
from prim.graph.index_maps import unraveled
from prim.graph.traits import Selects, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Mask, Shape, Values
from prim.graph.values import selected
from prim.sparse import limits, linearize, lowering
from prim.sparse.blocks import Blocks, Input, by_entries, grouped, joined, seed
from prim.sparse.indices import is_known
from prim.sparse.linear import Jacobian, Linear
from prim.sparse.products import FEW, Products, size_of

WIDEST = 4  # entries in a group of inputs
_SHORT = 100  # equations, with which assembly is tried before the pattern is known
_LONGEST = 300  # equations outside the regions, past which assembly takes too long to compile
_WORTH_AN_EQUATION = 500_000  # numbers saved in each run, for one more to be compiled
_MANY_ROWS = 10_000  # of a higher order, past which assembly is tried before the pattern is known
FEW_COLOURS = 16
_MOST_TO_STAY = 2048  # products, to keep the pattern from moving with the values of floats


def seeds_for(avals: Values) -> list[Blocks]:
    widths = (aval.shape[-1] if _has_groups(aval.shape) else 1 for aval in avals)
    return [
        seed(Input(place, aval.size // width, width), aval.shape, aval.dtype)
        for place, (aval, width) in enumerate(zip(avals, widths))
    ]


def _has_groups(shape: Shape) -> bool:
    return len(shape) > 1 and 0 < shape[-1] <= WIDEST < math.prod(shape[:-1])


def cheapest(
    jaxpr: Jaxpr,
    active: Mask,
    exact: bool,
    largest: float,
    assemble: Callable[[Jaxpr], list[list[Blocks]]],
    plan: Callable[[], tuple[Products, Callable[[], list[list[Blocks]]]]],
    is_sparse: bool = False,
) -> list[list[Blocks]]:
    """By assembly, if that saves enough work to be worth its longer program. Else by products.

    If it `is_sparse`, as the order before was, its pattern may take far longer than its assembly.
    """
    size, columns = size_of(jaxpr), sum(a.size for a in selected(jaxpr.in_avals, active))

    is_unsteady = _is_indexed_by_floats(jaxpr)

    def assembled(passes: int, longest: float, may_move: bool) -> list[list[Blocks]] | None:
        try:
            with limits.at_most(largest, passes * size + 2**20), limits.tentatively() as opaque:
                short = lowering.for_assembly(jaxpr, active)
                varying = active_variables(short, active)
                if sum(not varying.isdisjoint(eqn.outvars) for eqn in short.eqns) > longest:
                    raise limits.NotSparse
                found = assemble(short)
                if any(map(bodies.form_of, opaque)):  # the whole pattern may know the loop's steps
                    raise limits.NotSparse
                if not may_move and not all(is_known(*t.indices) for some in found for t in some):
                    raise limits.NotSparse
                return found
        except linearize.ERRORS as error:
            if isinstance(error, limits.NoFanIn) and exact and may_move:
                raise
        return None

    affordable = lambda passes: 30 + passes * size / _WORTH_AN_EQUATION
    is_sure = affordable(columns) >= _LONGEST and sum(1 for _ in walker.equations(jaxpr)) <= _SHORT
    is_sure |= is_sparse and sum(a.size for a in jaxpr.out_avals) > _MANY_ROWS
    longest = _LONGEST * (10.0 if is_sparse else 1)
    if is_sure and (found := assembled(columns, longest, not is_unsteady)) is not None:
        return found
    products, by_products = plan()
    is_hidden = products.pattern.has_traced_index and products.passes > FEW
    may_move = not is_unsteady or (is_hidden and products.passes > _MOST_TO_STAY)
    if products.passes > FEW_COLOURS and (not is_sure or (is_unsteady and may_move)):
        # A longer program is worth trying if most of the products' work would be on zeros.
        pattern = products.pattern
        is_thin = 10 * pattern.needed < products.passes * pattern.computed
        longest = min(affordable(products.passes), _LONGEST * (10 if is_thin else 1))
        longest = max(longest, is_hidden * min(30 + products.passes, 4 * _LONGEST))
        if (found := assembled(products.passes, longest, may_move)) is not None:
            return found
    return by_products()


def _is_indexed_by_floats(jaxpr: Jaxpr) -> bool:
    """Whether an index comes from floats, as those of `sort` and `argmax` do."""
    varying = dependents(jaxpr, tuple(map(is_inexact, jaxpr.in_avals)))

    def indices(eqn: Eqn) -> Values:
        if eqn.primitive in (lax.sort_p, lax.top_k_p):
            return eqn.invars
        is_indexed = primitive_traits(eqn).selects is Selects.PLACES
        return [x for x in eqn.invars if is_indexed and not is_inexact(x.aval)]

    return any(any(among(indices(eqn), varying)) for eqn in jaxpr.eqns)


def by_cones(
    jaxpr: Jaxpr, args: Values, active: Mask, products: Products
) -> list[list[Blocks]] | None:
    """A few rows by assembly in reverse mode, which computes each only where it is not zero."""
    pattern, cost = products.pattern, products.passes * size_of(jaxpr)
    is_worth_it = 3 * pattern.needed < products.passes * pattern.computed
    if pattern.has_traced_index:
        is_worth_it = not _is_indexed_by_floats(jaxpr) or products.passes > _MOST_TO_STAY
    longest = min(_LONGEST, cost / _WORTH_AN_EQUATION + 30 * (products.passes > FEW_COLOURS)) * 3
    if (
        not (products.is_reversed and is_worth_it and products.passes > 1)
        or len(jaxpr.eqns) > longest
    ):
        return None
    found: list[list[Blocks]] = [[] for _ in jaxpr.outvars]
    with (
        suppress(*linearize.ERRORS),
        limits.at_most(limits.LARGEST, 4 * cost),
        limits.tentatively(),
    ):
        linear = lowering.simplified(products.linear, len(args))
        run = Linear(linear, args + [Jacobian([term]) for term in seeds_for(jaxpr.out_avals)])
        for place, atom in enumerate(linear.outvars):
            for term in map(by_entries, map(joined, grouped(run.jacobian(atom), by_axes=False))):
                k, x = term.inputs[0].place, Input(place, atom.aval.size, 1)
                shape = jaxpr.out_avals[k].shape
                at = {
                    a: c for a, c in enumerate(unraveled(term.columns[0], shape)) if shape[a] != 1
                }
                ones = (1,) * (1 + len(shape) - len(at))
                data = term.data.reshape(-1, *ones)
                found[k].append(Blocks(shape, at, (x,), (term.rows(),), data, np.ones(ones, bool)))
        return found
    return None
