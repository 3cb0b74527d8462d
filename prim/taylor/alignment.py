"""Put an equation's operands in slots that let it work on each slot by itself."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from prim.core import jaxprs
from prim.core.linearity import data_places
from prim.core.products import factors_of
from prim.rewriting.structure import ELEMENTWISE, MOVES, is_elementwise, mixed_axes
from prim.taylor import slots as _slots
from prim.taylor.jet import Jet
from prim.taylor.slots import Slots

Operands = list[Any]  # jets and constants
Aligned = tuple[Operands, list[Slots]]  # the operands, and the slots of each result


def aligned(eqn: JaxprEqn, xs: Operands, count: int, known: Callable[[Any], Any]) -> Aligned:
    """`known` gives an operand's value as a NumPy array, or None if it is not a constant."""
    jets, name = [x for x in xs if isinstance(x, Jet)], eqn.primitive.name
    result = None
    if all(x.slots is not None for x in jets):
        if is_elementwise(eqn):
            result = _entry_by_entry(eqn, xs, jets, count)
        elif name in MOVES:
            result = _moved(eqn, xs, count, known)
        elif name == "dot_general":
            result = _contracted(eqn, xs, count)
        elif len(jets) == 1 and (mixed := mixed_axes(eqn)) is not None:
            result = _row_by_row(eqn, xs, jets[0], mixed, count)
    return result or (_all_in(xs, None, count), [None] * len(eqn.outvars))


def _entry_by_entry(eqn: JaxprEqn, xs: Operands, jets: list[Jet], count: int) -> Aligned:
    ndim, shared = eqn.outvars[0].aval.ndim, []
    # A primitive takes an operand that its slots have broadcast. A call's types are fixed.
    if eqn.primitive.name not in ELEMENTWISE:
        shapes = [(1,) * (ndim - jnp.ndim(x.value)) + jnp.shape(x.value) for x in jets]
        shared = [axis for axis in range(ndim) if any(shape[axis] == 1 for shape in shapes)]
    slots = _slots.union([x.slots for x in jets], count, ndim, shared)
    return _all_in(xs, slots, count), [slots] * len(eqn.outvars)


def _row_by_row(eqn: JaxprEqn, xs: Operands, x: Jet, axes: Sequence[int], count: int) -> Aligned:
    ndim = jnp.ndim(x.value)
    slots = _slots.union([x.slots], count, ndim, axes)
    outs = [slots if v.aval.ndim == ndim else _slots.without(slots, axes) for v in eqn.outvars]
    return _all_in(xs, slots, count), outs


def _all_in(xs: Operands, slots: Slots, count: int) -> Operands:
    return [_broadcast_to_slots(x, slots, count) if isinstance(x, Jet) else x for x in xs]


def _broadcast_to_slots(x: Jet, slots: Slots, count: int) -> Jet:
    """The jet in other slots. If those vary along more axes than it has, its value is stretched."""
    y, shape = _slots.realigned(x, slots, count), jnp.shape(x.value)
    if y is x:
        return x
    if slots is None or all(n == 1 for n in slots.shape[1 : slots.ndim - len(shape)]):
        y = y.map_along(lambda c: c.reshape(len(c), *c.shape[c.ndim - len(shape) :]), y.slots)
    shape = next((c.shape[1:] for c in y.along if c is not None), shape)
    stretch = lambda a: a if a is None or jnp.shape(a) == shape else jnp.broadcast_to(a, shape)
    return Jet(stretch(y.value), y.along, stretch(y.top), y.slots)


def _contracted(eqn: JaxprEqn, xs: Operands, count: int) -> Aligned | None:
    """Slots may not vary along contracted axes, nor along free ones if both factors are jets."""
    factors, both = factors_of(eqn), all(isinstance(x, Jet) for x in xs)
    widened = []  # each operand's slots, on the axes of the result
    for x, factor in zip(xs, factors):
        if isinstance(x, Jet):
            shared = sorted(factor.contracted + factor.free if both else factor.contracted)
            slots = _slots.union([x.slots], count, len(factor.order), shared)
            if slots is None:
                return None
            sizes = [slots.shape[a + 1] for a in factor.paired]
            sizes += [slots.shape[a + 1] if f is factor else 1 for f in factors for a in f.free]
            ordered = slots.transpose(0, *(a + 1 for a in factor.order))
            widened.append(ordered.reshape(len(slots), *sizes))
    out = _slots.union(widened, count, eqn.outvars[0].aval.ndim)
    if out is None:
        return None

    operands, leading = [], 1 + len(factors[0].paired)
    start = leading
    for x, factor in zip(xs, factors):
        if isinstance(x, Jet):  # the result's slots, on the axes of this operand
            sizes = [*out.shape[:leading], *out.shape[start : start + len(factor.free)]]
            slots = out.reshape(*sizes, *[1] * len(factor.contracted))
            x = _slots.realigned(x, slots.transpose(0, *(np.argsort(factor.order) + 1)), count)
        operands.append(x)
        start += len(factor.free)
    return operands, [out]


def _moved(eqn: JaxprEqn, xs: Operands, count: int, known: Callable[[Any], Any]) -> Aligned | None:
    """Slots move with their entries."""
    size = max(len(x.slots) for x in xs if isinstance(x, Jet) and x.slots is not None)
    xs = [_slots.padded(x, size, count) if isinstance(x, Jet) else x for x in xs]
    data = data_places(eqn)
    operands = []
    for i, (x, atom) in enumerate(zip(xs, eqn.invars)):
        slots: Any = x.slots if isinstance(x, Jet) else np.int32(count)
        operands.append(
            np.broadcast_to(slots, (size, *atom.aval.shape)) if i in data else known(atom)
        )
    if any(operand is None for operand in operands):
        return None
    outs = [_slots.if_sparse(slots, count) for slots in moved_entries(eqn, operands, data, count)]
    return None if any(slots is None for slots in outs) else (xs, outs)


def moved_entries(eqn: JaxprEqn, operands: list[Any], data: range, fill: int) -> list[np.ndarray]:
    """The equation, run now on each row of the data. An index out of range reads `fill`."""
    name, params, x = eqn.primitive.name, eqn.params, operands[0]
    shape = (len(x), *eqn.outvars[0].aval.shape)
    if name == "broadcast_in_dim":  # these few are views in NumPy, and need no compiling
        added = set(range(1, len(shape))) - {a + 1 for a in params["broadcast_dimensions"]}
        return [np.expand_dims(x, tuple(added))]
    if name == "transpose":
        return [x.transpose(0, *(a + 1 for a in params["permutation"]))]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [x.reshape(shape)]
    if name == "concatenate":
        return [np.concatenate(operands, params["dimension"] + 1)]
    if name == "slice":
        steps = params["strides"] or [1] * (x.ndim - 1)
        return [x[:, *map(slice, params["start_indices"], params["limit_indices"], steps)]]
    if name == "gather":
        eqn = eqn.replace(params={**params, "fill_value": fill})
    axes = [0 if i in data else None for i in range(len(operands))]
    with jax.ensure_compile_time_eval():
        return list(map(np.asarray, jax.vmap(lambda xs: jaxprs.bind(eqn, xs), (axes,))(operands)))
