"""A weight's gradient on a CPU: a sum over many examples of small outer products.

XLA reads such a product's first factor down its columns. Past a few hundred rows they no longer
stay in cache, and it runs at a third of the speed of the forward product. In chunks it does not.
"""

import math

import jax
from jax import lax

from prim.graph import jaxprs, walker
from prim.graph.axes import factors_of
from prim.graph.bodies import is_plain
from prim.graph.types import Array, Eqn, Jaxpr, Values

_ROWS = 128  # in a chunk


def is_on_one_cpu() -> bool:
    """With more devices, a batch may be sharded."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def in_chunks(jaxpr: Jaxpr) -> Jaxpr:
    if not is_on_one_cpu():
        return jaxpr
    opened = walker.inline(jaxpr, is_plain)
    if not any(map(_chunks, opened.eqns)):
        return jaxpr
    apply = lambda eqn, xs: _chunked(eqn, *xs) if _chunks(eqn) else jaxprs.bind(eqn, xs)
    run = lambda *xs: jaxprs.evaluate(opened, xs, jaxprs.keeping_sources(apply))
    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def _chunks(eqn: Eqn) -> int:
    """How many it is to be cut into, or 0."""
    if eqn.primitive is not lax.dot_general_p or eqn.outvars[0].aval.dtype.itemsize < 4:
        return 0
    shape, sides = eqn.invars[0].aval.shape, factors_of(eqn)
    leading = tuple(range(len(shape) - 1))
    if any((side.contracted, side.free) != (leading, (len(leading),)) for side in sides):
        return 0
    rows, columns = math.prod(shape[:-1]), eqn.outvars[0].aval.shape
    if (
        not all(isinstance(n, int) for n in (rows, *columns))
        or not 16 <= min(columns) <= max(columns) <= 256
    ):
        return 0
    return next((rows // n for n in range(_ROWS, _ROWS // 2, -1) if rows % n == 0 and rows > n), 0)


def _chunked(eqn: Eqn, x: Array, y: Array) -> Values:
    factors = [a.reshape(_chunks(eqn), -1, a.shape[-1]) for a in (x, y)]
    numbers = ((1,), (1,)), ((0,), (0,))
    (parts,) = jaxprs.bind(eqn.replace(params=eqn.params | {"dimension_numbers": numbers}), factors)
    return [lax.optimization_barrier(parts).sum(0)]
