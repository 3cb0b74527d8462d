"""Compute in float32 or wider, stay within what floats can hold, and round once at the end."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.errors import describe


def float_dtype(*xs: Array | None) -> Any:
    """The dtype of a float result of these arrays."""
    dtype = jnp.result_type(*(x for x in xs if x is not None))
    if jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return jax.eval_shape(jnp.exp, jax.ShapeDtypeStruct((), dtype)).dtype


def as_dtype(x: Array, dtype: Any) -> Array:
    """Unlike `astype`, this leaves a weak type weak where the dtype is already right."""
    return x if x.dtype == dtype else x.astype(dtype)


def inexact(x: Array) -> Array:
    """x, as floats if it holds integers or booleans."""
    return as_dtype(x, float_dtype(x))


def widened(*xs: Array | None) -> list[Any]:
    """The arrays in their common float dtype, or in float32 if that is narrower. None stays."""
    dtype = float_dtype(*xs)
    dtype = dtype if dtype.itemsize >= 4 else jnp.dtype("float32")
    return [None if x is None else as_dtype(jnp.asarray(x), dtype) for x in xs]


def wide(x: Array) -> Array:
    return widened(x)[0]


def summable(x: Array) -> Array:
    """`wide` for floats, as a total in half precision would soon stall. Integers stay integers."""
    half = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if half else x


def rounded(out: Array, *inputs: Array | None) -> Array:
    """A result of `widened` inputs, in the dtype that the inputs call for."""
    return as_dtype(out, float_dtype(*inputs))


def rounded_once(function: Callable[[Array], Array], x: Array) -> Array:
    """A function of several steps, computed in float32 or wider."""
    return rounded(function(wide(x)), x)


def bounded(x: Array, limit: float | None = None) -> Array:
    """Real x within a limit, by default the largest float, so that `x * 0` is never NaN."""
    if jnp.iscomplexobj(x):
        return x
    limit = limit or float(jnp.finfo(x.dtype).max)
    return jnp.clip(x, -limit, limit)


def require_real(op: str, **arrays: Array | None) -> None:
    for name, x in arrays.items():
        if x is not None and jnp.iscomplexobj(x):
            raise TypeError(
                f"{op}: {name} must be real, but is {describe(x)}. "
                "Apply it to the real and imaginary parts in turn."
            )


def require_order(name: str, x: Array) -> None:
    if jnp.iscomplexobj(x):
        raise TypeError(
            f"{name}: x is {describe(x)}, and complex numbers have no order. "
            "Use its real part or its absolute value."
        )


def unit_for(length: Array) -> Array:
    """A power of two near the length, or 1 if that is 0 or not finite.

    Round a pole, the k-th derivative goes as `length ** -k`. It leaves the float range long before
    its product with k tangents does, so each order after the first is taken in this unit.
    """
    info = jnp.finfo(length.dtype)
    bits = lax.bitcast_convert_type(length, f"int{info.bits}") & -(1 << info.nmant)
    power = jnp.minimum(lax.bitcast_convert_type(bits, length.dtype), 1 / info.tiny)
    return jnp.where((power > 0) & (length < jnp.inf), power, 1)
