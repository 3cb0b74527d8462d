"""Make arrays, and change their shapes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import builtin
from prim.core.results import broadcasts
from prim.ops._arguments import Shape, integer, integers, one_axis

__all__ = [
    "cast",
    "concat",
    "expand",
    "flatten",
    "full",
    "reshape",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unbind",
    "unsqueeze",
    "unstack",
]


@builtin(wrt="fill_value", attrs=("shape", "dtype"), kind="linear")
def full(shape: Any, fill_value: Array, dtype: Any = None) -> Array:
    """An array of `shape` that holds `fill_value` everywhere.

    By default it has that value's dtype, but as in Paddle a Python integer gives floats.

    >>> import prim
    >>> print(prim.full([2], 1.5))
    [1.5 1.5]
    """
    shape = integers("full", "shape", shape)
    if any(size < 0 for size in shape):
        raise ValueError(f"full: shape is {shape}. Give sizes of 0 or more.")
    if fill_value.size == 1:
        fill_value = fill_value.reshape(())
    if not broadcasts(fill_value.shape, shape):
        raise ValueError(
            f"full: fill_value has shape {fill_value.shape}, which does not broadcast to shape "
            f"{shape}. Give a scalar."
        )
    if dtype is None and jax.typeof(fill_value).weak_type and fill_value.dtype.kind == "i":
        dtype = float
    return jnp.full(shape, fill_value, dtype)


@builtin(wrt="x", attrs="shape", kind="linear")
def reshape(x: Array, shape: Any) -> Array:
    """x's entries in another shape. A size of 0 copies x's size there, and one -1 is inferred.

    >>> import prim
    >>> prim.reshape(prim.full([2, 3, 2], 0.0), [0, -1]).shape
    (2, 6)
    """
    given = integers("reshape", "shape", shape)
    if x.size == 0 and 0 in given and -1 not in given:  # as in Paddle, a 0 is then a size
        return x.reshape(given)
    sizes = [x.shape[i] if size == 0 and i < x.ndim else size for i, size in enumerate(given)]
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes and known != 0:
        sizes[sizes.index(-1)] = x.size // known
    if any(size < 0 for size in sizes) or math.prod(sizes) != x.size:
        raise ValueError(
            f"reshape: shape is {given}, but x of shape {x.shape} has {x.size} entries. "
            "Give sizes with that product; one of them may be -1."
        )
    return x.reshape(sizes)


@builtin(wrt="x", attrs="perm", kind="linear")
def transpose(x: Array, perm: Sequence[int]) -> Array:
    """x with its axes reordered: axis i of the result is axis `perm[i]` of x.

    >>> import prim
    >>> prim.transpose(prim.full([2, 3, 4], 0.0), [-1, 0, 1]).shape
    (4, 2, 3)
    """
    axes = [one_axis("transpose", a, x.ndim, "perm") for a in integers("transpose", "perm", perm)]
    if sorted(axes) != list(range(x.ndim)):
        raise ValueError(
            f"transpose: perm is {perm}, but x has shape {x.shape}. Name each of its axes once."
        )
    return lax.transpose(x, axes)


@builtin(wrt="x", attrs=("start_axis", "stop_axis"), kind="linear")
def flatten(x: Array, start_axis: int = 0, stop_axis: int = -1) -> Array:
    """x with the axes from `start_axis` to `stop_axis`, both included, merged into one.

    >>> import prim
    >>> prim.flatten(prim.full([2, 3, 4], 0.0), 1).shape
    (2, 12)
    """
    start = one_axis("flatten", start_axis, max(x.ndim, 1), "start_axis")
    stop = one_axis("flatten", stop_axis, max(x.ndim, 1), "stop_axis") + 1
    if start >= stop:
        raise ValueError(
            f"flatten: start_axis is {start_axis}, which comes after stop_axis, {stop_axis}, in x "
            f"of shape {x.shape}. Swap them."
        )
    return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


@builtin(wrt="x", attrs="axis", kind="linear")
def squeeze(x: Array, axis: Any = None) -> Array:
    """x without its axes of size 1, or without those among `axis`. Longer axes stay.

    >>> import prim
    >>> prim.squeeze(prim.full([1, 3, 1], 0.0), [0, 1]).shape
    (3, 1)
    """
    given = () if axis is None else integers("squeeze", "axis", axis)
    axes = [one_axis("squeeze", a, max(x.ndim, 1)) for a in given] or range(x.ndim)
    return x.reshape([size for a, size in enumerate(x.shape) if size != 1 or a not in axes])


@builtin(wrt="x", attrs="axis", kind="linear")
def unsqueeze(x: Array, axis: Any) -> Array:
    """x with an axis of size 1 inserted at `axis`. Several are inserted one after another.

    >>> import prim
    >>> prim.unsqueeze([1.0, 2.0, 3.0], [0, -1]).shape
    (1, 3, 1)
    """
    shape = list(x.shape)
    for a in integers("unsqueeze", "axis", axis):
        shape.insert(one_axis("unsqueeze", a, len(shape) + 1), 1)
    return x.reshape(shape)


@builtin(wrt="x", attrs="shape", kind="linear")
def expand(x: Array, shape: Any) -> Array:
    """x broadcast to `shape`. A size of -1 keeps x's size there.

    >>> import prim
    >>> print(prim.expand([1.0, 2.0], [2, -1]))
    [[1. 2.]
     [1. 2.]]
    """
    given = integers("expand", "shape", shape)
    new = len(given) - x.ndim
    sizes = tuple(x.shape[i - new] if n == -1 and i >= new else n for i, n in enumerate(given))
    if not broadcasts(x.shape, sizes) or any(size < 0 for size in sizes):
        raise ValueError(
            f"expand: shape is {given}, which x of shape {x.shape} does not broadcast to. "
            "Only new leading axes and axes of size 1 can grow; give -1 for the others."
        )
    return jnp.broadcast_to(x, sizes)


def tiling(shape: Shape, repeat_times: Any) -> list[tuple[int, int]]:
    """For each axis of `tile`'s result: the number of copies, and the size of one."""
    times = integers("tile", "repeat_times", repeat_times)
    if any(count < 0 for count in times):
        raise ValueError(f"tile: repeat_times is {times}. Give counts of 0 or more.")
    extra = len(times) - len(shape)
    return list(zip((1,) * -extra + times, (1,) * extra + tuple(shape)))


@builtin(wrt="x", attrs="repeat_times", kind="linear")
def tile(x: Array, repeat_times: Any) -> Array:
    """x repeated `repeat_times[i]` times along each axis. The two are aligned at their ends.

    >>> import prim
    >>> print(prim.tile([1.0, 2.0], [2]))
    [1. 2. 1. 2.]
    """
    pairs = tiling(x.shape, repeat_times)
    one = x.reshape([n for _, size in pairs for n in (1, size)])
    copies = jnp.broadcast_to(one, [n for pair in pairs for n in pair])
    return copies.reshape([count * size for count, size in pairs])


def _shapes_of(op: str, x: Any) -> list[Shape]:
    if not isinstance(x, (list, tuple)):
        raise TypeError(f"{op}: x must be a list of arrays, but is {describe(x)}. Put it in one.")
    if not x:
        raise ValueError(f"{op}: x is an empty list. Give it at least one array.")
    return [part.shape for part in x]


@builtin(wrt="x", attrs="axis", kind="linear")
def concat(x: Sequence[Array], axis: int = 0) -> Array:
    """The arrays joined along `axis`. Their other sizes must be equal.

    >>> import prim
    >>> print(prim.concat([[1.0], [2.0, 3.0]]))
    [1. 2. 3.]
    """
    shapes = _shapes_of("concat", x)
    axis = one_axis("concat", axis, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(
            f"concat: x holds the shapes {shapes}. Make them equal on every axis but axis {axis}."
        )
    return jnp.concatenate(x, axis)


@builtin(wrt="x", attrs="axis", kind="linear")
def stack(x: Sequence[Array], axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis at `axis`.

    >>> import prim
    >>> print(prim.stack([[1.0, 2.0], [3.0, 4.0]], -1))
    [[1. 3.]
     [2. 4.]]
    """
    shapes = _shapes_of("stack", x)
    if len(set(shapes)) > 1:
        raise ValueError(f"stack: x holds the shapes {shapes}. Give arrays of one shape.")
    axis = one_axis("stack", axis, len(shapes[0]) + 1)
    return jnp.concatenate([lax.expand_dims(part, [axis]) for part in x], axis)


def section_sizes(size: int, num_or_sections: Any) -> list[int]:
    """The sizes of the parts that `split` makes of an axis."""
    if not hasattr(num_or_sections, "__iter__"):
        count = integer("split", "num_or_sections", num_or_sections)
        if count <= 0 or size % count != 0:
            raise ValueError(
                f"split: num_or_sections is {count}, which does not divide an axis of size {size}. "
                "Give a divisor, or a list of sizes."
            )
        return [size // count] * count
    sizes = list(integers("split", "num_or_sections", num_or_sections))
    if -1 in sizes:
        sizes[sizes.index(-1)] = size - sum(n for n in sizes if n != -1)
    if not sizes or any(n < 0 for n in sizes) or sum(sizes) != size:
        raise ValueError(
            f"split: num_or_sections is {num_or_sections}, but the axis has size {size}. "
            "Give sizes with that sum; one of them may be -1."
        )
    return sizes


@builtin(wrt="x", attrs=("num_or_sections", "axis"), kind="linear")
def split(x: Array, num_or_sections: Any, axis: int = 0) -> list[Array]:
    """x cut along `axis` into that many equal parts, or into parts of those sizes.

    A list holds sizes, not the places of the cuts as in NumPy. One -1 in it is inferred.

    >>> import prim
    >>> print(*prim.split([1.0, 2.0, 3.0], [1, -1]))
    [1.] [2. 3.]
    """
    axis = one_axis("split", axis, x.ndim)
    return list(lax.split(x, section_sizes(x.shape[axis], num_or_sections), axis))


def _layers(x: Array, axis: int) -> list[Array]:
    parts = lax.split(x, [1] * x.shape[axis], axis) if x.shape[axis] else []
    return [lax.squeeze(part, [axis]) for part in parts]


@builtin(wrt="input", attrs="axis", kind="linear")
def unbind(input: Array, axis: int = 0) -> list[Array]:
    """The slices along `axis`, each without that axis.

    >>> import prim
    >>> print(*prim.unbind([[1.0, 2.0], [3.0, 4.0]], 1))
    [1. 3.] [2. 4.]
    """
    return _layers(input, one_axis("unbind", axis, input.ndim))


@builtin(wrt="x", attrs=("axis", "num"), kind="linear")
def unstack(x: Array, axis: int = 0, num: int | None = None) -> list[Array]:
    """The inverse of `stack`: the slices along `axis`. `num`, if given, must be their number.

    >>> import prim
    >>> print(*prim.unstack([[1.0, 2.0], [3.0, 4.0]]))
    [1. 2.] [3. 4.]
    """
    axis = one_axis("unstack", axis, x.ndim)
    if num is not None and num != x.shape[axis]:
        raise ValueError(
            f"unstack: num is {num}, but axis {axis} of x has size {x.shape[axis]}. Leave num out."
        )
    return _layers(x, axis)


def converted(x: Array, dtype: Any) -> Array:
    """x in a dtype. A real number takes the real part, without NumPy's warning."""
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        x = x != 0 if jnp.issubdtype(dtype, jnp.bool_) else x.real
    return x.astype(dtype)


@builtin(wrt="x", attrs="dtype", kind="linear")
def cast(x: Array, dtype: Any) -> Array:
    """x in another dtype. Integers round towards 0, and a real dtype takes the real part.

    A result of integers or booleans has no derivative.

    >>> import prim
    >>> print(prim.cast([-1.7, 2.5], "int32"))
    [-1  2]
    """
    return converted(x, dtype)
