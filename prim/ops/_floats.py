"""Keep the steps of an elementwise formula within what floats can hold."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from prim.ops._precision import rounded, wide


def rounded_once(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of several steps, computed in float32 or wider."""
    return rounded(function(wide(x)), x)


def bounded(x: Array, limit: float | None = None) -> Array:
    """Real x within a limit, by default the largest float, so that `x * 0` is never NaN."""
    if jnp.iscomplexobj(x):
        return x
    limit = limit or float(jnp.finfo(x.dtype).max)
    return jnp.clip(x, -limit, limit)
