"""A matrix product whose factors have few slots, without giving them a slot for each direction.

It has a term that is linear in each factor, which keeps that factor's slots, and cross terms in the
directions that both have.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core.series import multiplied
from prim.graph import jaxprs
from prim.graph.axes import Factor, factors_of
from prim.graph.index_maps import numpy_for
from prim.graph.types import Array, Eqn, Numbers, Value, Values, Var
from prim.graph.values import add_all, compact
from prim.taylor import slots as _slots
from prim.taylor.jet import Jet, Space, jet_or_array, value_of
from prim.taylor.slots import Slots

# What a multiplication costs in a matrix product, and in a product of entries that is then summed
# into its slots. Storing a number costs 1.
_IN_A_MATRIX, _BY_ITSELF = 1 / 16, 2


def sparse_product(space: Space, eqn: Eqn, xs: Values, linear: Callable[[Values], Value]) -> Value:
    """The product's jet, or None if its slots save nothing. `linear` works slot by slot."""
    count, jets = space.count or 1, [i for i, x in enumerate(xs) if isinstance(x, Jet)]
    few = [i for i in jets if _slots.are_few(xs[i].slots, count)]
    is_laplacian = len(jets) == 2 and space.order == 2 and space.collapsed
    if not is_laplacian and not few:
        return None
    values = list(map(value_of, xs))
    value, terms = jaxprs.bind(eqn, values)[0], []
    if len(jets) == 2 and space.order > 1 and not _are_disjoint(xs[0], xs[1], count):
        sparsest = min(few, key=lambda i: len(xs[i].slots), default=None)
        if is_laplacian and (crossed := _crossed(space, eqn, xs)) is not None:
            terms.append(Jet(value, (None,), crossed))
        elif sparsest is not None and _is_cheaper_by_entries(eqn, xs, sparsest, count):
            terms.append(_by_entries(space, eqn, xs, sparsest, value))
        else:
            return None
    for i in jets:
        alone = [x if j == i else values[j] for j, x in enumerate(xs)]
        term = _contracted(eqn, alone, i, count, value) if i in few else None
        if term is None and i in few and _is_cheaper_by_entries(eqn, alone, i, count):
            term = _by_entries(space, eqn, alone, i, value)
        terms.append(term or linear(alone))
    return _added(space, value, [term for term in terms if isinstance(term, Jet)])


def _added(space: Space, value: Array, terms: list[Jet]) -> Value:
    count, moving = space.count or 1, [term for term in terms if compact(term.along)]
    top = add_all(term.top for term in terms)
    if not moving:
        return jet_or_array(value, (None,) * space.depth, top)
    slots = _slots.union([term.slots for term in moving], count, jnp.ndim(value))
    along = zip(*(_slots.realigned(term, slots, count).along for term in moving))
    return jet_or_array(value, map(add_all, along), top, slots)


def _is_cheaper_by_entries(eqn: Eqn, xs: Values, i: int, count: int) -> bool:
    """Than with the same slots along all the axes that a matrix product needs them on."""
    sides, slots = factors_of(eqn), _slots.explicit(xs[i].slots, count, jnp.ndim(xs[i].value))
    sizes = [math.prod(atom.aval.shape) for atom in eqn.invars]
    products = sizes[i] * math.prod(eqn.invars[1 - i].aval.shape[a] for a in sides[1 - i].free)
    if not isinstance(products, int) or eqn.params.get("out_sharding") is not None:
        return False
    free = () if isinstance(xs[1 - i], Jet) else sides[i].free
    rows = _slots.along(slots, count, sides[i].paired + free)
    by_rows = (count if rows is None else len(rows)) * (sizes[i] + products * _IN_A_MATRIX)
    return len(slots) * products * _BY_ITSELF < by_rows


def _by_entries(space: Space, eqn: Eqn, xs: Values, i: int, value: Array) -> Jet:
    """The cross terms, or for one jet the linear term, as products of entries in factor i's slots.

    An entry for a pair of particles keeps its six directions until it is added into the result.
    """
    count, sides, wide = space.count or 1, factors_of(eqn), np.promote_types(value.dtype, "float32")
    paired, start = len(sides[0].paired), len(sides[0].paired) + len(sides[0].free)
    summed = range(value.ndim, value.ndim + len(sides[0].contracted))

    def spread(k: int, array: Numbers, lead: int = 1) -> Value:
        """With the result's axes, and then the contracted ones."""
        side, others = sides[k], range(paired, start) if k else range(start, value.ndim)
        order = [*range(lead), *(a + lead for a in side.paired + side.free + side.contracted)]
        return numpy_for(array).expand_dims(array.transpose(order), [a + lead for a in others])

    def spread_jet(k: int) -> Jet:
        x = xs[k].map_along(lambda c: spread(k, c), xs[k].slots)
        slots = x.slots if x.slots is None else _slots.explicit(x.slots, count, jnp.ndim(x.value))
        slots = slots if slots is None else spread(k, slots)
        return Jet(spread(k, jnp.asarray(x.value), 0), x.along, None, slots)

    x, times = spread_jet(i), lambda a, b: jnp.asarray(a).astype(wide) * jnp.asarray(b).astype(wide)
    if isinstance(xs[1 - i], Jet):
        y, top = [None, *_slots.realigned(spread_jet(1 - i), x.slots, count).along], None
    else:
        y = [spread(1 - i, jnp.asarray(xs[1 - i]), 0), *[None] * space.depth]
        top = (
            None
            if xs[i].top is None
            else jaxprs.bind(eqn, [xs[i].top, xs[1 - i]][:: -1 if i else 1])[0]
        )
    terms = [space.dot(x.along, y[k::-1], times) for k in range(space.order)]
    if space.collapsed and (last := space.total(terms.pop(), x.slots)) is not None:
        top = last.sum(tuple(summed)).astype(value.dtype)
    shape = value.shape + tuple(jnp.shape(xs[i].value)[a] for a in sides[i].contracted)
    along, slots = _slots.summed(
        Jet(jnp.broadcast_to(x.value, shape), tuple(terms), None, x.slots), summed, count
    )
    return Jet(value, tuple(c if c is None else c.astype(value.dtype) for c in along), top, slots)


def _are_disjoint(x: Jet, y: Jet, count: int) -> bool:
    if x.slots is None or y.slots is None:
        return False
    return bool((np.intersect1d(x.slots, y.slots) == count).all())


def _varying(slots: np.ndarray, axes: tuple[int, ...]) -> list[int]:
    return [axis for axis in axes if slots.shape[axis + 1] > 1]


def _placed(slots: np.ndarray, axes: tuple[int, ...], places: list[int], ndim: int) -> np.ndarray:
    """Slots that vary only along `axes`, for an array that has those at `places`."""
    ordered = [axes[k] + 1 for k in np.argsort(places)]
    slots = np.moveaxis(slots, ordered, range(1, len(axes) + 1))
    slots = slots.reshape(slots.shape[: len(axes) + 1])
    return np.expand_dims(slots, tuple(a + 1 for a in range(ndim) if a not in places))


def _crossed(space: Space, eqn: Eqn, xs: list[Jet]) -> Array | None:
    """The sum over the directions of the product of the two first coefficients."""
    count, sides, multiply = space.count or 1, factors_of(eqn), lambda *ys: jaxprs.bind(eqn, ys)[0]
    if any(x.along[0] is None for x in xs):
        return None
    few = [i for i, x in enumerate(xs) if _slots.are_few(x.slots, count)]
    slots = {i: _slots.explicit(xs[i].slots, count, jnp.ndim(xs[i].value)) for i in few}
    if not few:
        return _summed(eqn, space.weighted(xs[0].along[0], xs[0].slots), xs[1].along[0])
    for i in few:
        if not _varying(slots[i], sides[i].free):  # the other factor can be read in these slots
            mine, theirs = (side.paired + side.contracted for side in (sides[i], sides[1 - i]))
            wanted = _placed(slots[i], mine, list(theirs), jnp.ndim(xs[1 - i].value))
            other = _slots.realigned(xs[1 - i], wanted, count).along[0]
            pair = [space.weighted(xs[i].along[0], slots[i]), other]
            return _summed(eqn, *pair[:: -1 if i else 1])
    if len(few) < 2 or len(slots[0]) * len(slots[1]) > count:
        return None
    if any(_varying(slots[i], sides[i].contracted) for i in few):
        return None
    # Each slot of one with each of the other, kept where they hold the same direction.
    ndim, paired = eqn.outvars[0].aval.ndim, [*range(len(sides[0].paired))]
    free = range(len(paired), ndim - len(sides[1].free)), range(ndim - len(sides[1].free), ndim)
    first, second = (
        _placed(slots[i], side.paired + side.free, [*paired, *free[i]], ndim)
        for i, side in enumerate(sides)
    )
    table = jax.vmap(jax.vmap(multiply, (None, 0)), (0, None))
    products = table(space.weighted(xs[0].along[0], slots[0]), xs[1].along[0])
    return jnp.where(first[:, None] == second, products, 0).sum((0, 1))


def _summed(eqn: Eqn, x: Array, y: Array) -> Array:
    """The sum over the slots of the products, as one product."""
    summed, paired = (
        [[axis + 1 for axis in axes] for axes in pair] for pair in eqn.params["dimension_numbers"]
    )
    numbers = tuple((0, *axes) for axes in summed), tuple(map(tuple, paired))
    factors = [Var(jax.typeof(x)), Var(jax.typeof(y))]
    wider = eqn.replace(invars=factors, params=eqn.params | {"dimension_numbers": numbers})
    return multiplied(wider, (True, True), x, y)[0]


def _contracted(eqn: Eqn, xs: Values, i: int, count: int, value: Array) -> Jet | None:
    """The term that is linear in a factor whose slots vary along contracted axes alone.

    Each direction then needs only its own few rows of the other factor.
    """
    x, other, sides = xs[i], xs[1 - i], factors_of(eqn)
    mine, theirs = sides[i], sides[1 - i]
    held = _slots.explicit(x.slots, count, jnp.ndim(x.value))
    varying = _varying(held, mine.contracted)
    if not varying or _varying(held, mine.paired + mine.free):
        return None
    held = _placed(held, tuple(varying), [*range(len(varying))], len(varying)).reshape(
        len(held), -1
    )
    slots: Slots = _slots.along(held, count, [])
    members = _members(held, _slots.explicit(slots, count, 0), count)
    if 4 * members.shape[1] > held.shape[1]:
        return None
    _slots.require_room(len(members), value.shape)
    first = [mine.contracted.index(axis) for axis in varying]

    def rows(array: Array, side: Factor, wanted: np.ndarray, lead: int) -> Array:
        """As (direction, member, the other contracted axes, paired axes, free axes)."""
        rest = [axis for k, axis in enumerate(side.contracted) if k not in first]
        groups = [side.contracted[k] for k in first], rest, side.paired, side.free
        groups = [[axis + lead for axis in group] for group in groups]  # type: ignore[assignment]
        groups[0][:0] = range(lead)
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        array = array.transpose([axis for group in groups for axis in group]).reshape(sizes)
        if np.array_equal(wanted.ravel(), np.arange(len(array))):
            return array.reshape(*wanted.shape, *sizes[1:])
        return jnp.take(array, wanted, 0, fill_value=0)

    size = held.shape[1]
    matrix = rows(other, theirs, np.where(members < held.size, members % size, size), 0)
    numbers = ((1, 2), (1, 2)), ((0, 3), (0, 3))
    options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}

    def multiply(coefficient: Array) -> Array:
        pair = [rows(coefficient, mine, members, 1), matrix][:: -1 if i else 1]
        return lax.dot_general(pair[0], pair[1], numbers, **options).reshape(
            len(members), *value.shape
        )

    top = None if x.top is None else jaxprs.bind(eqn, [x.top, other][:: -1 if i else 1])[0]
    slots = None if slots is None else _slots.explicit(slots, count, value.ndim)
    return Jet(value, x.map_along(multiply, None).along, top, slots)


def _members(held: np.ndarray, directions: np.ndarray, count: int) -> np.ndarray:
    """For each direction, its flat places in `held`, padded with one past them all."""
    order = np.argsort(held, None, kind="stable")
    starts, ends = (
        np.searchsorted(held.ravel()[order], directions, side) for side in ("left", "right")
    )  # type: ignore[call-overload]
    sizes = np.where(directions < count, ends - starts, 0)
    steps = np.arange(max(1, sizes.max()))
    places = order[np.minimum(starts[:, None] + steps, held.size - 1)]
    return np.where(steps < sizes[:, None], places, held.size).astype(np.int32)
