"""What the ops that reduce over axes share."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from prim.ops._arguments import Shape


def count(shape: Shape, axes: Shape, dtype: Any) -> Array:
    """How many entries each result is made from. The sizes may be symbolic."""
    return jnp.asarray(math.prod(shape[a] for a in axes)).astype(dtype)


def finished(x: Array, result: Array, axes: Shape, keepdim: bool) -> Array:
    """A `keepdims` result from `summable(x)`, in the shape and precision asked for."""
    dtype = x.dtype if jnp.iscomplexobj(result) else jnp.finfo(x.dtype).dtype
    return (result if keepdim else result.squeeze(axes)).astype(dtype)
