"""From logits to probabilities, without overflow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, one_axis, some_axes
from prim.ops._precision import as_dtype, inexact, rounded, summable, wide
from prim.ops._reducing import finished

__all__ = ["log_softmax", "logsumexp", "softmax"]


def _class_axes(op: str, axis: int, ndim: int) -> Shape:
    """The axis to normalise over. A 0-d array is a single class, and has none."""
    return () if ndim == 0 and axis in (0, -1) else (one_axis(op, axis, ndim),)


def _logits(op: str, x: Array, dtype: Any) -> Array:
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"{op}: dtype is {dtype!r}, which cannot hold the result. Use a float.")
    return x if dtype is None else as_dtype(x, jax.dtypes.canonicalize_dtype(dtype))


def _below_peak(x: Array, axes: Shape) -> Array:
    peak = jnp.max(lax.stop_gradient(x.real), axes, keepdims=True, initial=-math.inf)
    return x - as_dtype(peak, x.dtype)


def _sum_of_others(z: Array, axes: Shape) -> Array:
    """`sum(exp(z)) - 1`, where z's peak is 0."""
    e = jnp.exp(z)
    total = jnp.sum(e, axes, keepdims=True)
    # A lone peak's own 1 would round the other terms away, so they are summed without it.
    others = jnp.sum(e - jnp.floor(e), axes, keepdims=True)
    return jnp.where(jnp.round(total - others) == 1, others, total - 1)


@builtin(wrt="x", attrs=("axis", "dtype"))
def softmax(x: Array, axis: int = -1, dtype: Any = None) -> Array:
    """`exp(x) / sum(exp(x))` along `axis`, after x is cast to `dtype`.

    An entry of -inf has probability 0 and derivatives 0. If all are -inf, the result is NaN.

    >>> import prim
    >>> print(prim.softmax([1.0, 1.0, float("-inf")]))
    [0.5 0.5 0. ]
    """
    x, axes = _logits("softmax", x, dtype), _class_axes("softmax", axis, x.ndim)
    e = jnp.exp(_below_peak(wide(x), axes))
    return rounded(e / jnp.sum(e, axes, keepdims=True), x)


@builtin(wrt="x", attrs=("axis", "dtype"))
def log_softmax(x: Array, axis: int = -1, dtype: Any = None) -> Array:
    """`x - log(sum(exp(x)))` along `axis`, after x is cast to `dtype`.

    >>> import prim
    >>> print(f"{prim.log_softmax([0.0, -30.0])[0]:.3e}")
    -9.358e-14
    """
    x, axes = _logits("log_softmax", x, dtype), _class_axes("log_softmax", axis, x.ndim)
    if jnp.iscomplexobj(x):
        z = _below_peak(x, axes)
        return z - jnp.log(jnp.sum(jnp.exp(z), axes, keepdims=True))
    z = _below_peak(wide(x), axes)
    return rounded(z - jnp.log1p(_sum_of_others(z, axes)), x)


def _exponentials(x: Array, axes: Shape) -> tuple[Array, Array]:
    """`exp(x - shift)` and the shift, which is the largest entry if that is finite."""
    top = lax.stop_gradient(jnp.max(x.real, axes, keepdims=True, initial=-jnp.inf))
    shift = jnp.where(jnp.isfinite(top), top, 0).astype(x.dtype)
    return jnp.exp(x - shift), shift


@builtin(wrt="x", attrs=("axis", "keepdim"))
def logsumexp(x: Array, axis: Any = None, keepdim: bool = False) -> Array:
    """`log(sum(exp(x)))` over `axis`, without overflow.

    An entry of `-inf` is left out: every derivative in it is 0, even if all entries are `-inf`.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.logsumexp)(jnp.array([1000.0, -jnp.inf, 1000.0])))
    [0.5 0.  0.5]
    """
    x, axes = inexact(x), some_axes("logsumexp", axis, x.ndim)
    terms, shift = _exponentials(summable(x), axes)
    return finished(x, jnp.log(jnp.sum(terms, axes, keepdims=True)) + shift, axes, keepdim)


@builtin(wrt="x", attrs="axes")
def _shares(x: Array, axes: Shape) -> Array:
    """The gradient of `logsumexp`: a softmax over several axes, and 0 where all are `-inf`."""
    terms, _ = _exponentials(x, axes)
    total = jnp.sum(terms, axes, keepdims=True)
    return terms * (1 / jnp.where(total == 0, 1, total))
