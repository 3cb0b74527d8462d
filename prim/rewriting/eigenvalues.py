"""A sum of a function over a matrix's eigenvalues is the trace of that function of the matrix.

The trace is smooth where eigenvalues repeat, though each of them has a kink there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import jaxprs, walker
from prim.graph.batch_axes import is_entrywise
from prim.graph.bodies import bodies_of, form_of, is_group
from prim.graph.calls import call_of
from prim.graph.dataflow import among, is_inexact, shape_of, variables
from prim.graph.environment import Environment
from prim.graph.equations import our_op
from prim.graph.library import function_of
from prim.graph.types import Array, Atom, Eqn, Jaxpr, Literal, Shape, Value, Values, Var
from prim.ops._matrices import from_triangle, hermitian_part
from prim.ops._precision import wide
from prim.ops._scalar import staged
from prim.ops.matrix_functions import _trace
from prim.ops.spectral import eigh
from prim.rewriting.straight_through import straight_through

Rewriter = Callable[[Jaxpr], Jaxpr]
Placed = tuple[jaxprs.Same, Shape]  # an atom, and where its axes lie in the terms of a sum


class _Spectrum(NamedTuple):
    """An array that is, entry by entry, one function of the eigenvalues of an equation."""

    values: Var
    axes: Shape  # where each axis of the eigenvalues lies in the array
    order: Var | None = None  # the last result to put the eigenvalues in another order


def _eigenvalues(eqn: Eqn) -> Var | None:
    if our_op(eqn) in ("eigh", "eigvalsh"):
        return eqn.outvars[0]
    is_whole = eqn.primitive is lax.linalg.eigh_p and len(set(shape_of(eqn.outvars[0])[-2:])) == 1
    return eqn.outvars[1] if is_whole else None


def _axes(eqn: Eqn, operand: Atom) -> Shape:
    """Where an operand's axes lie in the result of a move or an entrywise step."""
    n = eqn.outvars[0].aval.ndim
    if eqn.primitive is lax.transpose_p:
        return tuple(map(eqn.params["permutation"].index, range(n)))
    return eqn.params.get("broadcast_dimensions", tuple(range(n - operand.aval.ndim, n)))


class _Spectra(dict[Var, _Spectrum]):
    """Those of a jaxpr's variables that are functions of a spectrum."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._repeats: dict[Var, set[int]] = {}  # the axes that a variable was broadcast along
        for eqn in jaxpr.eqns:
            if (values := _eigenvalues(eqn)) is not None:
                self[values] = _Spectrum(values, tuple(range(values.aval.ndim)))
            elif eqn.primitive in (lax.broadcast_in_dim_p, lax.transpose_p):
                self._move(eqn)
            elif eqn.primitive in (lax.rev_p, lax.sort_p) and len(eqn.invars) == 1:
                self._reorder(eqn)
            elif len(eqn.outvars) == 1 and eqn.invars and is_entrywise(eqn):
                self._combine(eqn)

    def _is_level(self, atom: Atom, axis: int) -> bool:
        """Whether it is the same all along an axis, which is counted from the end."""
        shape = shape_of(atom)
        return (
            len(shape) < -axis
            or shape[axis] == 1
            or any(axis in self._repeats.get(var, ()) for var in variables([atom]))
        )

    def _move(self, eqn: Eqn) -> None:
        x, (out,) = eqn.invars[0], eqn.outvars
        to, n = _axes(eqn, x), out.aval.ndim
        varied = {b for a, b in enumerate(to) if not self._is_level(x, a - len(to))}
        self._repeats[out] = {b - n for b in range(n) if b not in varied}
        if any(among([x], self)):
            moved = self[x]._replace(axes=tuple(to[a] for a in self[x].axes))
            if out.aval.shape[moved.axes[-1]] == moved.values.aval.shape[-1]:
                self[out] = moved

    def _reorder(self, eqn: Eqn) -> None:
        (x,), (out,) = eqn.invars, eqn.outvars
        along = eqn.params.get("dimensions", [eqn.params.get("dimension")])
        if any(among([x], self)) and tuple(along) == self[x].axes[-1:]:
            self[out] = self[x]._replace(order=out)

    def _combine(self, eqn: Eqn) -> None:
        (out,), n = eqn.outvars, len(shape_of(eqn.outvars[0]))
        is_level = lambda axis, atoms: all(self._is_level(atom, axis) for atom in atoms)
        self._repeats[out] = {axis for axis in range(-n, 0) if is_level(axis, eqn.invars)}
        found = {
            self[x]._replace(axes=tuple(a + n - x.aval.ndim for a in self[x].axes))
            for x in variables(eqn.invars)
            if x in self
        }
        others = [x for x, known in zip(eqn.invars, among(eqn.invars, self)) if not known]
        if len(found) == 1 and is_level((spectrum := found.pop()).axes[-1] - n, others):
            self[out] = spectrum

    def is_summed(self, eqn: Eqn) -> bool:
        """Whether the equation sums one of them over all its eigenvalues."""
        if eqn.primitive is not lax.reduce_sum_p or not all(among(eqn.invars, self)):
            return False
        spectrum, aval = self[eqn.invars[0]], eqn.outvars[0].aval
        is_long = spectrum.values.aval.shape[-1] not in (0, 1)
        return is_long and is_inexact(aval) and spectrum.axes[-1] in eqn.params["axes"]

    def hides_a_sum(self, eqn: Eqn) -> bool:
        """Whether it is a function such as `prim.mean`, a norm or a dot product of one of them."""
        call = call_of(eqn)
        if not any(among(eqn.invars, self)) or any(among(eqn.outvars, self)) or is_entrywise(eqn):
            return False
        if eqn.primitive is lax.dot_general_p:  # with every axis lined up, so that it costs no more
            (left, right), (batch, other) = eqn.params["dimension_numbers"]
            axes = [tuple(range(len(shape_of(x)))) for x in eqn.invars]
            return [(*batch, *left), (*other, *right)] == axes
        if call is None:
            return is_group(eqn) or function_of(eqn) == "softmax"
        is_private = call.name.startswith("_")  # its rule may know more than its body
        return call.is_ours and not is_private and not call.holds_floats_constant()


def _spelled_out(hiding: set[Var], eqn: Eqn, xs: Values) -> Values | None:
    if not any(among(eqn.outvars, hiding)):
        return None
    if eqn.primitive is lax.dot_general_p:
        x, y = (jnp.asarray(x, eqn.outvars[0].aval.dtype) for x in xs)
        return [jnp.sum(x * y, eqn.params["dimension_numbers"][0][0], x.dtype)]

    def unshifted(step: Eqn, xs: Values) -> Values | None:
        """A softmax does not depend on the maximum that it takes off, which has a kink."""
        is_shift = step.primitive is lax.reduce_max_p and function_of(eqn) == "softmax"
        return jaxprs.bind(step, lax.stop_gradient(xs)) if is_shift else None

    return walker.walk(bodies_of(eqn)[0], xs, unshifted)


def _on_scalars(eqn: Eqn, xs: Values) -> Values:
    """An entrywise equation for one entry. A call is for one shape, of which XLA keeps an entry."""
    if eqn.primitive in (lax.broadcast_in_dim_p, lax.transpose_p, lax.rev_p, lax.sort_p):
        return xs[:1]
    if form_of(eqn) is None:
        return jaxprs.bind(eqn, xs)
    (out,) = jaxprs.bind(eqn, [jnp.broadcast_to(x, shape_of(a)) for x, a in zip(xs, eqn.invars)])
    return [out[(0,) * out.ndim]]


def _placed(x: Value, axes: Sequence[int], ndim: int) -> Array:
    """x with its axes at these places among `ndim`."""
    return jnp.moveaxis(jnp.expand_dims(x, range(len(axes), ndim)), range(len(axes)), axes)


def _frozen(eqn: Eqn, spectra: _Spectra, around: Environment) -> Values:
    """Its results again, from a constant matrix, so that nothing differentiates the eigenvalues."""
    known: dict[Var, Value] = {}

    def read(atom: Atom) -> Value:
        if not any(among([atom], spectra)):
            return lax.stop_gradient(around.read(atom))
        if atom not in known:
            producer: Eqn = around.producer(atom)  # type: ignore[assignment]
            known.update(
                zip(producer.outvars, jaxprs.bind(producer, list(map(read, producer.invars))))
            )
        return known[atom]

    return jaxprs.bind(eqn, list(map(read, eqn.invars)))


def _decomposed(eqn: Eqn, around: Environment) -> tuple[Array, Array, Array]:
    """The Hermitian matrix that the equation reads, its eigenvalues and its eigenvectors."""
    (x,) = around.operands(eqn)
    if call := call_of(eqn):
        triangle = call.attributes()["UPLO"]
        values, vectors = eigh(lax.stop_gradient(wide(x)), triangle)
        return from_triangle(wide(x), triangle == "L"), values, vectors
    vectors, values = jaxprs.bind(eqn, [lax.stop_gradient(x)])
    return hermitian_part(x), values, vectors


def _as_trace(total: Eqn, spectra: _Spectra, around: Environment, rewrite: Rewriter) -> Array:
    """The sum, from one scalar function whose parameters are the operands that it takes in."""
    (terms,), ndim = total.invars, total.invars[0].aval.ndim
    values, (*batch, axis), _ = spectra[terms]
    steps: dict[Placed, tuple[Eqn, list[Placed | Literal]]] = {}
    parameters: dict[Placed, Array] = {}

    def visit(atom: Atom, axes: Shape) -> Placed | Literal:
        if isinstance(atom, Literal) and not atom.aval.ndim:
            return atom
        key = jaxprs.Same(atom), axes
        if not any(among([atom], spectra)):
            parameters[key] = jnp.take(_placed(around.read(atom), axes, ndim), 0, axis)
        elif atom is not values and key not in steps:
            eqn: Eqn = around.producer(atom)  # type: ignore[assignment]
            steps[key] = eqn, [visit(x, tuple(axes[b] for b in _axes(eqn, x))) for x in eqn.invars]
        return key

    def f(x: Array, *xs: Array) -> Values:
        known = dict(zip(parameters, xs))
        read = lambda key: key.val if isinstance(key, Literal) else known.get(key, x.astype(dtype))
        for key, (eqn, operands) in steps.items():
            (known[key],) = _on_scalars(eqn, list(map(read, operands)))
        return [wide(read(last))]

    last, dtype = visit(terms, tuple(range(ndim))), values.aval.dtype
    a, w, v = _decomposed(around.producer(values), around)  # type: ignore[arg-type]
    avals = [jax.typeof(x).update(shape=()) for x in (w, *parameters.values())]
    better = rewrite(jax.make_jaxpr(f)(*avals))
    scalar, constants = staged(lambda *xs: jaxprs.evaluate(better, xs)[0], *avals)
    trace = jnp.vectorize(
        lambda a, w, v, *xs: _trace(scalar, a, (w, v), (*xs, *constants)),
        signature="(n,n),(n),(n,n)" + ",()" * len(parameters) + "->()",
    )
    others = [b - (b > axis) for b in batch]
    lined_up = lambda x, k: _placed(x, [*others, *range(ndim - 1, ndim - 1 + k)], ndim - 1 + k)
    traces = trace(lined_up(a, 2), lined_up(w, 1), lined_up(v, 2), *parameters.values())
    shape = [1 if b == axis else n for b, n in enumerate(terms.aval.shape)]
    return jnp.broadcast_to(jnp.expand_dims(traces, axis), shape).sum(total.params["axes"])


def with_traces(jaxpr: Jaxpr, rewrite: Rewriter) -> Jaxpr:
    """The jaxpr with each such sum differentiated as a trace. `rewrite` improves the function."""
    if all(_eigenvalues(eqn) is None for eqn in jaxpr.eqns):
        return jaxpr
    opened, spectra = jaxpr, _Spectra(jaxpr)
    while hiding := {eqn.outvars[0] for eqn in opened.eqns if spectra.hides_a_sum(eqn)}:
        spell = partial(walker.walk, opened, handler=partial(_spelled_out, hiding))
        opened = jax.make_jaxpr(spell)(opened.in_avals)
        spectra = _Spectra(opened)
    if not any(map(spectra.is_summed, opened.eqns)):
        return jaxpr

    def run(*args: Value) -> Values:
        around = Environment(opened, args)

        def replace(eqn: Eqn, xs: Values) -> Values:
            if not spectra.is_summed(eqn):
                return jaxprs.bind(eqn, xs)
            (value,) = _frozen(eqn, spectra, around)
            return [straight_through(_as_trace(eqn, spectra, around, rewrite), value)]

        return around.run(opened, jaxprs.keeping_sources(replace))

    return jax.make_jaxpr(run)(*jaxpr.in_avals)
