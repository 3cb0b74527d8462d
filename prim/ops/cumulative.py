"""Running reductions along one axis. With no axis, each runs over the flattened array."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import one_axis
from prim.ops._precision import inexact, require_order, summable

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"]

Pair = tuple[Array, Array]


def along(name: str, x: Array, axis: Any, label: str = "axis") -> tuple[Array, int]:
    """x and the axis to run along. None flattens x, and a scalar counts as one entry."""
    if axis is None:
        return x.ravel(), 0
    x = jnp.atleast_1d(x)
    return x, one_axis(name, axis, x.ndim, label)


def _shaped(result: Array, x: Array, axis: Any) -> Array:
    return result if axis is None else result.reshape(x.shape)


def shifted(x: Array, axis: int, by: int, fill: float) -> Array:
    """x moved one place later (`by=1`) or earlier (`by=-1`), with `fill` in the free place."""
    return x if x.shape[axis] == 0 else padded(x, axis, by, -by, fill)


def padded(x: Array, axis: int, before: int, after: int, fill: float = 0) -> Array:
    """x with more places at its ends, or with fewer where a count is negative."""
    if before == after == 0:
        return x
    widths = [(before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths)


def alternate(x: Array, axis: int, start: int, stop: int | None = None) -> Array:
    """`x[start:stop:2]` along the axis."""
    return lax.slice_in_dim(x, start, stop, 2, axis)


def woven(even: Array, odd: Array, axis: int) -> Array:
    """The array with these even and odd places. A stack is one pass; adding two pads is three."""
    spare = even.shape[axis] - odd.shape[axis]
    both = jnp.stack([even, padded(odd, axis, 0, spare)], axis + 1)
    return padded(lax.collapse(both, axis, axis + 2), axis, 0, -spare)


def _running(name: str, accumulate: Any, x: Array, axis: Any, dtype: Any, label: str) -> Array:
    rows, at = along(name, x if dtype is None else x.astype(dtype), axis, label)
    if jnp.issubdtype(rows.dtype, jnp.inexact):
        return _shaped(accumulate(summable(rows), at).astype(rows.dtype), x, axis)
    return _shaped(accumulate(rows, at, dtype), x, axis)


@builtin(wrt="x", attrs=("axis", "dtype"), kind="linear")
def cumsum(x: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """`out[i] = x[0] + ... + x[i]` along `axis`, or along the flattened x if that is None.

    >>> import prim
    >>> print(prim.cumsum([1.0, 2.0, 3.0]))
    [1. 3. 6.]
    """
    return _running("cumsum", jnp.cumsum, x, axis, dtype, "axis")


@builtin(wrt="x", attrs=("dim", "dtype"))
def cumprod(x: Array, dim: int | None = None, *, dtype: Any = None) -> Array:
    """`out[i] = x[0] * ... * x[i]` along `dim`, or along the flattened x if that is None.

    Its rules never divide, so zeros are right at every order.

    >>> import prim
    >>> print(prim.cumprod([1.0, 2.0, 3.0]))
    [1. 2. 6.]
    """
    return _running("cumprod", jnp.cumprod, x, dim, dtype, "dim")


@builtin(wrt=("decay", "x"), attrs=("axis", "transposed"))
def _recurrence(decay: Array, x: Array, axis: int, transposed: bool = False) -> Array:
    """`h[i] = decay[i] * h[i - 1] + x[i]`, or its transpose in x, which runs from the end."""
    return (_from_end if transposed else _from_start)(decay, x, axis)


def _from_start(decay: Array, x: Array, axis: int) -> Array:
    """The odd places obey a recurrence of half the length, and each even one is a step further."""
    if x.shape[axis] < 2:
        return x
    at = lambda y, *ends: alternate(y, axis, *ends)
    pairs = at(decay, 1) * at(x, 0, -1) + at(x, 1)
    odd = _from_start(at(decay, 0, -1) * at(decay, 1), pairs, axis)
    carried = at(decay, 2) * padded(odd, axis, 0, x.shape[axis] % 2 - 1)
    return woven(at(x, 0) + padded(carried, axis, 1, 0), odd, axis)


def _from_end(decay: Array, x: Array, axis: int) -> Array:
    """`h[i] = decay[i + 1] * h[i + 1] + x[i]`, likewise from its even places."""
    if x.shape[axis] < 2:
        return x
    at, spare = lambda y, *ends: alternate(y, axis, *ends), x.shape[axis] % 2
    pairs = at(x, 0) + padded(at(decay, 1) * at(x, 1), axis, 0, spare)
    even = _from_end(padded(at(decay, 1, -1) * at(decay, 2), axis, 1, 0), pairs, axis)
    carried = at(decay, 2) * padded(even, axis, -1, 0)
    return woven(even, at(x, 1) + padded(carried, axis, 0, 1 - spare), axis)


def _running_extreme(name: str, accumulate: Any, x: Array, axis: Any, dtype: Any) -> Pair:
    require_order(name, x)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"{name}: dtype is {dtype!r}, but is for indices. Use int32 or int64.")
    rows, at = along(name, x, axis)
    values = accumulate(rows, at)
    places = lax.broadcasted_iota(jax.dtypes.canonicalize_dtype(dtype), rows.shape, at)
    indices = lax.cummax(jnp.where((rows == values) | jnp.isnan(rows), places, 0), at)
    return _shaped(values, x, axis), _shaped(indices, x, axis)


@builtin(wrt="x", attrs=("axis", "dtype"))
def cummax(x: Array, axis: int | None = None, dtype: Any = "int64") -> Pair:
    """The largest of `x[0], ..., x[i]` along `axis`, and its index, of type `dtype`.

    Of tied entries the index is the last's. They share the derivative as in `jax.lax.cummax`.

    >>> import prim
    >>> print(*prim.cummax([1.0, 3.0, 2.0]))
    [1. 3. 3.] [0 1 1]
    """
    return _running_extreme("cummax", lax.cummax, x, axis, dtype)


@builtin(wrt="x", attrs=("axis", "dtype"))
def cummin(x: Array, axis: int | None = None, dtype: Any = "int64") -> Pair:
    """The smallest of `x[0], ..., x[i]` along `axis`, and its index, of type `dtype`.

    Of tied entries the index is the last's. They share the derivative as in `jax.lax.cummin`.

    >>> import prim
    >>> print(*prim.cummin([2.0, 3.0, 1.0]))
    [2. 2. 1.] [0 0 2]
    """
    return _running_extreme("cummin", lax.cummin, x, axis, dtype)


def _log_ratio(a: Array, b: Array, nothing: Array) -> Array:
    """`a - b`, and `-inf` where `nothing`, without ever forming `inf - inf`."""
    return jnp.where(nothing, -jnp.inf, a - jnp.where(nothing, 0, b))


def _running_sums(x: Array, axis: int) -> Pair:
    """Each running sum of `exp(x)` as `exp(top) * (1 + excess)`. The excess keeps its digits."""

    def combine(a: Pair, b: Pair) -> Pair:
        first = (a[0] >= b[0]) | jnp.isnan(a[0])
        top, excess = (jnp.where(first, *pair) for pair in zip(a, b))
        low, low_excess = (jnp.where(first, *pair) for pair in zip(b, a))
        return top, excess + jnp.exp(_log_ratio(low, top, jnp.isinf(top))) * (1 + low_excess)

    if jax.export.is_symbolic_dim(x.shape[axis]):  # the scan's tree needs a known length
        return lax.cumlogsumexp(x, axis), jnp.zeros_like(x)
    return lax.associative_scan(combine, (x, jnp.zeros_like(x)), axis=axis)


@builtin(wrt="x", attrs=("axis", "dtype"))
def logcumsumexp(x: Array, axis: int | None = None, dtype: Any = None) -> Array:
    """`log(cumsum(exp(x)))` along `axis`, without overflow.

    An entry of `-inf` is left out: every derivative in it is 0.

    >>> import prim
    >>> print(prim.logcumsumexp([-float("inf"), 0.0, 1000.0]))
    [ -inf    0. 1000.]
    """
    x = inexact(x if dtype is None else x.astype(dtype))
    require_order("logcumsumexp", x)
    rows, at = along("logcumsumexp", x, axis)
    top, excess = _running_sums(summable(rows), at)
    return _shaped(top + jnp.log1p(excess), x, axis).astype(x.dtype)


@builtin(wrt="x", attrs="axis")
def _log_odds(x: Array, axis: int) -> Array:
    """`x[i] - logsumexp(x[:i])`, as accurate for large entries as for small ones."""
    top, excess = _running_sums(x, axis)
    gap = _log_ratio(x, shifted(top, axis, 1, -jnp.inf), x == -jnp.inf)
    return gap - shifted(jnp.log1p(excess), axis, 1, 0)
