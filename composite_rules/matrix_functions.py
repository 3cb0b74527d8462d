"""Rules for functions of a matrix. Each private op's rule is made of those same ops."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules, through
from composite_rules.spectral import _gaps, _real_diagonal
from composite_rules.triangular import _conjugates
from prim.graph.values import add_all
from prim.ops._divided import Table, table_of
from prim.ops._matrices import adjoint, hermitian_part, product
from prim.ops._scalar import Parameters, Scalar, along, derivative
from prim.ops.factorizations import solve
from prim.ops.matrix_functions import (
    Basis,
    Directions,
    _eigenframe,
    _frechet,
    _isometry,
    _sensitivity,
    _singular_frame,
    _spin,
    _trace,
    polar,
)

Gradients = tuple[Array, tuple[Cotangent, ...], Directions]


def _sensitivities(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters, directions: Directions, count: int
) -> tuple[Cotangent, ...]:
    """In each of the first `count` parameters."""
    return tuple(
        _sensitivity(f, a, basis, parameters, directions, i)
        if jnp.issubdtype(parameter.dtype, jnp.inexact) and parameter.size
        else None
        for i, parameter in enumerate(parameters[:count])
    )


def _gradients(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters, directions: Directions, table: Table
) -> tuple[Array, Directions]:
    """Of `trace(directions[0] @ _frechet(the others))`, which is symmetric in the directions."""
    higher = table_of(f, parameters, basis[0], len(directions), table)
    others = (directions[:i] + directions[i + 1 :] for i in range(len(directions)))
    return (
        _frechet(f, a, basis, parameters, directions, higher).T,
        tuple(_frechet(f, a, basis, parameters, rest, table).T for rest in others),
    )


@_frechet.grad
def _frechet_grad(
    f: Scalar,
    a: Array,
    basis: Basis,
    parameters: Parameters,
    directions: Directions,
    table: Table,
    out_grad: Array,
) -> Gradients:
    arguments = f, a, basis, parameters, (*directions, out_grad.T)
    a_grad, each = _gradients(*arguments, table)
    return a_grad, _sensitivities(*arguments, len(parameters)), each[:-1]


@_sensitivity.grad
def _sensitivity_grad(
    f: Scalar,
    a: Array,
    basis: Basis,
    parameters: Parameters,
    directions: Directions,
    index: int,
    out_grad: Array,
) -> Gradients:
    """out_grad is a direction in the parameter, and f's slope along it is a new scalar function."""
    slope, more = along(f, index), (*parameters, out_grad)
    arguments = slope, a, basis, more, directions
    a_grad, each = _gradients(*arguments, table_of(slope, more, basis[0], len(directions) - 1))
    return a_grad, _sensitivities(*arguments, len(parameters)), each


@_trace.grad
def _trace_grad(
    f: Scalar, a: Array, basis: Basis, parameters: Parameters, out_grad: Array
) -> tuple[Array, tuple[Cotangent, ...]]:
    """The gradient of `trace(f(a))` is `f'(a).T`."""
    slope, weight = derivative(f), out_grad * jnp.eye(len(a), dtype=out_grad.dtype)
    a_grad = _frechet(slope, a, basis, parameters, (), table_of(slope, parameters, basis[0], 0)).T
    return (
        out_grad.astype(a_grad.dtype) * a_grad,
        _sensitivities(f, a, basis, parameters, (weight,), len(parameters)),
    )


@_eigenframe.grad
def _eigenframe_grad(
    apart: Array, out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent]
) -> Array:
    """With `e = v.H @ da @ v`, v turns by `k = e / gaps` where apart, and `db = e + b @ k - k @ b`.

    There b's diagonal cancels e exactly, so neither is computed.
    """
    (v, b), (g_v, g_b) = out, _conjugates(out_grad)
    rest = jnp.where(jnp.eye(len(b), dtype=bool), 0, b)
    by_v = through(lambda g: product(adjoint(v), g), g_v)
    by_b = through(lambda g: product(rest, g) - product(g, rest), g_b)
    turning = add_all([by_v, by_b]) / jnp.where(apart, _gaps(_real_diagonal(b)), 1)
    e_grad = jnp.where(apart, turning, 0 if g_b is None else g_b)
    return product(v, hermitian_part(e_grad), adjoint(v)).conj()


@_singular_frame.grad
def _singular_frame_grad(
    basis: Basis, out: tuple[Array, Array, Array], out_grad: tuple[Cotangent, ...]
) -> Array:
    """The Hermitian part of `u.H @ da @ v` moves b, and the rest spins u and v against each other.

    A tall u also tilts out of its span.
    """
    (u, b, v), (g_u, g_b, g_v) = out, _conjugates(out_grad)
    eye = jnp.broadcast_to(jnp.eye(b.shape[-1], dtype=b.dtype), b.shape)
    left = through(lambda g: product(adjoint(u), g), g_u)
    against = add_all([left, through(lambda g: -product(adjoint(v), g), g_v)])
    spin = through(lambda c: _spin(b, (basis[0], eye), c) / 2, against)
    moved = product(u, add_all([through(hermitian_part, g_b), spin]))
    if left is not None and u.shape[-2] > u.shape[-1]:
        moved += solve(b, g_u - product(u, left), left=False)
    return product(moved, adjoint(v)).conj()


@_isometry.grad
def _isometry_grad(a: Array, basis: Basis, out: Array, out_grad: Array) -> Array:
    """u spins within its own span, and if it is tall it tilts out of that by `da @ inv(p)`."""
    g, p = out_grad.conj(), hermitian_part(product(adjoint(out), a))
    within = product(adjoint(out), g)
    a_grad = product(out, _spin(p, basis, within))
    if a.shape[-2] > a.shape[-1]:
        a_grad += solve(p, g - product(out, within), left=False)
    return a_grad.conj()


@_spin.grad
def _spin_grad(p: Array, basis: Basis, out: Array, out_grad: Array) -> tuple[Array, Array]:
    y = _spin(p, basis, out_grad.conj())
    return hermitian_part(product(y, out)).conj(), y.conj()


polar_grad, polar_double_grad = decomposed_rules(polar)
