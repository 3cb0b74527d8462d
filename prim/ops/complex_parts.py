"""Complex numbers and their parts."""

import math

import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import common_shape
from prim.ops._precision import require_real, rounded_once
from prim.ops.elementary import atan2
from prim.ops.rounding import heaviside

__all__ = ["angle", "complex", "conj", "imag", "real"]


@builtin(kind="linear")
def complex(real: Array, imag: Array) -> Array:
    """`real + 1j * imag`, broadcast. Half precision gives complex64.

    >>> import prim
    >>> print(prim.complex(1.0, 2.0))
    (1+2j)
    """
    common_shape("complex", real=real, imag=imag)
    require_real("complex", real=real, imag=imag)
    dtype = jnp.float64 if jnp.result_type(real, imag) == jnp.float64 else jnp.float32
    return lax.complex(*jnp.broadcast_arrays(real.astype(dtype), imag.astype(dtype)))


@builtin(kind="linear")
def real(x: Array) -> Array:
    """The real part.

    >>> import prim
    >>> print(prim.real(1 + 2j))
    1.0
    """
    return jnp.real(x)


@builtin(kind="linear")
def imag(x: Array) -> Array:
    """The imaginary part, which is 0 for real x.

    >>> import prim
    >>> print(prim.imag(1 + 2j))
    2.0
    """
    return jnp.imag(x)


@builtin(kind="linear")
def conj(x: Array) -> Array:
    """The complex conjugate.

    >>> import prim
    >>> print(prim.conj(1 + 2j))
    (1-2j)
    """
    return jnp.conj(x)


@builtin(kind="composite")
def angle(x: Array) -> Array:
    """`atan2(imag(x), real(x))`. For real x it is pi where x < 0 and 0 elsewhere.

    >>> import prim
    >>> print(f"{prim.angle(1j):.4f}")
    1.5708
    """
    if jnp.iscomplexobj(x):
        return atan2(imag(x), real(x))
    return rounded_once(lambda x: heaviside(-x, 0) * math.pi, x)
