"""Put an equation's operands in slots that let it work on each slot by itself."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from prim.core import jaxprs
from prim.core.linearity import JOINTLY_LINEAR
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
            ndim = eqn.outvars[0].aval.ndim
            # A primitive takes an operand that its slots have broadcast. A call's types are fixed.
            fixed = [] if name in ELEMENTWISE else [(1,) * ndim + jnp.shape(x.value) for x in jets]
            axes = [a for a in range(ndim) if any(shape[a - ndim] == 1 for shape in fixed)]
            slots = _slots.union([x.slots for x in jets], count, ndim, axes)
            result = _all_in(xs, slots, count), [slots] * len(eqn.outvars)
        elif name in MOVES:
            result = _moved(eqn, xs, count, known)
        elif name == "dot_general":
            result = _contracted(eqn, xs, count)
        elif len(jets) == 1 and (mixed := mixed_axes(eqn)) is not None:
            ndim = jnp.ndim(jets[0].value)
            slots = _slots.union([jets[0].slots], count, ndim, mixed)
            drop = lambda: None if slots is None else slots.squeeze(tuple(a + 1 for a in mixed))
            outs = [slots if var.aval.ndim == ndim else drop() for var in eqn.outvars]
            result = _all_in(xs, slots, count), outs
    return result or (_all_in(xs, None, count), [None] * len(eqn.outvars))


def _all_in(xs: Operands, slots: Slots, count: int) -> Operands:
    def moved(x: Jet) -> Jet:
        y = _slots.realigned(x, slots, count)
        if y is x:
            return x
        shape = jnp.shape(x.value)
        if slots is None or all(n == 1 for n in slots.shape[1 : slots.ndim - len(shape)]):
            y = y.map_along(lambda c: c.reshape(len(c), *c.shape[c.ndim - len(shape) :]), y.slots)
        shape = next((c.shape[1:] for c in y.along if c is not None), shape)
        stretch = lambda a: a if a is None or jnp.shape(a) == shape else jnp.broadcast_to(a, shape)
        return Jet(stretch(y.value), y.along, stretch(y.top), y.slots)

    return [moved(x) if isinstance(x, Jet) else x for x in xs]


def _contracted(eqn: JaxprEqn, xs: Operands, count: int) -> Aligned | None:
    contracted, paired = eqn.params["dimension_numbers"]
    ranks = [atom.aval.ndim for atom in eqn.invars]
    free = [[a for a in range(ranks[i]) if a not in (*contracted[i], *paired[i])] for i in (0, 1)]
    both = all(isinstance(x, Jet) for x in xs)
    widened = []  # each operand's slots, on the axes of the result
    for i, x in enumerate(xs):
        if isinstance(x, Jet):
            slots = _slots.union(
                [x.slots], count, ranks[i], sorted([*contracted[i], *free[i] * both])
            )
            if slots is None:
                return None
            sizes = [slots.shape[a + 1] for a in paired[i]]
            sizes += [slots.shape[a + 1] if j == i else 1 for j in (0, 1) for a in free[j]]
            order = [0, *(a + 1 for a in (*paired[i], *free[i], *contracted[i]))]
            widened.append(slots.transpose(order).reshape(len(slots), *sizes))
    out = _slots.union(widened, count, eqn.outvars[0].aval.ndim)
    if out is None:
        return None

    def narrowed(i: int) -> np.ndarray:
        start = 1 + len(paired[i]) + i * len(free[0])
        sizes = (*out.shape[: 1 + len(paired[i])], *out.shape[start : start + len(free[i])])
        order = np.argsort([*paired[i], *free[i], *contracted[i]]) + 1
        return out.reshape(*sizes, *[1] * len(contracted[i])).transpose(0, *order)

    moved = lambda i, x: _slots.realigned(x, narrowed(i), count) if isinstance(x, Jet) else x
    return [moved(i, x) for i, x in enumerate(xs)], [out]


def _moved(eqn: JaxprEqn, xs: Operands, count: int, known: Callable[[Any], Any]) -> Aligned | None:
    """Slots move with their entries."""
    size = max(len(x.slots) for x in xs if isinstance(x, Jet) and x.slots is not None)
    xs = [_slots.padded(x, size, count) if isinstance(x, Jet) else x for x in xs]
    data = range(len(xs))[JOINTLY_LINEAR[eqn.primitive.name]]
    operands = []
    for i, (x, atom) in enumerate(zip(xs, eqn.invars)):
        slots: Any = x.slots if isinstance(x, Jet) else np.int32(count)
        operands.append(
            np.broadcast_to(slots, (size, *atom.aval.shape)) if i in data else known(atom)
        )
    if any(operand is None for operand in operands):
        return None
    outs = [_slots.if_sparse(slots, count) for slots in _move(eqn, operands, data, count)]
    return None if any(slots is None for slots in outs) else (xs, outs)


def _move(eqn: JaxprEqn, operands: list[Any], data: range, count: int) -> list[np.ndarray]:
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
    if name == "gather":
        eqn = eqn.replace(params={**params, "fill_value": count})
    axes = [0 if i in data else None for i in range(len(operands))]
    with jax.ensure_compile_time_eval():
        return list(map(np.asarray, jax.vmap(lambda xs: jaxprs.bind(eqn, xs), (axes,))(operands)))
