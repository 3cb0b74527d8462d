"""A function's Taylor expansion at a point, from which each operator reads its result."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from prim.core import units
from prim.core.arguments import Point
from prim.core.overhead import without_overhead
from prim.core.series import scaled
from prim.graph import jaxprs, tracing
from prim.graph.bodies import source_of
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.dataflow import is_inexact
from prim.graph.equations import name_of
from prim.graph.types import Array, Jaxpr, Mask, Value, Values
from prim.rewriting.transform import rewritten
from prim.taylor import directions as stencils
from prim.taylor import slots
from prim.taylor.directions import Stencil
from prim.taylor.forward_mode import in_both_modes
from prim.taylor.interpreter import Interpreter, NoSeries, NotMirrored
from prim.taylor.jet import Bundle, Jet, Space, value_of
from prim.taylor.reverse import by_nested_grad
from prim.taylor.rules_first import by_first_derivative, has_plain_primal
from prim.taylor.seeds import Directions
from prim.taylor.under_vmap import in_tiles

_FLOAT16_ORDER = 7  # 1 / 8! is below its smallest normal number
_WASTE = 32  # how many mixed partials may be computed for each that is asked for

Index = tuple[int, ...]  # the entries that a partial derivative is taken in, in turn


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
                if not is_reversed:
                    operator = partial(in_both_modes, operator, jaxpr)
                return in_tiles(operator, jaxpr, sum(x.size for x in point.leaves))

        whole_key = name, key, tree, size, wanted, is_reversed
        args = [*point.operands, *arrays]
        return without_overhead(partial(run_compiled, whole_key, compute, point.jaxpr, args))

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
    is_inner: bool = False

    def jets(self, space: Space, seeds: Values) -> list[Jet]:
        """With a row of coefficients for each slot."""
        return [jet.map_along(space.rows, jet.slots) for jet in self._run(space, seeds)]

    @property
    def _active(self) -> Mask:
        return (False,) * len(self.fixed) + (True,) * len(self.xs)

    def _run(self, space: Space, seeds: Values) -> list[Jet]:
        """Along shorter directions too, if constant factors take the coefficients out of range."""
        jets = self._expand(space, seeds)
        if not (gain := units.needed_gain(self.jaxpr, self._active, space.order)):
            return jets

        def shortened(x: Value) -> Value:
            if not isinstance(x, Jet):
                return x
            along = (scaled(c, 2.0 ** (-gain * k)) for k, c in enumerate(x.along, 1))
            return replace(x, along=jax.tree.map(lax.optimization_barrier, tuple(along)))

        def filled(y: Jet, other: Jet) -> Jet:
            *along, top = (
                jax.tree.map(partial(units.filled_in, gain=gain, order=min(k, space.order)), a, b)
                for k, (a, b) in enumerate(zip((*y.along, y.top), (*other.along, other.top)), 1)
            )
            return replace(y, along=tuple(along), top=top)

        return list(map(filled, jets, self._expand(space, list(map(shortened, seeds)))))

    def _expand(self, space: Space, seeds: Values) -> list[Jet]:
        if space.order > _FLOAT16_ORDER and any(x.dtype == np.float16 for x in self.xs):
            raise TypeError(
                f"{self.name}: x is float16, whose range ends at order {_FLOAT16_ORDER}, but the "
                f"order is {space.order}. Use float32."
            )
        args = [*self.fixed, *(seeds if space.order else self.xs)]
        space = replace(space, is_inner=self.is_inner)
        is_plain = has_plain_primal(self.jaxpr, self._active, space.order)
        if space.mirrored and (self.is_reversed or is_plain):
            raise NotMirrored
        if self.is_reversed:
            outs = by_nested_grad(space, self.jaxpr, args, self.wanted)
        elif is_plain:
            outs = by_first_derivative(space, self.jaxpr, args, self.wanted)
        else:
            outs = Interpreter(space).run(self.jaxpr, args)
        self.aux = list(map(value_of, outs[self.wanted :]))
        constant = (None,) * space.depth
        return [y if isinstance(y, Jet) else Jet(y, constant) for y in outs[: self.wanted]]

    def _of(self, take: Callable[["Expansion"], Values]) -> "Expansion":
        """The expansion of what `take` reads from this one, as a function of the point."""

        def results(*args: Value) -> Values:
            fixed, xs = list(args[: len(self.fixed)]), list(args[len(self.fixed) :])
            inner = replace(self, fixed=fixed, xs=xs, is_inner=True)
            return [*take(inner), *inner.aux]

        jaxpr = tracing.trace(results, self.jaxpr.in_avals).jaxpr
        body, closed_over = jaxprs.without_tracers(jaxpr)
        wanted = len(body.outvars) - len(self.jaxpr.outvars) + self.wanted
        return replace(self, jaxpr=body, fixed=[*closed_over, *self.fixed], wanted=wanted)

    def _dense(self, space: Space, directions: Directions) -> list[Jet]:
        """With a row for each direction."""
        jets = self.jets(space, directions.seeds(space, self.xs) if space.order else [])
        return [slots.realigned(jet, None, directions.total) for jet in jets]

    def _axes(self) -> Directions:
        return Directions.axes(np.arange(sum(x.size for x in self.xs)))

    def up_to(self, order: int) -> list[Values]:
        """The value and each derivative, for a scalar x."""
        return self.partials([(0,) * k for k in range(order + 1)])

    def partials(self, indices: Sequence[Index]) -> list[Values]:
        """A mixed one is a pure partial, in its last variable, of the partial in the others."""
        found = self._pure([index for index in indices if len(set(index)) < 2])
        for group in _groups([index for index in indices if index not in found]):
            firsts, lasts = ([*dict.fromkeys(part)] for part in zip(*map(_split, group)))
            outer = self._of(lambda f, firsts=firsts: sum(f.partials(firsts), []))  # type: ignore[misc]
            both, self.aux = outer._pure(lasts), outer.aux
            for index, (first, last) in zip(group, map(_split, group)):
                found[index] = both[last][firsts.index(first) * self.wanted :][: self.wanted]
        if self.aux is None:
            self._run(Space(0), [])
        return [found[index] for index in indices]

    def _pure(self, indices: Sequence[Index]) -> dict[Index, Values]:
        orders = {index[0]: len(index) for index in sorted(indices, key=len) if index}
        found: dict[Index, Values] = {}
        for order in sorted(set(orders.values())):  # no direction goes higher than it must
            entries = [entry for entry in orders if orders[entry] == order]
            space, axes = Space(order, len(entries)), Directions.axes(np.array(entries))
            jets = self._run(space, axes.seeds(space, self.xs))
            if space.is_stacked:
                jets = [slots.realigned(jet, None, axes.total) for jet in jets]
            found[()] = [jet.value for jet in jets]
            for index in (index for index in indices if index and index[0] in entries):
                found[index] = [_term(jet, len(index), entries.index(index[0])) for jet in jets]
        if () in indices and () not in found:
            found[()] = [jet.value for jet in self._run(Space(0), [])]
        return found

    def summed(
        self, order: int, stencil: Stencil, mirrored: bool = False
    ) -> tuple[list[Jet], Values]:
        """The jets, and the stencil's weighted sum of derivatives of this order."""
        if stencil.partners is not None:
            return self._with_partners(stencil)
        weights, factor = stencil.weights, float(math.factorial(order))
        if isinstance(weights, np.ndarray) and (weights == weights[0]).all():
            weights, factor = None, factor * stencil.weights[0].item()
        space = Space(order, stencil.directions.total, True, weights, mirrored)
        jets = self.jets(space, stencil.directions.seeds(space, self.xs))
        return jets, [times(jet.top, factor, jet.value) for jet in jets]

    def _with_partners(self, stencil: Stencil) -> tuple[list[Jet], Values]:
        """As v moves towards w, v H v changes by 2 v H w. No v H v is added in and taken away."""
        directions, weights, partners = stencil
        if self.is_reversed:
            return self._pair_by_pair(stencil)
        layouts: list[slots.Slots] = []

        def halves(values: Array) -> tuple[Values, Values]:
            jets, totals = self.summed(2, Stencil(directions._replace(values=values), weights / 2))
            layouts.extend(jet.slots for jet in jets)
            return totals, [[(jet.value, jet.along) for jet in jets], self.aux]

        values = jnp.asarray(directions.values, dtype := jnp.result_type(partners, *self.xs))
        _, totals, (parts, self.aux) = jax.jvp(
            halves, [values], [jnp.asarray(partners, dtype)], has_aux=True
        )
        jets = [Jet(value, along, None, where) for (value, along), where in zip(parts, layouts)]
        return jets, [t if is_inexact(t) else times(None, 1, y.value) for t, y in zip(totals, jets)]

    def _pair_by_pair(self, stencil: Stencil) -> tuple[list[Jet], Values]:
        (directions, weights, partners), size = stencil, self._axes().total

        def slopes(direction: Array, f: Expansion) -> Values:
            space = Space(1, 1)
            return [
                _term(y, 1, 0)
                for y in f._run(space, Directions(1, direction[None]).seeds(space, f.xs))
            ]

        one = lambda pair: slopes(pair[1], self._of(partial(slopes, pair[0])))
        firsts, seconds = (directions.matrix(v, size) for v in (directions.values, partners))
        terms = lax.map(one, (firsts, seconds * weights[:, None]))
        return self._dense(Space(1, directions.total), directions), [t.sum(0) for t in terms]

    def twice(self, first: Stencil, second: Stencil) -> Values:
        """One Laplacian of another."""
        outer = self._of(lambda f: f.summed(2, first)[1])
        totals, self.aux = outer.summed(2, second)[1], outer.aux
        return totals

    def biharmonic(self) -> Values:
        """In the plane, most functions have a way with half the work of two Laplacians."""
        size = self._axes().total
        if size == 1:
            return self.partials([(0,) * 4])[0]
        with suppress(NotMirrored):
            if size == 2:
                return self.summed(4, stencils.for_plane_biharmonic(), mirrored=True)[1]
        return self.twice(*[stencils.for_laplacian(np.ones(size))] * 2)

    def gradient(self, jet: Jet) -> Values:
        """From a jet along all the axes."""
        return self._like_point(slots.realigned(jet, None, self._axes().total).along[0], jet.value)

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
                own = space.rows(seed.along[0])
                first = slots.realigned(jet, seed.slots, count).along[0]
                terms = jnp.where(own != 0, first, 0)
                total += space.weighted(terms, seed.slots).sum()
        return total


def _split(index: Index) -> tuple[Index, Index]:
    """(the derivatives in the other variables, those in its last)."""
    return tuple(i for i in index if i != index[-1]), (index[-1],) * index.count(index[-1])


def _groups(indices: Sequence[Index]) -> list[list[Index]]:
    """Mixed partials that are expanded together: each first part along each last variable."""
    by_orders = defaultdict[tuple[int, int], list[list[Index]]](lambda: [[]])
    for index in sorted(set(indices)):
        groups = by_orders[len(index), index.count(index[-1])]
        firsts, lasts = map(set, zip(*map(_split, [*groups[-1], index])))
        if len(firsts) * len(lasts) > _WASTE * (len(groups[-1]) + 1):
            groups.append([])
        groups[-1].append(index)
    return [group for groups in by_orders.values() for group in groups]


def _term(jet: Jet, order: int, row: int) -> Array:
    """A derivative along one direction."""
    rows = rows.parts if isinstance(rows := jet.along[order - 1], Bundle) else rows
    return times(None if rows is None else rows[row], float(math.factorial(order)), jet.value)


def times(coefficient: Value, factor: float, like: Value) -> Array:
    if coefficient is None:
        return jnp.zeros_like(like)
    dtype = jnp.result_type(like)
    wide = np.promote_types(dtype, np.float32)  # 9! overflows float16
    return (jnp.asarray(coefficient).astype(wide) * factor).astype(dtype)
