"""A function's Taylor expansion at a point, from which each operator reads its result."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph import compat, tracing
from prim.graph.compat import Settings
from prim.graph.types import Array, Value
from prim.graph.values import add_all
from prim.rewriting.rewriter import rewritten
from prim.taylor import directions as stencils
from prim.taylor import slots
from prim.taylor.directions import Direction, Stencil
from prim.taylor.interpreter import Interpreter
from prim.taylor.jet import Jet, Space

_FLOAT16_ORDER = 7  # 1 / 8! is below its smallest normal number


class Expansion:
    """f, traced at x. f returns `(out, aux)`, and each method but `jets` gives pytrees like `out`.

    Attributes:
        aux: f's second result, once a method has run.
    """

    def __init__(self, name: str, f: Callable[[Any], tuple[Any, Any]], x: jax.Array) -> None:
        self._tree: Any

        def leaves(x: Any) -> Any:
            out, aux = f(x)
            flat, self._tree = jax.tree.flatten(out)
            return list(map(jnp.asarray, flat)), aux

        jaxpr, _, self._build = tracing.stage(leaves, (x,), {})
        self.name, self.x, self._jaxpr = name, x, rewritten(jaxpr)

    def jets(self, space: Space, directions: Value) -> list[Jet]:
        """The jets of f's leaves, with a row of coefficients for each row of `directions`."""
        if self.x.dtype == np.float16 and space.order > _FLOAT16_ORDER:
            raise TypeError(
                f"{self.name}: x is float16, whose range ends at order {_FLOAT16_ORDER}, but the "
                f"order is {space.order}. Use float32."
            )
        seed = self._seed(space, directions) if space.order else self.x
        with Settings.current().lenient().entered():
            outs = Interpreter(space).run(self._jaxpr, [seed])
        jets = [y if isinstance(y, Jet) else Jet(y, (None,) * space.depth) for y in outs]
        self.aux = self._build([jet.value for jet in jets])[1]
        return [jet.map_along(space.rows, None) for jet in jets[: self._tree.num_leaves]]

    def _seed(self, space: Space, directions: Value) -> Jet:
        x, where = self.x, None
        if isinstance(directions, np.ndarray):
            directions, where = slots.for_directions(directions, x.shape)
        first = space.from_rows(directions.reshape((len(directions), *x.shape)).astype(x.dtype))
        first = jax.tree.map(lambda c: compat.vary(c, compat.varying_axes(jax.typeof(x))), first)
        return Jet(x, (first, *[None] * (space.depth - 1)), None, where)

    def _like_out(self, leaves: Iterable[Any]) -> Any:
        return jax.tree.unflatten(self._tree, list(leaves))

    def up_to(self, order: int) -> tuple[Any, ...]:
        """The value and each derivative, for a scalar x."""
        jets = self.jets(Space(order), np.ones((1, 1)))
        derivatives = (
            self._like_out(_term(jet, k, 0, float(math.factorial(k))) for jet in jets)
            for k in range(1, order + 1)
        )
        return self._like_out(jet.value for jet in jets), *derivatives

    def partials(self, indices: Sequence[Sequence[int]]) -> tuple[Any, ...]:
        recipes = [stencils.for_partial(index, self.x.size) for index in indices]
        orders: dict[Direction, int] = {}
        for index, recipe in zip(indices, recipes):
            orders.update({d: max(len(index), orders.get(d, 0)) for d in recipe})
        found: dict[Direction, tuple[list[Jet], int]] = {}  # the jets that hold it, and its row
        for order in sorted(set(orders.values())) or [0]:  # no direction goes higher than it must
            group = [direction for direction in orders if orders[direction] == order]
            jets = self.jets(Space(order, len(group)), np.array(group, float))
            found.update({direction: (jets, row) for row, direction in enumerate(group)})

        def leaf(i: int, order: int, recipe: dict[Direction, float]) -> Any:
            terms = (_term(found[d][0][i], order, found[d][1], w) for d, w in recipe.items())
            return add_all(terms) if order else jets[i].value

        return tuple(
            self._like_out(leaf(i, len(index), recipe) for i in range(len(jets)))
            for index, recipe in zip(indices, recipes)
        )

    def summed(self, order: int, stencil: Stencil) -> Any:
        """The stencil's weighted sum of derivatives of this order."""
        return self._summed(order, stencil)[1]

    def summed_with_gradient(self, order: int, stencil: Stencil) -> tuple[Any, Any, Any]:
        """The value, the gradient and that sum."""
        jets, total = self._summed(order, stencil)
        gradient = self._like_out(self._gradient(jet, stencil) for jet in jets)
        return self._like_out(jet.value for jet in jets), gradient, total

    def _summed(self, order: int, stencil: Stencil) -> tuple[list[Jet], Any]:
        weights, factor = stencil.weights, float(math.factorial(order))
        if isinstance(weights, np.ndarray) and len(set(weights.tolist())) == 1:
            weights, factor = None, factor * stencil.weights[0].item()
        jets = self.jets(Space(order, len(stencil.directions), True, weights), stencil.directions)
        return jets, self._like_out(_times(jet.top, factor, jet.value) for jet in jets)

    def _gradient(self, jet: Jet, stencil: Stencil) -> Any:
        shape, first = jnp.shape(jet.value) + self.x.shape, jet.along[0]
        if first is None:
            return jnp.zeros_like(jet.value, shape=shape)
        if stencil.to_gradient is not None:
            to_gradient = stencil.to_gradient.astype(first.dtype)
            first = jnp.tensordot(to_gradient, first, 1, precision="highest")
        return jnp.moveaxis(first, 0, -1).reshape(shape)


def _term(jet: Jet, order: int, row: int, factor: float) -> Array:
    rows = jet.along[order - 1]
    return _times(None if rows is None else rows[row], factor, jet.value)


def _times(coefficient: Value, factor: float, like: Value) -> Array:
    if coefficient is None:
        return jnp.zeros_like(like)
    dtype = jnp.result_type(like)
    wide = np.promote_types(dtype, np.float32)  # 9! overflows float16
    return (jnp.asarray(coefficient).astype(wide) * factor).astype(dtype)
