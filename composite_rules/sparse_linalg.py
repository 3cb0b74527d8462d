"""Rules for solves, determinants and inverses of a sparse matrix. They reuse its factors."""

from collections.abc import Sequence

from jax import Array

from composite_rules._kinds import Cotangent, through, total
from prim.ops.sparse_linalg import (
    _inverse_derivative,
    at_rows,
    sparse_inverse,
    sparse_logdet,
    sparse_product,
    sparse_solve,
)


def _outer(x: Array, y: Array, rows: Array, columns: Array) -> Array:
    """`x @ y.T` at these entries."""
    terms = at_rows(x, rows) * at_rows(y, columns)
    return terms.sum(1) if terms.ndim > 1 else terms


@sparse_solve.grad
def sparse_solve_grad(
    data: Array,
    indices: Array,
    out: Array,
    out_grad: Array,
    positive_definite: bool,
    transpose: bool,
) -> tuple[Array, Array]:
    rows, columns = indices[:, int(transpose)], indices[:, 1 - transpose]
    adjoint = sparse_solve(data, indices, out_grad, positive_definite, not transpose)
    return -_outer(adjoint, out, rows, columns), adjoint


@sparse_solve.double_grad
def sparse_solve_double_grad(
    data: Array,
    indices: Array,
    out: Array,
    out_grad: Array,
    grad_data_grad: Cotangent,
    grad_b_grad: Cotangent,
    positive_definite: bool,
    transpose: bool,
) -> tuple[Cotangent, ...]:
    rows, columns = indices[:, int(transpose)], indices[:, 1 - transpose]
    adjoint = sparse_solve(data, indices, out_grad, positive_definite, not transpose)
    moved = through(lambda change: -sparse_product(change, rows, columns, out), grad_data_grad)
    tangent = sparse_solve(data, indices, total(grad_b_grad, moved), positive_definite, transpose)
    return (
        -_outer(adjoint, tangent, rows, columns),
        through(lambda change: -sparse_product(change, columns, rows, adjoint), grad_data_grad),
        tangent,
    )


@sparse_logdet.grad
def sparse_logdet_grad(
    data: Array, indices: Array, out_grad: Array, size: int, positive_definite: bool
) -> Array:
    return out_grad * sparse_inverse(data, indices, size, positive_definite, True)


@sparse_logdet.double_grad
def sparse_logdet_double_grad(
    data: Array,
    indices: Array,
    out_grad: Array,
    grad_data_grad: Array,
    size: int,
    positive_definite: bool,
) -> tuple[Array, Array]:
    matrix = size, positive_definite
    return (
        out_grad * _inverse_derivative(data, indices, [grad_data_grad], *matrix, (False, True)),
        (grad_data_grad * sparse_inverse(data, indices, *matrix, True)).sum(),
    )


# The transposed inverse is the gradient of the log determinant. So its derivatives are symmetric
# forms, in which a cotangent and a direction can change places.


@sparse_inverse.grad
def sparse_inverse_grad(
    data: Array,
    indices: Array,
    out_grad: Array,
    size: int,
    positive_definite: bool,
    transpose: bool,
) -> Array:
    transposes = not transpose, True
    return _inverse_derivative(data, indices, [out_grad], size, positive_definite, transposes)


@sparse_inverse.double_grad
def sparse_inverse_double_grad(
    data: Array,
    indices: Array,
    out_grad: Array,
    grad_data_grad: Array,
    size: int,
    positive_definite: bool,
    transpose: bool,
) -> tuple[Array, Array]:
    matrix, both = (size, positive_definite), [out_grad, grad_data_grad]
    return (
        _inverse_derivative(data, indices, both, *matrix, (not transpose, False, True)),
        _inverse_derivative(data, indices, [grad_data_grad], *matrix, (False, transpose)),
    )


@_inverse_derivative.grad
def _inverse_derivative_grad(
    data: Array,
    indices: Array,
    directions: Sequence[Array],
    out_grad: Array,
    size: int,
    positive_definite: bool,
    transposes: tuple[bool, ...],
) -> tuple[Array, list[Array]]:
    pairs = [*zip(directions, transposes), (out_grad, not transposes[-1])]

    def along(pairs: list[tuple[Array, bool]], transpose: bool) -> Array:
        arrays, flags = zip(*pairs)
        flags = *flags, transpose
        return _inverse_derivative(data, indices, list(arrays), size, positive_definite, flags)

    others = [along(pairs[:k] + pairs[k + 1 :], not t) for k, t in enumerate(transposes[:-1])]
    return along(pairs, True), others
