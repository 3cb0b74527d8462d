"""Matrix products and linear algebra."""

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import op
from prim.ops._arguments import common_shape

__all__ = ["matmul"]


@op(wrt=("x", "y"), attrs=("transpose_x", "transpose_y"), kind="bilinear")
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
        dtype = jnp.result_type(x, y)
        return lax.dot_general(x.astype(dtype), y.astype(dtype), (([inner_x], [inner_y]), ([], [])))
    common_shape("matmul", x=x[..., :1, :1] if x.ndim > 1 else 0, y=y[..., :1, :1])
    return (x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y else y)
