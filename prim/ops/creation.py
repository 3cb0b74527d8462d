"""Arrays made from the shapes of others, grids and identity matrices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.op import builtin, front
from prim.core.results import broadcasts, unbroadcast
from prim.core.signature import as_array
from prim.ops._arguments import integer
from prim.ops.indexing import Run
from prim.ops.shape import converted

__all__ = ["assign", "eye", "full_like", "meshgrid", "numel", "reduce_as"]


@builtin(wrt="x", kind="linear")
def assign(x: Array) -> Array:
    """x as a JAX array. Arrays cannot be changed, so there is no `output` to copy into.

    >>> import prim
    >>> print(prim.assign([1.0, 2.0]))
    [1. 2.]
    """
    return x


@builtin(wrt="fill_value", attrs="dtype", kind="linear")
def full_like(x: Array, fill_value: Array, dtype: Any = None) -> Array:
    """An array of x's shape, and by default its dtype, that holds `fill_value` everywhere.

    >>> import prim
    >>> print(prim.full_like([1.0, 2.0], 7))
    [7. 7.]
    """
    if fill_value.size == 1:
        fill_value = fill_value.reshape(())
    if not broadcasts(fill_value.shape, x.shape):
        raise ValueError(
            f"full_like: fill_value has shape {fill_value.shape}, which does not broadcast to x "
            f"of shape {x.shape}. Give a scalar."
        )
    return jnp.full_like(x, converted(fill_value, x.dtype if dtype is None else dtype), dtype)


@builtin(wrt="x", kind="linear")
def reduce_as(x: Array, target: Array) -> Array:
    """x summed down to the shape of `target`: the transpose of broadcasting.

    >>> import prim
    >>> print(prim.reduce_as([[1.0, 2.0], [3.0, 4.0]], [0.0, 0.0]))
    [4. 6.]
    """
    if not broadcasts(target.shape, x.shape):
        raise ValueError(
            f"reduce_as: target has shape {target.shape}, but x has shape {x.shape}. "
            "Give target a shape that broadcasts to x's."
        )
    return unbroadcast(x.astype(int) if x.dtype == bool else x, target.shape)


def grid_axes(count: int, indexing: str | None) -> list[int]:
    """The axis along which each of `meshgrid`'s vectors runs."""
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"meshgrid: indexing is {indexing!r}. Choose from: ij, xy.")
    return [1, 0, *range(2, count)] if indexing == "xy" and count > 1 else list(range(count))


@builtin(wrt="args", attrs="indexing", kind="linear")
def meshgrid(*args: Any, indexing: str | None = "ij") -> list[Array]:
    """One grid for each vector: `out[k][i0, i1, ...] = args[k][ik]`.

    The vectors may also come in one list. With `indexing="xy"`, the first two axes are swapped.

    >>> import prim
    >>> print(prim.meshgrid([1.0, 2.0], [3.0, 4.0, 5.0])[0])
    [[1. 1. 1.]
     [2. 2. 2.]]
    """
    if any(vector.ndim > 1 for vector in args):
        raise ValueError(
            f"meshgrid: the arguments have shapes {[v.shape for v in args]}. Flatten each of them."
        )
    axes = grid_axes(len(args), indexing)
    shape = [args[axis].size for axis in axes]
    return [lax.broadcast_in_dim(v.ravel(), shape, [axis]) for v, axis in zip(args, axes)]


@front(meshgrid)
def _meshgrid(run: Run, args: Any, indexing: Any) -> Any:
    is_list = len(args) == 1 and isinstance(args[0], (list, tuple))
    if is_list and not all(map(np.isscalar, args[0])):
        args = args[0]
    return run(tuple(map(as_array, args)), indexing)


@builtin(wrt=(), attrs=("num_rows", "num_columns", "dtype"))
def eye(num_rows: int, num_columns: int | None = None, dtype: Any = None) -> Array:
    """A matrix with ones on its diagonal, by default square and of floats. It has no derivative.

    >>> import prim
    >>> print(prim.eye(2, 3))
    [[1. 0. 0.]
     [0. 1. 0.]]
    """
    rows = integer("eye", "num_rows", num_rows)
    columns = rows if num_columns is None else integer("eye", "num_columns", num_columns)
    if rows < 0 or columns < 0:
        raise ValueError(
            f"eye: num_rows is {rows} and num_columns is {columns}. Give sizes of 0 or more."
        )
    return jnp.eye(rows, columns, dtype=dtype)


@builtin(wrt=())
def numel(x: Array) -> Array:
    """The number of entries of x, as a 0-d integer array. It has no derivative.

    >>> import prim
    >>> print(prim.numel([[1.0, 2.0], [3.0, 4.0]]))
    4
    """
    return jnp.asarray(x.size, int)
