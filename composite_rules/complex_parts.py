"""Rules for complex numbers and their parts.

In JAX's convention a cotangent g pairs with a change dz as `real(g * dz)`, with no conjugate.
"""

import jax.numpy as jnp
from jax import Array

from composite_rules._kinds import Cotangent, decomposed_rules
from prim.ops import complex_parts
from prim.ops.complex_parts import angle, conj, imag, real


@complex_parts.complex.grad
def complex_grad(out_grad: Array) -> tuple[Array, Array]:
    return real(out_grad), -imag(out_grad)


@complex_parts.complex.double_grad
def complex_double_grad(grad_real_grad: Cotangent, grad_imag_grad: Cotangent) -> Array:
    return complex_parts.complex(
        0.0 if grad_real_grad is None else grad_real_grad,
        0.0 if grad_imag_grad is None else grad_imag_grad,
    )


@real.grad
def real_grad(out_grad: Array) -> Array:
    return out_grad


@real.double_grad
def real_double_grad(grad_x_grad: Array) -> Array:
    return real(grad_x_grad)


@imag.grad
def imag_grad(out_grad: Array) -> Array:
    return complex_parts.complex(jnp.zeros_like(out_grad), -out_grad)


@imag.double_grad
def imag_double_grad(grad_x_grad: Array) -> Array:
    return imag(grad_x_grad)


@conj.grad
def conj_grad(out_grad: Array) -> Array:
    return conj(out_grad)


@conj.double_grad
def conj_double_grad(grad_x_grad: Array) -> Array:
    return conj(grad_x_grad)


angle_grad, angle_double_grad = decomposed_rules(angle)
