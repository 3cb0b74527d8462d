"""Rules for eigenvalues and singular values. `triangular.py` says how to read them."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, through, total
from composite_rules.triangular import _conjugates
from prim.graph.types import Value
from prim.graph.values import add_all
from prim.ops._matrices import (
    adjoint,
    diagonal_matrix,
    from_triangle,
    lower_half,
    plus_adjoint,
    product,
)
from prim.ops._precision import wide
from prim.ops.spectral import Triplets, _complement, _thin_svd, eigh, eigvalsh, svd


def _inverse_off_diagonal(x: Array) -> Array:
    diagonal = jnp.eye(x.shape[-1], dtype=bool)
    return jnp.where(diagonal, 0, 1 / jnp.where(diagonal, 1, x))


def _gaps(w: Array) -> Array:
    return w[..., None, :] - w[..., :, None]


def _real_diagonal(x: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(x.shape[-1], dtype=bool), x.real, 0), -1)


def _in_the_triangle(v_times_weights: Array, v: Array, triangle: str) -> Array:
    """The gradient `v @ weights @ v.H`, folded into the triangle that was read."""
    folded = lower_half(plus_adjoint(product(v_times_weights, adjoint(v))))
    return folded.conj() if triangle == "L" else folded.mT


def _eigh_weights(w: Array, v: Array, g_w: Value, g_v: Value) -> tuple[Value, Array]:
    """The cotangent of `v.H @ dx @ v` by way of the vectors, and v times all of that cotangent."""
    if g_v is None:
        return None, v * g_w[..., None, :]
    turning = _inverse_off_diagonal(_gaps(w)) * product(adjoint(v), g_v)
    return turning, product(v, turning if g_w is None else turning + diagonal_matrix(g_w))


@eigh.grad
def eigh_grad(out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent], UPLO: str) -> Array:
    """Of `v.H @ dx @ v`, the diagonal moves the values, and the rest over the gaps turns v."""
    w, v = map(wide, out)
    return _in_the_triangle(_eigh_weights(w, v, *_conjugates(out_grad))[1], v, UPLO)


@eigh.double_grad
def eigh_double_grad(
    out: tuple[Array, Array], out_grad: tuple[Cotangent, Cotangent], grad_x_grad: Array, UPLO: str
) -> tuple[tuple[Cotangent, Array], tuple[Array, Array]]:
    (w, v), (g_w, g_v) = map(wide, out), _conjugates(out_grad)
    moved = product(from_triangle(wide(grad_x_grad), UPLO == "L"), v)
    inner = product(adjoint(v), moved)
    spin = _inverse_off_diagonal(_gaps(w)) * inner
    tangents = _real_diagonal(inner), product(v, spin)
    if g_v is None:
        return (None, (2 * moved * g_w[..., None, :]).conj()), tangents
    turning = _eigh_weights(w, v, g_w, g_v)[0]
    weights = plus_adjoint(turning if g_w is None else turning + diagonal_matrix(g_w))
    pulls = (turning.conj() * spin).real
    v_grad = product(moved, weights) + product(g_v, adjoint(spin))
    return (pulls.sum(-1) - pulls.sum(-2), v_grad.conj()), tangents


@eigvalsh.grad
def eigvalsh_grad(x: Array, out_grad: Array, UPLO: str) -> Array:
    return eigh_grad(eigh(wide(x), UPLO), (out_grad, None), UPLO)


@eigvalsh.double_grad
def eigvalsh_double_grad(
    x: Array, out_grad: Array, grad_x_grad: Array, UPLO: str
) -> tuple[Array, Array]:
    w, v = eigh(wide(x), UPLO)
    inner = product(adjoint(v), from_triangle(wide(grad_x_grad), UPLO == "L"), v)
    slopes = _gaps(wide(out_grad)) * _inverse_off_diagonal(_gaps(w))
    return _in_the_triangle(product(v, slopes * inner), v, UPLO), _real_diagonal(inner)


def _tall(factors: tuple[Cotangent, ...], is_wide: bool) -> list[Value]:
    """`u, s, v` from `u, s, vh`. A wide matrix has those of its transpose."""
    u, s, vh = (through(wide, x) for x in factors)
    if is_wide:
        return [through(jnp.matrix_transpose, vh), s, through(jnp.conj, u)]
    return [u, s, through(adjoint, vh)]


def _as_given(u: Value, s: Value, v: Value, is_wide: bool) -> tuple[Value, ...]:
    if is_wide:
        return through(jnp.conj, v), s, through(jnp.matrix_transpose, u)
    return u, s, through(adjoint, v)


def _svd_divisors(s: Array, u: Array) -> tuple[Array, Array]:
    """u and v turn together over the gaps, and against each other over the sums."""
    sums = 2 * (s[..., None, :] + s[..., :, None])
    against = 1 / sums if jnp.iscomplexobj(u) else _inverse_off_diagonal(sums)
    return _inverse_off_diagonal(2 * _gaps(s)), against


def _svd_weights(factors: list[Array], cotangents: list[Value]) -> tuple[Value, ...]:
    """The cotangents of the two turns, of `u.H @ dx @ v` and of `dx @ v`."""
    (u, s, v), (g_u, g_s, g_v) = factors, cotangents
    if g_u is None and g_v is None:
        return None, None, diagonal_matrix(g_s).astype(u.dtype), u * g_s[..., None, :]
    left: Value = through(lambda g: product(adjoint(u), g), g_u)
    right: Value = through(lambda g: product(adjoint(v), g), g_v)
    over_gaps, over_sums = _svd_divisors(s, u)
    together = over_gaps * add_all([left, right])
    against = over_sums * add_all([left, through(jnp.negative, right)])
    weights = plus_adjoint(together) + against - adjoint(against)
    weights = weights if g_s is None else weights + diagonal_matrix(g_s)
    if g_u is None or u.shape[-2] == u.shape[-1]:
        return together, against, weights, product(u, weights)
    weights -= left / s[..., None, :]  # a tall u also tilts out of its span
    return together, against, weights, product(u, weights) + g_u / s[..., None, :]


@svd.grad
@_thin_svd.grad
def svd_grad(out: Triplets, out_grad: tuple[Cotangent, ...]) -> Array:
    """Of `u.H @ dx @ v`, the diagonal moves the values, and the rest turns u and v."""
    is_wide = out[0].shape[-2] < out[2].shape[-1]
    factors, cotangents = _tall(out, is_wide), _conjugates(tuple(_tall(out_grad, is_wide)))
    x_grad = product(_svd_weights(factors, cotangents)[-1], adjoint(factors[2])).conj()
    return x_grad.mT if is_wide else x_grad


@svd.double_grad
@_thin_svd.double_grad
def svd_double_grad(
    out: Triplets, out_grad: tuple[Cotangent, ...], grad_x_grad: Array
) -> tuple[tuple[Cotangent, ...], tuple[Cotangent, ...]]:
    is_wide = out[0].shape[-2] < out[2].shape[-1]
    factors, cotangents = _tall(out, is_wide), _conjugates(tuple(_tall(out_grad, is_wide)))
    (u, s, v), (g_u, _, g_v) = factors, cotangents
    together_grad, against_grad, weights, moved_grad = _svd_weights(factors, cotangents)
    dx, (over_gaps, over_sums) = (
        wide(grad_x_grad.mT if is_wide else grad_x_grad),
        _svd_divisors(s, u),
    )
    moved = product(dx, v)
    inner = product(adjoint(u), moved)
    together, against = over_gaps * plus_adjoint(inner), over_sums * (inner - adjoint(inner))
    is_tall, columns = u.shape[-2] > u.shape[-1], s[..., None, :]
    u_spin, v_spin = together + against - (inner / columns if is_tall else 0), together - against
    du = product(u, u_spin) + (moved / columns if is_tall else 0)

    s_grad = None
    if together_grad is not None:
        pulls, pushes = (together_grad.conj() * together).real, (against_grad.conj() * against).real
        s_grad = 2 * ((pulls - pushes).sum(-1) - (pulls + pushes).sum(-2))
    if is_tall and g_u is not None:
        tilt = du - product(u, together + against)
        s_grad -= (g_u.conj() * tilt).real.sum(-2) / s
    turned = lambda g, spin: through(lambda g: product(g, adjoint(spin)), g)
    u_grad = total(product(moved, adjoint(weights)), turned(g_u, u_spin))
    v_grad = total(product(adjoint(dx), moved_grad), turned(g_v, v_spin))
    return (
        _as_given(*_conjugates((u_grad, s_grad, v_grad)), is_wide),  # type: ignore[call-arg]
        _as_given(du, _real_diagonal(inner), product(v, v_spin), is_wide),
    )


@_complement.grad
def _complement_grad(u: Array, out: Array, out_grad: Array) -> Array:
    return -product(out.conj(), adjoint(out_grad), u.conj())
