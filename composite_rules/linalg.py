"""Rules for products of vectors, matrices and tensors."""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules, through, total
from prim.ops.linalg import (
    Dimensions,
    _contract,
    addmm,
    baddbmm,
    bmm,
    cross,
    dot,
    einsum,
    kron,
    linear,
    matmul,
)


def _product_summed_to(shape: tuple[int, ...], a: Array, b: Array, ta: bool, tb: bool) -> Array:
    """`matmul(a, b, ta, tb)`, summed over the batch axes that `shape` was broadcast along.

    Those axes join the contraction, so a shared matrix's gradient is never stored per example.
    """
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if batch == shape[:-2]:
        return matmul(a, b, ta, tb)
    kept = (1,) * (len(batch) + 2 - len(shape)) + shape[:-2]
    own = lambda x: [len(batch) + 2 - x.ndim + i for i in range(x.ndim - 2)]
    row, inner, column = range(len(batch), len(batch) + 3)
    a_axes = own(a) + ([inner, row] if ta else [row, inner])
    b_axes = own(b) + ([column, inner] if tb else [inner, column])
    out_axes = [i for i, size in enumerate(kept) if size != 1] + [row, column]
    return jnp.einsum(a, a_axes, b, b_axes, out_axes)


def _as_matrices(x_shape: tuple[int, ...], y_shape: tuple[int, ...], out_grad: Array) -> Array:
    """out_grad with the axes that a vector factor does not have."""
    out_grad = out_grad[..., None] if len(y_shape) == 1 else out_grad
    return out_grad[..., None, :] if len(x_shape) == 1 else out_grad


def _left_grad(shape: tuple[int, ...], y: Array, out_grad: Array, tx: bool, ty: bool) -> Array:
    if len(shape) == 1 and y.ndim == 2:
        return matmul(out_grad, y, False, not ty)
    g = _as_matrices(shape, y.shape, out_grad)
    y, ty = (y[:, None], False) if y.ndim == 1 else (y, ty)
    if tx and len(shape) > 1:
        return _product_summed_to(shape, y, g, ty, True).reshape(shape)
    return _product_summed_to((1, *shape)[-max(len(shape), 2) :], g, y, False, not ty).reshape(
        shape
    )


def _right_grad(shape: tuple[int, ...], x: Array, out_grad: Array, tx: bool, ty: bool) -> Array:
    if len(shape) == 1 and x.ndim == 2:
        return matmul(x, out_grad, not tx)
    g = _as_matrices(x.shape, shape, out_grad)
    x, tx = (x[None], False) if x.ndim == 1 else (x, tx)
    if ty and len(shape) > 1:
        return _product_summed_to(shape, g, x, True, tx).reshape(shape)
    return _product_summed_to((*shape, 1)[: max(len(shape), 2)], x, g, not tx, False).reshape(shape)


@matmul.grad
def matmul_grad(
    x: Array, y: Array, out_grad: Array, transpose_x: bool, transpose_y: bool
) -> tuple[Array, Array]:
    flags = transpose_x, transpose_y
    return _left_grad(x.shape, y, out_grad, *flags), _right_grad(y.shape, x, out_grad, *flags)


@matmul.double_grad
def matmul_double_grad(
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    transpose_x: bool,
    transpose_y: bool,
) -> tuple[Cotangent, ...]:
    flags = transpose_x, transpose_y
    return (
        through(lambda dy: _left_grad(x.shape, dy, out_grad, *flags), grad_y_grad),
        through(lambda dx: _right_grad(y.shape, dx, out_grad, *flags), grad_x_grad),
        total(
            through(lambda dx: matmul(dx, y, *flags), grad_x_grad),
            through(lambda dy: matmul(x, dy, *flags), grad_y_grad),
        ),
    )


@bmm.grad
def bmm_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return matmul_grad(x, y, out_grad, False, False)


@bmm.double_grad
def bmm_double_grad(
    x: Array, y: Array, out_grad: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return matmul_double_grad(x, y, out_grad, grad_x_grad, grad_y_grad, False, False)


def _scaled_rows(factor: Array, rows: Array) -> Array:
    return (factor[..., None] if rows.ndim else factor) * rows


@dot.grad
def dot_grad(x: Array, y: Array, out_grad: Array) -> tuple[Array, Array]:
    return _scaled_rows(out_grad, y), _scaled_rows(out_grad, x)


@dot.double_grad
def dot_double_grad(
    x: Array, y: Array, out_grad: Array, grad_x_grad: Cotangent, grad_y_grad: Cotangent
) -> tuple[Cotangent, ...]:
    return (
        through(lambda dy: _scaled_rows(out_grad, dy), grad_y_grad),
        through(lambda dx: _scaled_rows(out_grad, dx), grad_x_grad),
        total(
            through(lambda dx: dot(dx, y), grad_x_grad), through(lambda dy: dot(x, dy), grad_y_grad)
        ),
    )


@cross.grad
def cross_grad(x: Array, y: Array, out_grad: Array, axis: int | None) -> tuple[Array, Array]:
    return cross(y, out_grad, axis), cross(out_grad, x, axis)


@cross.double_grad
def cross_double_grad(
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    axis: int | None,
) -> tuple[Cotangent, ...]:
    return (
        through(lambda dy: cross(dy, out_grad, axis), grad_y_grad),
        through(lambda dx: cross(out_grad, dx, axis), grad_x_grad),
        total(
            through(lambda dx: cross(dx, y, axis), grad_x_grad),
            through(lambda dy: cross(x, dy, axis), grad_y_grad),
        ),
    )


def _factor_grad(side: int, other: Array, out_grad: Array, dimensions: Dimensions) -> Array:
    """The cotangent of a contraction's left (0) or right (1) factor, from the other factor."""
    summed, batch = (pair[side] for pair in dimensions)
    other_summed, other_batch = (pair[1 - side] for pair in dimensions)
    other_free = tuple(a for a in range(other.ndim) if a not in other_summed + other_batch)
    # The result's axes are the batch, the left factor's free axes, then the right factor's.
    start = len(batch) if side else out_grad.ndim - len(other_free)
    shared = tuple(range(start, start + len(other_free)))
    grad = _contract(
        out_grad, other, ((shared, other_free), (tuple(range(len(batch))), other_batch))
    )
    free = [a for a in range(grad.ndim) if a not in summed + batch]
    axes = [*batch, *free, *(a for _, a in sorted(zip(other_summed, summed)))]
    return grad.transpose([axes.index(a) for a in range(grad.ndim)])


@_contract.grad
def _contract_grad(
    x: Array, y: Array, out_grad: Array, dimensions: Dimensions
) -> tuple[Array, Array]:
    return _factor_grad(0, y, out_grad, dimensions), _factor_grad(1, x, out_grad, dimensions)


@_contract.double_grad
def _contract_double_grad(
    x: Array,
    y: Array,
    out_grad: Array,
    grad_x_grad: Cotangent,
    grad_y_grad: Cotangent,
    dimensions: Dimensions,
) -> tuple[Cotangent, ...]:
    return (
        through(lambda dy: _factor_grad(0, dy, out_grad, dimensions), grad_y_grad),
        through(lambda dx: _factor_grad(1, dx, out_grad, dimensions), grad_x_grad),
        total(
            through(lambda dx: _contract(dx, y, dimensions), grad_x_grad),
            through(lambda dy: _contract(x, dy, dimensions), grad_y_grad),
        ),
    )


addmm_grad, addmm_double_grad = decomposed_rules(addmm)
baddbmm_grad, baddbmm_double_grad = decomposed_rules(baddbmm)
einsum_grad, einsum_double_grad = decomposed_rules(einsum)
kron_grad, kron_double_grad = decomposed_rules(kron)
linear_grad, linear_double_grad = decomposed_rules(linear)
