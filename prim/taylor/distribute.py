"""Multiply the parts of a concatenation one by one, before the directions are added.

A layer often takes a particle's own features beside a broadcast mean over all particles. Taken
apart, the first keep their few directions, and the mean is multiplied once, not for each particle.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import jaxprs, walker
from prim.core.jaxprs import Values
from prim.rewriting.identities import Surroundings
from prim.taylor.series import add_all


def distributed(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    joined = {e.outvars[0]: e for e in jaxpr.eqns if e.primitive.name == "concatenate"}
    moving = jaxprs.dependents(jaxpr, (True,) * len(jaxpr.invars))

    def is_layer(eqn: JaxprEqn) -> bool:
        """Whether it is `concatenate(parts, -1) @ matrix`, for a matrix that does not move."""
        if eqn.primitive.name != "dot_general" or jaxprs.among(eqn.invars, moving) != (True, False):
            return False
        x, matrix = eqn.invars
        (left, right), (paired, _) = eqn.params["dimension_numbers"]
        is_plain = (*left, *right, *paired, matrix.aval.ndim) == (x.aval.ndim - 1, 0, 2)
        is_wide = eqn.outvars[0].aval.dtype.itemsize >= 4  # each part is rounded
        return is_plain and x in joined and joined[x].params["dimension"] == left[0] and is_wide

    def run(*args: jax.Array) -> Values:
        around = Surroundings(jaxpr, args)

        def product(eqn: JaxprEqn, matrix: jax.Array) -> jax.Array:
            terms, start = [], 0
            for atom in joined[eqn.invars[0]].invars:
                part, size = around.value(atom), atom.aval.shape[-1]
                if spread := around.maker(atom, "broadcast_in_dim"):
                    sizes = dict(
                        zip(spread.params["broadcast_dimensions"], spread.invars[0].aval.shape)
                    )
                    part = jnp.reshape(
                        around.value(spread.invars[0]), [sizes.get(a, 1) for a in range(part.ndim)]
                    )
                    part = jnp.broadcast_to(part, (*part.shape[:-1], size))
                terms += jaxprs.bind(eqn, [part, lax.slice_in_dim(matrix, start, start + size)])
                start += size
            return jnp.broadcast_to(add_all(terms), eqn.outvars[0].aval.shape)

        def apply(eqn: JaxprEqn, xs: Values) -> Values:
            with walker.at_source(eqn):
                outs = [product(eqn, xs[1])] if eqn in layers else jaxprs.bind(eqn, xs)
            around.values.update(zip(eqn.outvars, outs))
            return outs

        return jaxprs.evaluate(jaxpr, args, apply)

    layers = {eqn for eqn in jaxpr.eqns if is_layer(eqn)}
    return jaxprs.trace(run, jaxpr.in_avals).jaxpr if layers else jaxpr
