"""Convolutions. As in Paddle, the kernel is not flipped."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, integer
from prim.ops._precision import as_dtype, float_dtype
from prim.ops._windows import (
    Layout,
    Padding,
    is_named,
    layout_of,
    padding_of,
    per_axis,
    window_counts,
)

__all__ = ["conv1d", "conv2d", "conv2d_transpose", "conv3d"]


class Geometry(NamedTuple):
    """One convolution of an image with a kernel. It holds the spatial sizes, and no others."""

    layout: Layout
    image: Shape
    kernel: Shape
    result: Shape
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int

    def axes(self) -> tuple[Shape, Shape]:
        """Those of an image and those of a kernel, in the order of `lax.ConvDimensionNumbers`."""
        image = (0, self.layout.channel, *self.layout.spatial)
        return image, tuple(range(len(image)))

    def margins(self) -> Padding:
        """The padding that the windows reach. It is negative where they stop short of the edge."""
        spans = _spans(self.kernel, self.dilation)
        each = zip(self.image, spans, self.result, self.stride, self.padding)
        return tuple((low, (m - 1) * s + k - n - low) for n, k, m, s, (low, _) in each)


def _spans(kernel: Shape, dilation: Shape) -> Shape:
    return tuple((k - 1) * d + 1 for k, d in zip(kernel, dilation))


def _swapped(axes: Shape) -> Shape:
    return axes[1], axes[0], *axes[2:]


def _alike(a: Array, b: Array) -> tuple[Array, Array]:
    dtype = float_dtype(a, b)
    return as_dtype(a, dtype), as_dtype(b, dtype)


# These three are the gradients of one trilinear form, <result, convolution of image with kernel>.
# So the rules of each are the other two, at every order.


@builtin(attrs="geometry", kind="bilinear")
def _convolve(image: Array, kernel: Array, geometry: Geometry) -> Array:
    images, kernels = geometry.axes()
    return lax.conv_general_dilated(
        *_alike(image, kernel),
        geometry.stride,
        geometry.padding,
        rhs_dilation=geometry.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(images, kernels, images),
        feature_group_count=geometry.groups,
    )


@builtin(attrs="geometry", kind="bilinear")
def _convolve_back(result: Array, kernel: Array, geometry: Geometry) -> Array:
    """An image: the result, spaced out by the stride, convolved with the flipped kernel."""
    (images, kernels), groups = geometry.axes(), geometry.groups
    if groups > 1:  # a group's outputs become its inputs
        filters, channels, *sizes = kernel.shape
        kernel = kernel.reshape(groups, filters // groups, channels, *sizes).swapaxes(0, 1)
        kernel = kernel.reshape(filters // groups, groups * channels, *sizes)
    spans = _spans(geometry.kernel, geometry.dilation)
    return lax.conv_general_dilated(
        *_alike(result, lax.rev(kernel, kernels[2:])),
        (1,) * len(spans),
        [(k - 1 - low, k - 1 - high) for k, (low, high) in zip(spans, geometry.margins())],
        lhs_dilation=geometry.stride,
        rhs_dilation=geometry.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(images, _swapped(kernels), images),
        feature_group_count=groups,
    )


@builtin(attrs="geometry", kind="bilinear")
def _correlate(image: Array, result: Array, geometry: Geometry) -> Array:
    """A kernel: the image convolved with the result, with the batch in the channels' role."""
    images, kernels = map(_swapped, geometry.axes())
    one_group = partial(
        lax.conv_general_dilated,
        window_strides=geometry.dilation,
        padding=geometry.margins(),
        rhs_dilation=geometry.stride,
        dimension_numbers=lax.ConvDimensionNumbers(images, images, kernels),
    )
    groups, axis = geometry.groups, geometry.layout.channel
    if groups == 1:
        return one_group(*_alike(image, result))
    # Mapping gives feature groups, which XLA runs many times faster on a CPU than batch groups.
    split = lambda a: a.reshape(
        *a.shape[:axis], groups, a.shape[axis] // groups, *a.shape[axis + 1 :]
    )
    return lax.collapse(jax.vmap(one_group, axis)(*map(split, _alike(image, result))), 0, 2)


def _parsed(
    op: str, rank: int, x: Shape, weight: Shape, *attrs: Any
) -> tuple[Layout, Shape, Padding, Shape, int]:
    stride, padding, dilation, groups, data_format = attrs
    layout = layout_of(op, x, data_format, rank)
    if len(weight) != rank + 2 or 0 in weight[2:]:
        raise ValueError(
            f"{op}: weight has shape {weight}. "
            f"Give it two axes of channels, and then {rank} for the kernel, none of them empty."
        )
    groups = integer(op, "groups", groups)
    if groups < 1 or x[layout.channel] % groups or weight[0] % groups:
        raise ValueError(
            f"{op}: groups is {groups}, but x has {x[layout.channel]} channels and weight has "
            f"shape {weight}. Use a count that divides the channels and weight's first axis."
        )
    stride = per_axis(op, "stride", stride, rank)
    dilation = per_axis(op, "dilation", dilation, rank)
    dilation = (1,) * rank if is_named(padding, "SAME") else dilation
    padding = padding_of(op, padding, layout, layout.sizes(x), weight[2:], stride)
    return layout, stride, padding, dilation, groups


def convolution_geometry(rank: int, x: Shape, weight: Shape, *attrs: Any) -> Geometry:
    op = f"conv{rank}d"
    layout, stride, padding, dilation, groups = _parsed(op, rank, x, weight, *attrs)
    if weight[1] * groups != x[layout.channel]:
        raise ValueError(
            f"{op}: weight has shape {weight}, but x has {x[layout.channel]} channels and groups "
            f"is {groups}. Give it the shape (filters, {x[layout.channel] // groups}, *kernel)."
        )
    image, kernel = layout.sizes(x), weight[2:]
    result = window_counts(op, image, _spans(kernel, dilation), stride, padding)
    return Geometry(layout, image, kernel, result, stride, padding, dilation, groups)


def transposed_geometry(
    x: Shape, weight: Shape, output_padding: Any, output_size: Any, *attrs: Any
) -> Geometry:
    """That of the convolution whose result has x's shape."""
    op = "conv2d_transpose"
    layout, stride, padding, dilation, groups = _parsed(op, 2, x, weight, *attrs)
    if weight[0] != x[layout.channel]:
        raise ValueError(
            f"{op}: weight has shape {weight}, but x has {x[layout.channel]} channels. "
            f"Give it the shape ({x[layout.channel]}, filters // groups, *kernel)."
        )
    result, kernel = layout.sizes(x), weight[2:]
    each = zip(result, stride, _spans(kernel, dilation), padding)
    least = tuple((m - 1) * s + k - low - high for m, s, k, (low, high) in each)
    extra = per_axis(op, "output_padding", output_padding, 2, lowest=0)
    image = tuple(n + more for n, more in zip(least, extra))
    if output_size is not None:
        if any(extra):
            raise ValueError(f"{op}: output_size and output_padding are both given. Give only one.")
        image = per_axis(op, "output_size", output_size, 2)
    if any(n < 1 for n in image):
        raise ValueError(f"{op}: padding is {padding}, which crops the whole result. Use less.")
    if not all(0 <= n - low < s for n, low, s in zip(image, least, stride)):
        name = "output_padding" if output_size is None else "output_size"
        raise ValueError(
            f"{op}: {name} asks for a result of size {image}. "
            f"Ask for {least}, or more by less than the stride {stride}."
        )
    return Geometry(layout, image, kernel, result, stride, padding, dilation, groups)


def on_channels(bias: Array, layout: Layout) -> Array:
    return bias.reshape(-1, *[1] * (len(layout.spatial) + 1 - layout.channel))


def _with_bias(op: str, y: Array, bias: Array | None, layout: Layout) -> Array:
    if bias is None:
        return y
    if jnp.shape(bias) != (y.shape[layout.channel],):
        raise ValueError(
            f"{op}: bias has shape {jnp.shape(bias)}. "
            f"Give one entry for each filter: shape ({y.shape[layout.channel]},)."
        )
    return y + on_channels(bias, layout)


def _convolution(rank: int, x: Array, weight: Array, bias: Array | None, *attrs: Any) -> Array:
    geometry = convolution_geometry(rank, x.shape, weight.shape, *attrs)
    return _with_bias(f"conv{rank}d", _convolve(x, weight, geometry), bias, geometry.layout)


_ATTRS = ("stride", "padding", "dilation", "groups", "data_format")


@builtin(attrs=_ATTRS)
def conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCL",
) -> Array:
    """`conv2d` along one axis, for x in "NCL" or "NLC".

    >>> import prim
    >>> print(prim.conv1d([[[1.0, 2.0, 3.0]]], [[[1.0, 10.0]]], padding=[1, 0]))
    [[[10. 21. 32.]]]
    """
    return _convolution(1, x, weight, bias, stride, padding, dilation, groups, data_format)


@builtin(attrs=_ATTRS)
def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
) -> Array:
    """`out[n, f, i] = bias[f] + sum of weight[f, c, k] * x[n, c, stride * i + dilation * k]`.

    Args:
        x: in "NCHW" or "NHWC". The result has the same format.
        weight: of shape `(filters, channels // groups, height, width)` in either format.
        padding: zeros round x. One amount, one for each spatial axis, `[top, bottom, left, right]`,
            a pair for each axis, "VALID" or "SAME". As in Paddle, "SAME" sets the dilation to 1.
        groups: each group of filters sees one group of channels. Depthwise is `groups=channels`.

    >>> import prim
    >>> print(prim.conv2d([[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]], [[[[1.0, 0.0], [0.0, 10.0]]]]))
    [[[[51. 62.]]]]
    """
    return _convolution(2, x, weight, bias, stride, padding, dilation, groups, data_format)


@builtin(attrs=_ATTRS)
def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCDHW",
) -> Array:
    """`conv2d` along three axes, for x in "NCDHW" or "NDHWC".

    >>> import jax.numpy as jnp, prim
    >>> print(prim.conv3d(jnp.ones((1, 1, 2, 2, 3)), jnp.ones((1, 1, 2, 2, 2)), [0.5]))
    [[[[[8.5 8.5]]]]]
    """
    return _convolution(3, x, weight, bias, stride, padding, dilation, groups, data_format)


@builtin(attrs=(*_ATTRS, "output_padding", "output_size"))
def conv2d_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
) -> Array:
    """The transpose of `conv2d` in its image, plus bias. Each pixel of x stamps out a kernel.

    An axis of size n becomes `(n - 1) * stride + dilation * (k - 1) + 1`, less the padding.

    Args:
        weight: of shape `(channels, filters // groups, height, width)`.
        padding: as for `conv2d`, but cropped from the result. "SAME" is worked out from x's size.
        output_padding: how much to add at the far end of each axis. It is less than the stride.
        output_size: the result's height and width, in place of `output_padding`.

    >>> import prim
    >>> print(prim.conv2d_transpose([[[[1.0, 2.0]]]], [[[[1.0, 10.0]]]], stride=2))
    [[[[ 1. 10.  2. 20.]]]]
    """
    attrs = output_padding, output_size, stride, padding, dilation, groups, data_format
    geometry = transposed_geometry(x.shape, weight.shape, *attrs)
    y = _convolve_back(x, weight, geometry)
    return _with_bias("conv2d_transpose", y, bias, geometry.layout)
