"""A Jacobian from its products with vectors: one for each column, or for each colour of columns."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util

from prim.graph import autodiff, jaxprs, walker
from prim.graph.bodies import CONTROL, bodies_of, form_of
from prim.graph.dataflow import dependents, is_inexact
from prim.graph.environment import Environment
from prim.graph.index_maps import as_its_transpose, unraveled
from prim.graph.types import Array, Jaxpr, Mask, Values
from prim.graph.values import selected
from prim.sparse import colouring, limits, linearize, pieces
from prim.sparse.blocks import Blocks, Input
from prim.sparse.indices import table, take
from prim.sparse.pattern import UNUSED, Pattern

FEW = 32  # passes. With no more, a dense result is not looked at for sparsity.
_SAMPLES = 15  # columns
_CACHED = 2**21  # numbers that one batch of products may always compute
_HELD = 2**30  # and that it may compute so as to take eight


def size_of(jaxpr: Jaxpr) -> int:
    """How many floats one run computes."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = sum(map(size_of, bodies_of(eqn))) if form_of(eqn) in CONTROL else 0
        own = sum(var.aval.size for var in eqn.outvars if is_inexact(var.aval))
        total += max(own, inner * eqn.params.get("length", 1))
    return total


def _starts(avals: Values) -> list[int]:
    return list(itertools.accumulate((aval.size for aval in avals), initial=0))


class Products:
    """The plan for a jaxpr's Jacobian in its active inputs.

    It calls the inputs of the linear map that it runs the columns, also if that is the transpose.
    Unless the pattern must be `exact`, it keeps the zeros that it would be no quicker to leave out.
    If it `is_gradient`, it is differentiated again, as the inner `jax.jacrev` of `jax.hessian` is.

    Attributes:
        entries: the pattern's rows and columns, or None if all are kept.
        passes: how many products it takes.
    """

    def __init__(self, jaxpr: Jaxpr, active: Mask, exact: bool, is_gradient: bool) -> None:
        self._jaxpr, self._active, self._xs = jaxpr, active, selected(jaxpr.in_avals, active)
        inputs, outputs = _starts(self._xs)[-1], _starts(jaxpr.out_avals)[-1]
        self._is_gradient = is_gradient
        self._rules = [e for e in walker.equations(jaxpr) if not autodiff.has_forward_mode(e)]
        # Taken backwards, a gradient has met the result's scale before any tangent is squared.
        is_of_a_scalar = is_gradient and outputs == 1
        self.is_reversed = 2 * outputs < inputs or is_of_a_scalar or bool(self._rules)
        try:
            self.linear = self._map(self.is_reversed)
        except linearize.ERRORS:  # a while_loop, or a rule with only one mode
            self.is_reversed = not self.is_reversed
            try:
                self.linear = self._map(self.is_reversed)
            except linearize.ERRORS:
                self.is_reversed, self.linear = False, linearize.forward(jaxpr, active, True)
        self._rows, self._columns = (inputs, outputs) if self.is_reversed else (outputs, inputs)
        self.entries: tuple[np.ndarray, np.ndarray] | None = None
        self.pattern, self.passes = Pattern(self._columns), self._columns
        self._too_full: limits.NotSparse | None = None
        if exact or (self.passes > FEW and outputs > 1):
            try:
                self._plan(exact)
            except limits.TooFull as error:
                error.after = error.after or self.pattern.widest
                self._too_full = error if exact else None

    def _map(self, is_reversed: bool) -> Jaxpr:
        if is_reversed:
            return linearize.reverse(self._jaxpr, self._active, self._is_gradient)
        jaxpr = self._jaxpr
        if self._is_gradient and any(as_its_transpose(e) is not e for e in walker.equations(jaxpr)):
            jaxpr = linearize.with_transposed_modes(jaxpr)
        return linearize.forward(jaxpr, self._active)

    @cached_property
    def _transpose(self) -> Jaxpr | None:
        try:
            return self._map(not self.is_reversed)
        except linearize.ERRORS:
            return None

    def _sets(self, pattern: Pattern, inputs: np.ndarray) -> np.ndarray:
        """For each row, from each column's number as an input."""
        avals = self.linear.in_avals[len(self._active) :]
        seeds = [inputs[s : s + a.size].reshape(a.shape) for a, s in zip(avals, _starts(avals))]
        outs = pattern.of(self.linear, [*[None] * len(self._active), *seeds])
        whole = (np.broadcast_to(y, a.shape).ravel() for y, a in zip(outs, self.linear.out_avals))
        return np.concatenate([np.zeros(0, np.int32), *whole])

    def _estimate(self) -> int:
        """The entries, if all columns were as long as the median of a few. It refuses quickly."""
        few, inputs = Pattern(_SAMPLES), np.full(self._columns, UNUSED)
        inputs[np.random.default_rng(0).integers(self._columns, size=_SAMPLES)] = range(_SAMPLES)
        lengths = np.bincount(few.sets.members(self._sets(few, inputs))[1], minlength=_SAMPLES)
        self.pattern.widest = few.widest
        return int(np.median(lengths)) * self._columns

    def _plan(self, exact: bool) -> None:
        avals = self.linear.out_avals + self.linear.in_avals[len(self._active) :]
        most, sets = limits.LARGEST / (1 + 2 * max(aval.ndim for aval in avals)), self.pattern.sets
        if self._rows * self._columns > 4 * most and (count := self._estimate()) > 4 * most:
            raise limits.TooFull(count)
        numbers = self._sets(self.pattern, np.arange(self._columns))
        if (count := int(sets.sizes(numbers).sum())) > most:
            raise limits.TooFull(count)
        if count >= self._rows * self._columns * (0.95 if exact else 0.5):
            return
        self.entries = rows, columns = sets.members(numbers)
        self._is_long = colouring.long_rows(rows, columns)
        self._is_long &= self._is_long.any() and self._transpose is not None
        self.passes = int(np.bincount(rows[~self._is_long], minlength=1).max())
        self.passes += int(np.bincount(columns[self._is_long], minlength=1).max())

    def terms(self, args: Values) -> list[list[Blocks]]:
        """For each result."""
        if self._too_full:
            raise self._too_full
        for eqn in self.pattern.opaque:  # JAX's rules may hide the line, or the function's name
            origins = [
                e for e in self._rules if e.source_info.traceback is eqn.source_info.traceback
            ]
            if not source_info_util.summarize(eqn.source_info):
                origins += [
                    e for e in walker.equations(self._jaxpr) if e.primitive is eqn.primitive
                ]
            limits.note_opaque([*origins, eqn][0])
        if self.entries is None:
            return self._whole(self._run(self.linear, args, np.arange(self._columns)))
        rows, columns = self.entries
        ways = [(~self._is_long, self.linear, rows, columns, self._columns)]
        if self._is_long.any():
            ways.append((self._is_long, self._transpose, columns, rows, self._rows))
        found: list[list[Blocks]] = [[] for _ in self._jaxpr.outvars]
        for chosen, linear, outs, ins, count in (way for way in ways if way[0].any()):
            colours = colouring.colours(outs[chosen], ins[chosen], count)
            colours = np.where(np.bincount(ins[chosen], minlength=count), colours, -1)
            colours = np.unique(np.r_[-1, colours], return_inverse=True)[1][1:] - 1
            products = self._run(linear, args, colours)
            places = colours[ins[chosen]] * products.shape[1] + outs[chosen]
            pair = (rows[chosen], columns[chosen])[:: -1 if self.is_reversed else 1]
            for k, term in by_arrays(
                partial(take, products.ravel()), places, pair, self._jaxpr, self._xs
            ):
                found[k].append(term)
        return found

    def _whole(self, products: Array) -> list[list[Blocks]]:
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

    def _run(self, linear: Jaxpr, args: Values, colours: np.ndarray) -> Array:
        """A row for each colour: the linear map at the vector that is 1 in that colour's places."""
        avals, count = linear.in_avals[len(args) :], int(colours.max(initial=-1)) + 1
        is_plain, width = count == len(colours), _starts(linear.out_avals)[-1]
        if not count or not width:
            return jnp.zeros((count, width))
        if not is_plain and count * width > limits.LARGEST:
            raise limits.TooFull(count * width)
        varying = dependents(linear, (False,) * len(args) + (True,) * len(avals))
        shared, apply = Environment(linear, args + [None] * len(avals)), jaxprs.keeping_sources()
        for eqn in linear.eqns:
            if varying.isdisjoint(eqn.outvars):
                shared.update(zip(eqn.outvars, apply(eqn, shared.operands(eqn))))

        def product(colour: Array) -> Array:
            own = jnp.arange(count, dtype=np.int32) if is_plain else colours.astype(np.int32)
            seeds = lax.split(own == colour, [aval.size for aval in avals])
            seeds = [seed.reshape(a.shape).astype(a.dtype) for seed, a in zip(seeds, avals)]
            again = lambda eqn, xs: (
                list(map(shared.read, eqn.outvars))
                if varying.isdisjoint(eqn.outvars)
                else apply(eqn, xs)
            )
            return jnp.concatenate([*map(jnp.ravel, jaxprs.evaluate(linear, args + seeds, again))])

        # Most of what a pass computes is fused away. A few at once share their matrix products.
        size = size_of(self._jaxpr) + width + len(colours)
        most = max(max(_CACHED, count * width // 2) // size, min(8, _HELD // size), 1)
        return pieces.stacked(product, count, most)


def by_arrays(
    read: Callable[[np.ndarray], Array],
    places: np.ndarray,
    entries: tuple[np.ndarray, ...],
    jaxpr: Jaxpr,
    xs: Values,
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
        ones, column = (
            (1,) * (1 + len(shape) - len(at)),
            (columns[some] - firsts[i]).astype(np.int32),
        )
        x = Input(i, xs[i].size, 1)
        found.append(
            (k, Blocks(shape, at, (x,), (column,), data.reshape(-1, *ones), np.ones(ones, bool)))
        )
    return found
