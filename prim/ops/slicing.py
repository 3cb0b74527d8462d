"""Regular parts of an array: slices, diagonals, triangles and repeats."""

import builtins
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.ops._along_axis import with_size
from prim.ops._arguments import Shape, integer, integers, is_traced, one_axis, stored_as
from prim.ops._bounds import READ, position, widened_index
from prim.ops._keys import Fixed
from prim.ops.indexing import Run, _read

__all__ = ["diag", "diagonal", "repeat_interleave", "slice", "strided_slice", "tril", "triu"]


def slice_key(
    op: str, ndim: int, axes: Any, starts: Any, ends: Any, strides: Any = None
) -> tuple[builtins.slice, ...]:
    """The NumPy key that Paddle's lists stand for."""
    given = {"axes": axes, "starts": starts, "ends": ends, "strides": strides}
    lists = {name: integers(op, name, v) for name, v in given.items() if v is not None}
    if len(set(map(len, lists.values()))) > 1:
        got = ", ".join(f"{name} is {list(values)}" for name, values in lists.items())
        raise ValueError(f"{op}: {got}. Give lists of one length.")
    axes = [one_axis(op, axis, ndim, "axes") for axis in lists["axes"]]
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: axes is {given['axes']}, which repeats an axis. Name each once.")
    steps = lists.get("strides", [1] * len(axes))
    if 0 in steps:
        raise ValueError(f"{op}: strides is {strides}. Give strides other than 0.")
    parts = dict(zip(axes, map(builtins.slice, lists["starts"], lists["ends"], steps)))
    return tuple(parts.get(axis, builtins.slice(None)) for axis in range(ndim))


@builtin(wrt="input", attrs=("axes", "starts", "ends"), kind="linear")
def slice(input: Array, axes: Any, starts: Any, ends: Any) -> Array:
    """`input[..., starts[i]:ends[i], ...]` on each of `axes`. As in Python, the ends are clamped.

    >>> import prim
    >>> print(prim.slice([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], [1], [-2], [100]))
    [[2. 3.]
     [5. 6.]]
    """
    return input[slice_key("slice", input.ndim, axes, starts, ends)]


@builtin(wrt="x", attrs=("axes", "starts", "ends", "strides"), kind="linear")
def strided_slice(x: Array, axes: Any, starts: Any, ends: Any, strides: Any) -> Array:
    """`x[..., starts[i]:ends[i]:strides[i], ...]` on each of `axes`, by Python's rules.

    >>> import prim
    >>> print(prim.strided_slice([1.0, 2.0, 3.0], [0], [-1], [-4], [-2]))
    [3. 1.]
    """
    return x[slice_key("strided_slice", x.ndim, axes, starts, ends, strides)]


def sources(repeats: Array, size: int, output_size: int) -> Array:
    """Which of `size` slices each place holds a copy of. Places to spare get `size`."""
    counts = jnp.minimum(widened_index(repeats), output_size)  # a huge one would wrap around
    ends = jnp.cumsum(jnp.broadcast_to(counts, (size,)).astype(np.int32))
    return jnp.cumsum(jnp.zeros(output_size, np.int32).at[ends].add(1, mode="drop"))


@builtin(wrt="x", attrs=("axis", "output_size", "fill_value"), kind="linear")
def repeat_interleave(
    x: Array,
    repeats: Array,
    axis: int | None = None,
    *,
    output_size: int | None = None,
    fill_value: Any = None,
) -> Array:
    """x with slice i along `axis` repeated `repeats[i]` times. With no axis, x is flattened first.

    `repeats` may be one number for all. If it is traced, `output_size` must give the size of the
    result along `axis`. With `fill_value`, that size may exceed the sum of the repeats, and the
    places to spare hold that value.

    >>> import prim
    >>> print(prim.repeat_interleave([1.0, 2.0, 3.0], [2, 0, 1]))
    [1. 1. 3.]
    """
    x, axis = (x.ravel(), 0) if axis is None else (x, axis % x.ndim)
    size = x.shape[axis]
    if isinstance(repeats, int):
        wide = (*x.shape[: axis + 1], int(repeats), *x.shape[axis + 1 :])
        copies = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), wide)
        return copies.reshape(with_size(x.shape, axis, size * int(repeats)))
    assert output_size is not None
    index = sources(repeats, size, output_size)
    name = "the index made from repeats and output_size"
    index = position("repeat_interleave", name, index, size, fill_value is not None, READ)
    return _read(x, (*[builtins.slice(None)] * axis, index), fill_value)


@front(repeat_interleave)
def _repeat_interleave(
    run: Run, x: Any, repeats: Any, axis: Any, output_size: Any, fill_value: Any
) -> Any:
    name = "repeat_interleave"
    size = np.size(x) if axis is None else np.shape(x)[one_axis(name, axis, np.ndim(x))]
    if output_size is not None and integer(name, "output_size", output_size) == -1:
        output_size = None
    counts = repeats if is_traced(repeats) else np.asarray(repeats)
    if counts.shape not in ((), (1,), (size,)) or (counts.size and counts.dtype.kind not in "iu"):
        raise ValueError(
            f"{name}: repeats is {describe(counts)}, but there are {size} slices to repeat. "
            "Give one integer, or one for each."
        )
    if is_traced(repeats):
        if output_size is None:
            raise TypeError(
                f"{name}: repeats is traced, so the size of the result is not known. "
                "Pass output_size=, or mark repeats static in jax.jit."
            )
        return run(x, repeats, axis, output_size, fill_value)
    if counts.min(initial=0) < 0:
        raise ValueError(f"{name}: repeats holds {counts.min()}. Give counts of 0 or more.")
    needed = int(counts.sum()) * (size if counts.size == 1 else 1)
    if output_size is None or output_size == needed:
        return run(x, Fixed(counts.item()) if counts.size == 1 else repeats, axis, needed, None)
    if output_size < needed or fill_value is None:
        raise ValueError(
            f"{name}: output_size is {output_size}, but the repeats add up to {needed}. "
            "Leave output_size out, or pass a larger one with fill_value=."
        )
    return run(x, repeats, axis, output_size, fill_value)


def offsets(rows: int, columns: int) -> Array:
    """For each entry of a matrix, the diagonal it lies on: its column less its row."""
    along = lambda axis: lax.broadcasted_iota(np.int32, (rows, columns), axis)
    return along(1) - along(0)


def diagonal_key(offset: int, count: int) -> tuple[Any, ...]:
    """The key of a diagonal of the last two axes."""
    steps = jnp.arange(count, dtype=np.int32)
    return ..., steps + max(-offset, 0), steps + max(offset, 0)


def _diagonal_of(x: Array, offset: int) -> Array:
    rows, columns = x.shape[-2] - max(-offset, 0), x.shape[-1] - max(offset, 0)
    count = jax.core.max_dim(jax.core.min_dim(rows, columns), 0)
    if count == 0 or x.size == 0:
        return jnp.zeros_like(x, shape=(*x.shape[:-2], count))
    return x.at[diagonal_key(offset, count)].get(
        mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )


@builtin(wrt=("x", "padding_value"), attrs="offset", kind="linear")
def diag(x: Array, offset: int = 0, padding_value: Array | float = 0) -> Array:
    """From a vector, the square matrix with it on a diagonal. From a matrix, that diagonal.

    A positive `offset` is above the main diagonal. The matrix's other entries are `padding_value`.

    >>> import prim
    >>> print(prim.diag([1.0, 2.0], padding_value=9))
    [[1. 9.]
     [9. 2.]]
    """
    offset = integer("diag", "offset", offset)
    if x.ndim == 2:
        return _diagonal_of(x, offset)
    if x.ndim != 1:
        raise ValueError(
            f"diag: x has shape {x.shape}. Give a vector or a matrix, or use prim.diagonal."
        )
    if jnp.ndim(padding_value):
        raise ValueError(
            f"diag: padding_value has shape {jnp.shape(padding_value)}. Give a scalar."
        )
    size = x.size + abs(offset)
    padding = stored_as("diag", "padding_value", jnp.asarray(padding_value), x)
    by_column = jnp.pad(x, (max(offset, 0), max(-offset, 0)))
    return jnp.where(offsets(size, size) == offset, by_column, padding)


@builtin(wrt="x", attrs=("offset", "axis1", "axis2"), kind="linear")
def diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """`out[..., i] = x[i, i + offset]` on the two axes, which give way to a new last axis.

    >>> import prim
    >>> print(prim.diagonal([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], 1))
    [2. 6.]
    """
    axes = (
        one_axis("diagonal", axis1, x.ndim, "axis1"),
        one_axis("diagonal", axis2, x.ndim, "axis2"),
    )
    if axes[0] == axes[1]:
        raise ValueError(
            f"diagonal: axis1 is {axis1} and axis2 is {axis2}, the same axis. Give two axes."
        )
    return _diagonal_of(jnp.moveaxis(x, axes, (-2, -1)), integer("diagonal", "offset", offset))


def _offsets_of(op: str, shape: Shape) -> Array:
    if len(shape) < 2:
        raise ValueError(f"{op}: x has shape {shape}. Give a matrix, or a batch of them.")
    return offsets(*shape[-2:])


@builtin(wrt="x", attrs="diagonal", kind="linear")
def tril(x: Array, diagonal: int = 0) -> Array:
    """x with zeros at `[..., i, j]` where `j - i > diagonal`.

    >>> import prim
    >>> print(prim.tril([[1.0, 2.0], [3.0, 4.0]]))
    [[1. 0.]
     [3. 4.]]
    """
    kept = _offsets_of("tril", x.shape) <= integer("tril", "diagonal", diagonal)
    return jnp.where(kept, x, jnp.zeros_like(x))


@builtin(wrt="x", attrs="diagonal", kind="linear")
def triu(x: Array, diagonal: int = 0) -> Array:
    """x with zeros at `[..., i, j]` where `j - i < diagonal`.

    >>> import prim
    >>> print(prim.triu([[1.0, 2.0], [3.0, 4.0]]))
    [[1. 2.]
     [0. 4.]]
    """
    kept = _offsets_of("triu", x.shape) >= integer("triu", "diagonal", diagonal)
    return jnp.where(kept, x, jnp.zeros_like(x))
