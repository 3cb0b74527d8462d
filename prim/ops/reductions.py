"""Reductions over axes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from prim.core.op import op
from prim.ops._arguments import some_axes

__all__ = ["sum"]


@op(wrt="x", attrs=("axis", "dtype", "keepdim"), kind="linear")
def sum(x: Array, axis: Any = None, dtype: Any = None, keepdim: bool = False) -> Array:
    """The sum over `axis`, which is one axis, several, or None for all.

    >>> import prim
    >>> print(prim.sum([[1.0, 2.0], [3.0, 4.0]], axis=1))
    [3. 7.]
    """
    return jnp.sum(x, some_axes("sum", axis, x.ndim), dtype, keepdims=keepdim)
