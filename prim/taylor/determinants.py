"""The log determinant of a matrix with a row, or a column, for each particle, to second order.

With x = (I + E) x0, it changes by `tr E - tr(E E) / 2`. A row of E has the few slots of x's row, so
the whole takes about as long as one inverse.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from prim.graph import jaxprs
from prim.graph.types import Array, Eqn, Jaxpr, Shape, Values
from prim.taylor.jet import Jet, Space
from prim.taylor.slots import are_few


def _shared(x: Jet) -> Shape:
    """1 for the rows or the columns, if the slots do not vary along them."""
    return () if x.slots is None else x.slots.shape[-2:]


def is_by_rows_or_columns(space: Space, x: Jet) -> bool:
    return space.order <= 2 and are_few(x.slots, space.count or 1) and 1 in _shared(x)


def sparse_log_det(eqn: Eqn, x: Jet, expand: Callable[[Jaxpr, Values], Values]) -> Values:
    """The sign, and the logarithm's jet."""
    (sign, log), inverse = jaxprs.bind(eqn, [x.value]), jnp.linalg.inv(x.value)
    trace = lambda a, b: jnp.einsum("...ij,...ji", a, b, precision="highest")

    def change(step: Array, inverse: Array) -> Array:
        factors = (step, inverse) if _shared(x)[1] == 1 else (inverse, step)
        e = jnp.matmul(*factors, precision="highest")
        return jnp.sum(step * inverse.mT, (-2, -1)) - trace(e, e) / 2

    step = replace(x, value=jnp.zeros_like(x.value))
    (y,) = expand(jax.make_jaxpr(change)(x.value, inverse), [step, inverse])
    return [sign, replace(y, value=log) if isinstance(y, Jet) else log]
