"""Put an equation's operands in slots that let it work on each slot by itself."""

import jax.numpy as jnp
import numpy as np

from prim.graph import index_maps
from prim.graph.batch_axes import common_axes
from prim.graph.bodies import form_of
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact
from prim.graph.equations import traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Eqn, Values
from prim.graph.values import selected
from prim.taylor import slots as _slots
from prim.taylor.jet import Jet
from prim.taylor.slots import Slots

Aligned = tuple[Values, list[Slots]]  # the operands, and the slots of each result


def aligned(eqn: Eqn, xs: Values, count: int, constants: Constants) -> Aligned:
    """The operands are jets and arrays."""
    jets, layout = [x for x in xs if isinstance(x, Jet)], traits_of(eqn).layout
    if all(x.slots is not None for x in jets):
        if layout is Layout.ENTRYWISE and form_of(eqn) is None:
            slots = _slots.union([x.slots for x in jets], count, eqn.outvars[0].aval.ndim)
            return _all_in(xs, slots, count), [slots]
        indices = [x for i, x in enumerate(eqn.invars) if i not in data_places(eqn)]
        if layout is Layout.MOVES and all(index in constants for index in indices):
            return _moved(eqn, xs, count, constants)
        return _row_by_row(eqn, xs, count)
    return _all_in(xs, None, count), [None] * len(eqn.outvars)


def _all_in(xs: Values, slots: Slots, count: int) -> Values:
    return [_broadcast_to_slots(x, slots, count) if isinstance(x, Jet) else x for x in xs]


def _broadcast_to_slots(x: Jet, slots: Slots, count: int) -> Jet:
    """The jet in other slots. If those vary along more axes than it has, its value is stretched."""
    y, shape = _slots.realigned(x, slots, count), jnp.shape(x.value)
    if y is x or y.slots is None:
        return y
    if all(n == 1 for n in y.slots.shape[1 : y.slots.ndim - len(shape)]):
        y = y.map_along(lambda c: c.reshape(len(c), *c.shape[c.ndim - len(shape) :]), y.slots)
    shape = next((c.shape[1:] for c in y.along if c is not None), shape)
    stretch = lambda a: a if a is None or jnp.shape(a) == shape else jnp.broadcast_to(a, shape)
    return Jet(stretch(y.value), y.along, stretch(y.top), y.slots)


def _row_by_row(eqn: Eqn, xs: Values, count: int) -> Aligned:
    """Slots may vary only along the axes that run through every jet and every result."""
    is_jet = tuple(isinstance(x, Jet) for x in xs)
    jets, common = selected(xs, is_jet), common_axes(eqn, is_jet)
    rows = [_slots.along(x.slots, count, [a[k] for a, _ in common]) for k, x in enumerate(jets)]
    slots = _slots.union(rows, count, len(common))

    def placed(axes: list[int], ndim: int) -> Slots:
        if slots is None:
            return None
        ordered = slots.transpose(0, *(np.argsort(axes).astype(int) + 1))
        return np.expand_dims(ordered, tuple(a + 1 for a in range(ndim) if a not in axes))

    operands = iter(
        _slots.realigned(x, placed([a[k] for a, _ in common], jnp.ndim(x.value)), count)
        for k, x in enumerate(jets)
    )
    floats = [var for var in eqn.outvars if is_inexact(var.aval)]
    outs = {v: placed([b[k] for _, b in common], v.aval.ndim) for k, v in enumerate(floats)}
    return [next(operands) if jet else x for x, jet in zip(xs, is_jet)], list(
        map(outs.get, eqn.outvars)
    )


def _moved(eqn: Eqn, xs: Values, count: int, constants: Constants) -> Aligned:
    """Slots move with their entries."""
    size = max(len(x.slots) for x in xs if isinstance(x, Jet) and x.slots is not None)
    xs = [_slots.padded(x, size, count) if isinstance(x, Jet) else x for x in xs]
    given = [x.slots if isinstance(x, Jet) else None for x in xs]
    outs = index_maps.moved(eqn, given, constants.value, count)
    return xs, [_slots.tidied(np.broadcast_to(s, (size, *s.shape[1:])), count) for s in outs]
