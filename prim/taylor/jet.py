"""A value's Taylor coefficients along many directions at once."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.taylor.series import add_all

_UNROLLED = 4  # a few additions fuse with their neighbours; a reduction does not


@dataclass(frozen=True, eq=False)
class Jet:
    """A coefficient known to be zero is None.

    Attributes:
        value: the coefficient of order 0.
        along: those of orders 1, 2, ... Each has a leading axis of slots, if there are many
            directions.
        top: the highest coefficient, summed over the directions, if the space is collapsed.
        slots: the direction in each slot of each entry, if the entries depend on few directions.
            None means that slot d holds direction d everywhere.
    """

    value: Any
    along: tuple[Any, ...]
    top: Any = None
    slots: np.ndarray | None = field(default=None)

    def map_along(self, f: Callable[[Any], Any], slots: np.ndarray | None) -> "Jet":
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
    weights: Any = None  # of each direction in that sum; None means 1

    @property
    def depth(self) -> int:
        """How many coefficients are kept direction by direction."""
        return self.order - self.collapsed

    def each(self, f: Callable[[Any], Any], coefficients: Any) -> Any:
        """f for each slot of a pytree of coefficients."""
        if self.count is None or not jax.tree.leaves(coefficients):
            return f(coefficients)
        return jax.vmap(f)(coefficients)

    def lift(self, x: Any) -> Any:
        """A value that is the same for all slots, so that it broadcasts against a coefficient."""
        return x if x is None or self.count is None else x[None]

    def total(self, coefficient: Any, slots: np.ndarray | None) -> Any:
        """The weighted sum over the slots."""
        if coefficient is None:
            return None
        if self.weights is not None:
            xp = np if isinstance(self.weights, np.ndarray) else jnp
            dense = np.arange(len(self.weights)).reshape(-1, *[1] * (coefficient.ndim - 1))
            weights = xp.append(self.weights, 0)[dense if slots is None else slots]
            coefficient = coefficient * weights.astype(coefficient.dtype)
        if len(coefficient) <= _UNROLLED:
            return add_all(jnp.unstack(coefficient))
        return coefficient.sum(0)
