"""Loss functions. Each is made of other ops, arranged so that its derivatives keep their digits."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from prim.core.op import builtin
from prim.ops._arguments import common_shape
from prim.ops._precision import require_real, rounded, widened
from prim.ops.activations import log_sigmoid, softplus
from prim.ops.arithmetic import multiply, square
from prim.ops.elementary import exp, log

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
    "log_loss",
    "mse_loss",
    "smooth_l1_loss",
]

_REDUCTIONS = ("mean", "sum", "none")
_LEAST_LOG = -100.0


def _reduced(op: str, loss: Array, reduction: str, valid: tuple[str, ...] = _REDUCTIONS) -> Array:
    if reduction not in valid:
        choices = ", ".join(map(repr, valid))
        raise ValueError(f"{op}: reduction is {reduction!r}. Use one of {choices}.")
    if reduction == "none":
        return loss
    if reduction == "batchmean" and loss.ndim:
        return jnp.sum(loss) / loss.shape[0]
    return jnp.sum(loss) if reduction == "sum" else jnp.mean(loss)


def _operands(op: str, **arrays: Array | None) -> list[Any]:
    """The arrays of a loss that is taken entry by entry, checked and widened."""
    require_real(op, **arrays)
    common_shape(op, **{name: a for name, a in arrays.items() if a is not None})
    return widened(*arrays.values())


def _weighted(loss: Array, weight: Array | None) -> Array:
    return loss if weight is None else multiply(loss, weight)


@builtin(kind="elementwise")
def _expected(x: Array, y: Array) -> Array:
    """`x * y` for a probability x. An outcome that cannot happen costs 0, even if y is infinite."""
    return x * jnp.where((x == 0) & jnp.isinf(y), 0, y)


@builtin(attrs="reduction", kind="composite")
def mse_loss(input: Array, label: Array, reduction: str = "mean") -> Array:
    """`(input - label) ** 2`, broadcast, and reduced by "mean", "sum" or "none".

    >>> import prim
    >>> print(prim.mse_loss([1.0, 3.0], [0.0, 1.0]))
    2.5
    """
    x, y = _operands("mse_loss", input=input, label=label)
    return rounded(_reduced("mse_loss", square(x - y), reduction), input, label)


@builtin(wrt="x", attrs="delta", kind="elementwise")
def _huber(x: Array, delta: float) -> Array:
    inner = jnp.where(jnp.abs(x) <= delta, x, delta * jnp.sign(x))
    return inner * (x - 0.5 * inner)


@builtin(attrs=("reduction", "delta", "is_huber"), kind="composite")
def smooth_l1_loss(
    input: Array, label: Array, reduction: str = "mean", delta: float = 1.0, is_huber: bool = True
) -> Array:
    """With `d = abs(input - label)`: `d**2 / 2` up to `delta`, then `delta * (d - delta / 2)`.

    It is divided by `delta` if not `is_huber`, and reduced by "mean", "sum" or "none".

    >>> import prim
    >>> print(prim.smooth_l1_loss([0.5, 3.0], [0.0, 0.0], "none"))
    [0.125 2.5  ]
    """
    if not delta > 0:
        raise ValueError(f"smooth_l1_loss: delta is {delta}. Use a positive one.")
    x, y = _operands("smooth_l1_loss", input=input, label=label)
    loss = _huber(x - y, float(delta))
    loss = loss if is_huber else loss * (1 / float(delta))
    return rounded(_reduced("smooth_l1_loss", loss, reduction), input, label)


@builtin(attrs="epsilon", kind="composite")
def log_loss(input: Array, label: Array, epsilon: float = 1e-4) -> Array:
    """`-label * log(input + epsilon) - (1 - label) * log(1 - input + epsilon)`, not reduced.

    >>> import prim
    >>> print(f"{prim.log_loss(0.5, 1.0):.4f}")
    0.6929
    """
    p, y = _operands("log_loss", input=input, label=label)
    # XLA would turn 1 - p + epsilon into (1 + epsilon) - p, which rounds epsilon.
    hit, miss = log(p + float(epsilon)), log(float(epsilon) - (p - 1))
    return rounded(multiply(y - 1, miss) - multiply(y, hit), input, label)


@builtin(attrs="order", kind="elementwise")
def _binary_loss(p: Array, y: Array, order: int = 0) -> Array:
    """`-y * log(p) - (1 - y) * log(1 - p)` with floored logarithms, or a derivative of it in p."""
    if order == 0:
        log_p, log_rest = (jnp.maximum(a, _LEAST_LOG) for a in (jnp.log(p), jnp.log1p(-p)))
        return 0.0 - y * log_p - (1 - y) * log_rest
    hit, miss = y, 1 - y
    for _ in range(order):  # factor by factor, so that a label of 0 meets no overflowed power
        hit = hit * (-1 / jnp.where(p <= math.exp(_LEAST_LOG), jnp.inf, p))
        miss = miss * (1 / jnp.where(p == 1, jnp.inf, 1 - p))
    return float(math.factorial(order - 1)) * (hit + miss)


@builtin(attrs="reduction", kind="composite")
def binary_cross_entropy(
    input: Array, label: Array, weight: Array | None = None, reduction: str = "mean"
) -> Array:
    """`-weight * (label * log(input) + (1 - label) * log(1 - input))`, broadcast and reduced.

    As in Paddle, each logarithm is flat at -100 and below. An input outside [0, 1] gives NaN.

    >>> import prim
    >>> print(prim.binary_cross_entropy([1.0, 0.0], [1.0, 1.0], reduction="none"))
    [  0. 100.]
    """
    p, y, w = _operands("binary_cross_entropy", input=input, label=label, weight=weight)
    loss = _reduced("binary_cross_entropy", _weighted(_binary_loss(p, y), w), reduction)
    return rounded(loss, input, label, weight)


@builtin(attrs="reduction", kind="composite")
def binary_cross_entropy_with_logits(
    logit: Array,
    label: Array,
    weight: Array | None = None,
    reduction: str = "mean",
    pos_weight: Array | None = None,
) -> Array:
    """`-weight * (pos_weight * label * log(p) + (1 - label) * log(1 - p))` at `p = sigmoid(logit)`.

    The arrays broadcast, and the loss is reduced by "mean", "sum" or "none".

    >>> import jax, prim
    >>> print(f"{jax.grad(prim.binary_cross_entropy_with_logits)(30.0, 1.0):.3e}")
    -9.358e-14
    """
    name = "binary_cross_entropy_with_logits"
    x, y, w, pos = _operands(name, logit=logit, label=label, weight=weight, pos_weight=pos_weight)
    # Two terms of one sign, where the usual `softplus(x) - x * y` cancels.
    if_false = _expected(1 - y, softplus(x, threshold=math.inf))
    loss = if_false - _expected(_weighted(y, pos), log_sigmoid(x))
    return rounded(_reduced(name, _weighted(loss, w), reduction), logit, label, weight, pos_weight)


@builtin(attrs=("reduction", "log_target"), kind="composite")
def kl_div(input: Array, label: Array, reduction: str = "mean", log_target: bool = False) -> Array:
    """`label * (log(label) - input)`, where the input holds log-probabilities.

    With `log_target`, so does the label. Entries whose label has no probability are constant 0.
    The reduction is "mean", "sum", "none", or "batchmean": the sum over the size of the first axis.

    >>> import prim
    >>> print(prim.kl_div([-2.0, -1.0], [1.0, 0.0], "sum"))
    2.0
    """
    x, y = _operands("kl_div", input=input, label=label)
    absent = y == -jnp.inf if log_target else y <= 0
    y = jnp.where(absent, 0 if log_target else 1, y)
    p, log_p = (exp(y), y) if log_target else (y, log(y))
    loss = multiply(p, log_p - jnp.where(absent, 0, x))  # 1 * (0 - 0) where the label is absent
    return rounded(_reduced("kl_div", loss, reduction, (*_REDUCTIONS, "batchmean")), input, label)
