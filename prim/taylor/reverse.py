"""Series by nested `jax.grad`, for a function that has no forward mode, such as an ODE solver.

Its cost is exponential in the order, and it takes a pass for each direction and each result.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import jaxprs
from prim.graph.dataflow import is_complex, is_inexact
from prim.graph.types import Array, Jaxpr, Value, Values
from prim.graph.values import add_all
from prim.taylor import slots
from prim.taylor.jet import Jet, Space, value_of


def by_nested_grad(space: Space, jaxpr: Jaxpr, args: Values, wanted: int) -> Values:
    """What `Interpreter.run` gives, with jets for the first `wanted` results."""
    values, count = list(map(value_of, args)), space.count or 1
    dense = lambda x: slots.realigned(x, None, count).map_along(space.rows, None).along
    lines = [dense(x) if isinstance(x, Jet) else () for x in args]
    outs = jaxprs.evaluate(jaxpr, values)

    def series(i: int, part: Callable[[Array], Array]) -> list[Array]:
        """For each order, a row of coefficients for each direction."""
        body = jaxprs.dce(jaxpr, tuple(j == i for j in range(len(outs))), effects=False)

        def one(place: Array) -> Values:
            direction, entry = jnp.divmod(place, outs[i].size)

            def f(t: Array) -> Array:
                xs = [_at(t, x, line, direction) for x, line in zip(values, lines)]
                return part(jaxprs.evaluate(body, xs)[0]).ravel()[entry]

            return _derivatives(f, space.order)(jnp.zeros_like(outs[i].real, shape=()))[1:]

        found = lax.map(one, jnp.arange(count * outs[i].size))
        return [
            c.reshape(count, *outs[i].shape) / float(math.factorial(k))
            for k, c in enumerate(found, 1)
        ]

    def jet(i: int) -> Jet:
        rows = series(i, jnp.real)
        if is_complex(jaxpr.out_avals[i]):
            rows = list(map(lax.complex, rows, series(i, jnp.imag)))
        along = tuple(map(space.from_rows, rows))
        return Jet(
            outs[i], along[: space.depth], space.total(along[-1], None) if space.collapsed else None
        )

    outs = list(map(jnp.asarray, outs))
    moves = lambda i: i < wanted and is_inexact(jaxpr.out_avals[i]) and outs[i].size
    return [jet(i) if moves(i) else out for i, out in enumerate(outs)]


def _at(t: Array, x: Value, line: Sequence[Value], direction: Array) -> Value:
    terms = (jnp.asarray(c)[direction] * t**k for k, c in enumerate(line, 1) if c is not None)
    return add_all([x, *(term.astype(x.dtype) for term in terms)])


def _derivatives(f: Callable[[Array], Array], order: int) -> Callable[[Array], Values]:
    """t -> f and each derivative."""
    if not order:
        return lambda t: [f(t)]

    def highest(t: Array) -> tuple[Array, Values]:
        lower = _derivatives(f, order - 1)(t)
        return lower[-1], lower

    def all_of_them(t: Array) -> Values:
        slope, lower = jax.grad(highest, has_aux=True)(t)
        return [*lower, slope]

    return all_of_them
