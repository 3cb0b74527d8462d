"""What the rules of ops that reduce over axes share."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from prim.ops._arguments import Shape, some_axes
from prim.ops._precision import summable


def axes_of(axis: Any, shape: Shape) -> Shape:
    return some_axes("reduction", axis, len(shape))


def with_axes(reduced: Array, axes: Shape, keepdim: bool) -> Array:
    """A result or its cotangent with the reduced axes back, at size 1."""
    return reduced if keepdim else jnp.expand_dims(reduced, axes)


def inner(a: Array, b: Array, axes: Shape, keepdim: bool = True) -> Array:
    return jnp.sum(a * b, axes, keepdims=keepdim)


def tied(x: Array, out: Array, axes: Shape, keepdim: bool) -> tuple[Array, Array]:
    """1 at the entries that equal the extreme, and how many of them there are."""
    chosen = (x == with_axes(out, axes, keepdim)).astype(summable(x).dtype)
    return chosen, jnp.sum(chosen, axes, keepdims=keepdim)


def dominant(p: Array) -> Array:
    """1 at the entry, if any, that holds most of the probability, and so has lost `1 - p`; else 0.

    This is arithmetic, because XLA fuses that into a sum on CPU, but not a comparison or a select.
    """
    return jnp.zeros_like(p) if jnp.iscomplexobj(p) else jnp.floor(p + 0.25)


def less_mean(p: Array, v: Array, axes: Shape) -> Array:
    """v, less its mean under the probabilities p.

    Where one probability is 1 - d, that entry cancels to about d. The first pass leaves an error
    no larger than that, even if d is far below the rounding unit, and the second takes it off.
    """
    v = v - inner(p, v, axes)
    return v - inner(p, v, axes)
