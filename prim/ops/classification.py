"""Cross-entropy over classes, with hard or soft labels."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.ops._arguments import is_traced, one_axis
from prim.ops._bounds import position, widened_index
from prim.ops._precision import require_real, rounded, widened
from prim.ops.arithmetic import divide, multiply
from prim.ops.elementary import log, xlogy
from prim.ops.losses import _expected, _reduced
from prim.ops.probabilities import log_softmax

__all__ = ["cross_entropy"]

_REMEDY = "To skip a sample, set its label to ignore_index."
_TRACED_REMEDY = f"A negative label is out of range too, and is shown as the size. {_REMEDY}"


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
    return widened_index(label).reshape(*before, 1, *after)


def _equals(index: Array, value: int) -> Array:
    """False throughout if the index's type cannot hold the value."""
    if jnp.iinfo(index.dtype).min <= value <= jnp.iinfo(index.dtype).max:
        return index == np.asarray(value, index.dtype)
    return jnp.zeros(index.shape, bool)


def _picked(a: Array, index: Array, axis: int) -> Array:
    return jnp.take_along_axis(a, index, axis, mode="promise_in_bounds")


def _padded(x: Array, counted: Array) -> Array:
    """Logits with no -inf in the samples that are not counted. A select would not fuse on CPU."""
    return jnp.maximum(x, jnp.where(counted, -jnp.inf, 0))


@builtin(wrt="x", attrs="axis")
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


@builtin(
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
        ignored = _equals(index, ignore_index)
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
