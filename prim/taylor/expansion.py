"""A function's Taylor expansion at a point, from which each operator reads its result."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util

from prim.core.arguments import Point
from prim.graph import jaxprs, tracing
from prim.graph.bodies import source_of
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.equations import name_of
from prim.graph.types import Array, Jaxpr, Value, Values
from prim.graph.values import add_all
from prim.rewriting.transform import rewritten
from prim.taylor import directions as stencils
from prim.taylor import slots
from prim.taylor.directions import Direction, Stencil
from prim.taylor.interpreter import Interpreter, NoSeries
from prim.taylor.jet import Jet, Space, value_of
from prim.taylor.reverse import by_nested_grad
from prim.taylor.seeds import Directions
from prim.taylor.under_vmap import in_tiles

_FLOAT16_ORDER = 7  # 1 / 8! is below its smallest normal number


def expanded(
    name: str, point: Point, key: Hashable, take: Callable[..., Any], *extra: Value
) -> tuple[Any, Values]:
    """`take(f's expansion, *extra)`, compiled, and f's aux as arrays. `key` stands for `take`."""
    (arrays, tree), size, wanted = jax.tree.flatten(extra), len(point.leaves), len(point.outs)

    def run(is_reversed: bool) -> tuple[Any, Values]:
        def compute(jaxpr: Jaxpr, args: Values) -> tuple[Any, Values]:
            args, more = args[: len(jaxpr.invars)], args[len(jaxpr.invars) :]
            with Settings.current().lenient().entered():
                f = Expansion(
                    name, rewritten(jaxpr), args[:-size], args[-size:], wanted, is_reversed
                )
                operator = lambda: (take(f, *jax.tree.unflatten(tree, more)), f.aux)
                return in_tiles(operator, jaxpr, sum(x.size for x in point.leaves))

        whole_key = name, key, tree, size, wanted, is_reversed
        return run_compiled(whole_key, compute, point.jaxpr, [*point.operands, *arrays])

    try:
        return run(is_reversed=False)
    except slots.TooLarge as error:
        raise ValueError(
            f"{name}: this needs {error}, which is past the limit of {slots.MAX_NUMBERS:,} "
            "numbers. Estimate it with samples= and key= (laplacian, biharmonic and divergence "
            "take them), or differentiate in fewer entries."
        ) from None
    except NoSeries as failure:
        try:
            return run(is_reversed=True)
        except Exception as error:
            eqn = failure.eqn
            called = f"{name_of(eqn)} at {source_info_util.summarize(eqn.source_info)}"
            culprit = source.func_src_info if (source := source_of(eqn)) else called
            cause = next(iter(str(error).splitlines()), type(error).__name__)
            raise NotImplementedError(
                f"{name}: {point.name} cannot be differentiated this often, by Taylor mode or by "
                f"nested jax.grad, because of {culprit}. JAX says: {cause} Give that function a "
                "jax.custom_jvp rule that can itself be differentiated. For diffrax, pass "
                "adjoint=diffrax.ForwardMode()."
            ) from error


@dataclass
class Expansion:
    """f at a point. Each method gives a list, with an item for each array of f's result.

    Attributes:
        jaxpr: from `fixed` and `xs` to the `wanted` arrays of f's result, and those of its aux.
        aux: those last, once a method has run.
    """

    name: str
    jaxpr: Jaxpr
    fixed: Values
    xs: Values
    wanted: int
    is_reversed: bool
    aux: Any = None

    def jets(self, space: Space, seeds: Values) -> list[Jet]:
        """With a row of coefficients for each slot."""
        if space.order > _FLOAT16_ORDER and any(x.dtype == np.float16 for x in self.xs):
            raise TypeError(
                f"{self.name}: x is float16, whose range ends at order {_FLOAT16_ORDER}, but the "
                f"order is {space.order}. Use float32."
            )
        args = [*self.fixed, *(seeds if space.order else self.xs)]
        if self.is_reversed:
            outs = by_nested_grad(space, self.jaxpr, args, self.wanted)
        else:
            outs = Interpreter(space).run(self.jaxpr, args)
        self.aux = list(map(value_of, outs[self.wanted :]))
        jets = [y if isinstance(y, Jet) else Jet(y, (None,) * space.depth) for y in outs]
        return [jet.map_along(space.rows, jet.slots) for jet in jets[: self.wanted]]

    def _dense(self, space: Space, directions: Directions) -> list[Jet]:
        """With a row for each direction."""
        jets = self.jets(space, directions.seeds(space, self.xs) if space.order else [])
        return [slots.realigned(jet, None, directions.total) for jet in jets]

    def _axes(self) -> Directions:
        return Directions.axes(np.arange(sum(x.size for x in self.xs)))

    def up_to(self, order: int) -> list[Values]:
        """The value and each derivative, for a scalar x."""
        jets, orders = self._dense(Space(order), self._axes()), range(1, order + 1)
        derivatives = ([_term(jet, k, 0, float(math.factorial(k))) for jet in jets] for k in orders)
        return [list(map(value_of, jets)), *derivatives]

    def partials(self, indices: Sequence[Sequence[int]]) -> list[Values]:
        recipes = list(map(stencils.for_partial, indices))
        orders: dict[Direction, int] = {}
        for index, recipe in zip(indices, recipes):
            orders.update({d: max(len(index), orders.get(d, 0)) for d in recipe})
        found: dict[Direction, tuple[list[Jet], int]] = {}  # the jets that hold it, and its row
        for order in sorted(set(orders.values())) or [0]:  # no direction goes higher than it must
            group = [direction for direction in orders if orders[direction] == order]
            steps = [(step, row, entry) for row, d in enumerate(group) for entry, step in d]
            directions = Directions(len(group), *np.array(steps, int).reshape(-1, 3).T)
            jets = self._dense(Space(order, len(group)), directions)
            found.update({direction: (jets, row) for row, direction in enumerate(group)})

        def leaf(i: int, order: int, recipe: dict[Direction, float]) -> Array:
            terms = (_term(found[d][0][i], order, found[d][1], w) for d, w in recipe.items())
            return add_all(terms) if order else jets[i].value

        return [
            [leaf(i, len(index), recipe) for i in range(len(jets))]
            for index, recipe in zip(indices, recipes)
        ]

    def summed(self, order: int, stencil: Stencil) -> tuple[list[Jet], Values]:
        """The jets, and the stencil's weighted sum of derivatives of this order."""
        weights, factor = stencil.weights, float(math.factorial(order))
        if isinstance(weights, np.ndarray) and (weights == weights[0]).all():
            weights, factor = None, factor * stencil.weights[0].item()
        space = Space(order, stencil.directions.total, True, weights)
        jets = self.jets(space, stencil.directions.seeds(space, self.xs))
        return jets, [times(jet.top, factor, jet.value) for jet in jets]

    def twice(self, first: Stencil, second: Stencil) -> Values:
        """One Laplacian of another."""

        def once(*args: Value) -> Values:
            inner = replace(self, fixed=[*args[: len(self.fixed)]], xs=[*args[len(self.fixed) :]])
            return [*inner.summed(2, first)[1], *inner.aux]

        jaxpr = tracing.trace(once, self.jaxpr.in_avals).jaxpr
        body, closed_over = jaxprs.without_tracers(jaxpr)
        outer = replace(self, jaxpr=body, fixed=[*closed_over, *self.fixed])
        totals, self.aux = outer.summed(2, second)[1], outer.aux
        return totals

    def gradient(self, jet: Jet, stencil: Stencil) -> Values:
        first = slots.realigned(jet, None, stencil.directions.total).along[0]
        if first is not None and stencil.to_gradient is not None:
            to_gradient = stencil.to_gradient.astype(first.dtype)
            first = jnp.tensordot(to_gradient, first, 1, precision="highest")
        return self._like_point(first, jet.value)

    def diagonal(self) -> list[Values]:
        axes = self._axes()
        jets = self._dense(Space(2, axes.total), axes)
        return [self._like_point(c if (c := y.along[1]) is None else 2 * c, y.value) for y in jets]

    def _like_point(self, rows: Value, out: Array) -> Values:
        """From a row for each entry of the point, an `out.shape + x.shape` for each array."""
        shapes = [jnp.shape(out) + x.shape for x in self.xs]
        if rows is None:
            return [jnp.zeros_like(out, shape=shape) for shape in shapes]
        parts = jnp.split(
            jnp.moveaxis(rows, 0, -1), np.cumsum([x.size for x in self.xs[:-1]], dtype=int), -1
        )
        return list(map(jnp.reshape, parts, shapes))

    def divergence(self, stencil: Stencil) -> Array:
        """The weighted sum of v J v. Each entry of the result is read in its own entry's slots."""
        count = stencil.directions.total
        space = Space(1, count, False, stencil.weights)
        seeds = stencil.directions.seeds(space, self.xs)
        jets = self.jets(space, seeds)
        total = jnp.zeros((), jnp.result_type(*map(value_of, jets)))
        for seed, jet in zip(seeds, jets):
            if isinstance(seed, Jet) and jet.along[0] is not None:
                own, first = (
                    space.rows(seed.along[0]),
                    slots.realigned(jet, seed.slots, count).along[0],
                )
                terms = jnp.where(own != 0, first, 0)
                total += space.weighted(terms, seed.slots).sum()
        return total


def _term(jet: Jet, order: int, row: int, factor: float) -> Array:
    rows = jet.along[order - 1]
    return times(None if rows is None else rows[row], factor, jet.value)


def times(coefficient: Value, factor: float, like: Value) -> Array:
    if coefficient is None:
        return jnp.zeros_like(like)
    dtype = jnp.result_type(like)
    wide = np.promote_types(dtype, np.float32)  # 9! overflows float16
    return (jnp.asarray(coefficient).astype(wide) * factor).astype(dtype)
