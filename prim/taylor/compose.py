"""The elementwise step: the jet of f(x), from f's Taylor coefficients and the jet of x.

This is where a network's Taylor mode spends what it does not spend in matrix products.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from prim.core.series import scaled
from prim.graph.types import Value, Values
from prim.graph.values import add_all, compact
from prim.taylor.jet import Bundle, Jet, Space
from prim.taylor.slots import Slots

Coefficients = Sequence[Value]  # of orders 1, 2, ...; None is zero


def _powers(space: Space, u: Coefficients, order: int) -> list[Values]:
    """For each order k, the k-th coefficient of u, u ** 2, ..., u ** k. u has no constant term."""
    u, table = [*u, None], list[Values]()
    for k in range(1, order + 1):
        lower = [table[k - j - 1] for j in range(1, k)]
        higher = [space.dot(u, [row[m - 1] for row in lower if len(row) >= m]) for m in range(1, k)]
        table.append([u[k - 1], *higher])
    return table


def _substitute(
    space: Space, slots: Slots, f: Coefficients, powers: list[Values], top: Value
) -> Value:
    """The sum of f[m] u ** m, which is linear in f."""
    lifted = list(map(space.lift, f))
    along = [space.dot(lifted, row) for row in powers[: space.depth]]
    if not space.collapsed:
        return along, None
    if space.order == 2:  # one term, whose factor need not be spread over the directions
        return along, space.dot(f, [top, space.total(powers[1][1], slots)])
    return along, add_all([space.dot(f, [top]), space.total(space.dot(lifted, powers[-1]), slots)])


def _slope(space: Space, f_prime: Coefficients, powers: list[Values]) -> Values:
    """The series of f'(x(t)), from order 0."""
    lifted = list(map(space.lift, f_prime))
    return [lifted[0], *(space.dot(lifted[1:], row) for row in powers[:-1])]


def _integral(
    space: Space, slots: Slots, z: Coefficients, along: Coefficients, top: Value
) -> Value:
    """y from y' = z x'. `top` is what x's own top coefficient adds."""
    orders = range(1, space.order + 1)
    y = [
        space.dot(z[k - 1 :: -1], [scaled(c, j / k) for j, c in enumerate(along, 1)])
        for k in orders
    ]
    return (y[:-1], add_all([top, space.total(y[-1], slots)])) if space.collapsed else (y, None)


def _step_jvp(space: Space, slots: Slots, primals: Value, tangents: Value) -> Value:
    """A change dx(t) changes f(x(t)) by f'(x(t)) dx(t).

    That is one product of two series, where differentiating the powers of x would go through
    every product that made them. The result comes from that series too.

    f's coefficients change as well. If only x's value moves them, each changes by the next one,
    so the backward pass makes one cotangent for them all.
    """
    f, along, top, _ = primals
    df, d_along, (d_top,), (dx, *d_parameters) = (
        list(map(_unless_zero, ts)) for ts in (*tangents[:2], [tangents[2]], tangents[3])
    )
    f_prime = [scaled(c, m) for m, c in enumerate(f, 1)]
    z = _slope(space, f_prime, _powers(space, along, space.order))
    out = _integral(space, slots, z, along, space.dot(f, [top]))
    # To make the powers again costs less than to store them for the backward pass.
    powers = _powers(space, lax.optimization_barrier(along), space.order)
    z = _slope(space, f_prime, powers)
    if len(f) > space.order and not compact(d_parameters):
        moved, moved_top = _substitute(space, slots, f_prime[1:], powers, top)
        moved = [space.dot([c], [space.lift(dx)]) for c in moved]
        moved_top = space.dot([moved_top], [dx])
    else:
        moved, moved_top = _substitute(space, slots, df, powers, top)
    moved = [add_all([c, space.dot(z[k::-1], d_along)]) for k, c in enumerate(moved)]
    if space.collapsed:
        crossed = space.total(space.dot(z[:0:-1], d_along), slots)
        moved_top = add_all([moved_top, crossed, space.dot(f, [d_top])])
    zeros = lambda y: jax.tree.map(lambda a: SymbolicZero(jax.typeof(a).to_tangent_aval()), y)

    def fill(y: Value, dy: Value) -> Value:
        if isinstance(y, Bundle) and dy is not None:
            return Bundle(tuple(map(fill, y.parts, dy.parts)))
        return zeros(y) if dy is None else dy

    return out, (list(map(fill, out[0], moved)), fill(out[1], moved_top))


def _unless_zero(tangent: Value) -> Value:
    if isinstance(tangent, Bundle):
        return Bundle.of(map(_unless_zero, tangent.parts))
    return None if type(tangent) is SymbolicZero else tangent


def has_own_jvp(space: Space) -> bool:
    """Whether the step is differentiated by `_step_jvp`, which gains from one more coefficient."""
    is_traced = isinstance(space.weights, jax.core.Tracer)
    return space.order > 2 and not (is_traced or space.is_inner)


def compose(space: Space, value: Value, f: Coefficients, x: Jet, parameters: Values) -> Jet:
    """The jet of a function whose value and Taylor coefficients at x's value are given.

    `parameters` are the arrays, beside that value, on which the coefficients depend.
    """
    step: Any = lambda f, along, top, _: _substitute(
        space, x.slots, f, _powers(space, along, space.order), top
    )
    if has_own_jvp(space):
        step = jax.custom_jvp(step)
        step.defjvp(partial(_step_jvp, space, x.slots), symbolic_zeros=True)
    along, top = step(list(f), list(x.along), x.top, [x.value, *parameters])
    return Jet(value, tuple(along), top, x.slots)
