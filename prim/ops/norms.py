"""Norms and spreads, without overflow. `axis` is one axis, several, or None for all."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, some_axes
from prim.ops._precision import inexact, summable
from prim.ops._reducing import count, finished

__all__ = ["norm", "std", "var"]


def _squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def ratio(x: Array, size: Array) -> Array:
    """`x / size`. Compilers multiply by the reciprocal, which would flush to 0 for a huge size."""
    factor = jnp.where(size > 1, 0.25, 1).astype(size.dtype)
    return x * factor.astype(x.dtype) * (1 / (size * factor)).astype(x.dtype)


def power(x: Array, p: float) -> Array:
    """`x ** p`, by products if p is whole."""
    return x ** (int(p) if float(p).is_integer() and abs(p) <= 64 else p)


def exponent(p: Any) -> float:
    """The number that `norm`'s p stands for."""
    if p is None or p == "fro":
        return 2.0
    if not isinstance(p, numbers.Real) or math.isnan(p):
        raise ValueError(f"norm: p is {p!r}. Give a number, which may be inf or -inf, or 'fro'.")
    return float(p)


def _limit_norm(size: Array, p: float, axes: Shape) -> Array:
    if p > 0:
        return jnp.max(size, axes, keepdims=True, initial=0)
    return jnp.min(size, axes, keepdims=True, initial=jnp.inf)


def _scaled_norm(x: Array, p: float, axes: Shape) -> Array:
    """The norm in units of the entry with the largest term, so that no power overflows."""
    size = jnp.abs(x)
    unit = lax.stop_gradient(_limit_norm(size, p, axes))
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    terms = _squared(ratio(x, unit)) if p == 2 else power(ratio(size, unit), p)
    total = jnp.sum(terms, axes, keepdims=True)
    return unit * (jnp.sqrt(total) if p == 2 else total ** (1 / p))


def _euclidean_norm(x: Array, axes: Shape) -> Array:
    """Scaling takes a second pass over x, so it waits until a sum of squares is out of range."""
    squares, info = jnp.sum(_squared(x), axes, keepdims=True), jnp.finfo(x.dtype)
    in_range = jnp.all((squares > info.tiny / info.eps**2) & (squares < jnp.inf))
    return lax.cond(in_range, lambda: jnp.sqrt(squares), lambda: _scaled_norm(x, 2, axes))


@builtin(wrt="x", attrs=("p", "axis", "keepdim", "dtype"))
def norm(
    x: Array, p: Any = None, axis: Any = None, keepdim: bool = False, dtype: Any = None
) -> Array:
    """The vector norm `sum(|x| ** p) ** (1 / p)` over `axis`, without overflow or underflow.

    p is 2 by default. `inf` and `-inf` give the largest and the smallest `|x|`, and 0 counts the
    entries that are not 0. Several axes are taken as one vector, never as a matrix.

    Where the norm is 0 its derivative is 0, and higher ones, which do not exist, are not finite.
    For p of 1, `inf` and `-inf` the derivatives are those of `jax.numpy` everywhere.

    >>> import prim
    >>> print(f"{prim.norm([3e30, 4e30]):.1e}")
    5.0e+30
    """
    x = inexact(x if dtype is None else x.astype(dtype))
    p, axes, values = exponent(p), some_axes("norm", axis, x.ndim), summable(x)
    if p == 0:
        result = jnp.sum(values != 0, axes, keepdims=True)
    elif p == 1:
        result = jnp.sum(jnp.abs(values), axes, keepdims=True)
    elif math.isinf(p):
        result = _limit_norm(jnp.abs(values), p, axes)
    else:
        result = _euclidean_norm(values, axes) if p == 2 else _scaled_norm(values, p, axes)
    return finished(x, result, axes, keepdim)


@builtin(wrt=("x", "length"), attrs=("p", "axes"))
def _norm_slope(x: Array, length: Array, p: float, axes: Shape) -> Array:
    """The gradient of a p-norm. `length` is that norm of x, with its axes kept."""
    unit = ratio(x, jnp.where(length == 0, 1, length))
    if p == 2:
        return unit.conj()
    return jnp.where(length == 0, 0, _phased_power(unit, p - 1, -1))


@builtin(wrt="x", attrs=("degree", "spin"), kind="elementwise")
def _phased_power(x: Array, degree: float, spin: int) -> Array:
    """`|x| ** degree * (x / |x|) ** spin`, as one op so that its derivatives are right at 0."""
    size = jnp.abs(x)
    scaled = power(size, degree).astype(x.dtype)
    if not jnp.iscomplexobj(x):
        return jnp.where(x < 0, -scaled, scaled) if spin % 2 else scaled
    phase = x / jnp.where(size == 0, 1, size).astype(x.dtype)
    return scaled * (phase.conj() if spin < 0 else phase) ** abs(spin)


@builtin(wrt="x", attrs="axes", kind="linear")
def _centered(x: Array, axes: Shape) -> Array:
    """x less its mean. A mean is rounded, so one entry comes off first: constant data gives 0."""
    shifted = x - x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]
    return shifted - jnp.mean(shifted, axes, keepdims=True)


def freedom(x: Array, axes: Shape, unbiased: bool | None, correction: float = 1) -> Array:
    """The degrees of freedom, which divide the sum of squares in a variance."""
    lost = correction if unbiased is None else bool(unbiased)
    return jnp.maximum(count(x.shape, axes, jnp.finfo(x.dtype).dtype) - float(lost), 0)


@builtin(wrt="x", attrs=("axis", "unbiased", "keepdim", "correction"))
def var(
    x: Array,
    axis: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float = 1,
) -> Array:
    """`sum(|x - mean(x)| ** 2) / (n - correction)` over the n entries of `axis`.

    `unbiased=False` means `correction=0`, and `unbiased=True` means `correction=1`.

    >>> import prim
    >>> print(prim.var([1.0, 2.0, 3.0]))
    1.0
    """
    if unbiased is not None and correction != 1:
        raise ValueError(
            f"var: unbiased is {unbiased} and correction is {correction}. Give only one of them."
        )
    x, axes = inexact(x), some_axes("var", axis, x.ndim)
    squares = jnp.sum(_squared(_centered(summable(x), axes)), axes, keepdims=True)
    return finished(x, squares / freedom(summable(x), axes, unbiased, correction), axes, keepdim)


@builtin(wrt="x", attrs=("axis", "unbiased", "keepdim"))
def std(x: Array, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Array:
    """`sqrt(var(x))`, without overflow or underflow in the squares.

    At constant data its derivative is 0, and higher ones, which do not exist, are not finite.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.std)(jnp.full(3, 0.1)))
    [0. 0. 0.]
    """
    x, axes = inexact(x), some_axes("std", axis, x.ndim)
    length = _euclidean_norm(_centered(summable(x), axes), axes)
    return finished(x, length / jnp.sqrt(freedom(summable(x), axes, unbiased)), axes, keepdim)


@builtin(wrt=("x", "length"), attrs="axes")
def _direction(x: Array, length: Array, axes: Shape) -> Array:
    """The gradient of `length`, which is the norm of x's deviations from their mean."""
    return ratio(_centered(x, axes), jnp.where(length == 0, 1, length)).conj()
