"""What closed forms of derivatives are built from, and the rules of ops with two inputs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import (
    Cotangent,
    Length,
    Rule,
    _declare,
    _per_unit,
    times,
    total,
)
from prim.core.op import Op, builtin
from prim.ops._polynomials import horner as horner
from prim.ops._polynomials import times_power as times_power
from prim.ops._polynomials import with_parity as with_parity
from prim.ops._precision import bounded, unit_for

Partials = Callable[..., Any]  # (x, y, i, j) -> i times in x, j times in y


def falling(y: Any, count: int) -> Any:
    """y (y - 1) (y - 2) ..., with `count` factors."""
    return math.prod((y - k for k in range(1, count)), start=y) if count else 1.0


def log_derivative(x: Array, order: int, unit: Any = None) -> Array:
    return times_power(falling(-1.0, order - 1), 1 / x, order, unit)


def beyond_one(x: Array) -> Array:
    """The `length` of a function whose poles are about 1 from 0."""
    return 1 + jnp.abs(x)


def larger(x: Array, y: Array) -> Array:
    return jnp.maximum(jnp.abs(x), jnp.abs(y))


def size_of_y(x: Array, y: Array) -> Array:
    return jnp.broadcast_to(jnp.abs(y), jnp.broadcast_shapes(x.shape, y.shape))


def rescaled(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """`k * x`, `k * y` and k, a power of two such that their squares stay in the float range."""
    x, y, top = bounded(x), bounded(y), jnp.finfo(x.dtype).maxexp
    size = larger(x, y)
    k = jnp.where(size < 2.0 ** (-3 * top // 8), 2.0 ** (5 * top // 8), jnp.ones_like(size))
    k = jnp.where(size > 2.0 ** (top // 2 - 2), 2.0 ** (-top // 2 - 2), k)
    return k * x, k * y, k


def polar(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """`x / r`, `y / r` and `1 / r`, where r is `hypot(x, y)`."""
    x, y, k = rescaled(x, y)
    inverse = lax.rsqrt(x * x + y * y)
    return x * inverse, y * inverse, k * inverse


class _Function(NamedTuple):
    """Of x and y, entry by entry. One that is `affine` in x has no second partial in x.

    The `length` serves for both inputs, unless x is a `parameter`, which has no unit.
    """

    formula: Partials
    affine: bool
    length: Length
    parameter: bool = False

    def units(self, i: int, j: int) -> int:
        """The power of the unit that a partial is multiplied by."""
        return max(i * (not self.parameter) + j - 1, 0) if self.length else 0


@builtin(wrt=("x", "y"), attrs=("f", "i", "j"), kind="elementwise")
def _partial(x: Array, y: Array, f: _Function, i: int, j: int) -> Array:
    """One partial derivative of an elementwise function. Its own derivatives are the next two."""
    dtype = jnp.result_type(x, y, 1.0)
    x, y, wide = x.astype(dtype), y.astype(dtype), jnp.promote_types(dtype, jnp.float32)
    unit = {"unit": unit_for(f.length(x, y))} if f.length and f.units(i, j) else {}
    value = f.formula(x.astype(wide), y.astype(wide), i, j, **unit)
    return jnp.broadcast_to(value, jnp.broadcast_shapes(x.shape, y.shape)).astype(dtype)


def _term(
    seed: Cotangent, x: Array, y: Array, f: _Function, i: int, j: int, in_y: bool
) -> Cotangent:
    """A cotangent times the derivative of a partial, in x or in y."""
    orders = i + (not in_y), j + in_y
    if seed is None or (f.affine and orders[0] > 1):
        return None
    term, dtype = seed * _partial(x, y, f, *orders), jnp.result_type(x, y, 1.0)
    if f.units(*orders) == f.units(i, j):
        return term
    return term * _per_unit(jnp.asarray(x, dtype), jnp.asarray(y, dtype), f.length)


@_partial.grad
def _partial_grad(
    x: Array, y: Array, out_grad: Array, f: _Function, i: int, j: int
) -> tuple[Cotangent, Cotangent]:
    return _term(out_grad, x, y, f, i, j, False), _term(out_grad, x, y, f, i, j, True)


def first_partials(
    formula: Partials,
    x: Array,
    y: Array,
    out_grad: Array,
    affine: bool = False,
    length: Length = None,
    parameter: bool = False,
) -> tuple[Cotangent, Cotangent]:
    """The grad rule of a function with these partial derivatives."""
    return _partial_grad(x, y, out_grad, _Function(formula, affine, length, parameter), 0, 0)


def second_partials(
    formula: Partials,
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    affine: bool = False,
    length: Length = None,
    parameter: bool = False,
) -> tuple[Cotangent, ...]:
    """The double-grad rule of a function with these partial derivatives."""
    f = _Function(formula, affine, length, parameter)

    def moved(i: int, j: int) -> Cotangent:
        return total(
            _term(grad_x_grad, x, y, f, i, j, False), _term(grad_y_grad, x, y, f, i, j, True)
        )

    return times(moved(1, 0), out_grad), times(moved(0, 1), out_grad), moved(0, 0)


def partial_rules(
    of: Op, formula: Partials, affine: bool = False, length: Length = None, parameter: bool = False
) -> tuple[Rule, Rule]:
    """For an elementwise op of x and y: `formula(x, y, i, j)` is its partial of any order >= 1.

    With a `length`, it also takes a `unit`, and is multiplied by `unit ** (i + j - 1)`, or if x is
    a `parameter` by `unit ** (j - 1)`.
    """
    options: dict[str, Any] = {"affine": affine, "length": length, "parameter": parameter}
    return _declare(
        of,
        lambda **given: first_partials(formula, **options, **given),
        ["x", "y", "out_grad"],
        lambda **given: second_partials(formula, **options, **given),
    )
