"""Spell a jaxpr's products so that they cost less once each entry has many coefficients.

A layer often takes a particle's own features beside a mean over all particles, repeated for each.
Taken apart, the first keep their few directions, and the mean is multiplied once.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import index_maps, jaxprs, tracing
from prim.graph.axes import factors_of
from prim.graph.batch_axes import batch_axes_of, is_entrywise
from prim.graph.bodies import form_of
from prim.graph.dataflow import among, dependents, shape_of
from prim.graph.environment import Environment
from prim.graph.traits import Layout, primitive_traits
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Mask, Values, Var
from prim.graph.values import add_all

Axes = frozenset[int]


class _Part(NamedTuple):
    """A stretch of a factor along its contracted axis."""

    array: Array
    repeated: Axes  # along which all its entries are the same
    moves: bool


def distributed(jaxpr: Jaxpr, inputs: Mask) -> Jaxpr:
    """`inputs` are those that move."""
    active, repeated = dependents(jaxpr, inputs), _repeated_axes(jaxpr)
    producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def is_layer(eqn: Eqn) -> bool:
        """Whether it is a product of something that moves and a matrix that does not."""
        if eqn.primitive is not lax.dot_general_p or sum(among(eqn.invars, active)) != 1:
            return False
        i = among(eqn.invars, active).index(True)
        x, side = eqn.invars[i], factors_of(eqn)[i]
        is_wide = eqn.outvars[0].aval.dtype.itemsize >= 4  # each part is rounded
        if len(side.contracted) != 1 or not is_wide or not x.aval.size:
            return False
        return bool(repeated[x] & set(side.free) or _joint(x, side.contracted[0], producers))

    def parts(atom: Atom, axis: int, around: Environment) -> list[_Part]:
        if not _joint(atom, axis, producers):
            (moves,) = among([atom], active)
            return [_Part(around.read(atom), _repeated_in(atom, repeated), moves)]
        eqn = producers[atom]
        if eqn.primitive is lax.concatenate_p:
            return [part for x in eqn.invars for part in parts(x, axis, around)]
        batch_axes = dict(batch_axes_of(eqn)[0][0])
        return [
            _Part(
                jaxprs.bind(_resized(eqn, axis, array.shape[batch_axes[axis]]), [array])[0],
                repeated[atom] | {b for b, a in batch_axes.items() if a in same},
                moves,
            )
            for array, same, moves in parts(eqn.invars[0], batch_axes[axis], around)
        ]

    def run(*args: Array) -> Values:
        around = Environment(jaxpr, args)

        def apply(eqn: Eqn, xs: Values) -> Values:
            if eqn not in layers:
                return jaxprs.bind(eqn, xs)
            i = among(eqn.invars, active).index(True)
            found = parts(eqn.invars[i], factors_of(eqn)[i].contracted[0], around)
            return [_by_parts(eqn, i, found, xs[1 - i])]

        return around.run(jaxpr, jaxprs.keeping_sources(apply))

    layers = set(filter(is_layer, jaxpr.eqns))
    return tracing.trace(run, jaxpr.in_avals).jaxpr if layers else jaxpr


_REARRANGING = (lax.transpose_p, lax.reshape_p, lax.broadcast_in_dim_p, lax.convert_element_type_p)


def _joint(atom: Atom, axis: int, producers: dict[Var, Eqn]) -> bool:
    """Whether it was concatenated along that axis, and only rearranged since."""
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    if eqn is None or eqn.primitive not in _REARRANGING:
        return bool(eqn and eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == axis)
    batch_axes = dict(batch_axes_of(eqn)[0].get(0, ())) if len(eqn.invars) == 1 else {}
    return axis in batch_axes and _joint(eqn.invars[0], batch_axes[axis], producers)


def _resized(eqn: Eqn, axis: int, size: int) -> Eqn:
    resize = lambda shape: (*shape[:axis], size, *shape[axis + 1 :])
    shapes = {
        name: resize(eqn.params[name]) for name in ("shape", "new_sizes") if name in eqn.params
    }
    return eqn.replace(params=eqn.params | shapes)


def _repeated_in(atom: Atom, repeated: dict[Var, Axes]) -> Axes:
    return repeated[atom] if isinstance(atom, Var) else frozenset()


def _repeated_axes(jaxpr: Jaxpr) -> dict[Var, Axes]:
    """The axes, longer than 1, along which a variable is one entry over and over."""
    found: dict[Var, Axes] = defaultdict(frozenset)
    for eqn in jaxpr.eqns:
        shape = shape_of(eqn.outvars[0]) if len(eqn.outvars) == 1 else ()
        if not shape or not all(isinstance(n, int) and n for n in shape) or eqn.effects:
            continue
        varying = [
            [a for a, n in enumerate(shape_of(x)) if n != 1 and a not in _repeated_in(x, found)]
            for x in eqn.invars
        ]
        if primitive_traits(eqn).layout is Layout.MOVES and len(eqn.invars) == 1:
            at = index_maps.origins(eqn, 0, lambda _: None).coordinates
            used = {b for a in varying[0] for b, n in enumerate(np.shape(at[a])) if n != 1}
        elif form_of(eqn) is None and is_entrywise(eqn):
            used = {a for axes in varying for a in axes}
        else:
            continue
        found[eqn.outvars[0]] = frozenset(b for b, n in enumerate(shape) if n != 1) - used
    return found


def _by_parts(eqn: Eqn, i: int, parts: list[_Part], matrix: Array) -> Array:
    """Parts that are repeated alike are multiplied together, since each product is stored."""
    sides = factors_of(eqn)
    (axis,), (other,) = sides[i].contracted, sides[1 - i].contracted
    ends = list(itertools.accumulate(part.array.shape[axis] for part in parts))
    groups = defaultdict(list)
    for (array, repeated, moves), start, end in zip(parts, [0, *ends], ends):
        repeated &= set(sides[i].free)
        limits = [1 if a in repeated else n for a, n in enumerate(array.shape)]
        array = lax.slice(array, [0] * array.ndim, limits) if repeated else array
        groups[repeated, moves].append((array, lax.slice_in_dim(matrix, start, end, axis=other)))
    terms = []
    for group in groups.values():
        arrays, rows = zip(*group)
        pair = [lax.concatenate(arrays, axis), lax.concatenate(rows, other)]
        terms += jaxprs.bind(eqn, pair[:: -1 if i else 1])
    terms.sort(key=lambda term: math.prod(term.shape))
    return jnp.broadcast_to(add_all(terms), eqn.outvars[0].aval.shape)
