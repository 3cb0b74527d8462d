"""Move entries along their axes, and pad the ends of axes."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import Shape, integers, one_axis, some_axes, stored_as

__all__ = ["flip", "pad", "roll"]

_MODES = ("constant", "reflect", "replicate", "circular")
_FORMATS = {3: ("NCL", "NLC"), 4: ("NCHW", "NHWC"), 5: ("NCDHW", "NDHWC")}


@builtin(wrt="x", attrs=("shifts", "axis"), kind="linear")
def roll(x: Array, shifts: Any, axis: Any = None) -> Array:
    """`out[..., (i + shift) % n, ...] = x[..., i, ...]`, with one shift for each axis.

    With no axis, the flattened entries are shifted and x's shape is kept.

    >>> import prim
    >>> print(prim.roll([1.0, 2.0, 3.0], 1))
    [3. 1. 2.]
    """
    steps = integers("roll", "shifts", shifts)
    given = () if axis is None else integers("roll", "axis", axis)
    if len(steps) != (len(given) or 1):
        raise ValueError(
            f"roll: shifts is {shifts}, but axis is {axis}. Give one shift for each axis."
        )
    axes = tuple(one_axis("roll", a, x.ndim) for a in given)
    return jnp.roll(x, steps, axes) if axes else jnp.roll(x.ravel(), steps, 0).reshape(x.shape)


@builtin(wrt="x", attrs="axis", kind="linear")
def flip(x: Array, axis: Any) -> Array:
    """x with the order of its entries reversed along each of `axis`. An empty list flips none.

    >>> import prim
    >>> print(prim.flip([1.0, 2.0, 3.0], -1))
    [3. 2. 1.]
    """
    given = integers("flip", "axis", axis)
    return lax.rev(x, some_axes("flip", axis, x.ndim)) if given else x


def pad_widths(
    shape: Shape, pad: Any, data_format: str | None, pad_from_left_axis: bool
) -> list[tuple[int, int]]:
    """What `pad` adds before and after each axis."""
    flat, ndim = integers("pad", "pad", pad), len(shape)
    if len(flat) % 2 or len(flat) > 2 * ndim:
        raise ValueError(
            f"pad: pad is {list(flat)}, but x has shape {shape}. "
            "Give two numbers for each axis to pad."
        )
    pairs = list(zip(flat[::2], flat[1::2]))
    if len(pairs) == ndim and pad_from_left_axis:
        return pairs
    if len(pairs) == ndim - 2 and data_format is not None and ndim in _FORMATS:
        if data_format.upper() not in _FORMATS[ndim]:
            raise ValueError(
                f"pad: data_format is {data_format!r}, but x has shape {shape}. "
                f"Choose from: {', '.join(_FORMATS[ndim])}."
            )
        if data_format.upper().endswith("C"):
            pairs.insert(0, (0, 0))
    return [(0, 0)] * (ndim - len(pairs)) + pairs[::-1]


def _check_widths(shape: Shape, widths: list[tuple[int, int]], mode: str) -> None:
    for axis, (size, (before, after)) in enumerate(zip(shape, widths)):
        came = f"pad: pad adds {before} and {after} to axis {axis}, which has size {size}."
        most = max(before, after)
        if size + before + after < 0:
            raise ValueError(f"{came} Remove no more than the axis holds.")
        if most > 0 and mode == "reflect" and most >= size:
            raise ValueError(f"{came} To reflect, add less than that size.")
        if most > 0 and mode != "constant" and size == 0:
            raise ValueError(f"{came} An empty axis can only be padded with a constant.")


@builtin(
    wrt=("x", "value"), attrs=("pad", "mode", "data_format", "pad_from_left_axis"), kind="linear"
)
def pad(
    x: Array,
    pad: Any,
    mode: str = "constant",
    value: Array | float = 0.0,
    data_format: str | None = None,
    pad_from_left_axis: bool = True,
) -> Array:
    """x with entries added at the ends of its axes. A negative number removes entries.

    `pad` lists (before, after) for each axis in turn. A list for all the axes starts at the first,
    unless `pad_from_left_axis` is false. A shorter one starts at the last; but one for all except
    the batch and channel axes skips the channels, if `data_format` (such as "NHWC") puts them last.

    `mode` is "constant" (the scalar `value`), "reflect" (a mirror image without the edge),
    "replicate" (the edge) or "circular".

    >>> import prim
    >>> print(prim.pad([1.0, 2.0, 3.0], [2, 1], "reflect"))
    [3. 2. 1. 2. 3. 2.]
    """
    if mode not in _MODES:
        raise ValueError(f"pad: mode is {mode!r}. Choose from: {', '.join(_MODES)}.")
    widths = pad_widths(x.shape, pad, data_format, pad_from_left_axis)
    _check_widths(x.shape, widths, mode)
    if mode == "constant":
        if jnp.size(value) != 1:
            raise ValueError(f"pad: value has shape {jnp.shape(value)}. Give a scalar.")
        constant = stored_as("pad", "value", jnp.reshape(value, ()), x)
        return lax.pad(x, constant, [(before, after, 0) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _extended(x, axis, before, after, mode)
    return x


def _extended(x: Array, axis: int, before: int, after: int, mode: str) -> Array:
    size, left, right = x.shape[axis], max(before, 0), max(after, 0)
    part = lambda start, stop: lax.slice_in_dim(x, start, stop, axis=axis)
    if not left and not right:
        parts = [x]
    elif mode == "reflect":
        parts = [
            jnp.flip(part(1, left + 1), axis),
            x,
            jnp.flip(part(size - 1 - right, size - 1), axis),
        ]
    elif mode == "replicate":
        parts = [
            jnp.repeat(part(0, 1), left, axis),
            x,
            jnp.repeat(part(size - 1, size), right, axis),
        ]
    else:
        whole = [x] * (left // size + 1 + right // size)
        parts = [part(size - left % size, size), *whole, part(0, right % size)]
    joined = jnp.concatenate(parts, axis)
    return lax.slice_in_dim(joined, left - before, left + size + after, axis=axis)
