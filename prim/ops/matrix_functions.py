"""Functions of a matrix that are smooth where its eigenvalues or singular values repeat.

As in `factorizations.py`, a private op takes a matrix with its decomposition, which is a constant.
The op's rule in the matrix accounts for both. `spectral_map` rewrites its function, so it is in
`prim/rewriting`.
"""

import itertools
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.core.op import builtin
from prim.graph import jaxprs
from prim.graph.values import add_all
from prim.ops._divided import Table, expanded, table_of
from prim.ops._matrices import adjoint, diagonal_matrix, hermitian_part, matrices, product
from prim.ops._precision import rounded, unit_for
from prim.ops._scalar import Parameters, Scalar, along, closed, derivative

__all__ = ["polar"]

Basis = tuple[Array, Array]  # eigenvalues, and the eigenvectors as columns
Directions = tuple[Array, ...]


@builtin(wrt=())
def _diagonalize(a: Array) -> Basis:
    vectors, values = lax.linalg.eigh(a, symmetrize_input=False)
    return values, vectors


def _paths(vectors: Array, directions: Directions, dtype: jnp.dtype) -> Array:
    """`e[i, j] * e'[j, k] * ...` in the eigenvectors' basis, summed over the directions' orders."""
    v = vectors.astype(dtype)
    steps = [product(adjoint(v), e.astype(dtype), v) for e in directions]
    paths: dict[tuple[int, ...], Array] = {(i,): step for i, step in enumerate(steps)}
    for size in range(2, len(steps) + 1):
        for chosen in itertools.combinations(range(len(steps)), size):
            without = lambda i, chosen=chosen: paths[tuple(j for j in chosen if j != i)]
            paths[chosen] = add_all(
                without(i)[..., None] * lax.expand_dims(steps[i], range(size - 1)) for i in chosen
            )
    return paths[tuple(range(len(steps)))]


def _in_basis(vectors: Array, directions: Directions, table: Table, dtype: jnp.dtype) -> Array:
    """Daleckii and Krein's formula: each path is weighted by the divided difference along it."""
    order = len(directions)
    weights = expanded(table, len(vectors), order).astype(dtype)
    return jnp.sum(weights * _paths(vectors, directions, dtype), tuple(range(1, order)))


def _common_dtype(*xs: Array) -> jnp.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*xs)


@builtin(wrt=("a", "parameters", "directions"), attrs="f")
def _frechet(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters, directions: Directions, table: Table
) -> Array:
    """f of one matrix, differentiated along each of the directions. `table` is of that order."""
    dtype = _common_dtype(basis[1], table[0], *directions)
    v = basis[1].astype(dtype)
    if not directions:
        return product(v * table[0].astype(dtype), adjoint(v))
    return product(v, _in_basis(v, directions, table, dtype), adjoint(v))


@builtin(wrt=("a", "parameters", "directions"), attrs=("f", "index"))
def _sensitivity(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters, directions: Directions, index: int
) -> Array:
    """The gradient in one parameter of `trace(directions[0] @ _frechet(the other directions))`.

    Each entry of the parameter has its own table, since what is close differs between them.
    """
    (w, v), (first, *others), like = basis, directions, parameters[index]
    dtype = _common_dtype(v, f.jaxpr.out_avals[0].dtype, *directions)
    closing = _paths(v, (first,), dtype).T

    def entry(unit: complex, place: Array) -> Array:
        seed = (jnp.arange(like.size) == place).reshape(like.shape).astype(like.dtype) * unit
        table = table_of(along(f, index), (*parameters, seed), w, len(others))
        if not others:
            return jnp.sum(jnp.diagonal(closing) * table[0].astype(dtype)).real
        return jnp.sum(closing * _in_basis(v, tuple(others), table, dtype)).real

    def slopes(unit: complex) -> Array:
        each, places = partial(entry, unit), jnp.arange(like.size)
        found = each(places[0]) if like.size == 1 else lax.map(each, places)
        return found.reshape(like.shape).astype(like.dtype)

    return slopes(1) - 1j * slopes(1j) if jnp.iscomplexobj(like) else slopes(1)


@builtin(wrt=("a", "parameters"), attrs="f")
def _trace(f: Scalar, a: Array, basis: Basis, parameters: Parameters) -> Array:
    """The sum of f over the eigenvalues of one matrix."""
    return jnp.sum(f(basis[0], parameters))


@builtin(wrt="a")
def _eigenframe(a: Array, basis: Basis, apart: Array) -> tuple[Array, Array]:
    """A unitary v and `b = v.H @ a @ v`, for a Hermitian a. Their values diagonalise a.

    As a moves, v turns only between the pairs of eigenvalues that are marked `apart`, and b takes
    up the rest off its diagonal. So b has a's eigenvalues, and is smooth where they repeat.
    """
    return basis[1], diagonal_matrix(basis[0]).astype(a.dtype)


@builtin(wrt="a")
def _singular_frame(a: Array, left: Array, basis: Basis) -> tuple[Array, Array, Array]:
    """`u, b, v` with `a == u @ b @ v.H`, for a square or tall a. Their values are an SVD.

    As a moves, u and v turn only so as to keep b Hermitian, with a's singular values as its
    eigenvalues. b's first derivative divides by nothing, and the others by sums of those values.
    """
    return left, diagonal_matrix(basis[0]).astype(a.dtype), basis[1]


@lru_cache(maxsize=512)
def _of_a_multiple(f: Scalar) -> Scalar:
    """f(unit * x). The unit comes last, as its bits, so that no rule differentiates it."""
    like = f.jaxpr.in_avals[0]

    def g(x: Array, *parameters: Array) -> Array:
        unit = lax.bitcast_convert_type(parameters[-1], like.dtype)
        return jaxprs.evaluate(f.jaxpr, [x * unit, *parameters[:-1]])[0]

    bits = like.update(dtype=np.dtype(f"int{8 * like.dtype.itemsize}"), weak_type=False)
    return closed(g, [*f.jaxpr.in_avals, bits])


def in_units(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters
) -> tuple[Scalar, Array, Basis, Parameters]:
    """The same function of one matrix, with the matrix in a unit in which f's curvature is about 1.

    A difference of order k goes as `unit ** -k`, and leaves the range before its product with k
    directions does. The unit is a power of two between 1 and the largest eigenvalue, and is 1
    unless that is extreme and f's values show a curvature on that scale.
    """
    w, frozen = lax.stop_gradient((basis[0], parameters))
    top = jnp.where(w[-1] > -w[0], w[-1], w[0])  # they ascend
    size, edge = jnp.abs(top), 2.0 ** (jnp.finfo(w.dtype).maxexp // 16)
    is_extreme = (size > edge) | (size < 1 / edge)
    y = f(top * jnp.where(is_extreme, np.array([1, 0.75, 0.5], w.dtype), 1), frozen)
    bend = jnp.abs((y[0] - y[1]) - (y[1] - y[2]))
    is_curved = bend > 2**10 * float(jnp.finfo(w.dtype).eps) * jnp.abs(y[0])
    length = size * lax.rsqrt(jnp.where(is_curved, 16 * bend, 1).astype(w.dtype))
    length = jnp.clip(length, jnp.minimum(size, 1), jnp.maximum(size, 1))
    # Else XLA computes it again wherever it is used.
    unit = lax.optimization_barrier(unit_for(jnp.where(is_curved, length, 1)))
    bits = lax.bitcast_convert_type(unit, f"int{8 * w.dtype.itemsize}")
    return _of_a_multiple(f), a / unit.astype(a.dtype), (w / unit, basis[1]), (*parameters, bits)


def of_a_matrix(f: Scalar, a: Array, basis: Basis, parameters: Parameters) -> Array:
    """f of one Hermitian matrix."""
    f, a, basis, parameters = in_units(f, a, basis, parameters)
    return _frechet(f, a, basis, parameters, (), table_of(f, parameters, basis[0], 0))


def in_eigenframe(fs: list[tuple[Scalar, Parameters]], a: Array, basis: Basis) -> list[Array]:
    """Each f of one Hermitian matrix, in a common basis in which its value is exactly diagonal.

    Where f is far steeper between two eigenvalues than at one of them, the derivatives of a minor
    would cancel. There the basis follows the eigenvectors, which keeps that entry at 0.
    """
    w, eye = basis[0], jnp.eye(len(a), dtype=a.dtype)
    gaps, steep = jnp.abs(w[:, None] - w), jnp.zeros(a.shape, bool)
    for f, parameters in fs:
        y, slope = (g(w, lax.stop_gradient(parameters)) for g in (f, derivative(f)))
        steep |= jnp.abs(y[:, None] - y) > jnp.abs(y) + 4 * gaps * jnp.abs(slope)
    distinct = gaps > 64 * float(jnp.finfo(w.dtype).eps) * jnp.abs(w).max()
    b = _eigenframe(a, basis, (steep | steep.T) & distinct)[1]
    return [of_a_matrix(f, b, (w, eye), xs) for f, xs in fs]


def stretch(a: Array) -> tuple[Array, Array, Array]:
    """A Hermitian matrix whose eigenvalues are a's singular values, and its eigendecomposition."""
    a = adjoint(a) if a.shape[-2] < a.shape[-1] else a
    u, (s, v) = jax.tree.map(lambda x: x[..., ::-1], _singular_basis(a))
    b = _singular_frame(a, u, (s, v))[1]
    return b, s, jnp.broadcast_to(jnp.eye(s.shape[-1], dtype=a.dtype), b.shape)


@builtin(wrt=())
def _singular_basis(a: Array) -> tuple[Array, Basis]:
    u, values, vh = jnp.linalg.svd(a, full_matrices=False)
    return u, (values, adjoint(vh))


@builtin(wrt="a")
def _isometry(a: Array, left: Array, basis: Basis) -> Array:
    """The polar factor u of a matrix that is square or tall. `basis` is that of the factor p."""
    return product(left, adjoint(basis[1]))


@builtin(wrt=("p", "c"))
def _spin(p: Array, basis: Basis, c: Array) -> Array:
    """The skew-Hermitian x for which `p @ x + x @ p == c - c.conj().T`.

    It divides by sums of singular values, never by their differences. A real x has no diagonal in
    any basis, so one singular value may be as small as it likes.
    """
    values, v = basis
    c, sums = product(adjoint(v), c, v), values[..., :, None] + values[..., None, :]
    if jnp.iscomplexobj(c):
        return product(v, (c - adjoint(c)) / sums.astype(c.dtype), adjoint(v))
    return product(v, (c - c.mT) / jnp.where(jnp.eye(c.shape[-1], dtype=bool), jnp.inf, sums), v.mT)


@builtin(kind="composite")
def polar(a: Array) -> tuple[Array, Array]:
    """The pair `u, p` with `a == u @ p`, as `scipy.linalg.polar`, for a of shape `(..., m, n)`.

    u has a's shape and orthonormal columns, or rows if there are fewer. p is Hermitian and positive
    semidefinite. If a has full rank, derivatives of every order are right at repeated singular
    values.

    >>> import prim
    >>> print(*prim.polar([[-2.0]]))
    [[-1.]] [[2.]]
    """
    x = matrices("polar", "a", a)
    turn = adjoint if x.shape[-2] < x.shape[-1] else lambda x: x
    u = turn(_isometry(turn(x), *_singular_basis(turn(x))))
    return rounded(u, a), rounded(hermitian_part(product(adjoint(u), x)), a)
