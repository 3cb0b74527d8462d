"""`vmap` never copies a shared operand for each example."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import forward

import prim
from prim.graph import walker
from prim.graph.calls import call_of

EXAMPLES, ROWS = 37, 53


def convolve(x, kernel):
    return lax.conv(x[None, None], kernel[None, None], (1,), "VALID")[0, 0]


correlate = prim.op(convolve)
correlate.grad(lambda x, kernel, out_grad: (None, convolve(x, out_grad)))

signal = lambda i: jnp.sin(i * jnp.arange(ROWS + 1.0))
USES = {
    "lookup": (lambda w, i: prim.index_select(w, i[None]), lambda w, i: w[i[None]]),
    "key": (lambda w, i: prim.getitem(w, (i, slice(1, 3))), lambda w, i: w[i, 1:3]),
    "vector": (lambda w, i: prim.matmul(signal(i)[1:], w), lambda w, i: signal(i)[1:] @ w),
    "matrix": (
        lambda w, i: prim.matmul(w, jnp.outer(signal(i)[1:], jnp.ones(2)), True),
        lambda w, i: w.T @ jnp.outer(signal(i)[1:], jnp.ones(2)),
    ),
}


def scalar(derivative):
    return lambda f: lambda w: jnp.sin(derivative(f)(w)).sum()


ORDERS = {
    "grad": jax.grad,
    "jvp of grad": lambda f: forward(jax.grad(f)),
    "grad of jvp": lambda f: jax.grad(forward(f)),
    "grad x3": lambda f: jax.grad(scalar(jax.grad)(scalar(jax.grad)(f))),
}


def all_shapes(f, *args):
    """Of every array that is computed, with our calls opened down to JAX's primitives."""
    for eqn in walker.equations(jax.make_jaxpr(f)(*args)):
        for inner in call.flat().eqns if (call := call_of(eqn)) else [eqn]:
            yield from (var.aval.shape for var in inner.outvars)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.sweep(3)
def test_a_shared_matrix(x64, use, order):
    w, index = 0.1 * jnp.cos(jnp.arange(ROWS * 5.0)).reshape(ROWS, 5), jnp.arange(EXAMPLES) % 9

    def derivative(f):
        return ORDERS[order](lambda w: jnp.tanh(jax.vmap(f, (None, 0))(w, index)).mean())

    ours, plain = map(derivative, USES[use])
    assert not [shape for shape in all_shapes(ours, w) if {EXAMPLES, ROWS, 5} <= set(shape)]
    np.testing.assert_allclose(jax.jit(ours)(w), jax.jit(plain)(w), rtol=1e-9, atol=1e-14)


def test_a_shared_table_under_two_vmaps():
    w, index = jnp.ones((ROWS, 5)), jnp.arange(EXAMPLES * 2).reshape(EXAMPLES, 2) % 9
    lookup = jax.vmap(jax.vmap(USES["lookup"][0], (None, 0)), (None, 1))
    grad = jax.grad(lambda w: lookup(w, index).sum())
    assert max(np.prod(shape) for shape in all_shapes(grad, w)) <= EXAMPLES * 2 * 5
    assert grad(w)[:, 0].tolist() == np.bincount(index.ravel(), minlength=ROWS).tolist()


def test_a_shared_kernel_in_a_users_op():
    kernel, xs = jnp.ones(ROWS) / ROWS, jax.vmap(signal)(jnp.arange(EXAMPLES))
    grad = lambda f: jax.grad(lambda k: jnp.sin(jax.vmap(f, (0, None))(xs, k)).sum())
    assert not [s for s in all_shapes(grad(correlate), kernel) if {EXAMPLES, ROWS} <= set(s)]
    np.testing.assert_allclose(grad(correlate)(kernel), grad(convolve)(kernel), atol=1e-4)


def test_a_rule_that_is_not_linear_is_still_summed_example_by_example():
    clipped = prim.op(lambda w, x: w * x)
    clipped.grad(lambda x, out_grad: (jnp.minimum(out_grad * x, 1) + 1, None))
    assert jax.grad(lambda w: jax.vmap(clipped, (None, 0))(w, jnp.arange(4.0)).sum())(1.0) == 7


def test_a_collective_over_the_examples_is_refused():
    total = prim.op(lambda x: lax.psum(x, "examples"), name="total")
    with pytest.raises(prim.RuleError, match="total uses the vmap axis 'examples'.*outside"):
        jax.vmap(total, axis_name="examples")(jnp.ones(3))
