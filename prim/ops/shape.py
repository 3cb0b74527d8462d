"""Make arrays, and change their shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from prim.core.op import op
from prim.core.results import broadcasts
from prim.ops._arguments import integers

__all__ = ["full", "reshape"]


@op(wrt="fill_value", attrs=("shape", "dtype"), kind="linear")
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


@op(wrt="x", attrs="shape", kind="linear")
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
