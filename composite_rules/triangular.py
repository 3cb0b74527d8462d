"""Rules for triangular factorisations and systems.

A complex cotangent is conjugated on its way in and out, so that the formulas read as for a real
inner product. A double-grad rule's `grad_x_grad` is a tangent of x: the rule gives its image, and
that image's gradient in the factors.
"""

import jax
import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, through, total
from composite_rules.linalg import _product_summed_to
from prim.graph.types import Value
from prim.ops._matrices import adjoint, from_triangle, lower_half, plus_adjoint, product
from prim.ops._precision import wide
from prim.ops.factorizations import solve
from prim.ops.triangular import _other_columns, cholesky, qr, triangular_solve


def _as_lower(x: Array, upper: bool) -> Array:
    return wide(x.mT if upper else x)


def _solve_adjoint(lower: Array, y: Array) -> Array:
    return triangular_solve(lower.conj(), y, upper=False, transpose=True)


def _cholesky_weights(factor: Array, g: Array) -> Array:
    return _solve_adjoint(factor, plus_adjoint(lower_half(product(adjoint(factor), g))))


@cholesky.grad
def cholesky_grad(out: Array, out_grad: Array, upper: bool) -> Array:
    """`dL = L @ lower_half(inv(L) @ dx @ inv(L).H)`."""
    factor, g = _as_lower(out, upper), _as_lower(out_grad, upper).conj()
    x_grad = lower_half(_solve_adjoint(factor, adjoint(_cholesky_weights(factor, g))))
    return _as_lower(x_grad, upper).conj()


@cholesky.double_grad
def cholesky_double_grad(
    out: Array, out_grad: Array, grad_x_grad: Array, upper: bool
) -> tuple[Array, Array]:
    factor, g = _as_lower(out, upper), _as_lower(out_grad, upper).conj()
    half = triangular_solve(factor, from_triangle(_as_lower(grad_x_grad, upper), True), False)
    whitened = triangular_solve(factor, adjoint(half), False)
    step = lower_half(whitened)
    factor_grad = product(g, adjoint(step)) - product(_cholesky_weights(factor, g), whitened)
    return _as_lower(factor_grad, upper).conj(), _as_lower(product(factor, step), upper)


def _part_read(x: Array, upper: bool, unitriangular: bool) -> Array:
    return jnp.triu(x, int(unitriangular)) if upper else jnp.tril(x, -int(unitriangular))


def _matrix_grad(x: Array, y_grad: Array, z: Array, upper: bool, turn: bool, unit: bool) -> Array:
    rows, columns = (z, y_grad) if turn else (y_grad, z)
    with jax.default_matmul_precision("highest"):
        outer = _product_summed_to(x.shape, rows, columns, False, True).reshape(x.shape)
    return _part_read(-outer, upper, unit)


@triangular_solve.grad
def triangular_solve_grad(
    x: Array, out: Array, out_grad: Array, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Array, Array]:
    y_grad = triangular_solve(x, out_grad, upper, not transpose, unitriangular)
    return _matrix_grad(x, y_grad, out, upper, transpose, unitriangular), y_grad


@triangular_solve.double_grad
def triangular_solve_double_grad(
    x: Array,
    out: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    upper: bool,
    transpose: bool,
    unitriangular: bool,
) -> tuple[Cotangent, ...]:
    y_grad = triangular_solve(x, out_grad, upper, not transpose, unitriangular)
    dx = through(lambda dx: -_part_read(dx, upper, unitriangular).astype(out.dtype), grad_x_grad)
    dx = through(jnp.matrix_transpose, dx) if transpose else dx
    dy = through(lambda dy: jnp.broadcast_to(dy, out.shape).astype(out.dtype), grad_y_grad)
    moved = total(dy, through(lambda dx: product(dx, out), dx))
    dz = triangular_solve(x, moved, upper, transpose, unitriangular)
    return (
        _matrix_grad(x, y_grad, dz, upper, transpose, unitriangular),
        through(lambda dx: product(dx.mT, y_grad), dx),
        dz,
    )


def _conjugates(cotangents: tuple[Cotangent, ...]) -> list[Value]:
    return [through(lambda g: wide(g).conj(), g) for g in cotangents]


def _qr_weights(q: Array, r: Array, g_q: Value, g_r: Value) -> tuple[Array, Array]:
    """The cotangents of `q.H @ z` and of x's first k columns, where those are `z @ r[:, :k]`."""
    k = q.shape[-1]
    skew = total(
        through(lambda g: product(r, adjoint(g)), g_r),
        through(lambda g: -product(adjoint(g), q), g_q),
    )
    weights = plus_adjoint(lower_half(skew))  # type: ignore[arg-type]
    if g_r is not None and r.shape[-1] > k:
        weights -= product(g_r[..., k:], adjoint(r[..., k:]))
    z_grad = product(q, weights) if g_q is None else product(q, weights) + g_q
    return weights, adjoint(triangular_solve(r[..., :k], adjoint(z_grad)))


@qr.grad
def qr_grad(out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent]) -> Array:
    """With `z = dx @ inv(r)`, `q.H @ z` splits into a skew part for q and a triangle for r."""
    (q, r), (g_q, g_r), k = map(wide, out), _conjugates(out_grad), out[0].shape[-1]
    x_grad = _qr_weights(q, r, g_q, g_r)[1]
    if r.shape[-1] > k:  # r's further columns are `q.H @` those of x
        rest = jnp.zeros_like(r[..., k:]) if g_r is None else product(q, g_r[..., k:])
        x_grad = jnp.concatenate([x_grad, rest], -1)
    return x_grad.conj()


@qr.double_grad
def qr_double_grad(
    out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent], grad_x_grad: Array
) -> tuple[tuple[Cotangent, Cotangent], tuple[Array, Array]]:
    (q, r), (g_q, g_r), k = map(wide, out), _conjugates(out_grad), out[0].shape[-1]
    dx, (weights, x_grad) = wide(grad_x_grad), _qr_weights(q, r, g_q, g_r)
    z = triangular_solve(r[..., :k], dx[..., :k].mT, transpose=True).mT
    within = product(adjoint(q), z)
    step = adjoint(lower_half(plus_adjoint(within)))
    dq, dr = z - product(q, step), product(step, r)
    q_grad = total(product(z, adjoint(weights)), through(lambda g: -product(g, adjoint(step)), g_q))
    r_grad = -product(adjoint(z), x_grad)
    if r.shape[-1] > k:
        dr = dr.at[..., k:].add(product(adjoint(q), dx[..., k:]) - product(within, r[..., k:]))
        rest = jnp.zeros_like(r[..., k:])
        if g_r is not None:
            q_grad = total(q_grad, product(dx[..., k:], adjoint(g_r[..., k:])))
            rest = -product(adjoint(within), g_r[..., k:])
        r_grad = jnp.concatenate([r_grad, rest], -1)
    r_grads = total(r_grad, through(lambda g: product(adjoint(step), g), g_r))
    return (through(jnp.conj, q_grad), through(jnp.conj, r_grads)), (dq, dr)


@_other_columns.grad
def _other_columns_grad(q: Array, out_grad: Array) -> Array:
    """k reflections differ from the identity by `w @ inv(w[:k]).H @ w.H`, with `w = q - eye`."""
    (m, k), g = q.shape[-2:], wide(out_grad).conj()
    w = wide(q) - jnp.eye(m, k, dtype=wide(q).dtype)
    left = adjoint(solve(w[..., :k, :], adjoint(w)))
    right = solve(adjoint(w[..., :k, :]), adjoint(w[..., k:, :]))
    below = product(adjoint(g), left)
    rows = jnp.concatenate([-product(right, below), below], -2)
    return (product(g, adjoint(right)) + rows).conj()
