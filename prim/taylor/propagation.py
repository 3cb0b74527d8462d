"""`prim.jet`: a function of series that the caller gives."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.arguments import Point, require_function
from prim.core.errors import describe
from prim.graph.dataflow import is_inexact
from prim.graph.types import Values
from prim.taylor.expansion import Expansion, expanded, times
from prim.taylor.jet import Space, jet_or_array
from prim.taylor.points import Function


def jet(
    f: Function, primals: Sequence[Any], series: Sequence[Any], factorial_scaled: bool = True
) -> tuple[Any, Any]:
    """f(x(t)) and its derivatives in t, as `jax.experimental.jet.jet` gives them.

    Args:
        primals: f's arguments at t = 0. Each may be a pytree.
        series: for each argument, the list of its derivatives of orders 1, 2, ... For a pytree,
            that is a list of such pytrees, or the pytree with a list in the place of each array.
        factorial_scaled: if false, series hold Taylor coefficients and not derivatives.

    Returns:
        f's result, and the same structure with a list of derivatives in the place of each array.

    >>> import prim
    >>> value, derivatives = prim.jet(lambda x: x**3, (2.0,), ([1.0, 0.0],))
    >>> print(value, *derivatives)
    8.0 12.0 12.0
    """
    require_function("jet", f, 0)
    if (
        not all(isinstance(x, (tuple, list)) for x in (primals, series))
        or len(primals) != len(series)
        or not primals
    ):
        raise TypeError(
            f"jet: primals is {describe(primals)} and series is {describe(series)}. "
            "Give two tuples, each with one item for each of f's arguments."
        )
    point = Point("jet", f, range(len(primals)), False, primals, {})
    terms = [row for i, pair in enumerate(zip(primals, series)) for row in _by_leaf(i, *pair)]
    if len(orders := set(map(len, terms))) != 1:
        raise ValueError(f"jet: series has lists of lengths {sorted(orders)}. Give one length.")
    (order,) = orders
    factors = [
        float(math.factorial(min(k, 170)) if factorial_scaled else 1) for k in range(1, order + 1)
    ]
    for x in filter(is_inexact, point.leaves):
        if (
            order
            and factors[-1] > float(jnp.finfo(np.promote_types(x.dtype, np.float32)).max) ** 0.5
        ):
            raise ValueError(
                f"jet: the order is {order}, and 1 / {order}! leaves no room in the range of "
                f"{x.dtype}. Use float64, or factorial_scaled=False."
            )
    terms = [[_term(x, term) for term in row] for x, row in zip(point.leaves, terms)]

    def take(f: Expansion, terms: list[Values]) -> tuple[Values, list[Values]]:
        scaled = lambda x, row: (
            c if c is None else times(c, 1 / n, x) for c, n in zip(row, factors)
        )
        seeds = [jet_or_array(x, scaled(x, row), None) for x, row in zip(f.xs, terms)]
        jets = f.jets(Space(order), seeds)
        back = lambda y: [
            times(c if c is None else c[0], n, y.value) for c, n in zip(y.along, factors)
        ]
        return [y.value for y in jets], list(map(back, jets))

    (values, found), _ = expanded("jet", point, (order, bool(factorial_scaled)), take, terms)
    return point.like_out(values), point.like_out(found)


def _by_leaf(place: int, primal: Any, series: Any) -> list[Values]:
    """A list of terms for each of the primal's arrays."""
    tree: Any = jax.tree.structure(primal)
    shapes = list(map(np.shape, jax.tree.leaves(primal)))

    def by_order() -> list[Values]:
        terms = [tree.flatten_up_to(term) for term in series]
        return [[term[i] for term in terms] for i in range(len(shapes))]

    for form in (by_order, lambda: list(map(list, tree.flatten_up_to(series)))):
        with suppress(TypeError, ValueError):
            rows = form()
            if all(np.shape(c) in (shape, ()) for shape, row in zip(shapes, rows) for c in row):
                return rows
    raise ValueError(
        f"jet: series[{place}] is {describe(series)}, but primals[{place}] is {describe(primal)}. "
        "Give a list of derivatives, each with the primal's structure and shapes."
    )


def _term(x: jax.Array, term: Any) -> jax.Array | None:
    """None for a zero that costs nothing."""
    is_known = isinstance(term, (int, float, np.ndarray))
    is_symbolic = term is None or type(term).__name__ == "ZeroTerm"
    if (
        is_symbolic
        or getattr(term, "dtype", None) == jax.dtypes.float0
        or (is_known and not np.any(term))
    ):
        return None
    if not is_inexact(x) or (jnp.iscomplexobj(term) and not jnp.iscomplexobj(x)):
        raise TypeError(
            f"jet: a primal is {describe(x)}, and a term of its series is {describe(term)}. "
            "Give the primal a float or complex dtype that holds it, or let f close over it."
        )
    return jnp.broadcast_to(jnp.asarray(term), x.shape)
