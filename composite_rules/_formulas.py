"""What closed forms of derivatives are built from, and the rules of ops with two inputs."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import Cotangent, Rule, _declare, total
from prim.core.op import Op, builtin
from prim.ops._polynomials import horner as horner
from prim.ops._polynomials import times_power as times_power
from prim.ops._polynomials import with_parity as with_parity
from prim.ops._precision import bounded

Partials = Callable[[Array, Array, int, int], Any]  # (x, y, i, j) -> i times in x, j times in y


def falling(y: Any, count: int) -> Any:
    """y (y - 1) (y - 2) ..., with `count` factors."""
    return math.prod((y - k for k in range(1, count)), start=y) if count else 1.0


def log_derivative(x: Array, order: int) -> Array:
    return times_power(falling(-1.0, order - 1), 1 / x, order)


def rescaled(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """`k * x`, `k * y` and k, a power of two such that their squares stay in the float range."""
    x, y, top = bounded(x), bounded(y), jnp.finfo(x.dtype).maxexp
    size = jnp.maximum(jnp.abs(x), jnp.abs(y))
    k = jnp.where(size < 2.0 ** (-3 * top // 8), 2.0 ** (5 * top // 8), jnp.ones_like(size))
    k = jnp.where(size > 2.0 ** (top // 2 - 2), 2.0 ** (-top // 2 - 2), k)
    return k * x, k * y, k


def polar(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """`x / r`, `y / r` and `1 / r`, where r is `hypot(x, y)`."""
    x, y, k = rescaled(x, y)
    inverse = lax.rsqrt(x * x + y * y)
    return x * inverse, y * inverse, k * inverse


@builtin(wrt=("x", "y"), attrs=("formula", "i", "j", "affine"), kind="elementwise")
def _partial(x: Array, y: Array, formula: Partials, i: int, j: int, affine: bool) -> Array:
    """One partial derivative of an elementwise function. Its own derivatives are the next two."""
    dtype = jnp.result_type(x, y, 1.0)
    wide = jnp.promote_types(dtype, jnp.float32)
    value = formula(x.astype(dtype).astype(wide), y.astype(dtype).astype(wide), i, j)
    return jnp.broadcast_to(value, jnp.broadcast_shapes(x.shape, y.shape)).astype(dtype)


def _term(
    seed: Cotangent, x: Array, y: Array, formula: Partials, i: int, j: int, affine: bool
) -> Cotangent:
    """A cotangent times a partial. A function that is `affine` in x has no second one in x."""
    if seed is None or (affine and i > 1):
        return None
    return seed * _partial(x, y, formula, i, j, affine)


@_partial.grad
def _partial_grad(
    x: Array, y: Array, out_grad: Array, formula: Partials, i: int, j: int, affine: bool
) -> tuple[Cotangent, Cotangent]:
    return (
        _term(out_grad, x, y, formula, i + 1, j, affine),
        _term(out_grad, x, y, formula, i, j + 1, affine),
    )


def first_partials(
    formula: Partials, x: Array, y: Array, out_grad: Array, affine: bool = False
) -> tuple[Cotangent, Cotangent]:
    """The grad rule of a function with these partial derivatives."""
    return _partial_grad(x, y, out_grad, formula, 0, 0, affine)


def second_partials(
    formula: Partials,
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    affine: bool = False,
) -> tuple[Cotangent, ...]:
    """The double-grad rule of a function with these partial derivatives."""

    def moved(i: int, j: int) -> Cotangent:
        return total(
            _term(grad_x_grad, x, y, formula, i + 1, j, affine),
            _term(grad_y_grad, x, y, formula, i, j + 1, affine),
        )

    in_x, in_y = (None if m is None else out_grad * m for m in (moved(1, 0), moved(0, 1)))
    return in_x, in_y, moved(0, 0)


def partial_rules(of: Op, formula: Partials, affine: bool = False) -> tuple[Rule, Rule]:
    """For an elementwise op of x and y: `formula(x, y, i, j)` is its partial of any order >= 1."""
    return _declare(
        of,
        lambda **given: first_partials(formula, affine=affine, **given),
        ["x", "y", "out_grad"],
        lambda **given: second_partials(formula, affine=affine, **given),
    )
