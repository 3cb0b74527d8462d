"""Rules for running reductions. None needs more than a few arrays of x's size."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from composite_rules.activations import sigmoid_grad
from prim.ops._arguments import Shape
from prim.ops._precision import summable
from prim.ops.activations import sigmoid
from prim.ops.cumulative import (
    _log_odds,
    _recurrence,
    along,
    alternate,
    cummax,
    cummin,
    cumprod,
    cumsum,
    logcumsumexp,
    padded,
    shifted,
    woven,
)

Pair = tuple[Array, Array]
Level = tuple[Array, Array, Array, Array]


def _rows(axis: Any, first: Array, *others: Array) -> tuple[Any, ...]:
    """The axis to run along, then the arrays as the op saw them, in the first one's precision."""
    rows, at = along("running reduction", summable(first), axis)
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


def _share(wins: Callable[[Array, Array], Array], a: Array, b: Array) -> Pair:
    """The derivatives in a and in b of the one that wins. A tie gives half to each."""
    tie = jnp.where(a == b, 0.5, jnp.zeros_like(a))
    return jnp.where(wins(a, b), 1, tie), jnp.where(wins(b, a), 1, tie)


def _tree(largest: bool, x: Array, axis: int) -> tuple[Array, list[Level]]:
    """A running extreme along `lax.associative_scan`'s tree, and the shares at each of its levels.

    The tree decides how tied entries share. It scans the pairs (left, right) for the odd places,
    and each even place then chooses between the place before and its own entry.
    """
    if x.shape[axis] < 2:
        return x, []
    choose, wins = (jnp.maximum, jnp.greater) if largest else (jnp.minimum, jnp.less)
    left, right, own = (alternate(x, axis, *ends) for ends in ((0, -1), (1,), (0,)))
    odd, levels = _tree(largest, choose(left, right), axis)
    before = padded(odd, axis, 1, x.shape[axis] % 2 - 1, -jnp.inf if largest else jnp.inf)
    of_before, of_own = _share(wins, before, own)
    first = lax.broadcasted_iota(jnp.int32, own.shape, axis) == 0  # has no place before to tie with
    level = (*_share(wins, left, right), of_before, jnp.where(first, 1, of_own))
    return woven(choose(before, own), odd, axis), [level, *levels]


def _down_tree(levels: list[Level], g: Array, axis: int) -> Array:
    """A cotangent of the running extreme, pulled back to its entries."""
    if not levels:
        return g
    (left, right, before, own), spare = levels[0], g.shape[axis] % 2
    even, odd = alternate(g, axis, 0), alternate(g, axis, 1)
    pairs = _down_tree(levels[1:], odd + padded(before * even, axis, -1, 1 - spare), axis)
    return woven(own * even + padded(left * pairs, axis, 0, spare), right * pairs, axis)


def _up_tree(levels: list[Level], v: Array, axis: int) -> Array:
    """How the running extreme moves as its entries move along v."""
    if not levels:
        return v
    left, right, before, own = levels[0]
    pairs = left * alternate(v, axis, 0, -1) + right * alternate(v, axis, 1)
    odd = _up_tree(levels[1:], pairs, axis)
    carried = before * padded(odd, axis, 1, v.shape[axis] % 2 - 1)
    return woven(carried + own * alternate(v, axis, 0), odd, axis)


def _running_extreme_rules(of: Any, largest: bool) -> tuple[Any, Any]:
    def grad(x: Array, out_grad: Pair, axis: Any) -> Array:
        at, rows, g = _rows(axis, x, out_grad[0])
        return _down_tree(_tree(largest, rows, at)[1], g, at).reshape(x.shape)

    def double_grad(x: Array, grad_x_grad: Array, axis: Any) -> Any:
        at, rows, v = _rows(axis, x, grad_x_grad)
        moved = _up_tree(_tree(largest, rows, at)[1], v, at)
        return None, (moved if axis is None else moved.reshape(x.shape), None)

    for rule in (grad, double_grad):
        rule.__name__ = rule.__qualname__ = f"{of.name}_{rule.__name__}"
    return of.grad(grad), of.double_grad(double_grad)


cummax_grad, cummax_double_grad = _running_extreme_rules(cummax, largest=True)
cummin_grad, cummin_double_grad = _running_extreme_rules(cummin, largest=False)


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
