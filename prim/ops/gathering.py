"""Read entries by index arrays and by masks."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.errors import describe
from prim.core.op import builtin, front
from prim.ops import _along_axis
from prim.ops._arguments import Shape, common_shape, integer, is_traced, one_axis, stored_as
from prim.ops._bounds import READ, concrete_index, from_front, position
from prim.ops._precision import summable
from prim.ops.indexing import Run, _checked_along, _read

__all__ = [
    "embedding",
    "gather",
    "gather_nd",
    "index_sample",
    "masked_fill",
    "masked_select",
    "take_along_axis",
    "where",
]


@builtin(wrt=("x", "y"), kind="linear")
def where(condition: Array, x: Array | None = None, y: Array | None = None) -> Any:
    """x where the condition holds and y elsewhere. All three broadcast.

    With neither x nor y: the indices where a concrete condition holds, one array for each axis.

    >>> import prim
    >>> print(prim.where([True, False], [1.0, 2.0], 0.0))
    [1. 0.]
    """
    if x is None or y is None:
        raise ValueError(
            f"where: {'x' if x is None else 'y'} is None. Give both x and y, or neither."
        )
    common_shape("where", condition=condition, x=x, y=y)
    return jnp.where(condition, x, y)


@front(where)
def _where(run: Run, condition: Any, x: Any, y: Any) -> Any:
    if x is None and y is None:
        found = np.nonzero(np.atleast_1d(_concrete_mask("where", "condition", condition)))
        return tuple(map(jnp.asarray, found))
    return run(condition, x, y)


@builtin(wrt=("x", "value"), kind="linear")
def masked_fill(x: Array, mask: Array, value: Array) -> Array:
    """`value` where the mask holds and x elsewhere, in x's dtype. All three broadcast.

    >>> import prim
    >>> print(prim.masked_fill([1.0, 2.0, 3.0], [True, False, True], -1))
    [-1.  2. -1.]
    """
    common_shape("masked_fill", x=x, mask=mask, value=value)
    return jnp.where(mask, stored_as("masked_fill", "value", value, x), x)


def _concrete_mask(op: str, name: str, mask: Any) -> np.ndarray:
    if is_traced(mask):
        raise TypeError(
            f"{op}: {name} is traced, so the number of entries it selects is not known. "
            f"Use prim.where({name}, x, y), or compute it outside jit and vmap."
        )
    return np.asarray(mask)


def selected(shape: Shape, mask: Any) -> Any:
    """The places in a flattened array that a mask selects. Places are returned as they are."""
    if mask.dtype != bool:
        return mask
    if mask.shape == shape:
        return np.flatnonzero(mask)
    places = np.arange(math.prod(shape)).reshape(shape)
    places, mask = np.broadcast_arrays(places, mask)
    return places[mask]


@builtin(wrt="x", kind="linear")
def masked_select(x: Array, mask: Array) -> Array:
    """The entries of x where the mask holds, in one axis. The two broadcast.

    The mask must be concrete, since it decides the shape.

    >>> import prim
    >>> print(prim.masked_select([[1.0, 2.0], [3.0, 4.0]], [False, True]))
    [2. 4.]
    """
    return _read(x.ravel(), (selected(x.shape, mask),), 0)


@front(masked_select)
def _masked_select(run: Run, x: Any, mask: Any) -> Any:
    mask = _concrete_mask("masked_select", "mask", mask)
    if mask.dtype != bool and mask.size:
        raise TypeError(
            f"masked_select: mask must hold booleans, but is {describe(mask)}. Pass mask != 0."
        )
    if mask.shape != np.shape(x):
        common_shape("masked_select", x=x, mask=mask)
    return run(x, selected(np.shape(x), mask.astype(bool, copy=False)))


def index_list(op: str, index: Array) -> Array:
    """One index or a list of them. As in Paddle, the list may be a column."""
    if index.ndim == 2 and index.shape[1] == 1:
        return index[:, 0]
    if index.ndim > 1:
        raise ValueError(
            f"{op}: index must have one axis, but has shape {index.shape}. "
            "Flatten it, or index with prim.getitem and prim.index_put."
        )
    return index


@builtin(wrt="x", attrs=("axis", "fill_value"), kind="linear")
def gather(x: Array, index: Array, axis: int | None = None, *, fill_value: Any = None) -> Array:
    """`out[..., i, ...] = x[..., index[i], ...]` along `axis`, by default the first.

    A 0-d index drops the axis. With `fill_value`, an index out of range is legal and reads that
    value.

    >>> import prim
    >>> print(prim.gather([[1.0, 2.0], [3.0, 4.0]], [1, 1], axis=1))
    [[2. 2.]
     [4. 4.]]
    """
    axis = one_axis("gather", axis or 0, x.ndim)
    index = index_list("gather", index)
    index = position("gather", "index", index, x.shape[axis], fill_value is not None, READ)
    return _read(x, (*[slice(None)] * axis, index), fill_value)


@front(gather)
def _gather(run: Run, x: Any, index: Any, axis: Any, fill_value: Any) -> Any:
    index = _checked_along("gather", x, index, axis or 0, fill_value is not None, READ)
    return run(x, index, axis, fill_value)


def checked_points(op: str, index: Any, shape: Shape, legal: bool, remedy: str) -> Any:
    """For an op's front: an index whose last axis holds coordinates."""
    if np.ndim(index) == 0 or np.shape(index)[-1] > len(shape):
        raise ValueError(
            f"{op}: index has shape {np.shape(index)}, but the array has shape {shape}. "
            f"Give index a last axis of at most {len(shape)} coordinates."
        )
    if is_traced(index):
        return concrete_index(op, "index", index, None, legal, remedy)
    points = np.asarray(index)
    columns = [points[..., a] for a in range(points.shape[-1])]
    checked = [concrete_index(op, "index", c, n, legal, remedy) for c, n in zip(columns, shape)]
    return index if all(a is b for a, b in zip(checked, columns)) else np.stack(checked, -1)


def coordinates(op: str, index: Array, shape: Shape, legal: bool, remedy: str) -> tuple[Any, ...]:
    """For an op's body: the key that such an index stands for."""
    columns = (lax.index_in_dim(index, a, -1, False) for a in range(index.shape[-1]))
    return tuple(position(op, "index", c, n, legal, remedy) for c, n in zip(columns, shape))


@builtin(wrt="x", attrs="fill_value", kind="linear")
def gather_nd(x: Array, index: Array, *, fill_value: Any = None) -> Array:
    """`out[i] = x[tuple(index[i])]`: the last axis of `index` holds k coordinates.

    The result has shape `index.shape[:-1] + x.shape[k:]`. With `fill_value`, an index out of range
    is legal and reads that value.

    >>> import prim
    >>> print(prim.gather_nd([[1.0, 2.0], [3.0, 4.0]], [[1, 0], [0, -1]]))
    [3. 2.]
    """
    key = coordinates("gather_nd", index, x.shape, fill_value is not None, READ)
    return _read(x, key, fill_value) if key else jnp.broadcast_to(x, index.shape[:-1] + x.shape)


@front(gather_nd)
def _gather_nd(run: Run, x: Any, index: Any, fill_value: Any) -> Any:
    index = checked_points("gather_nd", index, np.shape(x), fill_value is not None, READ)
    return run(x, index, fill_value)


def checked_indices(op: str, arr: Any, indices: Any, axis: Any, legal: bool, remedy: str) -> Any:
    size = np.shape(arr)[one_axis(op, axis, np.ndim(arr))]
    return concrete_index(op, "indices", indices, size, legal, remedy)


@builtin(wrt="arr", attrs=("axis", "broadcast", "fill_value"), kind="linear")
def take_along_axis(
    arr: Array, indices: Array, axis: int, broadcast: bool = True, *, fill_value: Any = None
) -> Array:
    """`out[i, j, k] = arr[i, indices[i, j, k], k]`, here for axis 1.

    The two have the same number of axes, and broadcast on the others. Without `broadcast` the
    result has the shape of `indices`, which may be smaller than arr. With `fill_value`, an index
    out of range is legal and reads that value.

    >>> import prim
    >>> print(prim.take_along_axis([[1.0, 2.0], [3.0, 4.0]], [[1], [0]], 1))
    [[2.]
     [3.]]
    """
    axis, legal = one_axis("take_along_axis", axis, arr.ndim), fill_value is not None
    positions = position("take_along_axis", "indices", indices, arr.shape[axis], legal, READ)
    return _along_axis.take(arr, positions, axis, broadcast, fill_value)


@front(take_along_axis)
def _take_along_axis(
    run: Run, arr: Any, indices: Any, axis: Any, broadcast: Any, fill_value: Any
) -> Any:
    indices = checked_indices("take_along_axis", arr, indices, axis, fill_value is not None, READ)
    return run(arr, indices, axis, broadcast, fill_value)


@builtin(wrt=("arr", "values"), attrs=("axis", "broadcast"), kind="linear")
def _add_along_axis(arr: Array, indices: Array, values: Array, axis: int, broadcast: bool) -> Array:
    """The transpose of `take_along_axis`, added to arr."""
    axis %= arr.ndim
    positions = from_front(indices, arr.shape[axis])
    wide = summable(arr)
    return _along_axis.put(lax.scatter_add, wide, positions, values, axis, broadcast).astype(
        arr.dtype
    )


@builtin(wrt="x", attrs="fill_value", kind="linear")
def index_sample(x: Array, index: Array, *, fill_value: Any = None) -> Array:
    """`out[i, j] = x[i, index[i, j]]`, for two matrices with the same number of rows.

    With `fill_value`, an index out of range is legal and reads that value.

    >>> import prim
    >>> print(prim.index_sample([[1.0, 2.0], [3.0, 4.0]], [[1], [0]]))
    [[2.]
     [3.]]
    """
    positions = position("index_sample", "index", index, x.shape[1], fill_value is not None, READ)
    return _along_axis.take(x, positions, 1, True, fill_value)


@front(index_sample)
def _index_sample(run: Run, x: Any, index: Any, fill_value: Any) -> Any:
    if np.ndim(x) != 2 or np.ndim(index) != 2 or x.shape[0] != index.shape[0]:
        raise ValueError(
            f"index_sample: x has shape {np.shape(x)} and index has shape {np.shape(index)}. "
            "Give two matrices with the same number of rows, or use prim.take_along_axis."
        )
    index = _checked_along("index_sample", x, index, 1, fill_value is not None, READ)
    return run(x, index, fill_value)


@builtin(
    wrt="weight",
    attrs=("padding_idx", "max_norm", "norm_type", "sparse", "scale_grad_by_freq", "fill_value"),
    kind="linear",
)
def embedding(
    x: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    sparse: bool = False,
    scale_grad_by_freq: bool = False,
    *,
    fill_value: Any = None,
) -> Array:
    """`out[i] = weight[x[i]]`: rows of a table, in shape `x.shape + weight.shape[1:]`.

    The row `padding_idx` reads as zeros. A row whose `norm_type`-norm exceeds `max_norm` is scaled
    down to it; the scaling is differentiated, and `weight` is not changed. `scale_grad_by_freq`
    divides each row's derivative by the number of times it is read. `sparse` has no effect. With
    `fill_value`, an index out of range is legal and reads that value.

    >>> import prim
    >>> print(prim.embedding([1, 0], [[1.0, 2.0], [3.0, 4.0]], padding_idx=0))
    [[3. 4.]
     [0. 0.]]
    """
    ids = position("embedding", "x", x, weight.shape[0], fill_value is not None, READ)
    rows = _read(weight, (ids,), fill_value)
    if padding_idx is None:
        return rows
    is_padding = ids == padding_idx % weight.shape[0]
    return jnp.where(is_padding[..., None], jnp.zeros_like(rows), rows)


@front(embedding)
def _embedding(
    run: Run,
    x: Any,
    weight: Any,
    padding_idx: Any,
    max_norm: Any,
    norm_type: Any,
    sparse: Any,
    scale_grad_by_freq: Any,
    fill_value: Any,
) -> Any:
    if np.ndim(weight) != 2:
        raise ValueError(
            f"embedding: weight has shape {np.shape(weight)}. Give a matrix with a row for each id."
        )
    size = weight.shape[0]
    if padding_idx is not None:
        row = integer("embedding", "padding_idx", padding_idx)
        concrete_index("embedding", "padding_idx", row, size, False, "Pass None for no padding.")
    x = concrete_index("embedding", "x", x, size, fill_value is not None, READ)
    # These two options change the table, so that the look-up itself stays linear.
    if max_norm:
        weight = _rows_within_norm(weight, max_norm, norm_type)
    if scale_grad_by_freq:
        weight = _slowed_by_frequency(weight, x)
    return run(x, weight, padding_idx, None, 2.0, False, False, fill_value)


@builtin(wrt="weight", attrs=("max_norm", "norm_type"), kind="composite")
def _rows_within_norm(weight: Array, max_norm: float, norm_type: float) -> Array:
    def norms(rows: Array) -> Array:
        return jnp.linalg.vector_norm(rows, axis=1, keepdims=True, ord=norm_type)

    wide = summable(weight)
    too_long = norms(lax.stop_gradient(wide)) > max_norm
    # A row of zeros, which is never too long, has a norm with no derivative.
    scale = max_norm / (norms(jnp.where(too_long, wide, 1)) + 1e-7)
    return jnp.where(too_long, wide * scale.astype(wide.dtype), wide).astype(weight.dtype)


@builtin(wrt="weight", kind="composite")
def _slowed_by_frequency(weight: Array, ids: Array) -> Array:
    """The same table, but each row's derivative is divided by its count among the ids."""
    size = weight.shape[0]
    counts = jnp.zeros(size, np.int32).at[from_front(ids, size)].add(1, mode="drop")
    fixed = lax.stop_gradient(weight)
    zeros = summable(jnp.where(jnp.isfinite(fixed), weight - fixed, 0))
    return fixed + (zeros / jnp.maximum(counts, 1)[:, None].astype(zeros.dtype)).astype(fixed.dtype)
