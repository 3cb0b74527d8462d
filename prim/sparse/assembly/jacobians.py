"""Run a linear jaxpr on Jacobians. `preparation.py` leaves it only equations with a rule here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from prim.graph import index_maps, jaxprs
from prim.graph.axes import factors_of
from prim.graph.constants import Constants
from prim.graph.dataflow import is_copy
from prim.graph.environment import Environment
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Array, Atom, Eqn, Jaxpr
from prim.sparse import limits
from prim.sparse.assembly import indexing
from prim.sparse.blocks import Blocks, simplified
from prim.sparse.indices import join, sampled, take
from prim.sparse.lowering.zeros import Zeros

_SUMS = (lax.add_p, primitives.add_jaxvals_p, lax.sub_p)
_SMALL = 8  # a product over this many terms is written out, so that it fuses


class Jacobian(list[Blocks]):
    """The derivative of one value, as a sum of terms."""


def has_block_rule(eqn: Eqn) -> bool:
    row = primitive_traits(eqn)
    is_linear = row.calculus in (Calculus.LINEAR, Calculus.BILINEAR, Calculus.QUOTIENT)
    others = lax.reduce_sum_p, lax.dot_general_p, lax.scatter_add_p
    by_entries = is_linear and row.layout in (Layout.ENTRYWISE, Layout.MOVES)
    return by_entries or eqn.primitive in others


def _is_linear(eqn: Eqn, live: Sequence[bool]) -> bool:
    calculus = primitive_traits(eqn).calculus
    return not (
        all(live) if calculus is Calculus.BILINEAR else eqn.primitive is lax.div_p and live[1]
    )


Operands = Sequence[Array | Jacobian]  # of a linear map: a fixed value, or a tangent


class Linear:
    """One run. Each value is computed when first asked for.

    `hook` gives the results of an equation of the caller's own, and None for the others.
    """

    def __init__(
        self,
        jaxpr: Jaxpr,
        args: Operands,
        hook: Callable[[Eqn, Operands], Operands | None] | None = None,
    ) -> None:
        self._values, self._constants = Environment(jaxpr, args), Constants(jaxpr)
        self._zeros = Zeros(jaxpr, self._constants)
        self._hook, self._apply = hook, jaxprs.keeping_sources(self._results)

    def jacobian(self, atom: Atom) -> Jacobian:
        found = self._values.compute(atom, self._apply)
        return found if isinstance(found, Jacobian) else Jacobian()

    def _read(self, atom: Atom) -> Array:
        """As a NumPy array if it is a constant."""
        value = self._constants.value(atom)
        return jnp.asarray(self._values.read(atom)) if value is None else value

    def _results(self, eqn: Eqn, xs: Operands) -> Operands:
        if not any(isinstance(x, Jacobian) for x in xs):
            return jaxprs.bind(eqn, xs)
        given = [(i, term) for i, x in enumerate(xs) if isinstance(x, Jacobian) for term in x]
        with limits.blaming(eqn, next((p.summed_at for _, p in given if p.summed_at), None)):
            if self._hook and (results := self._hook(eqn, xs)) is not None:
                return results
            if not _is_linear(eqn, [isinstance(x, Jacobian) for x in xs]):
                raise limits.Inapplicable("a rule is not linear in its tangents")
            if eqn.primitive not in _SUMS:
                given = [(i, replace(term, is_sum=False)) for i, term in given]
            return [
                Jacobian(simplified(self._image(eqn, xs, i, term, r) for i, term in given))
                if 0 not in var.aval.shape
                else Jacobian()
                for r, var in enumerate(eqn.outvars)
            ]

    def _image(self, eqn: Eqn, xs: Operands, i: int, term: Blocks, result: int) -> Blocks:
        layout, shape = primitive_traits(eqn).layout, eqn.outvars[result].aval.shape
        if layout is Layout.MOVES:
            return indexing.moved(term, index_maps.origins(eqn, i, self._read, result), shape)
        if layout is Layout.WRITES:
            return (
                indexing.written(term, index_maps.targets(eqn, self._read), shape, eqn)
                if i
                else term
            )
        if layout is Layout.ENTRYWISE:
            return self._entry_by_entry(eqn, xs, i, indexing.broadcast(term, shape))
        if eqn.primitive is lax.reduce_sum_p:
            return _summed(term, eqn)
        return _multiplied(
            term, eqn, i, jnp.asarray(xs[1 - i]), self._zeros.support(eqn.invars[1 - i])
        )

    def _entry_by_entry(self, eqn: Eqn, xs: Operands, i: int, term: Blocks) -> Blocks:
        rank, dtype = len(term.shape), eqn.outvars[0].aval.dtype
        lifted = lambda x: x.reshape((1,) * (rank - x.ndim) + x.shape)
        if eqn.primitive is lax.select_n_p:
            return indexing.masked(
                term, lifted(self._read(eqn.invars[0]).astype(np.int32) == i - 1)
            )
        if eqn.primitive in _SUMS:
            return replace(term, data=-term.data) if i and eqn.primitive is lax.sub_p else term
        if is_copy(eqn):
            return replace(
                term, data=(term.data if dtype.kind == "c" else term.data.real).astype(dtype)
            )
        if primitive_traits(eqn).calculus is Calculus.LINEAR:
            others = jnp.zeros_like(term.data)
        else:
            if eqn.primitive is lax.mul_p:
                nonzero = self._zeros.support(eqn.invars[1 - i])
                term = indexing.masked(term, lifted(nonzero), zeroes=False)
            others = sampled(jnp.asarray(xs[1 - i]), rank, term.at)[:, None]
        operands = [term.data if j == i else others for j in data_places(eqn)]
        return replace(term, data=jaxprs.bind(eqn, operands)[0])


def _summed(term: Blocks, eqn: Eqn) -> Blocks:
    axes = eqn.params["axes"]
    kept = [axis for axis in range(len(term.shape)) if axis not in axes]
    dense = tuple(term.place_of(axis) for axis in axes if axis not in term.at)
    at = {b: term.at[axis] for b, axis in enumerate(kept) if axis in term.at}
    data, support = total(term.data, [place + 1 for place in dense]), term.support.any(dense)
    summed = replace(term, shape=eqn.outvars[0].aval.shape, at=at, data=data, support=support)
    return replace(summed, summed_at=eqn, is_sum=True) if len(at) < len(term.at) else summed


def total(x: Array, axes: Sequence[int]) -> Array:
    """The sum over some axes."""
    count = math.prod(x.shape[axis] for axis in axes)
    if not 0 < count <= _SMALL + 1:
        return lax.reduce_sum(x, tuple(axes))
    x = jnp.moveaxis(x, axes, range(len(axes)))
    terms = lax.unstack(x.reshape(count, *x.shape[len(axes) :]))
    return sum(terms[1:], terms[0])


def contracted(a: Array, own: list[str], b: Array, other: list[str], out: list[str]) -> Array:
    """An einsum of two arrays, by lists of labels."""
    sizes = dict(zip(own + other, a.shape + b.shape))
    summed = [label for label in sizes if label not in out]
    if math.prod(sizes[label] for label in summed) > _SMALL + 1:
        numbers = [[list(sizes).index(label) for label in labels] for labels in (own, other, out)]
        return jnp.einsum(a, numbers[0], b, numbers[1], numbers[2], precision="highest")
    labels = out + summed

    def lifted(x: Array, own: list[str]) -> Array:
        x = x.transpose([own.index(label) for label in labels if label in own])
        return x.reshape([sizes[label] if label in own else 1 for label in labels])

    return total(lifted(a, own) * lifted(b, other), range(len(out), len(labels)))


def _multiplied(
    term: Blocks, eqn: Eqn, i: int, matrix: Array, factor_support: np.ndarray
) -> Blocks:
    """The term of a `dot_general`'s i-th operand, times the other, which has this support."""
    labels: list[list[str]] = []
    for side, (paired, free, summed) in zip("lr", factors_of(eqn)):
        names = zip(("pair", side, "sum"), (paired, free, summed))
        by_axis = {axis: f"{name}{k}" for name, axes in names for k, axis in enumerate(axes)}
        labels.append([by_axis[axis] for axis in sorted(by_axis)])
    out = [f"pair{k}" for k in range(len(factors_of(eqn)[0].paired))]
    out += [label for side in labels for label in side if label[0] in "lr"]
    own, other, aval = labels[i], labels[1 - i], eqn.outvars[0].aval
    at, dense = {own[axis]: c for axis, c in term.at.items()}, [own[axis] for axis in term.dense]
    is_sum = any(label not in out for label in at)
    if is_sum and indexing.is_thin(factor_support, 1 / 2):  # then its free axes are sparse too
        factor_support = np.broadcast_to(factor_support, matrix.shape)
        shared = [label for label in other if label in at]
        its_own = [x for x in other if x not in own]
        sizes = tuple(factor_support.shape[other.index(label)] for label in shared)
        pattern = factor_support.any(
            tuple(a for a, x in enumerate(other) if x in dense), keepdims=True
        )
        nonzero = dict(zip(other, np.nonzero(pattern)))
        keys = [
            index_maps.raveled([given[label] for label in shared], sizes) for given in (at, nonzero)
        ]
        blocks, entries, real = join(keys[0], keys[1], math.prod(sizes), term.support.size)
        term = term.picked(blocks, real)
        at = {own[axis]: c for axis, c in term.at.items()}
        at |= {
            x: take(nonzero[x], entries)
            for x in its_own
            if factor_support.shape[other.index(x)] != 1
        }
    inner = [label for label in out if label not in at]
    shape = (term.inputs[0].width, *(aval.shape[out.index(label)] for label in inner))
    rest = [label for label in other if label not in at]
    limits.spend(len(term), math.prod(shape), is_new=False)
    if any(label in at for label in other):
        limits.spend(len(term), math.prod(matrix.shape[other.index(x)] for x in rest), is_new=False)
        matrix = sampled(matrix, len(other), {a: at[x] for a, x in enumerate(other) if x in at})
        rest = ["block", *rest]
    data = contracted(
        term.data, ["block", "group", *dense], matrix, rest, ["block", "group", *inner]
    )
    factor_support = factor_support.any(tuple(a for a, label in enumerate(other) if label in at))
    labels_ = ["group", *dense], [label for label in other if label not in at], ["group", *inner]
    numbers = [[["group", *own, *other].index(label) for label in some] for some in labels_]
    support = np.einsum(term.support, numbers[0], factor_support, numbers[1], numbers[2])
    return replace(
        term,
        shape=aval.shape,
        at={b: at[label] for b, label in enumerate(out) if label in at},
        data=data.astype(aval.dtype),
        support=np.broadcast_to(support, shape),
        summed_at=eqn if is_sum else term.summed_at,
        is_sum=is_sum,
    )
