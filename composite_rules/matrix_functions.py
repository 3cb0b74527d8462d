"""Rules for functions of a matrix. Each private op's rule is made of those same ops."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules
from prim.ops._divided import Table, table_of
from prim.ops._matrices import adjoint, hermitian_part, product
from prim.ops._scalar import Parameters, Scalar, along, derivative
from prim.ops.factorizations import solve
from prim.ops.matrix_functions import (
    Basis,
    Directions,
    _frechet,
    _isometry,
    _sensitivity,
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
