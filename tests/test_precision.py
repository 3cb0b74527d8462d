"""No derivative has a matrix product coarser than its function's own, or than JAX's rule for it.

At the default precision a GPU keeps 10 bits and a TPU 7. A CPU keeps all, so this reads the jaxprs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.scipy import linalg

import prim
from prim.checking.samples import all_samples
from prim.checking.subject import Subject
from prim.core.op import our_ops
from prim.graph.calls import call_of

FULL = {(lax.Precision.HIGHEST,) * 2}


def products(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive in (lax.dot_general_p, lax.conv_general_dilated_p):
            yield eqn
        for body in [call.flat()] if (call := call_of(eqn)) else jaxprs_in_params(eqn.params):
            yield from products(body)


def precisions(f, x):
    return {eqn.params["precision"] for eqn in products(jax.make_jaxpr(f)(x))}


def in_full(f):
    """The setting holds where f runs, and no longer where its rules are traced."""
    return jax.default_matmul_precision("highest")(f)


def gradient(f):
    def pulled(xs):
        ys, pull = jax.vjp(f, xs)
        return pull(ys)[0]

    return pulled


def test_every_op(x64):
    for name, op in our_ops().items():
        f = Subject(prim.registry()[name], *all_samples()[name][0])
        is_a_product = op.function.__module__.endswith(("linalg", "convolution"))
        g = in_full(f.__call__) if is_a_product else f
        if op.wrt and (found := precisions(gradient(g), f.inputs)):
            assert found | precisions(gradient(gradient(g)), f.inputs) == FULL, name


FUNCTIONS = {
    "slogdet": lambda a: jnp.linalg.slogdet(a)[1],
    "det": jnp.linalg.det,
    "solve": lambda a: jnp.linalg.solve(a, a[0]),
    "solve_triangular": lambda a: linalg.solve_triangular(a, a.T),
    "cholesky": jnp.linalg.cholesky,
    "eigh": lambda a: jnp.linalg.eigh(a)[1],
    "pinv": jnp.linalg.pinv,
    "prim.triangular_solve": lambda a: prim.triangular_solve(a, jnp.stack([a, a.T])),
    "prim.matmul": in_full(lambda a: prim.matmul(a, jnp.stack([a, a.T]))),
    "dot": lambda a: jnp.dot(
        jnp.dot(a, np.ones((4, 4)), precision="highest"), a, precision="highest"
    ),
    "convolve": lambda a: jnp.convolve(a[0], a[1], precision="highest"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_under_each_operator(name):
    f, x = lambda x: jnp.sin(FUNCTIONS[name](jnp.sin(x).reshape(4, 4))).sum(), jnp.ones(16)
    assert precisions(jax.grad(prim.rewrite(f)), x) <= FULL
    assert precisions(prim.laplacian(f), x) <= FULL
    assert precisions(prim.derivative(lambda t: f(t * x), 3), 1.0) == FULL
