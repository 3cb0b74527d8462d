"""Checks and conversions of the arguments that many ops share."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from prim.core.errors import describe

Shape = tuple[int, ...]


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def integer(op: str, name: str, value: Any) -> Any:
    """A whole number, which may be a symbolic size."""
    if type(value) is int or jax.export.is_symbolic_dim(value):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{op}: {name} must be an integer, but is {value!r}.") from None


def integers(op: str, name: str, values: Any) -> Shape:
    """One whole number or several, as a tuple."""
    several = hasattr(values, "__iter__")
    return tuple(integer(op, name, value) for value in (values if several else [values]))


def one_axis(op: str, axis: Any, ndim: int, name: str = "axis") -> int:
    """An axis counted from the front."""
    axis = integer(op, name, axis)
    if not -ndim <= axis < ndim:
        valid = f"Use one from {-ndim} to {ndim - 1}." if ndim else "Give it an array with an axis."
        raise ValueError(f"{op}: {name} is {axis}, but the array has {ndim} axes. {valid}")
    return axis % ndim


def some_axes(op: str, axis: Any, ndim: int, name: str = "axis") -> Shape:
    """Distinct axes counted from the front. As in Paddle, None and [] mean all of them."""
    given = () if axis is None else integers(op, name, axis)
    if not given or (ndim == 0 and given in ((0,), (-1,))):
        return tuple(range(ndim))
    axes = tuple(one_axis(op, a, ndim, name) for a in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: {name} is {axis}, which repeats an axis. Name each axis once.")
    return axes


def common_shape(op: str, **arrays: Any) -> Shape:
    """The shape that the arrays broadcast to."""
    try:
        return jnp.broadcast_shapes(*(jnp.shape(array) for array in arrays.values()))
    except ValueError:
        got = " and ".join(f"{name} of shape {jnp.shape(a)}" for name, a in arrays.items())
        raise ValueError(
            f"{op}: {got} do not broadcast together. "
            "Make their trailing sizes equal, or 1 where they differ."
        ) from None


def stored_as(op: str, name: str, value: Array, x: Array) -> Array:
    """A value in the dtype of the array x that it is written into."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    rank = lambda a: [jnp.issubdtype(a.dtype, kind) for kind in kinds].index(True)
    is_python_number = jax.typeof(value).weak_type and not jnp.iscomplexobj(value)
    if rank(value) > rank(x) and not is_python_number:
        raise TypeError(
            f"{op}: {name} is {describe(value)}, which x, a {describe(x)}, cannot hold. "
            f"Cast x or {name} first."
        )
    return (
        value if jax.typeof(value).weak_type and value.dtype == x.dtype else value.astype(x.dtype)
    )
