"""Rules for running reductions. None needs more than a few arrays of x's size."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules.activations import sigmoid_grad
from prim.ops._arguments import Shape
from prim.ops.activations import sigmoid
from prim.ops.cumulative import (
    _log_odds,
    _recurrence,
    along,
    cummax,
    cummin,
    cumprod,
    cumsum,
    logcumsumexp,
    shifted,
)
from prim.ops.reductions import wide

Pair = tuple[Array, Array]
Choose = Callable[[Array, Array], Array]


def _rows(axis: Any, first: Array, *others: Array) -> tuple[Any, ...]:
    """The axis to run along, then the arrays as the op saw them, in the first one's precision."""
    rows, at = along("running reduction", wide(first), axis)
    return at, rows, *(x.reshape(rows.shape).astype(rows.dtype) for x in others)


@cumsum.grad
def cumsum_grad(x_shape: Shape, out_grad: Array, axis: Any) -> Array:
    at, g = _rows(axis, out_grad)
    return lax.cumsum(g, at, reverse=True).reshape(x_shape)


@cumsum.double_grad
def cumsum_double_grad(grad_x_grad: Array, axis: Any, dtype: Any) -> Array:
    return cumsum(grad_x_grad, axis, dtype)


@_recurrence.grad
def _recurrence_grad(
    decay: Array, out: Array, out_grad: Array, axis: int, transposed: bool
) -> Pair:
    x_grad = _recurrence(decay, out_grad, axis, not transposed)
    from_start, from_end = (x_grad, out) if transposed else (out, x_grad)
    return shifted(from_start, axis, 1, 0) * from_end, x_grad


@cumprod.grad
def cumprod_grad(x: Array, out: Array, out_grad: Array, dim: Any) -> Array:
    """The product before each entry, times the weighted sum of the products after it."""
    at, g, rows, products = _rows(dim, out_grad, x, out)
    return (shifted(products, at, 1, 1) * _recurrence(rows, g, at, True)).reshape(x.shape)


@cumprod.double_grad
def cumprod_double_grad(
    x: Array, out: Array, out_grad: Array, grad_x_grad: Array, dim: Any
) -> tuple[Array, Array, Array]:
    at, g, rows, products, v = _rows(dim, out_grad, x, out, grad_x_grad)
    after = _recurrence(rows, g, at, True)
    moved = _recurrence(rows, shifted(products, at, 1, 1) * v, at)
    return (
        (shifted(moved, at, 1, 0) * after).reshape(x.shape),
        shifted(v * after, at, -1, 0).reshape(out.shape),
        moved.reshape(out.shape),
    )


def _share(choose: Choose, a: Array, b: Array) -> Pair:
    """The derivatives of `choose(a, b)` in a and in b. A tie gives half to each."""
    best = choose(a, b)
    part = lambda own, other: (own == best) * jnp.where(other == best, 0.5, 1).astype(a.dtype)
    return part(a, b), part(b, a)


def _tree_grad(choose: Choose, x: Array, out: Array, g: Array) -> Array:
    """Pull g back through a running extreme over axis 0, along `lax.associative_scan`'s tree.

    The tree decides how tied entries share. It scans the pairs for the odd places, and each even
    place then combines its own entry with the place before.
    """
    n = len(x)
    if n < 2:
        return g
    pad = lambda y, *widths: lax.pad(y, y.dtype.type(0), [widths, *[(0, 0, 0)] * (x.ndim - 1)])
    before, own = _share(choose, out[1:-1:2], x[2::2])
    odd = g[1::2] + pad(before * g[2::2], 0, 1 - n % 2, 0)
    pairs = _tree_grad(choose, choose(x[:-1:2], x[1::2]), out[1::2], odd)
    left, right = _share(choose, x[:-1:2], x[1::2])
    even = jnp.concatenate([g[:1], own * g[2::2]]) + pad(left * pairs, 0, n % 2, 0)
    return pad(even, 0, 1 - n % 2, 1) + pad(right * pairs, 1, n % 2, 1)


def _running_extreme_rules(of: Any, choose: Choose) -> tuple[Any, Any]:
    def grad(x: Array, out: Pair, out_grad: Pair, axis: Any) -> Array:
        at, *arrays = _rows(axis, x, out[0], out_grad[0])
        x_grad = _tree_grad(choose, *(jnp.moveaxis(array, at, 0) for array in arrays))
        return jnp.moveaxis(x_grad, 0, at).reshape(x.shape)

    def double_grad(x: Array, out: Pair, grad_x_grad: Array, axis: Any) -> Any:
        def combine(a: Pair, b: Pair) -> Pair:
            left, right = _share(choose, a[0], b[0])
            return choose(a[0], b[0]), left * a[1] + right * b[1]

        at, rows, v = _rows(axis, x, grad_x_grad)
        _, moved = lax.associative_scan(combine, (rows, v), axis=at)
        return None, None, (moved.reshape(out[0].shape), None)

    for rule in (grad, double_grad):
        rule.__name__ = rule.__qualname__ = f"{of.name}_{rule.__name__}"
    return of.grad(grad), of.double_grad(double_grad)


cummax_grad, cummax_double_grad = _running_extreme_rules(cummax, jnp.maximum)
cummin_grad, cummin_double_grad = _running_extreme_rules(cummin, jnp.minimum)


def _pulled(odds: Array, g: Array, axis: int) -> Array:
    """`out[i] = logaddexp(out[i - 1], x[i])`, whose two slopes are sigmoids of the log odds."""
    return sigmoid(odds) * _recurrence(sigmoid(-odds), g, axis, True)


@_log_odds.grad
def _log_odds_grad(out: Array, out_grad: Array, axis: int) -> Array:
    return out_grad - _pulled(out, shifted(out_grad, axis, -1, 0), axis)


@logcumsumexp.grad
def logcumsumexp_grad(x: Array, out_grad: Array, axis: Any) -> Array:
    at, g, rows = _rows(axis, out_grad, x)
    return _pulled(_log_odds(rows, at), g, at).reshape(x.shape)


@logcumsumexp.double_grad
def logcumsumexp_double_grad(x: Array, out_grad: Array, grad_x_grad: Array, axis: Any) -> Pair:
    at, g, rows, v = _rows(axis, out_grad, x, grad_x_grad)
    odds = _log_odds(rows, at)
    moved = _recurrence(sigmoid(-odds), sigmoid(odds) * v, at)
    weight = _recurrence(sigmoid(-odds), g, at, True) * (v - shifted(moved, at, 1, 0))
    x_grad = _log_odds_grad(odds, sigmoid_grad(x=odds, out_grad=weight), at)
    return x_grad.reshape(x.shape), moved.reshape(out_grad.shape)
