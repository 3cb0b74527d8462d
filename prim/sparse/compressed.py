"""A Jacobian from its products with vectors: one for each column, or for each colour of columns.

The inputs of the linear map that is run are called the columns, also if that map is the transpose.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from prim.core.fusion import storing
from prim.graph import autodiff, jaxprs, walker
from prim.graph.dataflow import dependents
from prim.graph.environment import Environment
from prim.graph.index_maps import as_its_transpose, unraveled
from prim.graph.types import Array, Arrays, Aval, Eqn, Jaxpr, Mask
from prim.graph.values import selected
from prim.sparse import coloring, costs, limits, linear_maps, per_example, tiling
from prim.sparse.blocks import Blocks, Input, Terms
from prim.sparse.indices import table, take
from prim.sparse.pattern.propagation import UNUSED, Pattern

_SAMPLES = 15  # columns
_CACHED = 2**21  # numbers that one batch of products may always compute
_HELD = 2**30  # and that it may compute so as to take eight


def _starts(avals: list[Aval]) -> list[int]:
    return list(itertools.accumulate((aval.size for aval in avals), initial=0))


@dataclass(frozen=True)
class Sparsity:
    """
    Attributes:
        entries: the rows and the columns of those that may be other than 0. None is for nearly all.
        is_long: which entries are in rows so long that transposed products give them.
        passes: about how many coloured products they take.
        pattern: what else the analysis found.
    """

    entries: tuple[np.ndarray, np.ndarray] | None
    is_long: np.ndarray
    passes: int
    pattern: Pattern


class LinearMap:
    """A jaxpr's JVP or VJP in its active inputs: the one that JAX has, or that takes fewer passes.

    If it `is_gradient`, it is differentiated again, as the inner `jax.jacrev` of `jax.hessian` is.
    """

    def __init__(self, jaxpr: Jaxpr, active: Mask, is_gradient: bool) -> None:
        self._jaxpr, self._active, self._xs = jaxpr, active, selected(jaxpr.in_avals, active)
        inputs, outputs = _starts(self._xs)[-1], _starts(jaxpr.out_avals)[-1]
        self._is_gradient = is_gradient
        self._rules = [e for e in walker.equations(jaxpr) if not autodiff.has_forward_mode(e)]
        self._maps: dict[bool, Jaxpr | None] = {}
        # Taken backwards, a gradient has met the result's scale before any tangent is squared.
        backwards = 2 * outputs < inputs or (is_gradient and outputs == 1) or bool(self._rules)
        self.is_reversed = next((r for r in (backwards, not backwards) if self._map(r)), False)
        self.linear = self._map(self.is_reversed) or linear_maps.forward(jaxpr, active, True)
        self.rows, self.columns = (inputs, outputs) if self.is_reversed else (outputs, inputs)
        self.size = costs.size_of(self.linear)

    def _map(self, is_reversed: bool) -> Jaxpr | None:
        """None if JAX lacks that mode, as it lacks the reverse of a `while_loop`."""
        if is_reversed not in self._maps:
            self._maps[is_reversed], jaxpr = None, self._jaxpr
            may_differ = any(as_its_transpose(eqn) is not eqn for eqn in walker.equations(jaxpr))
            with suppress(limits.Inapplicable):
                if is_reversed:
                    self._maps[True] = linear_maps.reverse(jaxpr, self._active, self._is_gradient)
                else:
                    if self._is_gradient and may_differ:
                        jaxpr = linear_maps.with_transposed_modes(jaxpr)
                    self._maps[False] = linear_maps.forward(jaxpr, self._active)
        return self._maps[is_reversed]

    @cached_property
    def by_examples(self) -> per_example.Gradients | None:
        """Its rows as a `vmap` of gradients, if that is less work."""
        if self.columns < 2 or not per_example.share_their_inputs(self._jaxpr, self._active):
            return None
        found = per_example.gradients(self._jaxpr, self._active, self._is_gradient)
        work = self.columns * self.size.numbers
        return found if found and 2 * found.passes * found.size.numbers < work else None

    def _sets(self, pattern: Pattern, inputs: np.ndarray) -> list[np.ndarray]:
        """For each result, from each column's number as an input."""
        avals = self.linear.in_avals[len(self._active) :]
        seeds = [inputs[s : s + a.size].reshape(a.shape) for a, s in zip(avals, _starts(avals))]
        return pattern.of(self.linear, [*[None] * len(self._active), *seeds])

    def _require_room(self, pattern: Pattern, most: float) -> None:
        """Refuse quickly, if all columns as long as the median of a few would be far too many."""
        few, inputs = Pattern(_SAMPLES), np.full(self.columns, UNUSED)
        inputs[np.random.default_rng(0).integers(self.columns, size=_SAMPLES)] = range(_SAMPLES)
        lengths = np.zeros(_SAMPLES)
        for y, aval in zip(self._sets(few, inputs), self.linear.out_avals):
            numbers, counts = np.unique(y, return_counts=True)
            owners, members = few.sets.members(numbers)
            lengths += np.bincount(members, counts[owners], _SAMPLES) * aval.size / max(y.size, 1)
        pattern.widest, pattern.has_traced_index = few.widest, few.has_traced_index
        if (count := int(np.median(lengths)) * self.columns) > 4 * most:
            raise limits.TooFull(count)

    def sparsity(self, pattern: Pattern, fullest: float) -> Sparsity:
        """With more than the `fullest` share of the entries, all of them are kept."""
        avals, outs = self.linear.in_avals[len(self._active) :], self.linear.out_avals
        most = limits.LARGEST / (1 + 2 * max(aval.ndim for aval in avals + outs))
        if self.rows * self.columns > 4 * most:
            self._require_room(pattern, most)
        ys = self._sets(pattern, np.arange(self.columns))
        sizes = (pattern.sets.sizes(y).mean() * a.size for y, a in zip(ys, outs) if a.size)
        if (count := round(sum(sizes))) > most:
            raise limits.TooFull(count)
        if count >= fullest * self.rows * self.columns:
            return Sparsity(None, np.zeros(0, bool), self.columns, pattern)
        whole = (np.broadcast_to(y, aval.shape).ravel() for y, aval in zip(ys, outs))
        rows, columns = pattern.sets.members(np.concatenate(list(whole)))
        is_long = coloring.long_rows(rows, columns)
        is_long &= is_long.any() and self._map(not self.is_reversed) is not None
        passes = (np.bincount(at, minlength=1).max() for at in (rows[~is_long], columns[is_long]))
        return Sparsity((rows, columns), is_long, int(sum(passes)), pattern)

    def origin_of(self, eqn: Eqn) -> Eqn:
        """The function's own equation. JAX's rules may hide its line, or its name."""
        found = [e for e in self._rules if e.source_info.traceback is eqn.source_info.traceback]
        if not source_info_util.summarize(eqn.source_info):
            found += [e for e in walker.equations(self._jaxpr) if e.primitive is eqn.primitive]
        return [*found, eqn][0]

    def products(self, args: Arrays, sparsity: Sparsity | None) -> Terms:
        """By one for each column. Only the pattern's entries are kept."""
        if self.by_examples:
            matrix = self.by_examples(args)
            matrix = matrix if self.is_reversed else matrix.T
        else:
            matrix = self._run(self.linear, args, np.arange(self.columns))
        if sparsity is None or sparsity.entries is None:
            return self._whole(matrix)
        rows, columns = sparsity.entries
        return self._picked([(matrix, columns * self.rows + rows, rows, columns)])

    def colored(self, args: Arrays, sparsity: Sparsity) -> Terms:
        """By one for each colour."""
        if sparsity.entries is None:
            return self.products(args, None)
        (rows, columns), is_long, parts = sparsity.entries, sparsity.is_long, []
        ways = [(~is_long, self.linear, rows, columns, self.columns)]
        if is_long.any():
            ways.append((is_long, self._map(not self.is_reversed), columns, rows, self.rows))
        for chosen, linear, outs, ins, count in (way for way in ways if way[0].any()):
            colors = coloring.greedy(outs[chosen], ins[chosen], count)
            colors = np.where(np.bincount(ins[chosen], minlength=count), colors, -1)
            colors = np.unique(np.r_[-1, colors], return_inverse=True)[1][1:] - 1
            products = self._run(linear, args, colors)
            places = colors[ins[chosen]] * products.shape[1] + outs[chosen]
            parts.append((products, places, rows[chosen], columns[chosen]))
        return self._picked(parts)

    def _picked(self, parts: list[tuple[Array, np.ndarray, np.ndarray, np.ndarray]]) -> Terms:
        """From some products, with the places in them of the entries at these rows and columns."""
        found: Terms = [[] for _ in self._jaxpr.outvars]
        for products, places, *pair in (part for part in parts if len(part[1])):
            read, pair = partial(take, products.ravel()), pair[:: -1 if self.is_reversed else 1]
            for k, term in _by_arrays(read, places, pair, self._jaxpr, self._xs):
                found[k].append(term)
        return found

    def _whole(self, products: Array) -> Terms:
        outs, matrix = self._jaxpr.out_avals, products.T if self.is_reversed else products
        split = lambda x, avals, axis: lax.split(x, [a.size for a in avals], axis) if avals else []

        def term(place: int, out: Array, block: Array) -> Blocks:
            data, x = block.reshape(1, len(block), *out.shape), Input(place, 1, len(block))
            support = np.broadcast_to(True, data.shape[1:])
            return Blocks(out.shape, {}, (x,), (np.zeros(1, np.int32),), data, support)

        return [
            [term(i, out, block) for i, block in enumerate(split(band, self._xs, 0)) if block.size]
            for out, band in zip(outs, split(matrix, outs, 1))
        ]

    def _run(self, linear: Jaxpr, args: Arrays, colors: np.ndarray) -> Array:
        """A row for each colour: the linear map at the vector that is 1 in that colour's places."""
        avals, count = linear.in_avals[len(args) :], int(colors.max(initial=-1)) + 1
        is_plain, width = count == len(colors), _starts(linear.out_avals)[-1]
        if not count or not width:
            return jnp.zeros((count, width))
        if not is_plain and count * width > limits.LARGEST:
            raise limits.TooFull(count * width)
        varying = dependents(linear, (False,) * len(args) + (True,) * len(avals))
        shared, apply = Environment(linear, args + [None] * len(avals)), jaxprs.keeping_sources()
        if not self._is_gradient:  # or the next order places its own barriers
            apply = storing(linear, apply, lax.optimization_barrier)
        for eqn in linear.eqns:
            if varying.isdisjoint(eqn.outvars):
                shared.update(zip(eqn.outvars, apply(eqn, shared.operands(eqn))))

        def product(color: Array) -> Array:
            own = jnp.arange(count, dtype=np.int32) if is_plain else colors.astype(np.int32)
            seeds = lax.split(own == color, [aval.size for aval in avals])
            seeds = [seed.reshape(a.shape).astype(a.dtype) for seed, a in zip(seeds, avals)]
            again = lambda eqn, xs: (
                list(map(shared.read, eqn.outvars))
                if varying.isdisjoint(eqn.outvars)
                else apply(eqn, xs)
            )
            return jnp.concatenate([*map(jnp.ravel, jaxprs.evaluate(linear, args + seeds, again))])

        # Most of what a pass computes is fused away. A few at once share their matrix products.
        size = costs.size_of(self._jaxpr).numbers + width + len(colors)
        most = max(max(_CACHED, count * width // 2) // size, min(8, _HELD // size), 1)
        return tiling.stacked(product, count, most)


def _by_arrays(
    read: Callable[[np.ndarray], Array],
    places: np.ndarray,
    entries: list[np.ndarray],
    jaxpr: Jaxpr,
    xs: list[Aval],
) -> list[tuple[int, Blocks]]:
    """Entries of the whole Jacobian, which `read` finds at their places, by result and input."""
    (rows, columns), outs, firsts = entries, _starts(jaxpr.out_avals), _starts(xs)
    ks, inputs = (
        np.searchsorted(s, at, "right") - 1 for s, at in ((outs, rows), (firsts, columns))
    )
    order, starts, sizes = table(ks * len(xs) + inputs, len(jaxpr.outvars) * len(xs))
    keys, found = np.flatnonzero(sizes), []
    for key, data in zip(keys.tolist(), lax.split(read(places[order]), sizes[keys].tolist())):
        (k, i), some = divmod(key, len(xs)), order[starts[key] :][: sizes[key]]
        shape = jaxpr.out_avals[k].shape
        coordinates = unraveled((rows[some] - outs[k]).astype(np.int32), shape)
        at = {axis: c for axis, c in enumerate(coordinates) if shape[axis] != 1}
        ones = (1,) * (1 + len(shape) - len(at))
        column = (columns[some] - firsts[i]).astype(np.int32)
        x = Input(i, xs[i].size, 1)
        found.append(
            (k, Blocks(shape, at, (x,), (column,), data.reshape(-1, *ones), np.ones(ones, bool)))
        )
    return found
