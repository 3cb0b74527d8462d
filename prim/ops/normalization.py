"""Normalisation layers. Each is one formula, over a different view of its input."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, integer, integers
from prim.ops._precision import as_dtype, float_dtype, require_real, rounded, widened
from prim.ops.arithmetic import multiply, rsqrt, square

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_FORMATS = ("NC", "NCL", "NCHW", "NCDHW", "NLC", "NHWC", "NDHWC")


class _Layout(NamedTuple):
    """How a normalisation sees its input."""

    view: Shape  # the shape that x is given
    axes: Shape  # of the view: those that the statistics are taken over
    parameters: Shape  # the shape that weight and bias are given, to broadcast against the view
    centered: bool = True  # whether the mean is removed

    def mean(self, a: Array) -> Array:
        count = math.prod(self.view[axis] for axis in self.axes)
        total = jnp.sum(a, self.axes, keepdims=True)
        return total * (1 / max(count, 1)) if isinstance(count, int) else total / count

    def center(self, a: Array) -> Array:
        return a - self.mean(a) if self.centered else a

    def standardize(self, x: Array, epsilon: float) -> tuple[Array, Array]:
        """x with mean 0 and variance 1, and the factor that scaled it."""
        deviation = self.center(x)
        scale = lax.rsqrt(self.mean(deviation * deviation) + float(epsilon))
        return deviation * scale, scale


def _trailing(op: str, shape: Shape, normalized_shape: Any, centered: bool = True) -> _Layout:
    last = integers(op, "normalized_shape", normalized_shape)
    if not last or shape[-len(last) :] != last:
        raise ValueError(
            f"{op}: normalized_shape is {last}, but the input has shape {shape}. "
            "Give the sizes of its last axes."
        )
    return _Layout(shape, tuple(range(len(shape) - len(last), len(shape))), last, centered)


def _channel_axis(op: str, shape: Shape, data_format: str) -> int:
    if data_format not in _FORMATS:
        raise ValueError(f"{op}: data_format is {data_format!r}. Use one of {', '.join(_FORMATS)}.")
    if len(shape) < 2:
        raise ValueError(f"{op}: x has shape {shape}. Give it a batch axis and a channel axis.")
    return 1 if data_format.startswith("NC") else len(shape) - 1


def _per_channel(op: str, shape: Shape, data_format: str, over_batch: bool = False) -> _Layout:
    channel = _channel_axis(op, shape, data_format)
    axes = tuple(axis for axis in range(0 if over_batch else 1, len(shape)) if axis != channel)
    return _Layout(shape, axes, (shape[channel],) + (1,) * (len(shape) - channel - 1))


def _per_group(shape: Shape, num_groups: int, data_format: str) -> _Layout:
    channel = _channel_axis("group_norm", shape, data_format)
    count = integer("group_norm", "num_groups", num_groups)
    if count < 1 or shape[channel] % count:
        raise ValueError(
            f"group_norm: num_groups is {count}, but x has {shape[channel]} channels. "
            "Use a number that divides them."
        )
    groups, after = (count, shape[channel] // count), shape[channel + 1 :]
    axes = tuple(axis for axis in range(1, len(shape) + 1) if axis != channel)
    return _Layout((*shape[:channel], *groups, *after), axes, groups + (1,) * len(after))


def _check_parameters(op: str, layout: _Layout, **parameters: Array | None) -> None:
    require_real(op, **parameters)
    size = math.prod(layout.parameters)
    for name, value in parameters.items():
        if value is not None and value.shape not in ((size,), layout.parameters):
            raise ValueError(
                f"{op}: {name} has shape {value.shape}, but there are {size} features. "
                f"Give it shape ({size},)."
            )


def _normalized(
    op: str, x: Array, weight: Array | None, bias: Array | None, layout: _Layout, epsilon: float
) -> Array:
    require_real(op, x=x)
    _check_parameters(op, layout, weight=weight, bias=bias)
    y, w, b = widened(x, weight, bias)
    y, _ = layout.standardize(y.reshape(layout.view), epsilon)
    y = y if w is None else y * w.reshape(layout.parameters)
    y = y if b is None else y + b.reshape(layout.parameters)
    return rounded(y.reshape(x.shape), x, weight, bias)


@builtin(attrs=("normalized_shape", "epsilon"))
def layer_norm(
    x: Array,
    normalized_shape: Any,
    weight: Array | None = None,
    bias: Array | None = None,
    epsilon: float = 1e-5,
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, over the last axes of x.

    `normalized_shape` gives the sizes of those axes. Weight and bias have that shape, or are flat.

    >>> import prim
    >>> print(prim.layer_norm([[1.0, 3.0]], 2, epsilon=0))
    [[-1.  1.]]
    """
    layout = _trailing("layer_norm", x.shape, normalized_shape)
    return _normalized("layer_norm", x, weight, bias, layout, epsilon)


@builtin(attrs=("normalized_shape", "eps"))
def rms_norm(
    input: Array, normalized_shape: Any, weight: Array | None = None, eps: float = 1e-5
) -> Array:
    """`input / sqrt(mean(input**2) + eps) * weight`, over the last axes of the input.

    `normalized_shape` gives the sizes of those axes. The weight has that shape, or is flat.

    >>> import prim
    >>> print(prim.rms_norm([2.0, -2.0], 2, eps=0))
    [ 1. -1.]
    """
    layout = _trailing("rms_norm", input.shape, normalized_shape, centered=False)
    return _normalized("rms_norm", input, weight, None, layout, eps)


@builtin(attrs=("num_groups", "epsilon", "data_format"))
def group_norm(
    x: Array,
    num_groups: int,
    epsilon: float = 1e-5,
    weight: Array | None = None,
    bias: Array | None = None,
    data_format: str = "NCHW",
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, in each sample's groups of channels.

    x has shape (N, C, ...), or (N, ..., C) if `data_format` ends in C. Weight and bias are (C,).

    >>> import prim
    >>> print(prim.group_norm([[1.0, 3.0, 8.0, 4.0]], 2, epsilon=0))
    [[-1.  1.  1. -1.]]
    """
    layout = _per_group(x.shape, num_groups, data_format)
    return _normalized("group_norm", x, weight, bias, layout, epsilon)


@builtin(wrt=("x", "weight", "bias"), attrs=("use_input_stats", "momentum", "eps", "data_format"))
def instance_norm(
    x: Array,
    running_mean: Array | None = None,
    running_var: Array | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.9,
    eps: float = 1e-5,
    data_format: str = "NCHW",
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in each channel of each sample.

    x has shape (N, C, ...), or (N, ..., C) if `data_format` ends in C. Weight and bias are (C,).
    As in Paddle, the running statistics and `momentum` are not used.

    >>> import prim
    >>> print(prim.instance_norm([[[1.0, 3.0], [8.0, 4.0]]], eps=0))
    [[[-1.  1.]
      [ 1. -1.]]]
    """
    if not use_input_stats:
        raise ValueError(
            "instance_norm: use_input_stats is False, but it has no other statistics. "
            "To normalise by running ones, use prim.batch_norm with training=False."
        )
    layout = _per_channel("instance_norm", x.shape, data_format)
    return _normalized("instance_norm", x, weight, bias, layout, eps)


@builtin(attrs=("epsilon", "data_format"))
def _batch_normalize(
    x: Array, weight: Array | None, bias: Array | None, epsilon: float, data_format: str
) -> Array:
    """`batch_norm` by the batch's own statistics."""
    layout = _per_channel("batch_norm", x.shape, data_format, over_batch=True)
    return _normalized("batch_norm", x, weight, bias, layout, epsilon)


@builtin(
    attrs=("training", "momentum", "epsilon", "data_format", "use_global_stats", "return_stats"),
    kind="composite",
)
def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    *,
    return_stats: bool = False,
) -> Any:
    """`(x - mean) / sqrt(variance + epsilon) * weight + bias`, in each channel.

    x has shape (N, C, ...), or (N, ..., C) if `data_format` ends in C. The other arrays are (C,).
    The statistics are the batch's when `training`, and otherwise the running ones;
    `use_global_stats` overrides that choice.

    With `return_stats`, the result is `(out, new_mean, new_variance)`. Where the batch's statistics
    were used, each is `momentum * running + (1 - momentum) * batch`, with the biased variance.

    >>> import prim
    >>> print(*prim.batch_norm([[1.0], [3.0]], [0.0], [1.0], training=True, return_stats=True)[1:])
    [0.2] [1.]
    """
    layout = _per_channel("batch_norm", x.shape, data_format, over_batch=True)
    running = {"running_mean": running_mean, "running_var": running_var}
    require_real("batch_norm", x=x)
    _check_parameters("batch_norm", layout, **running, weight=weight, bias=bias)
    from_batch = training if use_global_stats is None else not use_global_stats
    if from_batch and not return_stats:
        return _batch_normalize(x, weight, bias, epsilon, data_format)
    if running_mean is None or running_var is None:
        raise TypeError(
            "batch_norm: running_mean or running_var is None, but inference and return_stats read "
            "both. Pass arrays; zeros and ones are the usual start."
        )
    y, mean, variance, w, b = widened(x, running_mean, running_var, weight, bias)
    if from_batch:

        def updated(old: Array, new: Array, like: Array) -> Array:
            return rounded(float(momentum) * old + (1 - momentum) * new.reshape(old.shape), like)

        return (
            _batch_normalize(x, weight, bias, epsilon, data_format),
            updated(mean, layout.mean(y), running_mean),
            updated(variance, layout.mean(square(layout.center(y))), running_var),
        )
    spread = lambda a: a.reshape(layout.parameters)
    scale = spread(rsqrt(variance + float(epsilon)))
    y = multiply(y - spread(mean), scale if w is None else multiply(scale, spread(w)))
    # The running statistics do not widen the result, which keeps one dtype in both phases.
    out = as_dtype(y if b is None else y + spread(b), float_dtype(x, weight, bias))
    return (out, running_mean, running_var) if return_stats else out
