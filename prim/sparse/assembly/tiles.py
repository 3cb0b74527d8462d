"""Bound a program's memory: run each chain of row-wise equations on large arrays in tiles.

A chain ends where its rows are added up, or where an equation needs all of them. Each end becomes
a loop that computes some rows at a time, from the arrays that are held whole.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import compat, jaxprs, walker
from prim.graph.batch_axes import batch_axes_of
from prim.graph.bodies import form_of
from prim.graph.dataflow import among, is_inexact, variables
from prim.graph.traits import Layout, primitive_traits
from prim.graph.types import Array, Arrays, Atom, Eqn, Jaxpr, Var
from prim.sparse import tiling
from prim.sparse.indices import take

_SPARE = 2**27  # bytes. The budget is this and twice the result.
_SHARE = 1 / 64  # of about the budget. A smaller array is held whole.
_TILE = 2**18  # numbers in a tile of the widest array
_LONGEST = 100  # equations in a chain, since each of its ends computes it again
_MOST_PARTS = 4  # of a concatenation, since a tile computes its rows in each

_SHAPES = ("shape", "new_sizes", "limit_indices")  # the parameters that hold the number of rows
_MOVES = "broadcast_in_dim reshape transpose squeeze slice concatenate pad stack unstack gather"
_PRODUCTS = (lax.dot_general_p, lax.reduce_sum_p)  # whose operands XLA holds


class _Link(NamedTuple):
    """How to compute some rows of a variable.

    Attributes:
        axes: the axis of the rows, in each operand that has them.
        unit: a tile is made of runs of so many rows.
        held: how many numbers the chain would hold at least, if it ran whole.
        widest: the size of its largest array.
    """

    eqn: Eqn
    axis: int
    axes: dict[int, int]
    unit: int
    held: int
    widest: int
    length: int


def in_tiles(jaxpr: Jaxpr) -> Jaxpr:
    """The same program, unless the arrays that XLA cannot fuse away would pass the budget."""
    size = lambda atoms: sum(v.aval.size * v.aval.dtype.itemsize for v in set(variables(atoms)))
    result, share = size(jaxpr.outvars), tiling.devices() ** 2
    eqns = [e for e in walker.equations(jaxpr) if e.primitive in (*_PRODUCTS, lax.scatter_add_p)]
    if size(x for eqn in eqns for x in (*eqn.invars, *eqn.outvars)) * share <= 2 * result + _SPARE:
        return jaxpr
    itemsize = max((aval.dtype.itemsize for aval in jaxpr.out_avals), default=1)
    large = _SHARE * (result + 2 * _SPARE) / share / itemsize
    chains = _Chains(inlined := walker.inline(jaxpr), large)
    return jaxprs.dce(jax.make_jaxpr(chains.run)(*inlined.in_avals))


def _by_rows(eqn: Eqn) -> bool:
    """Whether it is a gather or a sum into the rows that a column of indices names."""
    if eqn.primitive not in (lax.gather_p, lax.scatter_add_p):
        return False
    x, indices, moved = [atom.aval for atom in (*eqn.invars, *eqn.outvars)][:3]
    numbers = tuple(range(1, x.ndim)), (0,), (0,), (), ()
    is_plain = tuple(eqn.params["dimension_numbers"]) == numbers
    return is_plain and indices.ndim == 2 and moved.shape[1:] == x.shape[1:]


def _regroups(eqn: Eqn) -> bool:
    """Whether it is a reshape that changes the number of rows."""
    x, out = eqn.invars[0].aval, eqn.outvars[0].aval
    return eqn.primitive is lax.reshape_p and x.shape[0] != out.shape[0]


def _joins(eqn: Eqn) -> bool:
    return eqn.primitive is lax.concatenate_p and eqn.params["dimension"] == 0


class _Chains:
    def __init__(self, jaxpr: Jaxpr, large: float) -> None:
        self._jaxpr, self._large = jaxpr, large
        self._links: dict[Var, _Link] = {}
        self._whole = set(variables(jaxpr.outvars))
        for eqn in jaxpr.eqns:
            links = [self._link(eqn, r) for r in range(len(eqn.outvars))]
            self._links.update((var, link) for var, link in zip(eqn.outvars, links) if link)
            axes = links[0].axes if links and links[0] else {2: 0} if self._is_a_sum(eqn) else {}
            rest = (x for i, x in enumerate(eqn.invars) if not self._along(x, axes.get(i)))
            self._whole.update(variables(rest))

    def _along(self, atom: Atom, axis: int | None) -> _Link | None:
        link = self._links[atom] if any(among([atom], self._links)) else None
        return link if link and link.axis == axis else None

    def _is_a_sum(self, eqn: Eqn) -> bool:
        is_sum = eqn.primitive is lax.scatter_add_p and _by_rows(eqn)
        if not is_sum or not (link := self._along(eqn.invars[2], 0)):
            return False
        return max(link.held, eqn.invars[2].aval.size) > self._large

    def _link(self, eqn: Eqn, result: int) -> _Link | None:
        out, layout = eqn.outvars[result].aval, primitive_traits(eqn).layout
        has_rows = layout is Layout.ENTRYWISE or eqn.primitive in _PRODUCTS
        if not (has_rows or eqn.primitive.name in _MOVES.split()) or not is_inexact(out):
            return None
        if form_of(eqn) or out.size < 2 or compat.is_split(out) or compat.varying_axes(out):
            return None
        given = {x: self._links[x] for x in variables(eqn.invars) if x in self._links}
        if max([out.size, *(max(k.widest, k.held) for k in given.values())]) <= self._large:
            return None
        if not (found := self._axes(eqn, result)):
            return None
        axis, axes, merged = found
        inner = [(x, k) for i, x in enumerate(eqn.invars) if (k := self._along(x, axes.get(i)))]
        if (length := 1 + max((link.length for _, link in inner), default=0)) > _LONGEST:
            return None
        own = sum(x.aval.size for x, _ in inner) + out.size * (eqn.primitive in _PRODUCTS)
        is_held = eqn.primitive in _PRODUCTS or _by_rows(eqn)
        held = max([own * is_held, *(link.held for _, link in inner)])
        taken = out.size / eqn.invars[0].aval.size if _by_rows(eqn) else 1
        widest = max([out.size, *(int(link.widest * taken) for _, link in inner)])
        unit = merged * math.lcm(*(link.unit for _, link in inner))
        return _Link(eqn, axis, axes, unit, held, widest, length)

    def _axes(self, eqn: Eqn, result: int) -> tuple[int, dict[int, int], int] | None:
        """The rows' axis in the result and in the operands, and how many rows each one becomes."""
        x, out, first = eqn.invars[0].aval, eqn.outvars[result].aval, self._along(eqn.invars[0], 0)
        if _by_rows(eqn):  # it takes single rows from a chain, if it takes each about once
            is_once = first and first.unit == 1 and 2 * out.size <= 3 * x.size
            is_once = is_once and eqn.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
            return 0, {0: 0, 1: 0} if is_once else {1: 0}, 1
        if _regroups(eqn):
            low, high = sorted((x.shape[0], out.shape[0]))
            if (
                high % low
                or eqn.params["dimensions"]
                or (high == x.shape[0] and first and first.unit > 1)
            ):
                return None
            return 0, {0: 0}, 1 if self._repeats(eqn) else max(1, out.shape[0] // x.shape[0])
        if _joins(eqn):
            links = [self._along(part, 0) for part in eqn.invars]
            is_by_rows = len(links) <= _MOST_PARTS and all(k and k.unit == 1 for k in links)
            return (0, dict.fromkeys(range(len(links)), 0), 1) if is_by_rows else None
        sources = batch_axes_of(eqn)[result]
        pairs = [(i, b, a) for i, some in sources.items() for b, a in some]
        axis = next((b for i, b, a in pairs if self._along(eqn.invars[i], a)), 0)
        axes = {i: a for i, b, a in pairs if b == axis}
        return (axis, axes, 1) if axes or eqn.primitive is lax.broadcast_in_dim_p else None

    def _repeats(self, eqn: Eqn) -> bool:
        """Whether a reshape merges a broadcast's first two axes, and so repeats each row."""
        link, (x,), (out,) = self._along(eqn.invars[0], 0), eqn.invars, eqn.outvars
        if not link or link.eqn.primitive is not lax.broadcast_in_dim_p or link.unit > 1:
            return False
        own = dict(zip(link.eqn.params["broadcast_dimensions"], link.eqn.invars[0].aval.shape))
        return x.aval.shape[2:] == out.aval.shape[1:] and own.get(1, 1) == 1 < x.aval.ndim

    def run(self, *args: Array) -> Arrays:
        self._values = jaxprs.Bindings(self._jaxpr, args)

        def apply(eqn: Eqn, xs: Arrays) -> Arrays:
            if self._is_a_sum(eqn):
                return [self._added(eqn.invars[2], xs[0], xs[1][:, 0], eqn.params["mode"])]
            return list(map(self._at_an_end, eqn.outvars, jaxprs.bind(eqn, xs)))

        return self._values.run(self._jaxpr, jaxprs.keeping_sources(apply))

    def _at_an_end(self, var: Var, whole: Array) -> Array:
        link = self._links.get(var) if var in self._whole else None
        if not link or link.held <= max(self._large, 1.5 * var.aval.size):
            return whole
        zeros = jnp.zeros_like(jnp.moveaxis(whole, link.axis, 0))
        to = jnp.arange(len(zeros), dtype=np.int32)
        return jnp.moveaxis(self._added(var, zeros, to, "promise_in_bounds"), 0, link.axis)

    def _added(self, var: Var, total: Array, to: Array, mode: str) -> Array:
        """The total, with each of the variable's rows added to the row that `to` names."""
        link, devices = self._links[var], tiling.devices()
        runs = len(to := jnp.reshape(to, (-1, link.unit)))
        count = devices * -(-min(runs, -(-link.widest // _TILE)) // devices)
        size = -(-runs // count)

        def add(total: Array, k: Array) -> Array:
            numbers = k * size + np.arange(size, dtype=np.int32)
            at, is_real = jnp.minimum(numbers, runs - 1), jnp.repeat(numbers < runs, link.unit)
            rows = jnp.moveaxis(self._rows(var, link.axis, at, link.unit, {}), link.axis, 0)
            rows = jnp.where(is_real.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0)
            return total.at[take(to, at).ravel()].add(rows, mode=mode, wrap_negative_indices=False)

        return tiling.accumulated(add, jnp.asarray(total), count)

    def _rows(
        self, atom: Atom, axis: int, at: Array, unit: int, known: dict[Hashable, Arrays]
    ) -> Array:
        """The runs of `unit` rows that have these numbers."""
        if not (link := self._along(atom, axis)):
            x = jnp.asarray(self._values.read(atom))
            x = x.reshape(*x.shape[:axis], x.shape[axis] // unit, unit, *x.shape[axis + 1 :])
            return lax.collapse(take(x, at, axis), axis, axis + 2)
        if (key := (link.eqn, axis, jaxprs.Same(at), unit)) not in known:
            known[key] = self._results(link, at, unit, known)
        return known[key][link.eqn.outvars.index(atom)]

    def _results(self, link: _Link, at: Array, unit: int, known: dict[Hashable, Arrays]) -> Arrays:
        eqn, count = link.eqn, len(at) * unit
        x, out = eqn.invars[0], eqn.outvars[0].aval
        if _by_rows(eqn) and 0 in link.axes:
            index = self._rows(eqn.invars[1], 0, at, unit, known)[:, 0]
            return [self._rows(x, 0, jnp.clip(index, 0, x.aval.shape[0] - 1), 1, known)]
        singly = lambda: (at[:, None] * unit + np.arange(unit, dtype=np.int32)).ravel()
        if _joins(eqn):
            rows, found = singly(), list[Array]()
            for part in eqn.invars:
                own = self._rows(part, 0, jnp.clip(rows, 0, part.aval.shape[0] - 1), 1, known)
                found = [jnp.where(rows >= 0, own.T, found[0].T).T if found else own]
                rows -= part.aval.shape[0]
            return found
        if _regroups(eqn):
            if self._repeats(eqn):
                return [self._rows(x, 0, singly() // x.aval.shape[1], 1, known)[:, 0]]
            rows = self._rows(x, 0, at, unit * x.aval.shape[0] // out.shape[0], known)
            return [rows.reshape(count, *out.shape[1:])]
        xs = [
            self._rows(x, link.axes[i], at, unit, known) if i in link.axes else self._values.read(x)
            for i, x in enumerate(eqn.invars)
        ]
        resized = lambda shape: (*shape[: link.axis], count, *shape[link.axis + 1 :])
        shapes = {name: resized(eqn.params[name]) for name in _SHAPES if name in eqn.params}
        if eqn.primitive is lax.gather_p and 0 in link.axes:
            sizes = zip(eqn.params["slice_sizes"], x.aval.shape, jnp.shape(xs[0]))
            shapes["slice_sizes"] = tuple(new if n == old else n for n, old, new in sizes)
        return jaxprs.bind(eqn.replace(params=eqn.params | shapes), xs)
