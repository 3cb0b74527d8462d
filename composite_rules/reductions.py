"""Rules for reductions."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, total
from composite_rules.activations import _dominant, _less_mean
from prim.ops import reductions
from prim.ops._arguments import Shape, some_axes
from prim.ops._precision import summable
from prim.ops.reductions import (
    _centered,
    _direction,
    _limit_norm,
    _norm_slope,
    _phased_power,
    _shares,
    count,
    diagonal_mask,
    exponent,
    freedom,
    logsumexp,
    mean,
    norm,
    prod,
    ratio,
    std,
    trace,
    var,
)


def _axes(axis: Any, shape: Shape) -> Shape:
    return some_axes("reduction", axis, len(shape))


def _kept(reduced: Array, axes: Shape, keepdim: bool) -> Array:
    """A result or its cotangent with the reduced axes back, at size 1."""
    return reduced if keepdim else jnp.expand_dims(reduced, axes)


def _inner(a: Array, b: Array, axes: Shape, keepdim: bool = True) -> Array:
    return jnp.sum(a * b, axes, keepdims=keepdim)


@reductions.sum.grad
def sum_grad(x_shape: Shape, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    return jnp.broadcast_to(_kept(out_grad, _axes(axis, x_shape), keepdim), x_shape)


@reductions.sum.double_grad
def sum_double_grad(grad_x_grad: Array, axis: Any, dtype: Any, keepdim: bool) -> Array:
    return reductions.sum(grad_x_grad, axis, dtype, keepdim)


@mean.grad
def mean_grad(x_shape: Shape, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    g = summable(out_grad)
    n = count(x_shape, _axes(axis, x_shape), g.dtype)
    return sum_grad(x_shape, g / jnp.where(n == 0, 1, n), axis, keepdim)


@mean.double_grad
def mean_double_grad(grad_x_grad: Array, axis: Any, keepdim: bool, dtype: Any) -> Array:
    return mean(grad_x_grad, axis, keepdim, dtype=dtype)


def _as_rows(x: Array, axes: Shape) -> Array:
    """x with the reduced axes as one last axis."""
    moved = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[a] for a in axes))


def _from_rows(rows: Array, axes: Shape, shape: Shape) -> Array:
    moved = rows.reshape(rows.shape[:-1] + tuple(shape[a] for a in axes))
    return jnp.moveaxis(moved, range(-len(axes), 0), axes)


def _halves(x: Array, fill: int) -> tuple[Array, Array]:
    half, odd = divmod(x.shape[-1], 2)
    last = jnp.pad(x[..., half + odd :], [(0, 0)] * (x.ndim - 1) + [(0, odd)], constant_values=fill)
    return x[..., : half + odd], last


def _joined(first: Array, last: Array, like: Array) -> Array:
    return jnp.concatenate([first, last[..., : like.shape[-1] // 2]], -1)


def _times_the_others(x: Array, g: Array) -> Array:
    """For each entry of a row, g times the product of the other entries: a tree of products."""
    if x.shape[-1] <= 1:
        return jnp.broadcast_to(g, x.shape)
    a, b = _halves(x, 1)
    rest = _times_the_others(a * b, g)
    return _joined(rest * b, rest * a, x)


def _moved_products(x: Array, v: Array, g: Array) -> tuple[Cotangent, Array]:
    """The derivatives along v of `_times_the_others(x, g)` and of each row's product."""
    if x.shape[-1] <= 1:
        return None, jnp.sum(v, -1)
    (a, b), (da, db) = _halves(x, 1), _halves(v, 0)
    rest, (moved, product) = _times_the_others(a * b, g), _moved_products(a * b, da * b + a * db, g)
    first, last = rest * db, rest * da
    if moved is not None:
        first, last = first + moved * b, last + moved * a
    return _joined(first, last, x), product


def _product_rows(x: Array, out_grad: Array, axes: Shape, keepdim: bool) -> tuple[Array, Array]:
    g = _as_rows(summable(_kept(out_grad, axes, keepdim)), axes)
    return _as_rows(x.astype(g.dtype), axes), g


@prod.grad
def prod_grad(x: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    axes = _axes(axis, x.shape)
    return _from_rows(_times_the_others(*_product_rows(x, out_grad, axes, keepdim)), axes, x.shape)


@prod.double_grad
def prod_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, axis: Any, keepdim: bool
) -> tuple[Cotangent, Array]:
    axes = _axes(axis, x.shape)
    rows, g = _product_rows(x, out_grad, axes, keepdim)
    others, product = _moved_products(rows, _as_rows(grad_x_grad.astype(g.dtype), axes), g)
    x_grad = None if others is None else _from_rows(others, axes, x.shape)
    return x_grad, product.reshape(out_grad.shape)


def _ties(x: Array, out: Array, axes: Shape, keepdim: bool) -> tuple[Array, Array]:
    """1 at the entries that equal the extreme, and how many of them there are."""
    chosen = (x == _kept(out, axes, keepdim)).astype(summable(x).dtype)
    return chosen, jnp.sum(chosen, axes, keepdims=keepdim)


def _extreme_rules(of: Any) -> tuple[Any, Any]:
    def grad(x: Array, out: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
        axes = _axes(axis, x.shape)
        chosen, ties = _ties(x, out, axes, keepdim)
        return chosen * _kept(summable(out_grad) / ties, axes, keepdim)

    def double_grad(x: Array, out: Array, grad_x_grad: Array, axis: Any, keepdim: bool) -> Any:
        axes = _axes(axis, x.shape)
        chosen, ties = _ties(x, out, axes, keepdim)
        return None, None, _inner(chosen, summable(grad_x_grad), axes, keepdim) / ties

    for rule in (grad, double_grad):
        rule.__name__ = rule.__qualname__ = f"{of.name}_{rule.__name__}"
    return of.grad(grad), of.double_grad(double_grad)


max_grad, max_double_grad = _extreme_rules(reductions.max)
min_grad, min_double_grad = _extreme_rules(reductions.min)
amax_grad, amax_double_grad = _extreme_rules(reductions.amax)
amin_grad, amin_double_grad = _extreme_rules(reductions.amin)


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
    x, axes = summable(x), _axes(axis, x.shape)
    weight = summable(out_grad) * (2 / freedom(x, axes, unbiased, correction))
    return _kept(weight, axes, keepdim) * _centered(x, axes).conj()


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
    x, v, axes = summable(x), summable(grad_x_grad), _axes(axis, x.shape)
    # Centring v too keeps the rounding error of x's mean out of a shift of all entries.
    moved = _inner(_centered(x, axes).conj(), _centered(v, axes), axes, keepdim)
    return (
        var_grad(v, out_grad, axis, unbiased, keepdim, correction),
        moved * (2 / freedom(x, axes, unbiased, correction)),
    )


@_direction.grad
def _direction_grad(length: Array, out: Array, out_grad: Array, axes: Shape) -> tuple[Array, None]:
    """v, less its parts along the constants and along the direction, over the length.

    With an outlier in x little may be left but rounding errors, which a second pass removes. This
    is the whole derivative: `length` moves with x, so it gets nothing of its own.
    """
    v = _centered(out_grad, axes)
    v = v - out.conj() * _inner(out, v, axes).real
    v = v - jnp.mean(v, axes, keepdims=True) - out.conj() * _inner(out, v, axes).real
    return v.conj() / length, None


def _spread(x: Array, out: Array, axes: Shape, unbiased: bool, keepdim: bool) -> tuple[Any, ...]:
    """The norm of x's deviations, and the number that divides it to give std."""
    if out.dtype != summable(x).real.dtype:  # in half precision, out has too few digits
        out = std(summable(x), axes, unbiased, keepdim)
    root = jnp.sqrt(freedom(summable(x), axes, unbiased))
    return _kept(out, axes, keepdim) * root, root


@std.grad
def std_grad(
    x: Array, out: Array, out_grad: Array, axis: Any, unbiased: bool, keepdim: bool
) -> Array:
    axes = _axes(axis, x.shape)
    length, root = _spread(x, out, axes, unbiased, keepdim)
    return _kept(out_grad / root, axes, keepdim) * _direction(summable(x), length, axes)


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
    v, axes = summable(grad_x_grad), _axes(axis, x.shape)
    length, root = _spread(x, out, axes, unbiased, keepdim)
    direction = _direction(summable(x), length, axes)
    x_grad = _kept(out_grad / root, axes, keepdim) * _direction_grad(length, direction, v, axes)[0]
    return x_grad, None, _inner(direction, _centered(v, axes), axes).reshape(out.shape) / root


@_shares.grad
def _shares_grad(out: Array, out_grad: Array, axes: Shape) -> Array:
    return out * _less_mean(out, out_grad, axes)


@logsumexp.grad
def logsumexp_grad(x: Array, out_grad: Array, axis: Any, keepdim: bool) -> Array:
    axes = _axes(axis, x.shape)
    return _kept(summable(out_grad), axes, keepdim) * _shares(summable(x), axes)


@logsumexp.double_grad
def logsumexp_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, axis: Any, keepdim: bool
) -> tuple[Array, Array]:
    axes = _axes(axis, x.shape)
    shares, v = _shares(summable(x), axes), summable(grad_x_grad)
    x_grad = _kept(summable(out_grad), axes, keepdim) * _shares_grad(shares, v, axes)
    return x_grad, _inner(shares, v, axes, keepdim)


@_phased_power.grad
def _phased_power_grad(x: Array, out_grad: Array, degree: float, spin: int) -> Cotangent:
    """With `a, b = (degree + spin) / 2, (degree - spin) / 2` the op is `x**a * conj(x)**b`."""
    term = lambda factor, turn: out_grad * (factor * _phased_power(x, degree - 1, spin + turn))
    if not jnp.iscomplexobj(x):
        return term(degree, 1) if degree else None
    a, b = (degree + spin) / 2, (degree - spin) / 2
    return total(term(a, -1) if a else None, term(b, 1).conj() if b else None)


@_norm_slope.grad
def _norm_slope_grad(
    x: Array, length: Array, out: Array, out_grad: Array, p: float, axes: Shape
) -> tuple[Array, None]:
    """The norm's Hessian times v, whole: `length` moves with x, so it gets nothing of its own.

    A dominant entry's `1 - |x / length| ** p` would cancel, so it is summed from the other entries.
    """
    unit, v = out if p == 2 else ratio(x, jnp.where(length == 0, 1, length)), out_grad
    bent = v.conj() if p == 2 else _phased_power_grad(unit, v, p - 1, -1)
    radial = _inner(out, v, axes).real
    if not jnp.iscomplexobj(x):
        top = _dominant(out * unit)
        others = (1 - top) * out
        bent = bent * jnp.where(top == 1, _inner(others, unit, axes), 1)
        radial = jnp.where(top == 1, _inner(others, v, axes), radial)
    return (bent - (p - 1) * out * radial) / length, None


def _slope(x: Array, out: Array, p: float, axes: Shape, keepdim: bool) -> Array:
    """The gradient of the p-norm `out` of x."""
    if p == 1 or math.isinf(p):
        sign = _phased_power(x, 0.0, -1)
        if p == 1:
            return sign
        size = jnp.abs(x)
        extreme = _limit_norm(size, p, axes)
        chosen, ties = _ties(size, extreme, axes, True)
        if p > 0:  # as in jax.numpy, a zero vector also ties with the 0 that the search starts at
            ties = jnp.where(extreme == 0, 2 * ties, ties)
        return sign * (chosen / ties).astype(x.dtype)
    if out.dtype != x.real.dtype:  # a rounded norm has too few digits, and may have overflowed
        out = norm(x, p, axes, keepdim)
    return _norm_slope(x, _kept(out, axes, keepdim), p, axes)


@norm.grad
def norm_grad(x: Array, out: Array, out_grad: Array, p: Any, axis: Any, keepdim: bool) -> Cotangent:
    p, axes = exponent(p), _axes(axis, x.shape)
    if p == 0 or x.size == 0:
        return None
    return _kept(out_grad, axes, keepdim) * _slope(summable(x), out, p, axes, keepdim)


@norm.double_grad
def norm_double_grad(
    x: Array, out: Array, out_grad: Array, grad_x_grad: Array, p: Any, axis: Any, keepdim: bool
) -> tuple[Cotangent, None, Cotangent]:
    x, v, p, axes = summable(x), summable(grad_x_grad), exponent(p), _axes(axis, x.shape)
    if p == 0 or x.size == 0:
        return None, None, None
    slope, g = _slope(x, out, p, axes, keepdim), _kept(out_grad, axes, keepdim)
    if p == 1 or math.isinf(p):
        # Only the phase of a complex entry moves.
        weight = g if p == 1 else g * jnp.abs(slope)
        x_grad = _phased_power_grad(x, weight * v, 0.0, -1)
    else:
        length = out if out.dtype == x.real.dtype else norm(x, p, axes, keepdim)
        x_grad = g * _norm_slope_grad(x, _kept(length, axes, keepdim), slope, v, p, axes)[0]
    return x_grad, None, _inner(slope, v, axes).reshape(out.shape)


@trace.grad
def trace_grad(x_shape: Shape, out_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    spread = jnp.expand_dims(out_grad, (axis1, axis2))
    return jnp.where(diagonal_mask(x_shape, offset, axis1, axis2), spread, 0)


@trace.double_grad
def trace_double_grad(grad_x_grad: Array, offset: int, axis1: int, axis2: int) -> Array:
    return trace(grad_x_grad, offset, axis1, axis2)
