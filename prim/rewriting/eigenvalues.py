"""A symmetric function of eigenvalues or singular values, differentiated as one of the matrix.

That is smooth where they repeat, though each of them has a kink there. A sum of f over them is the
trace of f of the matrix. In a sum that holds every permutation of `f(w[i]) * g(w[j])`, that term
may be the minor `F[i, i] * G[j, j] - F[i, j] * G[j, i]` of the two matrix functions, in any basis.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core.series import scaled
from prim.graph import jaxprs, walker
from prim.graph.batch_axes import is_entrywise
from prim.graph.bodies import bodies_of, form_of, is_group, is_plain
from prim.graph.calls import call_of
from prim.graph.cse import cse
from prim.graph.dataflow import among, is_complex, shape_of
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.library import function_of
from prim.graph.traits import Singular
from prim.graph.types import Array, Eqn, Jaxpr, Literal, Value, Values, Var
from prim.graph.values import add_all
from prim.ops._matrices import from_triangle, hermitian_part
from prim.ops._precision import wide
from prim.ops._scalar import Parameters, Scalar, staged
from prim.ops.factorizations import det
from prim.ops.matrix_functions import _trace, in_eigenframe, in_units, stretch
from prim.ops.spectral import eigh
from prim.rewriting.straight_through import straight_through
from prim.rewriting.symmetry import EIGENVALUE, Entry, Factors, Symmetric, Symmetries, spectrum_of

Rewriter = Callable[[Jaxpr], Jaxpr]

_OF_MATRICES = Singular.MATRIX, Singular.DETERMINANT, Singular.REPEATED


def _hides_a_sum(eqn: Eqn) -> bool:
    """Whether it is a function such as `prim.add`, `prim.mean`, a norm or a dot product."""
    if eqn.primitive is lax.dot_general_p:  # with every axis lined up, so that it costs no more
        (left, right), (batch, other) = eqn.params["dimension_numbers"]
        axes = [tuple(range(len(shape_of(x)))) for x in eqn.invars]
        return [(*batch, *left), (*other, *right)] == axes
    if traits_of(eqn).singular in _OF_MATRICES or spectrum_of(eqn):
        return False
    if is_entrywise(eqn):
        return is_plain(eqn)
    if (call := call_of(eqn)) is None:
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


def _on_scalars(eqn: Eqn, xs: Values) -> Value:
    """An entrywise equation for one entry. A call is for one shape, of which XLA keeps an entry."""
    if form_of(eqn) is None:
        return jaxprs.bind(eqn, xs)[0]
    (out,) = jaxprs.bind(eqn, [jnp.broadcast_to(x, shape_of(a)) for x, a in zip(xs, eqn.invars)])
    return out[(0,) * out.ndim]


def _decomposed(eqn: Eqn, around: Environment) -> Sequence[Array]:
    """A Hermitian matrix with the equation's spectrum, its eigenvalues and its eigenvectors."""
    x, call = around.read(eqn.invars[0]), call_of(eqn)
    if eqn.primitive is lax.linalg.eigh_p:
        vectors, values = jaxprs.bind(eqn, [lax.stop_gradient(x)])
        return hermitian_part(x), values, vectors
    if call and (triangle := call.attributes().get("UPLO")):
        return from_triangle(wide(x), triangle == "L"), *eigh(lax.stop_gradient(wide(x)), triangle)
    return stretch(wide(x))


def _placed(x: Value, entry: Entry, ndim: int, core: int = 0) -> Array:
    """x at the entry, with its axes where they lie among the result's `ndim`, then `core` more."""
    x = jnp.asarray(x)[tuple(c if isinstance(c, int) else slice(None) for c in entry.at)]
    axes = [*(int(c) for c in entry.at if isinstance(c, str)), *range(ndim, ndim + core)]
    return jnp.moveaxis(jnp.expand_dims(x, range(x.ndim, ndim + core)), range(x.ndim), axes)


def _product(steps: Values, known: dict[int, Value], factors: Factors) -> Value:
    def read(number: int) -> Value:
        if number not in known:
            eqn, operands = steps[number]
            known[number] = _on_scalars(eqn, list(map(read, operands)))
        return known[number]

    def powers(sign: int) -> Value:
        chosen = [(wide(read(number)), sign * k) for number, k in factors if sign * k > 0]
        return reduce(operator.mul, [y if k == 1 else y**k for y, k in chosen]) if chosen else 1.0

    return powers(1) if all(k > 0 for _, k in factors) else powers(1) / powers(-1)


def _of_one_matrix(
    found: Symmetric, steps: Values, rewrite: Rewriter, known: dict[int, Value], *matrix: Array
) -> Array:
    """`known` holds the parameters."""
    (a, w, v), dtype = matrix, found.spectrum.atom.aval.dtype

    def scalar(*terms: tuple[int, Factors]) -> tuple[Scalar, Parameters]:
        def f(x: Array) -> Array:
            product = partial(_product, steps, known | {EIGENVALUE: x.astype(dtype)})
            return wide(add_all(scaled(product(factors), times) for times, factors in terms))

        better = rewrite(jax.make_jaxpr(f)(aval := jax.typeof(w).update(shape=())))
        return staged(lambda x: jaxprs.evaluate(better, [x])[0], aval)

    singles = [(times, c + fs[0]) for times, c, fs in found.orbits if len(fs) == 1]
    kinds = sorted({f for *_, fs in found.orbits if len(fs) > 1 for f in fs})
    terms = []
    if singles:
        f, parameters = scalar(*singles)
        terms.append(_trace(*in_units(f, a, (w, v), parameters)))
    if kinds:
        matrices = jnp.stack(in_eigenframe([scalar((1, f)) for f in kinds], a, (w, v)))
    for (times, coefficient, fs), monomials in found.orbits.items():
        if len(fs) != 1:
            rows, at = np.array([*map(kinds.index, fs)])[:, None], np.array(monomials)
            minors = det(matrices[rows, at[:, :, None], at[:, None]]).sum() if fs else 1.0
            terms.append(scaled(_product(steps, dict(known), coefficient) * minors, times))
    return add_all(terms)


def _of_the_matrix(eqn: Eqn, found: Symmetries, around: Environment, rewrite: Rewriter) -> Array:
    """A symmetric result, computed from the matrix."""
    symmetric, (out,) = found[eqn.outvars[0]], eqn.outvars
    shape = list(shape_of(out if symmetric.axis is None else eqn.invars[0]))
    leaves = found.parameters(symmetric)
    known = {i: x.val for i, (x, _) in leaves.items() if isinstance(x, Literal) and not x.aval.ndim}
    arrays = {
        i: _placed(around.read(x.atom), x, len(shape)) for i, x in leaves.items() if i not in known
    }

    def each(a: Array, w: Array, v: Array, *xs: Array) -> Array:
        parameters = known | dict(zip(arrays, xs))
        total = _of_one_matrix(symmetric, found.steps, rewrite, parameters, a, w, v)
        return total if is_complex(out.aval) else total.real

    matrix = _decomposed(found.producers[symmetric.spectrum.atom], around)
    matrix = [_placed(x, symmetric.spectrum, len(shape), k) for x, k in zip(matrix, (2, 1, 2))]
    signature = "(n,n),(n),(n,n)" + ",()" * len(arrays) + "->()"
    totals = jnp.vectorize(each, signature=signature)(*matrix, *arrays.values())
    if symmetric.axis is None:
        return jnp.broadcast_to(totals, shape)
    shape[symmetric.axis] = 1
    return jaxprs.bind(eqn, [jnp.broadcast_to(totals, shape)])[0]


def with_traces(jaxpr: Jaxpr, rewrite: Rewriter) -> Jaxpr:
    """The jaxpr with each such result differentiated so. `rewrite` improves the functions."""
    if not any(map(spectrum_of, jaxpr.eqns)):
        return jaxpr
    found = Symmetries(opened := cse(jaxpr))
    is_hiding = lambda eqn: any(among(eqn.invars, found.derived)) and _hides_a_sum(eqn)
    while hiding := {var for eqn in filter(is_hiding, opened.eqns) for var in eqn.outvars}:
        spell = partial(walker.walk, opened, handler=partial(_spelled_out, hiding))
        found = Symmetries(opened := cse(jax.make_jaxpr(spell)(opened.in_avals)))
    if not found:
        return jaxpr

    def run(*args: Value) -> Values:
        around = Environment(opened, args)
        frozen: dict[Var, Value] = {}  # from a constant matrix, so nothing differentiates them
        read = lambda x: frozen[x] if any(among([x], frozen)) else lax.stop_gradient(around.read(x))

        def replace(eqn: Eqn, xs: Values) -> Values:
            if any(among(eqn.outvars, found)):
                (value,) = jaxprs.bind(eqn, list(map(read, eqn.invars)))
                return [straight_through(_of_the_matrix(eqn, found, around, rewrite), value)]
            if any(among(eqn.outvars, found.derived)):
                frozen.update(zip(eqn.outvars, jaxprs.bind(eqn, list(map(read, eqn.invars)))))
            return jaxprs.bind(eqn, xs)

        return around.run(opened, jaxprs.keeping_sources(replace))

    return jax.make_jaxpr(run)(*jaxpr.in_avals)
