"""The Hessian of a scalar, by local assembly.

The Jacobian of the gradient takes each cotangent's derivative M back to the inputs. At any value
on the way it may stop, and add J' M to the Hessian, where J is that value's own Jacobian. It stops
where going on would copy M: at a sum over many positions, or where M has more records than J.
"""

import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from prim.graph import bodies, compat, jaxprs, tracing, walker
from prim.graph.batch_axes import has_own_rule
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables
from prim.graph.traits import Form
from prim.graph.types import Array, Eqn, Jaxpr, Mask, Value, Values
from prim.graph.values import merge, selected
from prim.sparse import limits, lowering, pieces
from prim.sparse.indices import distinct, is_known, join, table, take
from prim.sparse.linear import Jacobian, Linear, contracted
from prim.sparse.parts import Part, grouped, joined, merged

_EXACT_BUCKETS = 6  # with more kinds of row than this, rows of about the same length are padded
_AT_ONCE, _PIECE = 2**23, 2**20  # numbers in a product. A larger one is taken in pieces.
_GROWTH = 1.4  # from one padded length to the next

# mark(a, y) is a. At order 0, a is y; at order 1, y's cotangent; at order 2 both are tangents.
_mark = Primitive("prim_mark")
_mark.def_abstract_eval(lambda a, y, **_: a)


def _mark_jvp(xs: Values, tangents: Values, order: int, place: int) -> tuple[Value, Value]:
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


def hessian(jaxpr: Jaxpr, args: Values, active: Mask, seeds: list[Part]) -> list[Part]:
    """Of the jaxpr's one result, in its moving inputs."""
    smooth = active_variables(jaxpr, active)
    producers = [(eqn, var) for eqn in jaxpr.eqns for var in eqn.outvars if var in smooth]
    numbers = {var: place for place, (_, var) in enumerate(producers)}

    def marking(eqn: Eqn, xs: Values) -> Values:
        mark = lambda v, y: _mark.bind(y, y, order=0, place=numbers[v]) if v in smooth else y
        return list(map(mark, eqn.outvars, jaxprs.bind(eqn, xs)))

    def gradient(*xs: Value) -> Values:
        f = lambda *some: jaxprs.evaluate(
            jaxpr, merge(some, active, xs), jaxprs.keeping_sources(marking)
        )
        (out,), pullback = jax.vjp(f, *selected(xs, active))
        return list(pullback([jnp.ones_like(out)]))

    given = args + [Jacobian([seed]) for seed in seeds]
    backward = _as_the_backward_pass_sees_them(jaxpr, given, active, list(numbers))
    terms: list[Part] = []

    def at_a_mark(eqn: Eqn, xs: Values) -> Values | None:
        if eqn.primitive is not _mark:
            return None
        curved = xs[0] if isinstance(xs[0], Jacobian) else Jacobian()
        own = backward(eqn.params["place"]) if backward and curved else xs[1]
        stopping = [part for part in curved if _stops(part, own)]
        with limits.blaming(producers[eqn.params["place"]][0]):
            terms.extend(_products(own, stopping))
        return [Jacobian(part for part in curved if part not in stopping)]

    traced = tracing.trace(gradient, jaxpr.in_avals).jaxpr
    linear = lowering.linearized(traced, active, lambda eqn: eqn.primitive is _mark)
    run = Linear(linear, given, at_a_mark)
    for seed, atom in zip(seeds, linear.outvars):
        for part in run.jacobian(atom):
            if part.axes == seed.axes:  # J is the identity
                data = part.data.reshape(len(part), part.inputs[0].width, -1).mT
                support = part.support.reshape(data.shape[:0:-1]).T
                columns = part.rows(), *part.columns
                terms.append(
                    Part((), {}, seed.inputs + part.inputs, columns, data, support, part.summed_at)
                )
            else:
                terms.extend(_products([seed], [part]))
    return merged(terms)


def _as_the_backward_pass_sees_them(
    jaxpr: Jaxpr, given: Values, active: Mask, variables: Values
) -> Callable[[int], Jacobian] | None:
    """Each variable's Jacobian by the users' rules. Forward mode over them may give another."""
    is_function = lambda eqn: bodies.form_of(eqn) is Form.CUSTOM
    if not any(is_function(eqn) and has_own_rule(eqn) for eqn in _with_regions_opened(jaxpr)):
        return None
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    everything = compat.build_jaxpr(jaxpr, constants, jaxpr.invars, variables, jaxpr.eqns)
    linear = lowering.linearized(everything, active)
    run = Linear(linear, given)
    return lambda place: run.jacobian(linear.outvars[place])


def _with_regions_opened(jaxpr: Jaxpr) -> Iterator[Eqn]:
    is_region = lambda eqn: getattr(call_of(eqn), "role", None) == "region"
    return walker.equations(walker.splice(jaxpr, is_region))


def _stops(curved: Part, own: list[Part]) -> bool:
    if not all(is_known(*part.at.values()) for part in own) and not is_known(*curved.at.values()):
        return False
    axes = {axis for part in (curved, *own) for axis in part.at}
    records = lambda part: len(part) * math.prod(part.shape[axis] for axis in axes - set(part.at))
    features = math.prod(n for axis, n in enumerate(curved.shape) if axis not in axes)
    is_wider = records(curved) > sum(map(records, own)) and features > curved.inputs[0].width
    return is_wider or any(part.is_sum for part in own)


def _products(own: list[Part], curved: list[Part]) -> Iterator[Part]:
    """J' M, for each input of either."""
    own = [part.ready_for(axis for other in curved for axis in other.at) for part in own]
    curved = [part.ready_for(axis for other in own for axis in other.at) for part in curved]
    axes = {axis for part in (*own, *curved) for axis in part.at}
    seconds = list(_by_input(curved, axes))
    for first in _by_input(own, axes) if seconds else ():
        for second in seconds:
            with limits.blaming(None, first.summed_at):
                yield from _product(first, second)


def _by_input(parts: list[Part], axes: set[int]) -> Iterator[Part]:
    for group in grouped(parts, by_axes=False):
        for rows_known in (True, False):
            if some := [
                p.with_sparse(axes) for p in group if is_known(*p.at.values()) == rows_known
            ]:
                yield joined(some)


def _product(a: Part, b: Part) -> Iterator[Part]:
    count, inputs = math.prod(a.sizes), a.inputs + b.inputs
    flat = lambda part: part.support.reshape(part.inputs[0].width, -1)
    support = flat(a) @ flat(b).T

    def products(x: Array, y: Array) -> Array:
        """Each has a first axis for the rows, and a second for the records of a row."""
        x, y = (z.reshape(*z.shape[:2], *flat(p).shape) for z, p in ((x, a), (y, b)))
        found = contracted(x, list("raif"), y, list("rbjf"), list("rabij")).real
        return found.reshape(-1, *support.shape)

    term = lambda columns, data: Part((), {}, inputs, tuple(columns), data, support, a.summed_at)
    if not is_known(a.rows(), b.rows()):
        left, right, real = join(a.rows(), b.rows(), count, flat(a).size + flat(b).size)
        if len(left):
            x, y = a.picked(left, real), b.picked(right, real)
            yield term(x.columns + y.columns, products(x.data[:, None], y.data[:, None]))
        return
    tables = table(a.rows(), count), table(b.rows(), count)
    limits.spend(int(tables[0][2] @ tables[1][2]), support.size)
    for rows, lengths in _buckets(tables[0][2], tables[1][2]):
        each = (
            math.prod(lengths) * support.size
            + lengths[0] * flat(a).size
            + lengths[1] * flat(b).size
        )
        steps = pieces.devices() * -(-len(rows) * each // (_PIECE * pieces.devices()))
        steps = steps if len(rows) * each > _AT_ONCE // pieces.devices() ** 2 else 1
        padded = np.resize(rows, (steps, -(-len(rows) // steps)))
        (first, real), (second, also) = (_records(t, padded, n) for t, n in zip(tables, lengths))
        real &= (np.arange(padded.size) < len(rows)).reshape(steps, -1, 1)
        pairs = np.broadcast_arrays(first[..., None], second[..., None, :])
        columns = [take(part.columns[0], at.ravel()) for part, at in zip((a, b), pairs)]

        def piece(k: Value, given: Values = [first, real, second, also]) -> Array:  # noqa: B006
            first, real, second, also = (x[k] if is_known(k) else jnp.asarray(x)[k] for x in given)
            return products(_padded(a, first, real), _padded(b, second, also))

        if steps == 1:
            yield term(columns, piece(0))
            continue
        if not is_known(*columns):
            yield term(columns, lax.collapse(pieces.stacked(piece, steps, 1), 0, 2))
            continue
        places, targets = distinct(columns, [x.count for x in inputs])
        targets = jnp.asarray(targets.reshape(steps, -1))
        add = lambda total, k, to=targets, piece=piece: total.at[to[k]].add(
            piece(k), mode="promise_in_bounds", wrap_negative_indices=False
        )
        zeros = jnp.zeros((len(places), *support.shape), a.data.real.dtype)
        yield term([c[places] for c in columns], pieces.accumulated(add, zeros, steps))


def _buckets(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """The rows in groups, each with the most records that either factor has in one of them."""
    rows = np.flatnonzero(first * second)
    kinds = first[rows] * (second.max(initial=0) + 1) + second[rows]
    if len(np.unique(kinds)) > _EXACT_BUCKETS:
        step = lambda counts: np.ceil(np.log(counts[rows]) / np.log(_GROWTH))
        kinds = step(first) * 100 + step(second)
    for kind in np.unique(kinds):
        some = rows[kinds == kind]
        yield some, (int(first[some].max()), int(second[some].max()))


def _records(
    by_row: tuple[np.ndarray, ...], rows: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """`length` records for each of the rows, and which are real. A short row repeats its last."""
    (order, starts, counts), steps, rows = by_row, np.arange(length), rows[..., None]
    return order[starts[rows] + np.minimum(steps, counts[rows] - 1)], steps < counts[rows]


def _padded(part: Part, records: Value, real: Value) -> Array:
    data = take(part.data, records.ravel()).reshape(*records.shape, -1)
    return data if is_known(real) and real.all() else jnp.where(real[..., None], data, 0)
