"""For each factor, the product of the other factors in its group.

Dividing a group's product by the factor fails at zeros. Sorting brings each group together, and
then the answer is the product of the factors before times that of the factors after. That is a
polynomial, so all its derivatives are exact, and a scan computes it in linear memory.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from composite_rules._kinds import Cotangent, through
from prim.ops.gathering import take_along_axis

Dual = tuple[Array, Cotangent]  # a value, and its derivative along some direction


def _product(a: Dual, b: Dual) -> Dual:
    if a[1] is None or b[1] is None:
        return a[0] * b[0], None
    return a[0] * b[0], a[1] * b[0] + a[0] * b[1]


def _one_where(mask: Array, x: Dual) -> Dual:
    return jnp.where(mask, 1, x[0]), through(lambda d: jnp.where(mask, 0, d), x[1])


def _products_before(groups: Array, factors: Dual, axis: int) -> Dual:
    """For each factor, the product of those before it in its run of equal groups."""

    def joined(left: tuple[Array, Dual], right: tuple[Array, Dual]) -> tuple[Array, Dual]:
        return left[0] | right[0], _product(_one_where(right[0], left[1]), right[1])

    previous = lambda x: jnp.roll(x, 1, axis)
    starts = (groups != previous(groups)) | (
        lax.broadcasted_iota(np.int32, groups.shape, axis) == 0
    )
    shifted = _one_where(starts, jax.tree.map(previous, factors))
    return lax.associative_scan(joined, (starts, shifted), axis=axis)[1]


def product_of_others(groups: Array, factors: Array, direction: Cotangent, axis: int) -> Dual:
    """The products along `axis`, and their derivative as the factors move along `direction`."""
    if factors.size == 0:
        return factors, direction
    turns = lax.broadcasted_iota(np.int32, groups.shape, axis)
    groups, order = lax.sort((groups, turns), axis)
    back = lax.sort((order, turns), axis)[1]
    in_order = lambda x: take_along_axis(x, order, axis, fill_value=0)
    # One scan serves both directions.
    both_ways = lambda x: jnp.stack([x, jnp.flip(x, axis)])
    sorted_factors = jax.tree.map(lambda x: both_ways(in_order(x)), (factors, direction))
    scanned = _products_before(both_ways(groups), sorted_factors, axis + 1)
    before = jax.tree.map(lambda x: x[0], scanned)
    after = jax.tree.map(lambda x: jnp.flip(x[1], axis), scanned)
    unsorted = lambda x: take_along_axis(x, back, axis, fill_value=0)
    return jax.tree.map(unsorted, _product(before, after))
