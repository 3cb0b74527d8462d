"""Loss functions. Each is made of other ops, arranged so that its derivatives keep their digits."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import front, op
from prim.ops._arguments import common_shape, is_traced, one_axis
from prim.ops._bounds import position
from prim.ops._precision import require_real, rounded, widened
from prim.ops.activations import log_sigmoid, log_softmax, softplus
from prim.ops.arithmetic import divide, multiply, square
from prim.ops.elementary import exp, log, xlogy

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "kl_div",
    "log_loss",
    "mse_loss",
    "smooth_l1_loss",
]

_REDUCTIONS = ("mean", "sum", "none")
_LEAST_LOG = -100.0
_REMEDY = "To skip a sample, set its label to ignore_index."
_TRACED_REMEDY = f"A negative label is out of range too, and is shown as the size. {_REMEDY}"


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


@op(kind="elementwise")
def _expected(x: Array, y: Array) -> Array:
    """`x * y` for a probability x. An outcome that cannot happen costs 0, even if y is infinite."""
    return x * jnp.where((x == 0) & jnp.isinf(y), 0, y)


@op(attrs="reduction", kind="composite")
def mse_loss(input: Array, label: Array, reduction: str = "mean") -> Array:
    """`(input - label) ** 2`, broadcast, and reduced by "mean", "sum" or "none".

    >>> import prim
    >>> print(prim.mse_loss([1.0, 3.0], [0.0, 1.0]))
    2.5
    """
    x, y = _operands("mse_loss", input=input, label=label)
    return rounded(_reduced("mse_loss", square(x - y), reduction), input, label)


@op(wrt="x", attrs="delta", kind="elementwise")
def _huber(x: Array, delta: float) -> Array:
    inner = jnp.where(jnp.abs(x) <= delta, x, delta * jnp.sign(x))
    return inner * (x - 0.5 * inner)


@op(attrs=("reduction", "delta", "is_huber"), kind="composite")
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


@op(attrs="epsilon", kind="composite")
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


@op(attrs="order", kind="elementwise")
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


@op(attrs="reduction", kind="composite")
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


@op(attrs="reduction", kind="composite")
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


@op(attrs=("reduction", "log_target"), kind="composite")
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


def _is_soft(input: Any, label: Any, soft_label: bool, label_smoothing: float) -> bool:
    """As in Paddle, smoothing takes float labels of the input's rank for probabilities."""
    return soft_label or (
        label_smoothing > 0
        and np.ndim(label) == np.ndim(input)
        and jnp.issubdtype(jnp.result_type(label), jnp.floating)
    )


def _class_indices(label: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Hard labels, with size 1 along the class axis."""
    if not jnp.issubdtype(label.dtype, jnp.integer):
        raise TypeError(
            f"cross_entropy: label must hold integers, but is {describe(label)}. "
            "For probabilities, pass soft_label=True."
        )
    before, after = shape[:axis], shape[axis + 1 :]
    if label.shape not in (before + after, (*before, 1, *after)):
        raise ValueError(
            f"cross_entropy: label has shape {label.shape}, but input has shape {shape} with its "
            f"classes on axis {axis}. Give label shape {before + after}."
        )
    # A narrow type would wrap ignore_index around into a class.
    return label.astype(jnp.int32 if label.dtype.itemsize < 4 else label.dtype).reshape(
        *before, 1, *after
    )


def _picked(a: Array, index: Array, axis: int) -> Array:
    return jnp.take_along_axis(a, index, axis, mode="promise_in_bounds")


def _padded(x: Array, counted: Array) -> Array:
    """Logits with no -inf in the samples that are not counted. A select would not fuse on CPU."""
    return jnp.maximum(x, jnp.where(counted, -jnp.inf, 0))


@op(wrt="x", attrs="axis")
def _surprisal(x: Array, index: Array, counted: Array, axis: int) -> Array:
    """`-log_softmax(x)` at the index. It means nothing for samples that are not counted."""
    return 0.0 - _picked(log_softmax(_padded(x, counted), axis), index, axis)


def _hard_terms(
    x: Array,
    index: Array,
    counted: Array,
    weight: Array | None,
    axis: int,
    use_softmax: bool,
    smoothing: float,
) -> tuple[Array, Array | None]:
    """Each sample's loss and weight. Both are 0 where it is not counted, even for -inf logits."""
    index = jnp.where(counted, index, 0)
    if smoothing:
        x = jnp.where(counted, x, 1)
        log_p = log_softmax(x, axis) if use_softmax else log(x)
        spread = smoothing * jnp.mean(log_p, axis, keepdims=True)
        loss = (smoothing - 1) * _picked(log_p, index, axis) - spread
    elif use_softmax:
        loss = _surprisal(x, index, counted, axis)
    else:
        loss = 0.0 - log(jnp.where(counted, _picked(x, index, axis), 1))
    loss = jnp.where(counted, loss, 0)
    if weight is None:
        return loss, None
    own = weight.at[index].get(mode="promise_in_bounds")
    own = (1 - smoothing) * own + smoothing * jnp.mean(weight) if smoothing else own
    return loss, jnp.where(counted, own, 0)


def _soft_terms(
    x: Array, label: Array, weight: Array | None, axis: int, use_softmax: bool, smoothing: float
) -> tuple[Array, Array | None]:
    """Each sample's loss and weight."""
    if label.shape != x.shape:
        raise ValueError(
            f"cross_entropy: the soft label has shape {label.shape}, but input has shape "
            f"{x.shape}. Make them equal."
        )
    label = (1 - smoothing) * label + smoothing / x.shape[axis] if smoothing else label
    terms = _expected(label, log_softmax(x, axis)) if use_softmax else xlogy(label, x)
    loss = 0.0 - jnp.sum(terms, axis, keepdims=True)
    if weight is None:
        return loss, None
    by_class = weight.reshape(weight.shape + (1,) * (x.ndim - axis - 1))
    return loss, jnp.sum(multiply(label, by_class), axis, keepdims=True)


@op(
    attrs=("ignore_index", "reduction", "soft_label", "axis", "use_softmax", "label_smoothing"),
    kind="composite",
)
def cross_entropy(
    input: Array,
    label: Array,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
) -> Array:
    """`-log_softmax(input)[label]`, with the C classes along `axis`.

    Args:
        label: classes from 0 to C - 1, in the input's shape with `axis` dropped or of size 1.
            A traced one out of range makes the loss NaN, and adds nothing to its derivatives.
        weight: shape (C,). Each sample's loss is multiplied by its label's weight.
        ignore_index: samples with this label have loss 0.
        reduction: "sum", "none" or "mean". As in Paddle, the mean is over the samples' weights if
            there are any, and otherwise leaves ignored samples out only if `ignore_index >= 0`.
        soft_label: the label holds probabilities, in the input's shape.
        use_softmax: if False, the input holds probabilities.
        label_smoothing: the share of each label that is spread evenly over the classes.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(f"{jax.grad(prim.cross_entropy)(jnp.array([30.0, 0.0]), 0)[0]:.3e}")
    -9.358e-14
    """
    require_real("cross_entropy", input=input, label=label, weight=weight)
    axis, smoothing = one_axis("cross_entropy", axis, input.ndim), float(label_smoothing)
    classes = input.shape[axis]
    if not 0 <= smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing is {smoothing}. Use one from 0 to 1.")
    if weight is not None and weight.shape != (classes,):
        raise ValueError(
            f"cross_entropy: weight has shape {weight.shape}, but there are {classes} classes. "
            f"Give it shape ({classes},)."
        )
    floats, count, outside = [input, weight], None, None
    if _is_soft(input, label, soft_label, smoothing):
        if ignore_index > 0:
            raise ValueError(
                f"cross_entropy: ignore_index is {ignore_index}, but soft labels name no class. "
                "Leave it out, and give the samples to ignore a label of zeros."
            )
        floats.append(label)
        x, w, y = widened(*floats)
        loss, weights = _soft_terms(x, y, w, axis, use_softmax, smoothing)
    else:
        x, w = widened(*floats)
        index = _class_indices(label, input.shape, axis)
        can_match = ignore_index >= jnp.iinfo(index.dtype).min
        ignored = index == ignore_index if can_match else jnp.zeros(index.shape, bool)
        # A class does not count from the end: -1 is more often padding than the last class.
        index = jnp.where(ignored, 0, jnp.where(index < 0, classes, index))
        index = position("cross_entropy", "label", index, classes, False, _TRACED_REMEDY)
        outside = index >= classes
        counted = ~(ignored | outside)
        loss, weights = _hard_terms(x, index, counted, w, axis, use_softmax, smoothing)
        count = jnp.sum(~ignored, dtype=loss.dtype) if ignore_index >= 0 else None
    if weights is not None:
        loss, count = multiply(loss, weights), jnp.sum(weights)
    if reduction == "mean" and count is not None:
        loss = divide(jnp.sum(loss), jnp.where(count == 0, 1, count))
    else:
        loss = _reduced("cross_entropy", loss, reduction)
    if outside is not None:
        # The NaN is added last, so that no derivative is multiplied by it. It is computed, since a
        # constant one would trip jax_debug_nans on valid labels too.
        invalid = outside if reduction == "none" else jnp.any(outside)
        loss += jnp.sqrt(-invalid.astype(loss.dtype))
    if reduction == "none" and label.ndim < input.ndim and not smoothing:
        loss = jnp.squeeze(loss, axis)
    return rounded(loss, *floats)


@front(cross_entropy)
def _cross_entropy(run: Callable[..., Any], input: Any, label: Any, *rest: Any) -> Any:
    _, ignore_index, _, soft_label, axis, *_ = rest
    if not (is_traced(label) or soft_label):
        values, shape = np.asarray(label), np.shape(input)
        classes = shape[one_axis("cross_entropy", axis, len(shape))]
        if values.dtype.kind in "iu" and isinstance(classes, int):
            wrong = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
            if wrong.size:
                raise IndexError(
                    f"cross_entropy: label holds {wrong[0]}, but there are {classes} classes. "
                    f"Use labels from 0 to {classes - 1}. {_REMEDY}"
                )
    return run(input, label, *rest)
