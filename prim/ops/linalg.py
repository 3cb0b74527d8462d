"""Products of vectors, matrices and tensors."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.core.results import broadcasts
from prim.ops._arguments import Shape, common_shape, one_axis
from prim.ops.arithmetic import multiply

__all__ = ["addmm", "baddbmm", "bmm", "cross", "dot", "einsum", "kron", "linear", "matmul"]

Dimensions = tuple[tuple[Shape, Shape], tuple[Shape, Shape]]  # as in lax.dot_general


@builtin(wrt=("x", "y"), attrs=("transpose_x", "transpose_y"), kind="bilinear")
def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    """`x @ y`, after swapping the last two axes of each factor that is to be transposed.

    >>> import prim
    >>> print(prim.matmul([[1.0, 2.0]], [[3.0, 4.0]], transpose_y=True))
    [[11.]]
    """
    if not x.ndim or not y.ndim:
        raise ValueError(
            f"matmul: x has shape {x.shape} and y has shape {y.shape}, but each needs an axis. "
            "Use prim.multiply for a scalar."
        )
    inner_x = x.ndim - 2 if transpose_x and x.ndim > 1 else x.ndim - 1
    inner_y = y.ndim - 1 if transpose_y or y.ndim == 1 else y.ndim - 2
    if x.shape[inner_x] != y.shape[inner_y]:
        raise ValueError(
            f"matmul: x of shape {x.shape} has {x.shape[inner_x]} columns, but y of shape "
            f"{y.shape} has {y.shape[inner_y]} rows. Make them equal, or transpose a factor."
        )
    if y.ndim <= 2:  # one product, with no transpose to materialise
        return jnp.tensordot(x, y, ([inner_x], [inner_y]))
    common_shape("matmul", x=x[..., :1, :1] if x.ndim > 1 else 0, y=y[..., :1, :1])
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y else y)


def _check_factors(name: str, x: Array, y: Array, ndim: int) -> None:
    if not (x.ndim == y.ndim == ndim and x.shape[:-2] + x.shape[-1:] == y.shape[:-1]):
        batch = "b, " * (ndim - 2)
        raise ValueError(
            f"{name}: x has shape {x.shape} and y has shape {y.shape}. Give shapes ({batch}m, k) "
            f"and ({batch}k, n), or use prim.matmul, which broadcasts."
        )


@builtin(kind="bilinear")
def bmm(x: Array, y: Array) -> Array:
    """`x[i] @ y[i]` for each i: shapes `(b, m, k)` and `(b, k, n)` give `(b, m, n)`.

    >>> import prim
    >>> print(prim.bmm([[[1.0, 2.0]]], [[[3.0], [4.0]]]))
    [[[11.]]]
    """
    _check_factors("bmm", x, y, 3)
    return x @ y


@builtin(kind="bilinear")
def dot(x: Array, y: Array) -> Array:
    """`sum(x * y)` over the last axis of two arrays of one shape. Neither is conjugated.

    >>> import prim
    >>> print(prim.dot([[1.0, 2.0], [1.0, 0.0]], [[3.0, 4.0], [5.0, 6.0]]))
    [11.  5.]
    """
    if x.shape != y.shape:
        raise ValueError(
            f"dot: x has shape {x.shape} and y has shape {y.shape}. Give two vectors, or two "
            "batches of vectors, of one shape. Use prim.matmul for a matrix product."
        )
    return jnp.einsum("...i,...i", x, y) if x.ndim else x * y


@builtin(wrt=("x", "y"), attrs="axis", kind="bilinear")
def cross(x: Array, y: Array, axis: int | None = 9) -> Array:
    """The cross product along an axis of size 3, of two arrays of one shape.

    As in Paddle, an `axis` of 9 or None means the first axis of that size.

    >>> import prim
    >>> print(prim.cross([1.0, 0.0, 0.0], [0.0, 2.0, 0.0]))
    [0. 0. 2.]
    """
    if axis in (9, None):
        along = x.shape.index(3) if 3 in x.shape else None
    else:
        along = one_axis("cross", axis, x.ndim)
    if x.shape != y.shape or along is None or x.shape[along] != 3:
        raise ValueError(
            f"cross: x has shape {x.shape}, y has shape {y.shape} and axis is {axis}. Give two "
            "arrays of one shape, and an axis of size 3."
        )
    a, b = ([lax.slice_in_dim(v, i, i + 1, axis=along) for i in range(3)] for v in (x, y))
    first, second, third = (a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3))
    place = lax.broadcasted_iota(jnp.int32, x.shape, along)  # on a CPU, quicker than concatenating
    return jnp.where(place == 0, first, jnp.where(place == 1, second, third))


@builtin(kind="composite")
def kron(x: Array, y: Array) -> Array:
    """The Kronecker product: x with each entry replaced by that entry times all of y.

    >>> import prim
    >>> print(prim.kron([1.0, 2.0], [1.0, 10.0]))
    [ 1. 10.  2. 20.]
    """
    ndim = max(x.ndim, y.ndim)
    x, y = (jnp.expand_dims(a, range(ndim - a.ndim)) for a in (x, y))
    blocks = multiply(
        jnp.expand_dims(x, range(1, 2 * ndim, 2)), jnp.expand_dims(y, range(0, 2 * ndim, 2))
    )
    return blocks.reshape([a * b for a, b in zip(x.shape, y.shape)])


def _add_product(name: str, input: Array, product: Array, beta: float, alpha: float) -> Array:
    if not broadcasts(input.shape, product.shape):
        raise ValueError(
            f"{name}: input has shape {input.shape}, but the product has shape {product.shape}. "
            "Give an input that broadcasts to it."
        )

    def scaled(factor: Any, term: Array) -> Array:
        """The factor is made a Python number, whole if it can be, so as not to widen the term."""
        factor = factor.item() if hasattr(factor, "item") else factor
        is_whole = isinstance(factor, float) and factor.is_integer() and abs(factor) < 2**31
        return term if factor == 1 else (int(factor) if is_whole else factor) * term

    offset = jnp.zeros_like(input) if beta == 0 else scaled(beta, input)
    return offset + scaled(alpha, product)


@builtin(attrs=("beta", "alpha"), kind="composite")
def addmm(input: Array, x: Array, y: Array, beta: float = 1.0, alpha: float = 1.0) -> Array:
    """`beta * input + alpha * (x @ y)` for matrices x and y. If beta is 0, input is not read.

    >>> import prim
    >>> print(prim.addmm([1.0], [[1.0, 2.0]], [[3.0], [4.0]], beta=0.5))
    [[11.5]]
    """
    _check_factors("addmm", x, y, 2)
    return _add_product("addmm", input, matmul(x, y), beta, alpha)


@builtin(attrs=("beta", "alpha"), kind="composite")
def baddbmm(input: Array, x: Array, y: Array, beta: float = 1.0, alpha: float = 1.0) -> Array:
    """`beta * input + alpha * bmm(x, y)`. If beta is 0, input is not read.

    >>> import prim
    >>> print(prim.baddbmm([1.0], [[[1.0, 2.0]]], [[[3.0], [4.0]]], alpha=2.0))
    [[[23.]]]
    """
    _check_factors("baddbmm", x, y, 3)
    return _add_product("baddbmm", input, bmm(x, y), beta, alpha)


@builtin(kind="composite")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`x @ weight + bias`, for shapes `(..., k)`, `(k, n)` and `(n,)`.

    >>> import prim
    >>> print(prim.linear([1.0, 2.0], [[3.0], [4.0]], [0.5]))
    [11.5]
    """
    if not x.ndim or not weight.ndim or x.shape[-1] != weight.shape[-2:][0]:
        raise ValueError(
            f"linear: x has shape {x.shape} and weight has shape {weight.shape}. Give shapes "
            "(..., k) and (k, n): a weight has one row for each input feature."
        )
    product = matmul(x, weight)
    if bias is None:
        return product
    common_shape("linear", product=product, bias=bias)
    return product + bias


@builtin(attrs="dimensions", kind="bilinear")
def _contract(x: Array, y: Array, dimensions: Dimensions) -> Array:
    return lax.dot_general(x, y, dimensions)


def _contract_pair(
    x: Array, y: Array, dimensions: Any, *_: Any, preferred_element_type: Any, **__: Any
) -> Array:
    """`_contract`, called as `jnp.einsum` calls `lax.dot_general`."""
    dimensions = tuple(tuple(map(tuple, pair)) for pair in dimensions)
    return _contract(x.astype(preferred_element_type), y.astype(preferred_element_type), dimensions)


@builtin(attrs="equation", kind="composite")
def einsum(equation: str, *operands: Array) -> Array:
    """The sum of products that `equation` gives in Einstein's notation, as in NumPy.

    It is a chain of products of two arrays, in the order that takes the fewest operations.

    >>> import prim
    >>> print(prim.einsum("ii,i->", [[1.0, 2.0], [3.0, 4.0]], [1.0, 10.0]))
    41.0
    """
    if not isinstance(equation, str):
        raise TypeError(f"einsum: equation is {equation!r}. Give a string such as 'ij,jk->ik'.")
    terms = equation.partition("->")[0].count(",") + 1
    if terms != len(operands):
        raise ValueError(
            f"einsum: equation is {equation!r}, which has {terms} input(s), but {len(operands)} "
            "operand(s) came. Give one operand for each."
        )
    return jnp.einsum(equation, *operands, _dot_general=_contract_pair)
