"""A value's Taylor coefficients along many directions at once."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from prim.graph.bodies import Carrier
from prim.graph.types import Value
from prim.graph.values import add_all

# Up to this many directions are kept as separate arrays. Then every elementwise step is a plain
# loop and a sum over the directions is a few additions, which fuse where a reduction does not.
_SEPARATE = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """One coefficient of a few directions, as an array for each."""

    parts: tuple[Value, ...]

    def _pairs(self, other: Value) -> Value:
        return zip(
            self.parts, other.parts if isinstance(other, Bundle) else itertools.repeat(other)
        )

    def __add__(self, other: Value) -> "Bundle":
        return Bundle(tuple(a + b for a, b in self._pairs(other)))

    def __mul__(self, other: Value) -> "Bundle":
        return Bundle(tuple(a * b for a, b in self._pairs(other)))


@dataclass(frozen=True, eq=False)
class Jet:
    """A coefficient known to be zero is None.

    Attributes:
        value: the coefficient of order 0.
        along: those of orders 1, 2, ... Each is an array for one direction, a bundle for a few,
            and an array with a leading axis of slots for many.
        top: the highest coefficient, summed over the directions, if the space is collapsed.
        slots: the direction in each slot of each entry, as `slots.py` describes.
    """

    value: Value
    along: tuple[Value, ...]
    top: Value = None
    slots: np.ndarray | None = None

    def map_along(self, f: Callable[[Value], Value], slots: np.ndarray | None) -> "Jet":
        return replace(self, along=tuple(c if c is None else f(c) for c in self.along), slots=slots)


@dataclass(frozen=True, eq=False)
class Space:
    """What is propagated: up to which order, and along how many directions (None: just one).

    The top coefficient enters every equation linearly, so a weighted sum of it over the directions
    can be propagated in its place (collapsed Taylor mode, arXiv 2505.13644).
    """

    order: int
    count: int | None = None
    collapsed: bool = False
    weights: Value = None  # of each direction in that sum; None means 1

    @property
    def depth(self) -> int:
        """How many coefficients are kept direction by direction."""
        return self.order - self.collapsed

    @property
    def is_stacked(self) -> bool:
        """Whether coefficients have a leading axis of slots."""
        return self.count is not None and self.count > _SEPARATE

    def each(self, f: Callable[[Value], Value], coefficients: Value) -> Value:
        """f for each slot of a pytree of coefficients."""
        if self.count is None or not jax.tree.leaves(coefficients):
            return f(coefficients)
        if self.is_stacked:
            return jax.vmap(f)(coefficients)
        is_bundle = lambda node: isinstance(node, Bundle)
        part = lambda d: jax.tree.map(lambda c: c.parts[d], coefficients, is_leaf=is_bundle)
        return jax.tree.map(lambda *parts: Bundle(parts), *(f(part(d)) for d in range(self.count)))

    def lift(self, x: Value) -> Value:
        """A value that is the same for all slots, so that it multiplies a coefficient."""
        if x is None or self.count is None:
            return x
        return x[None] if self.is_stacked else Bundle((x,) * self.count)

    def repeated(self, x: Value) -> Value:
        """The coefficient that is x in every direction."""
        return jnp.broadcast_to(x, (self.count, *x.shape)) if self.is_stacked else self.lift(x)

    def from_rows(self, rows: Value) -> Value:
        """The coefficient that has one row of an array for each direction."""
        if self.count is None:
            return rows[0]
        return rows if self.is_stacked else Bundle(tuple(rows))

    def rows(self, coefficient: Value) -> Value:
        if self.count is None:
            return jnp.asarray(coefficient)[None]
        return coefficient if self.is_stacked else jnp.stack(coefficient.parts)

    def total(self, coefficient: Value, slots: np.ndarray | None) -> Value:
        """The weighted sum over the slots."""
        if coefficient is None:
            return None
        if isinstance(coefficient, Bundle):
            if self.weights is None:
                return add_all(coefficient.parts)
            return add_all(map(_weighted, coefficient.parts, self.weights))
        if self.weights is not None:
            xp = np if isinstance(self.weights, np.ndarray) else jnp
            dense = np.arange(len(self.weights)).reshape(-1, *[1] * (coefficient.ndim - 1))
            is_dense = slots is None or len(slots) == len(self.weights)
            weights = xp.append(self.weights, 0)[dense if is_dense else slots]
            coefficient = _weighted(coefficient, weights)
        return coefficient.sum(0)


@dataclass(frozen=True)
class Triples(Carrier):
    """A value crosses control flow as (value, along, top), with None for a zero."""

    space: Space

    def value(self, x: Value) -> Value:
        return x[0]

    def filled(self, x: Value, like: Value) -> Value:
        zero = lambda: jnp.zeros_like(x[0])
        lacks = lambda c, d: c is None and d is not None
        along = (self.space.repeated(zero()) if lacks(c, d) else c for c, d in zip(x[1], like[1]))
        return x[0], tuple(along), zero() if lacks(x[2], like[2]) else x[2]

    def swapped(self, x: Value) -> Value:
        """Steps and slots each want to be the first axis."""
        swap = lambda c: jnp.swapaxes(c, 0, 1) if self.space.is_stacked else c
        return x[0], jax.tree.map(swap, x[1]), x[2]

    def spec(self, spec: PartitionSpec) -> Value:
        return spec, PartitionSpec(*[None] * self.space.is_stacked, *spec), spec


def _weighted(coefficient: Value, weights: Value) -> Value:
    """A direction of weight 0 is there for the gradient alone, and may be infinite at the top."""
    if not isinstance(weights, jax.core.Tracer) and not np.all(weights):
        coefficient = jnp.where(weights != 0, coefficient, 0)
    return coefficient * weights.astype(coefficient.dtype)
