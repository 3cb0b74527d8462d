"""A value's Taylor coefficients along many directions at once."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph.index_maps import numpy_for
from prim.graph.types import Value
from prim.graph.values import add_all, compact, masked

# Up to this many directions are kept as separate arrays. Then every elementwise step is a plain
# loop and a sum over the directions is a few additions, which fuse where a reduction does not.
_SEPARATE = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bundle:
    """One coefficient of a few directions, as an array for each, or None where it is zero."""

    parts: tuple[Value, ...]

    @staticmethod
    def of(parts: Iterable[Value]) -> "Bundle | None":
        parts = tuple(parts)
        return Bundle(parts) if compact(parts) else None

    def __add__(self, other: "Bundle") -> Value:
        return Bundle.of(map(add_all, zip(self.parts, other.parts)))

    def __mul__(self, factor: float) -> Value:
        return Bundle.of(None if part is None else part * factor for part in self.parts)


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

    Attributes:
        weights: of each direction in that sum; None means 1.
        mirrored: whether the directions are a, a + b and a - b, and the last two are held as the
            even and the odd part of their coefficients.
        is_inner: whether the coefficients will be expanded again, in other variables.
    """

    order: int
    count: int | None = None
    collapsed: bool = False
    weights: Value = None
    mirrored: bool = False
    is_inner: bool = False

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
        results = (f(part(d)) for d in range(self.count))
        return jax.tree.map(lambda *parts: Bundle.of(parts), *results, is_leaf=lambda c: c is None)

    def lift(self, x: Value) -> Value:
        """A value that is the same for all slots, so that it multiplies a coefficient."""
        if x is None or self.count is None:
            return x
        if self.mirrored:
            return Bundle((x,) * (self.count - 1) + (None,))
        return x[None] if self.is_stacked else Bundle((x,) * self.count)

    def dot(
        self,
        xs: Iterable[Value],
        ys: Iterable[Value],
        multiply: Callable[..., Value] = operator.mul,
    ) -> Value:
        """The sum of the products of coefficients, slot by slot."""

        def product(x: Value, y: Value) -> Value:
            if x is None or y is None or not isinstance(x, Bundle):
                return None if x is None or y is None else multiply(x, y)
            parts = list(map(product, x.parts, y.parts))
            if self.mirrored:
                odd = add_all(map(product, x.parts[-2:], y.parts[:-3:-1]))
                parts[-2:] = add_all(parts[-2:]), odd
            return Bundle.of(parts)

        return add_all(map(product, xs, ys))

    def from_rows(self, rows: Value, slots: np.ndarray | None = None) -> Value:
        """The coefficient that has one row of an array for each slot."""
        if self.count is None:
            return rows[0]
        return rows if self.is_stacked else self.pruned(Bundle(tuple(rows)), slots)

    def pruned(self, coefficient: Value, slots: np.ndarray | None) -> Value:
        """Without the arrays of the directions that no entry depends on."""
        if slots is None or not isinstance(coefficient, Bundle):
            return coefficient
        return Bundle.of(masked(coefficient.parts, [(s < len(slots)).any() for s in slots]))

    def shared(self, first: Value) -> Value:
        """The first coefficient of the mirrored pair's even part is the axis's own."""
        return Bundle.of(first.parts[k] for k in (0, 0, 2)) if self.mirrored and first else first

    def rows(self, coefficient: Value) -> Value:
        if self.count is None:
            return jnp.asarray(coefficient)[None]
        if self.is_stacked:
            return coefficient
        zero = jnp.zeros_like(compact(coefficient.parts)[0])
        return jnp.stack([zero if part is None else part for part in coefficient.parts])

    def weighted(self, coefficient: Value, slots: np.ndarray | None) -> Value:
        """Each slot times its direction's weight."""
        if coefficient is None or self.weights is None:
            return coefficient
        if isinstance(coefficient, Bundle):
            return Bundle.of(map(_weighted, coefficient.parts, self.weights))
        if slots is None or len(slots) == len(self.weights):
            return _weighted(coefficient, self.weights.reshape(-1, *[1] * (coefficient.ndim - 1)))
        return _weighted(coefficient, numpy_for(self.weights).append(self.weights, 0)[slots])

    def total(self, coefficient: Value, slots: np.ndarray | None) -> Value:
        """The weighted sum over the slots."""
        terms = self.weighted(coefficient, slots)
        if terms is None:
            return None
        return add_all(terms.parts) if isinstance(terms, Bundle) else terms.sum(0)


def _weighted(coefficient: Value, weights: Value) -> Value:
    """A direction of weight 0 is there for the gradient alone, and may be infinite at the top."""
    is_known = not isinstance(weights, jax.core.Tracer)
    if coefficient is None or (is_known and not np.any(weights)):
        return None
    if is_known and not np.all(weights):
        coefficient = jnp.where(weights != 0, coefficient, 0)
    return coefficient * weights.astype(coefficient.dtype)


def jet_or_array(value: Value, along: Iterable[Value], top: Value, slots: Value = None) -> Value:
    along = tuple(along)
    return Jet(value, along, top, slots) if compact([*along, top]) else value


def value_of(x: Value) -> Value:
    return x.value if isinstance(x, Jet) else x
