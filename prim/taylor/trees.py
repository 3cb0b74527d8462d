"""`prod` and `cumprod` as trees of products, whose series need no derivative rule."""

import math

import jax.numpy as jnp
from jax import lax

from prim.graph import jaxprs, tracing, walker
from prim.graph.equations import our_op
from prim.graph.types import Array, Eqn, Jaxpr, Values


def with_trees(jaxpr: Jaxpr) -> Jaxpr:
    jaxpr = walker.splice(jaxpr, lambda eqn: our_op(eqn) in ("prod", "cumprod"))
    if not any(map(_is_product, jaxpr.eqns)):
        return jaxpr
    run = lambda *xs: jaxprs.evaluate(jaxpr, xs, jaxprs.keeping_sources(_apply))
    return tracing.trace(run, jaxpr.in_avals).jaxpr


def _is_product(eqn: Eqn) -> bool:
    is_one = eqn.primitive in (lax.reduce_prod_p, lax.cumprod_p)
    return is_one and all(isinstance(n, int) and n for n in eqn.invars[0].aval.shape)


def _times(x: Array, y: Array) -> Array:
    """XLA would fuse a level into each slice that the next takes, and double the code each time."""
    return lax.optimization_barrier(x * y)


def _apply(eqn: Eqn, xs: Values) -> Values:
    if not _is_product(eqn):
        return jaxprs.bind(eqn, xs)
    if eqn.primitive is lax.cumprod_p:
        return [lax.associative_scan(_times, xs[0], eqn.params["reverse"], eqn.params["axis"])]
    axes = eqn.params["axes"]
    x = jnp.moveaxis(xs[0], axes, range(len(axes)))
    x = x.reshape(math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :])
    while half := len(x) // 2:
        x = jnp.concatenate([_times(x[:half], x[half : 2 * half]), x[2 * half :]])
    return [x[0]]
