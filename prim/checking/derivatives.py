"""Derivatives of any order, projected on random directions so that each costs one pass.

A *point* is f's inputs followed by one cotangent w for each output. Reverse mode differentiates
<w, f(x)> in all of the point, so order 2 exercises every result of a double-grad rule.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from prim.checking.subject import Flat
from prim.graph import autodiff
from prim.graph.types import Mask, Values
from prim.graph.values import compact, masked, selected

Arrays = Sequence[Any]


def pairing(xs: Arrays, ys: Arrays) -> Any:
    """The pairing under which a JAX gradient gives a directional derivative."""
    terms = [jnp.sum(x * y, dtype=jnp.promote_types(x.dtype, "float32")) for x, y in zip(xs, ys)]
    return sum(term.real for term in terms)


def projected(f: Flat, count: int) -> Callable[[Arrays], Any]:
    """point -> <w, f(x)>, for an f of `count` inputs."""
    return lambda point: pairing(point[count:], f(point[:count]))


def reverse(f: Flat, count: int, order: int) -> Callable[[Arrays, Arrays], list[Values]]:
    """(point, direction) -> for each order, the gradient of the last one along the direction."""

    def gradients(point: Arrays, direction: Arrays) -> list[Values]:
        def level(point: Arrays, k: int) -> tuple[Any, list[Values]]:
            if k == 0:
                return projected(f, count)(point), []
            gradient, lower = jax.grad(level, has_aux=True)(point, k - 1)
            return pairing(gradient, direction), [*lower, gradient]

        return level(list(point), order)[1]

    return gradients


def forward(f: Flat, order: int) -> Callable[[Arrays, Arrays], list[Values]]:
    """(inputs, direction) -> f's outputs, and their derivatives of each order along it."""

    def derivatives(inputs: Arrays, direction: Arrays) -> list[Values]:
        def level(inputs: Arrays, k: int) -> tuple[Values, list[Values]]:
            if k == 0:
                return f(inputs), []
            step = lambda inputs: level(inputs, k - 1)
            last, tangent, lower = jax.jvp(step, [inputs], [list(direction)], has_aux=True)
            return tangent, [*lower, last]

        top, lower = level(list(inputs), order)
        return [*lower, top]

    return derivatives


def forward_over_reverse(f: Flat, count: int) -> Callable[[Arrays, Arrays], Values]:
    """Order 2 of `reverse`, the way `jax.hessian` takes it."""
    gradient = jax.grad(projected(f, count))
    return lambda point, direction: jax.jvp(gradient, [list(point)], [list(direction)])[1]


def with_some_outputs(f: Flat, count: int, outputs: Mask, point: Arrays) -> Values:
    """Order 1 in the inputs, with the other outputs' cotangents absent."""
    seeds = masked(point[count:], outputs)
    return autodiff.pull_back(lambda *xs: f(xs), point[:count], (True,) * count, seeds)


def with_some_inputs(f: Flat, inputs: Mask, point: Arrays, direction: Arrays) -> Values:
    """Order 2, with the cotangents of the other inputs' gradients absent."""
    count = len(inputs)

    def along(point: Arrays) -> Any:
        gradient = autodiff.pull_back(lambda *xs: f(xs), point[:count], inputs, point[count:])
        return pairing(compact(gradient), selected(direction[:count], inputs))

    return jax.grad(along)(list(point))


def under_vmap(f: Flat, neighbour: Arrays) -> Flat:
    """f, computed as the first of two examples that share every second input."""

    def first(inputs: Arrays) -> Values:
        axes = [None if i % 2 else 0 for i in range(len(inputs))]
        pairs = [x if a is None else jnp.stack([x, y]) for x, y, a in zip(inputs, neighbour, axes)]
        return [out[0] for out in jax.vmap(f, [axes])(pairs)]

    return first


def uneven(like: Any) -> Any:
    """A direction whose entries all differ, so that no symmetry hides a fault."""
    entries = 1 + jnp.sin(1 + jnp.arange(math.prod(like.shape))) / 2
    return entries.reshape(like.shape).astype(like.dtype)
