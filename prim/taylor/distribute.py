"""Multiply the parts of a concatenation one by one, before the directions are added.

A layer often takes a particle's own features beside a broadcast mean over all particles. Taken
apart, the first keep their few directions, and the mean is multiplied once, not for each particle.
"""

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import jaxprs, tracing
from prim.graph.axes import Factor, factors_of
from prim.graph.dataflow import among, dependents
from prim.graph.surroundings import Surroundings
from prim.graph.types import Atom, Eqn, Jaxpr, Values
from prim.graph.values import add_all


def distributed(jaxpr: Jaxpr) -> Jaxpr:
    joined = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive is lax.concatenate_p}
    moving = dependents(jaxpr, (True,) * len(jaxpr.invars))

    def is_layer(eqn: Eqn) -> bool:
        """Whether it is `concatenate(parts, -1) @ matrix`, for a matrix that does not move."""
        if eqn.primitive is not lax.dot_general_p or among(eqn.invars, moving) != (True, False):
            return False
        x, (left, right) = eqn.invars[0], factors_of(eqn)
        last = x.aval.ndim - 1
        is_plain = left.contracted == (last,) and right == Factor((), (1,), (0,))
        is_wide = eqn.outvars[0].aval.dtype.itemsize >= 4  # each part is rounded
        return is_plain and is_wide and x in joined and joined[x].params["dimension"] == last

    def run(*args: jax.Array) -> Values:
        around = Surroundings(jaxpr, args)

        def apply(eqn: Eqn, xs: Values) -> Values:
            if eqn not in layers:
                return jaxprs.bind(eqn, xs)
            parts = [_before_broadcast(atom, around) for atom in joined[eqn.invars[0]].invars]
            return [_product_by_parts(eqn, parts, xs[1])]

        return around.run(jaxpr, jaxprs.keeping_sources(apply))

    layers = set(filter(is_layer, jaxpr.eqns))
    return tracing.trace(run, jaxpr.in_avals).jaxpr if layers else jaxpr


def _before_broadcast(atom: Atom, around: Surroundings) -> jax.Array:
    """The atom's value, with size 1 on each axis but the last that it was broadcast along."""
    eqn = around.maker(atom, lax.broadcast_in_dim_p)
    if eqn is None:
        return around.read(atom)
    sizes = dict(zip(eqn.params["broadcast_dimensions"], eqn.invars[0].aval.shape))
    shape = [sizes.get(axis, 1) for axis in range(atom.aval.ndim)]
    part = jnp.reshape(around.read(eqn.invars[0]), shape)
    return jnp.broadcast_to(part, (*shape[:-1], atom.aval.shape[-1]))


def _product_by_parts(eqn: Eqn, parts: Values, matrix: jax.Array) -> jax.Array:
    terms, start = [], 0
    for part in parts:
        size = part.shape[-1]
        terms += jaxprs.bind(eqn, [part, lax.slice_in_dim(matrix, start, start + size)])
        start += size
    return jnp.broadcast_to(add_all(terms), eqn.outvars[0].aval.shape)
