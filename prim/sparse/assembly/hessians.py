"""The Hessian of a scalar, by local assembly.

The Jacobian of the gradient takes each cotangent's derivative M back to the inputs. At any value
on the way it may stop, and add J' M to the Hessian, where J is that value's own Jacobian. It stops
where going on would copy M: at a sum over many positions, or where M has more blocks than J.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from prim.graph import bodies, compat, jaxprs, tracing, walker
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import is_region
from prim.graph.constants import Constants
from prim.graph.dataflow import active_variables
from prim.graph.traits import Form
from prim.graph.types import Array, Arrays, Eqn, Jaxpr, Mask, Var
from prim.graph.values import merge, selected
from prim.sparse import limits, linear_maps
from prim.sparse.assembly import preparation
from prim.sparse.assembly.jacobians import Jacobian, Linear, Operands, contracted
from prim.sparse.blocks import Blocks, grouped, joined, merged
from prim.sparse.indices import is_static, join, table, take

_EXACT_BUCKETS = 6  # with more kinds of row than this, rows of about the same length are padded
_GROWTH = 1.4  # from one padded length to the next

# mark(a, y) is a. At order 0, a is y; at order 1, y's cotangent; at order 2 both are tangents.
_mark = Primitive("prim_mark")
_mark.def_abstract_eval(lambda a, y, **_: a)
_mark.def_impl(lambda a, y, **_: a)


def _mark_jvp(xs: Arrays, tangents: Arrays, order: int, place: int) -> tuple[Array, Array]:
    a, y = tangents
    if type(a) is ad.Zero or type(y) is ad.Zero:
        return xs[0], a
    return xs[0], _mark.bind(a, y if order else xs[1], order=order + 1, place=place)


mlir.register_lowering(_mark, lambda _, a, y, **params: [a])  # one in a rule may be left over
ad.primitive_jvps[_mark] = _mark_jvp
ad.primitive_transposes[_mark] = lambda cotangent, a, y, **params: [
    cotangent if type(cotangent) is ad.Zero else _mark.bind(cotangent, y, **params),
    None,
]


def hessian(jaxpr: Jaxpr, args: Arrays, active: Mask, seeds: list[Blocks]) -> list[Blocks]:
    """Of the jaxpr's one result, in its active inputs."""
    smooth = active_variables(jaxpr, active)
    producers = [(eqn, var) for eqn in jaxpr.eqns for var in eqn.outvars if var in smooth]
    numbers = {var: place for place, (_, var) in enumerate(producers)}

    def marking(eqn: Eqn, xs: Arrays) -> Arrays:
        mark = lambda v, y: _mark.bind(y, y, order=0, place=numbers[v]) if v in smooth else y
        return list(map(mark, eqn.outvars, jaxprs.bind(eqn, xs)))

    def gradient(*xs: Array) -> Arrays:
        f = lambda *some: jaxprs.evaluate(
            jaxpr, merge(some, active, xs), jaxprs.keeping_sources(marking)
        )
        (out,), pullback = jax.vjp(f, *selected(xs, active))
        return list(pullback([jnp.ones_like(out)]))

    given = args + [Jacobian([seed]) for seed in seeds]
    backward = _as_the_backward_pass_sees_them(jaxpr, given, active, list(numbers))
    terms: list[Blocks] = []

    def widened(jacobian: list[Blocks]) -> list[Blocks]:
        """A value in 16 bits may have a curvature that only the point's dtype holds."""
        wide = lambda data: data.astype(jnp.result_type(data, *(seed.data for seed in seeds)))
        return [replace(term, data=wide(term.data)) for term in jacobian]

    def at_a_mark(eqn: Eqn, xs: Operands) -> Operands | None:
        if eqn.primitive is not _mark:
            return None
        curved, own = (x if isinstance(x, Jacobian) else Jacobian() for x in xs)
        stopping = [term for term in curved if _stops(term, own)]
        own = backward(eqn.params["place"]) if backward and stopping else own
        with limits.blaming(producers[eqn.params["place"]][0]):
            terms.extend(_products(widened(own), stopping) if stopping else ())
        return [Jacobian(term for term in curved if term not in stopping)]

    with limits.differentiating():
        traced = tracing.trace(gradient, jaxpr.in_avals).jaxpr
    linear = preparation.linearized(traced, active, lambda eqn: eqn.primitive is _mark)
    run = Linear(linear, given, at_a_mark)
    for seed, atom in zip(seeds, linear.outvars):
        for term in run.jacobian(atom):
            if term.axes == seed.axes:  # J is the identity
                data = term.data.reshape(len(term), term.inputs[0].width, -1).mT
                support = term.support.reshape(data.shape[:0:-1]).T
                columns = term.rows(), *term.columns
                terms.append(
                    Blocks(
                        (), {}, seed.inputs + term.inputs, columns, data, support, term.summed_at
                    )
                )
            else:
                terms.extend(_products([seed], [term]))
    return merged(terms)


def _as_the_backward_pass_sees_them(
    jaxpr: Jaxpr, given: Operands, active: Mask, variables: list[Var]
) -> Callable[[int], Jacobian] | None:
    """Each variable's Jacobian, if forward mode may give another: over a user's rule, or at an
    index that breaks its promise to be in range."""
    inlined = walker.splice(jaxpr, is_region)
    eqns, constants = list(walker.equations(inlined)), Constants(inlined)
    fixed = {var for eqn in inlined.eqns for var in eqn.outvars} - active_variables(inlined, active)
    has_rule = any(bodies.form_of(eqn) is Form.CUSTOM and has_own_rule(eqn) for eqn in eqns)
    may_break = any(constants.may_leave_range(e) for e in eqns if fixed.isdisjoint(e.outvars))
    if not has_rule and not may_break:
        return None

    @cache
    def run() -> tuple[Linear, Jaxpr]:
        body = compat.build_jaxpr(jaxpr, outvars=variables)
        linear = preparation.linearized(
            linear_maps.with_transposed_modes(body) if may_break else body, active
        )
        return Linear(linear, given), linear

    return lambda place: run()[0].jacobian(run()[1].outvars[place])


def _stops(curved: Blocks, own: list[Blocks]) -> bool:
    if not all(is_static(*term.at.values()) for term in own) and not is_static(*curved.at.values()):
        return False
    axes = {axis for term in (curved, *own) for axis in term.at}
    blocks = lambda term: len(term) * math.prod(term.shape[axis] for axis in axes - set(term.at))
    features = math.prod(n for axis, n in enumerate(curved.shape) if axis not in axes)
    is_wider = blocks(curved) > sum(map(blocks, own)) and features > curved.inputs[0].width
    return is_wider or any(term.is_sum for term in own)


def _products(own: list[Blocks], curved: list[Blocks]) -> Iterator[Blocks]:
    """J' M, for each input of either."""
    own = [term.ready_for(axis for other in curved for axis in other.at) for term in own]
    curved = [term.ready_for(axis for other in own for axis in other.at) for term in curved]
    axes = {axis for term in (*own, *curved) for axis in term.at}
    seconds = list(_by_input(curved, axes))
    for first in _by_input(own, axes) if seconds else ():
        for second in seconds:
            with limits.blaming(None, first.summed_at):
                yield from _product(first, second)


def _by_input(terms: list[Blocks], axes: set[int]) -> Iterator[Blocks]:
    for group in grouped(terms, by_axes=False):
        for is_fixed in (True, False):
            if some := [
                p.with_sparse(axes) for p in group if is_static(*p.at.values()) == is_fixed
            ]:
                yield joined(some)


def _product(a: Blocks, b: Blocks) -> Iterator[Blocks]:
    count, support = math.prod(a.sizes), _flat(a) @ _flat(b).T
    result = partial(Blocks, (), {}, a.inputs + b.inputs, support=support, summed_at=a.summed_at)
    if not is_static(a.rows(), b.rows()):
        left, right, real = join(a.rows(), b.rows(), count, a.support.size + b.support.size)
        if len(left):
            a, b = a.picked(left, real), b.picked(right, real)
            yield result(a.columns + b.columns, _pairs(a, b, a.data[:, None], b.data[:, None]))
        return
    tables = table(a.rows(), count), table(b.rows(), count)
    limits.spend(int(tables[0][2] @ tables[1][2]), support.size)
    for rows, (m, n) in _buckets(tables[0][2], tables[1][2]):
        first, second = _blocks_of(tables[0], rows, m), _blocks_of(tables[1], rows, n)
        both = np.broadcast_arrays(first[0][:, :, None], second[0][:, None])
        columns = tuple(take(term.columns[0], at.ravel()) for term, at in zip((a, b), both))
        yield result(columns, _pairs(a, b, _padded(a, *first), _padded(b, *second)))


def _flat(term: Blocks) -> np.ndarray:
    return term.support.reshape(term.inputs[0].width, -1)


def _pairs(a: Blocks, b: Blocks, x: Array, y: Array) -> Array:
    """x and y are their data, with a first axis for the rows and a second for a row's blocks."""
    x, y = (z.reshape(*z.shape[:2], *_flat(term).shape) for z, term in ((x, a), (y, b)))
    return lax.collapse(contracted(x, list("raif"), y, list("rbjf"), list("rabij")).real, 0, 3)


def _buckets(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The rows in groups, each with the most blocks that either factor has in one of them."""
    rows = np.flatnonzero(first * second)
    kinds = first[rows] * (second.max(initial=0) + 1) + second[rows]
    if len(np.unique(kinds)) > _EXACT_BUCKETS:
        step = lambda counts: np.ceil(np.log(counts[rows]) / np.log(_GROWTH))
        kinds = step(first) * 100 + step(second)
    for kind in np.unique(kinds):
        some = rows[kinds == kind]
        yield some, (int(first[some].max()), int(second[some].max()))


def _blocks_of(
    by_row: tuple[np.ndarray, ...], rows: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """`length` blocks for each of the rows, and which are real. A short row repeats its last."""
    (order, starts, counts), steps, rows = by_row, np.arange(length), rows[..., None]
    return order[starts[rows] + np.minimum(steps, counts[rows] - 1)], steps < counts[rows]


def _padded(term: Blocks, blocks: np.ndarray, real: np.ndarray) -> Array:
    data = take(term.data, blocks.ravel()).reshape(*blocks.shape, -1)
    return data if real.all() else jnp.where(real[..., None], data, 0)
