"""Rules for norms and spreads."""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules._kinds import Cotangent, total
from composite_rules._reducing import (
    axes_of,
    dominant,
    inner,
    tied,
    with_axes,
)
from prim.core.op import builtin
from prim.ops._arguments import Shape
from prim.ops._precision import summable
from prim.ops.norms import (
    _centered,
    _direction,
    _limit_norm,
    _norm_slope,
    _phased_power,
    exponent,
    freedom,
    norm,
    ratio,
    std,
    var,
)


@_phased_power.grad
def _phased_power_grad(x: Array, out_grad: Array, degree: float, spin: int) -> Cotangent:
    """With `a, b = (degree + spin) / 2, (degree - spin) / 2` the op is `x**a * conj(x)**b`."""
    term = lambda factor, turn: out_grad * (factor * _phased_power(x, degree - 1, spin + turn))
    if not jnp.iscomplexobj(x):
        return term(degree, 1) if degree else None
    a, b = (degree + spin) / 2, (degree - spin) / 2
    return total(term(a, -1) if a else None, term(b, 1).conj() if b else None)


@builtin(wrt="x", attrs="axis", kind="linear")
def _short_sum(x: Array, axis: int) -> Array:
    return reduce(jnp.add, (lax.index_in_dim(x, k, axis) for k in range(x.shape[axis])))


@_short_sum.grad
def _short_sum_grad(x_shape: Shape, out_grad: Array) -> Array:
    return jnp.broadcast_to(out_grad, x_shape)


def _dot(a: Array, b: Array, axes: Shape) -> Array:
    """`inner`, written out for short vectors: XLA fuses sums of slices, but not reductions."""
    size = a.shape[axes[0]] if len(axes) == 1 else None
    is_short = isinstance(size, int) and 0 < size <= 8
    return _short_sum(a * b, axes[0]) if is_short else inner(a, b, axes)


@_norm_slope.grad
def _norm_slope_grad(
    x: Array, length: Array, out: Array, out_grad: Array, p: float, axes: Shape
) -> tuple[Array, None]:
    """The norm's Hessian times v, whole: `length` moves with x, so it gets nothing of its own.

    A dominant entry's `1 - |x / length| ** p` would cancel, so it is summed from the other entries.
    """
    unit, v = out if p == 2 else ratio(x, jnp.where(length == 0, 1, length)), out_grad
    bent = v.conj() if p == 2 else _phased_power_grad(unit, v, p - 1, -1)
    radial = _dot(out, v, axes).real
    if not jnp.iscomplexobj(x):
        top = dominant(out * unit)
        others = (1 - top) * out
        bent = bent * jnp.where(top == 1, _dot(others, unit, axes), 1)
        radial = jnp.where(top == 1, _dot(others, v, axes), radial)
    return (bent - (p - 1) * out * radial) / length, None


def _slope(x: Array, out: Array, p: float, axes: Shape, keepdim: bool) -> Array:
    """The gradient of the p-norm `out` of x."""
    if p == 1 or math.isinf(p):
        sign = _phased_power(x, 0.0, -1)
        if p == 1:
            return sign
        size = jnp.abs(x)
        extreme = _limit_norm(size, p, axes)
        chosen, ties = tied(size, extreme, axes, True)
        if p > 0:  # as in jax.numpy, a zero vector also ties with the 0 that the search starts at
            ties = jnp.where(extreme == 0, 2 * ties, ties)
        return sign * (chosen / ties).astype(x.dtype)
    if out.dtype != x.real.dtype:  # a rounded norm has too few digits, and may have overflowed
        out = norm(x, p, axes, keepdim)
    return _norm_slope(x, with_axes(out, axes, keepdim), p, axes)


def _is_long(shape: Shape, axes: Shape) -> bool:
    """Whether a dominant entry is rare enough to look for one before guarding against it."""
    size = math.prod(shape[a] for a in axes)
    return isinstance(size, int) and size >= 32


def _is_ordinary(x: Array, length: Array, axes: Shape) -> Array:
    """Whether no entry dominates its vector, and no length is near the ends of the float range."""
    x, length, least = *lax.stop_gradient((x, length)), float(jnp.finfo(x.dtype).tiny) ** 0.125
    is_spread = jnp.max(jnp.abs(x), axes, keepdims=True) < 0.86 * length
    return jnp.all(is_spread & (length > least) & (length < 1 / least))


@norm.grad
def norm_grad(x: Array, out: Array, out_grad: Array, p: Any, axis: Any, keepdim: bool) -> Cotangent:
    p, axes = exponent(p), axes_of(axis, x.shape)
    if p == 0 or x.size == 0:
        return None
    return with_axes(out_grad, axes, keepdim) * _slope(summable(x), out, p, axes, keepdim)


@norm.double_grad
def norm_double_grad(
    x: Array, out: Array, out_grad: Array, grad_x_grad: Array, p: Any, axis: Any, keepdim: bool
) -> tuple[Cotangent, None, Cotangent]:
    x, v, p, axes = summable(x), summable(grad_x_grad), exponent(p), axes_of(axis, x.shape)
    if p == 0 or x.size == 0:
        return None, None, None
    g = with_axes(out_grad, axes, keepdim)
    if p == 1 or math.isinf(p):
        # Only the phase of a complex entry moves.
        slope = _slope(x, out, p, axes, keepdim)
        x_grad = _phased_power_grad(x, (g if p == 1 else g * jnp.abs(slope)) * v, 0.0, -1)
        return x_grad, None, inner(slope, v, axes).reshape(out.shape)
    length = out if out.dtype == x.real.dtype else norm(x, p, axes, keepdim)
    length = with_axes(length, axes, keepdim)

    def guarded() -> tuple[Array, Array]:
        slope = _norm_slope(x, length, p, axes)
        return g * _norm_slope_grad(x, length, slope, v, p, axes)[0], _dot(slope, v, axes)

    def plain() -> tuple[Array, Array]:
        r = 1 / length
        radial = inner(x * r, v, axes)
        return g * ((v - x * (radial * r)) * r), radial

    if p == 2 and not jnp.iscomplexobj(x) and _is_long(x.shape, axes):
        x_grad, radial = lax.cond(_is_ordinary(x, length, axes), plain, guarded)
    else:
        x_grad, radial = guarded()
    return x_grad, None, radial.reshape(out.shape)


@_centered.grad
def _centered_grad(out_grad: Array, axes: Shape) -> Array:
    return _centered(out_grad, axes)


@_centered.double_grad
def _centered_double_grad(grad_x_grad: Array, axes: Shape) -> Array:
    return _centered(grad_x_grad, axes)


@var.grad
def var_grad(
    x: Array, out_grad: Array, axis: Any, unbiased: bool | None, keepdim: bool, correction: float
) -> Array:
    x, axes = summable(x), axes_of(axis, x.shape)
    weight = summable(out_grad) * (2 / freedom(x, axes, unbiased, correction))
    return with_axes(weight, axes, keepdim) * _centered(x, axes).conj()


@var.double_grad
def var_double_grad(
    x: Array,
    out_grad: Array,
    grad_x_grad: Array,
    axis: Any,
    unbiased: bool | None,
    keepdim: bool,
    correction: float,
) -> tuple[Array, Array]:
    x, v, axes = summable(x), summable(grad_x_grad), axes_of(axis, x.shape)
    # Centring v too keeps the rounding error of x's mean out of a shift of all entries.
    moved = inner(_centered(x, axes).conj(), _centered(v, axes), axes, keepdim)
    return (
        var_grad(v, out_grad, axis, unbiased, keepdim, correction),
        moved * (2 / freedom(x, axes, unbiased, correction)),
    )


def _across(direction: Array, v: Array, axes: Shape) -> tuple[Array, Array]:
    """v, less its parts along the constants and along the direction, and the size of the latter.

    With an outlier in x little may be left but rounding errors, which a second pass removes.
    """
    parts = []
    for _ in range(2):
        parts.append(inner(direction, v, axes).real)
        v = v - jnp.mean(v, axes, keepdims=True) - direction.conj() * parts[-1]
    return v.conj(), parts[0] + parts[1]


@_direction.grad
def _direction_grad(length: Array, out: Array, out_grad: Array, axes: Shape) -> tuple[Array, None]:
    """This is the whole derivative: `length` moves with x, so it gets nothing of its own."""
    return _across(out, out_grad, axes)[0] / length, None


def _spread(x: Array, out: Array, axes: Shape, unbiased: bool, keepdim: bool) -> tuple[Any, ...]:
    """The norm of x's deviations, and the number that divides it to give std."""
    if out.dtype != summable(x).real.dtype:  # in half precision, out has too few digits
        out = std(summable(x), axes, unbiased, keepdim)
    root = jnp.sqrt(freedom(summable(x), axes, unbiased))
    return with_axes(out, axes, keepdim) * root, root


@std.grad
def std_grad(
    x: Array, out: Array, out_grad: Array, axis: Any, unbiased: bool, keepdim: bool
) -> Array:
    axes = axes_of(axis, x.shape)
    length, root = _spread(x, out, axes, unbiased, keepdim)
    return with_axes(out_grad / root, axes, keepdim) * _direction(summable(x), length, axes)


@std.double_grad
def std_double_grad(
    x: Array,
    out: Array,
    out_grad: Array,
    grad_x_grad: Array,
    axis: Any,
    unbiased: bool,
    keepdim: bool,
) -> tuple[Array, None, Array]:
    v, axes = summable(grad_x_grad), axes_of(axis, x.shape)
    length, root = _spread(x, out, axes, unbiased, keepdim)
    across, along = _across(_direction(summable(x), length, axes), v, axes)
    x_grad = with_axes(out_grad / root, axes, keepdim) * (across / length)
    return x_grad, None, along.reshape(out.shape) / root
