"""Reductions over axes. In each, `axis` is one axis, several, or None for all."""

import math
import numbers
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import op
from prim.ops._arguments import Shape, integer, one_axis, some_axes
from prim.ops._precision import summable

__all__ = [
    "amax",
    "amin",
    "any",
    "logsumexp",
    "max",
    "mean",
    "min",
    "norm",
    "prod",
    "std",
    "sum",
    "trace",
    "var",
]


def inexact(x: Array) -> Array:
    """x, as floats if it holds integers or booleans."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return x.astype(float if x.dtype.itemsize == 8 else jnp.float32)


def count(shape: Shape, axes: Shape, dtype: Any) -> Array:
    """How many entries each result is made from. The sizes may be symbolic."""
    return jnp.asarray(math.prod(shape[a] for a in axes)).astype(dtype)


def require_order(name: str, x: Array) -> None:
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"{name}: x is {describe(x)}, and complex numbers have no order. "
            "Use its real part or its absolute value."
        )


def _like(x: Array, result: Array, axes: Shape, keepdim: bool) -> Array:
    """A `keepdims` result from `summable(x)`, in the shape and precision asked for."""
    dtype = x.dtype if jnp.iscomplexobj(result) else jnp.finfo(x.dtype).dtype
    return (result if keepdim else result.squeeze(axes)).astype(dtype)


@op(wrt="x", attrs=("axis", "dtype", "keepdim"), kind="linear")
def sum(x: Array, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Array:
    """The sum over `axis`, which is one axis, several, or None for all.

    >>> import prim
    >>> print(prim.sum([[1.0, 2.0], [3.0, 4.0]], axis=1))
    [3. 7.]
    """
    axes = some_axes("sum", axis, x.ndim)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return jnp.sum(x.astype(dtype), axes, keepdims=keepdim)  # halves accumulate in float32
    return jnp.sum(x, axes, dtype, keepdims=keepdim)


@op(wrt="x", attrs=("axis", "keepdim", "dtype"), kind="linear")
def mean(x: Array, axis: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    """The mean over `axis`, after a cast to `dtype` if one is given. Integers give floats.

    >>> import prim
    >>> print(prim.mean([[1.0, 2.0], [3.0, 4.0]], axis=1))
    [1.5 3.5]
    """
    x = x if dtype is None else x.astype(dtype)
    return jnp.mean(x, some_axes("mean", axis, x.ndim), keepdims=keepdim)


@op(wrt="x", attrs=("axis", "keepdim", "dtype"))
def prod(x: Array, axis: Any = None, keepdim: bool = False, dtype: Any = None) -> Array:
    """The product over `axis`. Its rules never divide, so zeros are right at every order.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.prod)(jnp.array([2.0, 0.0, 3.0])))
    [0. 6. 0.]
    """
    return jnp.prod(x, some_axes("prod", axis, x.ndim), dtype, keepdims=keepdim)


def _extreme(name: str, reduce: Any, x: Array, axis: Any, keepdim: bool) -> Array:
    require_order(name, x)
    axes = some_axes(name, axis, x.ndim)
    if 0 in (x.shape[a] for a in axes):
        raise ValueError(
            f"{name}: x has shape {x.shape}, so it has no entry to choose along axes {axes}. "
            "Reduce only axes that are not empty."
        )
    return reduce(x, axes, keepdims=keepdim)


@op(wrt="x", attrs=("axis", "keepdim"))
def max(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The largest entry over `axis`. Tied entries share the derivative equally.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.max)(jnp.array([3.0, 1.0, 3.0])))
    [0.5 0.  0.5]
    """
    return _extreme("max", jnp.max, x, axis, keepdim)


@op(wrt="x", attrs=("axis", "keepdim"))
def min(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The smallest entry over `axis`. Tied entries share the derivative equally.

    >>> import prim
    >>> print(prim.min([[1.0, 2.0], [4.0, 3.0]], axis=1))
    [1. 3.]
    """
    return _extreme("min", jnp.min, x, axis, keepdim)


@op(wrt="x", attrs=("axis", "keepdim"))
def amax(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The largest entry over `axis`: the same as `max`, in its derivatives too.

    >>> import prim
    >>> print(prim.amax([3.0, 1.0, 3.0]))
    3.0
    """
    return _extreme("amax", jnp.max, x, axis, keepdim)


@op(wrt="x", attrs=("axis", "keepdim"))
def amin(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """The smallest entry over `axis`: the same as `min`, in its derivatives too.

    >>> import prim
    >>> print(prim.amin([3.0, 1.0, 3.0]))
    1.0
    """
    return _extreme("amin", jnp.min, x, axis, keepdim)


@op(wrt=(), attrs=("axis", "keepdim"))
def any(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """Whether any entry over `axis` is not zero. It has no derivative.

    >>> import prim
    >>> print(prim.any([[True, False], [False, False]], axis=1))
    [ True False]
    """
    return jnp.any(x.astype(bool), some_axes("any", axis, x.ndim), keepdims=keepdim)


@op(wrt="x", attrs="axes", kind="linear")
def _centered(x: Array, axes: Shape) -> Array:
    """x less its mean. A mean is rounded, so one entry comes off first: constant data gives 0."""
    shifted = x - x[tuple(slice(1 if a in axes else None) for a in range(x.ndim))]
    return shifted - jnp.mean(shifted, axes, keepdims=True)


def freedom(x: Array, axes: Shape, unbiased: bool | None, correction: float = 1) -> Array:
    """The degrees of freedom, which divide the sum of squares in a variance."""
    lost = correction if unbiased is None else bool(unbiased)
    return jnp.maximum(count(x.shape, axes, jnp.finfo(x.dtype).dtype) - float(lost), 0)


def _squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@op(wrt="x", attrs=("axis", "unbiased", "keepdim", "correction"))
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
    return _like(x, squares / freedom(summable(x), axes, unbiased, correction), axes, keepdim)


@op(wrt="x", attrs=("axis", "unbiased", "keepdim"))
def std(x: Array, axis: Any = None, unbiased: bool = True, keepdim: bool = False) -> Array:
    """`sqrt(var(x))`, without overflow or underflow in the squares.

    At constant data its derivative is 0, and higher ones, which do not exist, are not finite.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.std)(jnp.full(3, 0.1)))
    [0. 0. 0.]
    """
    x, axes = inexact(x), some_axes("std", axis, x.ndim)
    length = _euclidean_norm(_centered(summable(x), axes), axes)
    return _like(x, length / jnp.sqrt(freedom(summable(x), axes, unbiased)), axes, keepdim)


@op(wrt=("x", "length"), attrs="axes")
def _direction(x: Array, length: Array, axes: Shape) -> Array:
    """The gradient of `length`, which is the norm of x's deviations from their mean."""
    return ratio(_centered(x, axes), jnp.where(length == 0, 1, length)).conj()


def _exponentials(x: Array, axes: Shape) -> tuple[Array, Array]:
    """`exp(x - shift)` and the shift, which is the largest entry if that is finite."""
    top = lax.stop_gradient(jnp.max(x.real, axes, keepdims=True, initial=-jnp.inf))
    shift = jnp.where(jnp.isfinite(top), top, 0).astype(x.dtype)
    return jnp.exp(x - shift), shift


@op(wrt="x", attrs=("axis", "keepdim"))
def logsumexp(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """`log(sum(exp(x)))` over `axis`, without overflow.

    An entry of `-inf` is left out: every derivative in it is 0, even if all entries are `-inf`.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.logsumexp)(jnp.array([1000.0, -jnp.inf, 1000.0])))
    [0.5 0.  0.5]
    """
    x, axes = inexact(x), some_axes("logsumexp", axis, x.ndim)
    terms, shift = _exponentials(summable(x), axes)
    return _like(x, jnp.log(jnp.sum(terms, axes, keepdims=True)) + shift, axes, keepdim)


@op(wrt="x", attrs="axes")
def _shares(x: Array, axes: Shape) -> Array:
    """The gradient of `logsumexp`: a softmax over several axes, and 0 where all are `-inf`."""
    terms, _ = _exponentials(x, axes)
    total = jnp.sum(terms, axes, keepdims=True)
    return terms * (1 / jnp.where(total == 0, 1, total))


def exponent(p: Any) -> float:
    """The number that `norm`'s p stands for."""
    if p is None or p == "fro":
        return 2.0
    if not isinstance(p, numbers.Real) or math.isnan(p):
        raise ValueError(f"norm: p is {p!r}. Give a number, which may be inf or -inf, or 'fro'.")
    return float(p)


def ratio(x: Array, size: Array) -> Array:
    """`x / size`. Compilers multiply by the reciprocal, which would flush to 0 for a huge size."""
    factor = jnp.where(size > 1, 0.25, 1).astype(size.dtype)
    return x * factor.astype(x.dtype) * (1 / (size * factor)).astype(x.dtype)


def _scaled_norm(x: Array, p: float, axes: Shape) -> Array:
    """The norm in units of the entry with the largest term, so that no power overflows."""
    size = jnp.abs(x)
    unit = lax.stop_gradient(_limit_norm(size, p, axes))
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    terms = _squared(ratio(x, unit)) if p == 2 else power(ratio(size, unit), p)
    total = jnp.sum(terms, axes, keepdims=True)
    return unit * (jnp.sqrt(total) if p == 2 else total ** (1 / p))


def _limit_norm(size: Array, p: float, axes: Shape) -> Array:
    if p > 0:
        return jnp.max(size, axes, keepdims=True, initial=0)
    return jnp.min(size, axes, keepdims=True, initial=jnp.inf)


def power(x: Array, p: float) -> Array:
    """`x ** p`, by products if p is whole."""
    return x ** (int(p) if float(p).is_integer() and abs(p) <= 64 else p)


def _euclidean_norm(x: Array, axes: Shape) -> Array:
    """Scaling takes a second pass over x, so it waits until a sum of squares is out of range."""
    squares, info = jnp.sum(_squared(x), axes, keepdims=True), jnp.finfo(x.dtype)
    in_range = jnp.all((squares > info.tiny / info.eps**2) & (squares < jnp.inf))
    return lax.cond(in_range, lambda: jnp.sqrt(squares), lambda: _scaled_norm(x, 2, axes))


@op(wrt="x", attrs=("p", "axis", "keepdim", "dtype"))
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
    return _like(x, result, axes, keepdim)


@op(wrt=("x", "length"), attrs=("p", "axes"))
def _norm_slope(x: Array, length: Array, p: float, axes: Shape) -> Array:
    """The gradient of a p-norm. `length` is that norm of x, with its axes kept."""
    unit = ratio(x, jnp.where(length == 0, 1, length))
    if p == 2:
        return unit.conj()
    return jnp.where(length == 0, 0, _phased_power(unit, p - 1, -1))


@op(wrt="x", attrs=("degree", "spin"), kind="elementwise")
def _phased_power(x: Array, degree: float, spin: int) -> Array:
    """`|x| ** degree * (x / |x|) ** spin`, as one op so that its derivatives are right at 0."""
    size = jnp.abs(x)
    scaled = power(size, degree).astype(x.dtype)
    if not jnp.iscomplexobj(x):
        return jnp.where(x < 0, -scaled, scaled) if spin % 2 else scaled
    phase = x / jnp.where(size == 0, 1, size).astype(x.dtype)
    return scaled * (phase.conj() if spin < 0 else phase) ** abs(spin)


@op(wrt="x", attrs=("offset", "axis1", "axis2"), kind="linear")
def trace(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The sum of `x[i, i + offset]`, with i along `axis1` and `i + offset` along `axis2`.

    >>> import prim
    >>> print(prim.trace([[1.0, 2.0], [3.0, 4.0]]))
    5.0
    """
    first, second = (
        one_axis("trace", axis1, x.ndim, "axis1"),
        one_axis("trace", axis2, x.ndim, "axis2"),
    )
    if first == second:
        raise ValueError(
            f"trace: axis1 and axis2 are both axis {first} of x, whose shape is {x.shape}. "
            "Name two different axes."
        )
    on_diagonal = diagonal_mask(x.shape, integer("trace", "offset", offset), first, second)
    return jnp.sum(jnp.where(on_diagonal, x, jnp.zeros_like(x)), (first, second))


def diagonal_mask(shape: Shape, offset: int, axis1: int, axis2: int) -> Array:
    rows, columns = (lax.broadcasted_iota(jnp.int32, shape, a % len(shape)) for a in (axis1, axis2))
    return columns - rows == int(offset)
