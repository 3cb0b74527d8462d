"""Rules for determinants and linear systems.

Each public op factorises x and hands the factors to a private op, whose rule uses them again.
"""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules, total
from prim.ops._matrices import product
from prim.ops.factorizations import (
    Factors,
    _cofactors,
    _determinant,
    _inverse,
    _sign_and_log,
    _solve,
    det,
    slogdet,
    solve,
)


@_solve.grad
def _solve_grad(
    x: Array, factors: Factors, out: Array, out_grad: Array, transposed: bool
) -> tuple[Array, Array]:
    y_grad = _solve(x, factors, out_grad, not transposed)
    rows, columns = (out, -y_grad) if transposed else (-y_grad, out)
    return product(rows, columns.mT), y_grad


@_inverse.grad
def _inverse_grad(out: Array, out_grad: Array) -> Array:
    return -product(out.mT, product(out_grad, out.mT))


@_sign_and_log.grad
def _sign_and_log_grad(
    x: Array, factors: Factors, out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent]
) -> Cotangent:
    """`log(det)` has the slope `inv(x).mT`. Its imaginary part turns a complex sign."""
    sign_grad, log_grad = out_grad
    turn = None
    if sign_grad is not None and jnp.iscomplexobj(x):
        turn = 1j * (sign_grad * out[0]).imag
    weight = total(log_grad, turn)
    return None if weight is None else weight[..., None, None] * _inverse(x, factors).mT


@_determinant.grad
def _determinant_grad(x: Array, factors: Factors, out_grad: Array) -> Array:
    return out_grad[..., None, None] * _cofactors(x, factors, ())


@_cofactors.grad
def _cofactors_grad(
    x: Array, factors: Factors, directions: tuple[Array, ...], out_grad: Array
) -> tuple[Array, tuple[Array, ...]]:
    """A derivative of `det` is symmetric in its directions, and out_grad is one more of them."""
    along = lambda others: _cofactors(x, factors, (*others, out_grad))
    each = tuple(along(directions[:i] + directions[i + 1 :]) for i in range(len(directions)))
    return along(directions), each


det_grad, det_double_grad = decomposed_rules(det)
slogdet_grad, slogdet_double_grad = decomposed_rules(slogdet)
solve_grad, solve_double_grad = decomposed_rules(solve)
