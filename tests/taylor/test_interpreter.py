"""Taylor mode takes ordinary code. Nested JAX derivatives and mpmath are the references."""

import logging

import equinox
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from transformations import forward, repeat

import prim
from prim.graph import walker

pytestmark = pytest.mark.usefixtures("x64")

A = np.random.default_rng(0).normal(size=(3, 3))
POINT = np.array([0.3, -0.5, 0.8])


def matrix(x):
    return 3 * jnp.eye(3) + A * jnp.outer(x, jnp.cos(x))


@jax.custom_jvp
def scaled_sine(x):
    return jnp.sin(x)


scaled_sine.defjvp(lambda xs, ts: (scaled_sine(xs[0]), 2 * jnp.cos(xs[0]) * ts[0]))


@jax.custom_jvp
def looping(x):
    return jnp.exp(x)


@looping.defjvp
def looping_jvp(xs, ts):
    y = looping(xs[0])
    return y, ts[0] * lax.scan(lambda c, _: (c * y, None), y, length=2)[0]


@prim.op
def steep(x):
    return jnp.sin(x)


@steep.grad
def steep_grad(x, out, out_grad):
    return out_grad * (x * out + 2)


def loop_until(x):
    return lax.while_loop(lambda y: y < 3, lambda y: y * 1.5 + jnp.sin(x) ** 2, 1 + x**2)


FUNCTIONS = {
    "arithmetic": lambda x: (
        x[0] * x[1] / (2 + x[2]) ** 3 + jnp.sqrt(x @ x) + 2**x + (2 + x) ** x[0]
    ).sum(),
    "activations": lambda x: (
        jax.nn.gelu(x) * jax.nn.softplus(x) + jax.nn.silu(x) * jax.nn.relu(x) ** 2
    ).sum(),
    "softmax": lambda x: (
        jax.nn.softmax(A @ x) @ x + jax.nn.logsumexp(x) + jnp.log(jnp.abs(x)).sum()
    ),
    "indexing": lambda x: jnp.sin(x.at[np.array([0, 0])].add(x[1:] ** 2)[np.array([2, 0])]).prod(),
    "sorting": lambda x: jnp.sort(x**3) @ jnp.cumsum(x) * x.max(),
    "scan": lambda x: lax.scan(lambda c, v: (jnp.tanh(c * v + x[0]), c * c), 1.0, x, reverse=True)[
        1
    ].sum(),
    "cond": lambda x: (
        lax.cond(x[0] > 0, lambda: jnp.sin(x).prod(), lambda: 1.0)
        + lax.switch(0, [jnp.sum, jnp.prod], x) ** 3
    ),
    "while": lambda x: loop_until(x[0]) * jax.vmap(loop_until)(2 * x).sum(),
    "checkpoint": lambda x: jax.checkpoint(jax.jit(lambda x: jnp.exp(x[0] * x).sum()))(x),
    "convolution": lambda x: jnp.tanh(jnp.convolve(x, x**2)).sum(),
    "solve": lambda x: jnp.linalg.solve(matrix(x), x).sum() + jnp.linalg.slogdet(matrix(x))[1],
    "factorisations": lambda x: jnp.linalg.cholesky(matrix(x) @ matrix(x).T).sum(),
    "complex": lambda x: (
        jnp.abs(jnp.fft.fft(jnp.exp(1j * x))).sum() + jnp.tanh(x[0] + 1j * x[1]).imag
    ),
    "grad inside": lambda x: (
        jax.grad(lambda y: prim.tanh(prim.matmul(A, y)).prod())(x) ** 2
    ).sum(),
    "ops": lambda x: prim.sum(prim.silu(prim.index_add(x, [0, 0], 0, prim.sqrt(2 + x[:2])))),
    "mapped ops": lambda x: jax.vmap(lambda a: prim.tanh(prim.multiply(a, x)))(x).sum(),
    "custom_jvp": lambda x: scaled_sine(x[0] * x[1]) * looping(x[2]),
    "a user's op": lambda x: steep(x * x[0]).sum(),
    "stop_gradient": lambda x: (lax.stop_gradient(x) * jnp.exp(x) + jnp.floor(x) * x**3).sum(),
    "nested": lambda x: prim.derivative(lambda t: jnp.sin(t * x[1]) * x[2], 2)(x[0]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep(3)
def test_against_nested_jvp(name):
    f = FUNCTIONS[name]
    on_a_line = lambda t: f(POINT + t * A[0])
    expected = jax.jit(repeat(forward, on_a_line, 3))(0.0)
    np.testing.assert_allclose(jax.jit(prim.derivative(on_a_line, 3))(0.0), expected, rtol=1e-9)
    expected = np.trace(jax.jit(jax.jacfwd(jax.jacfwd(f)))(POINT))
    np.testing.assert_allclose(jax.jit(prim.laplacian(f))(POINT), expected, rtol=1e-9)


def test_custom_vjp_is_honoured():
    @jax.custom_vjp
    def f(x):
        return jnp.sin(x)

    f.defvjp(lambda x: (f(x), x), lambda x, g: (g * x**3,))
    np.testing.assert_allclose(prim.derivatives_up_to(f, 4)(2.0)[1:], [8, 12, 12, 6])


def test_flax_and_equinox():
    layers = linen.Sequential([linen.Dense(4), linen.LayerNorm(), linen.gelu, linen.Dense(1)])
    params = layers.init(jax.random.key(0), POINT)
    mlp = equinox.nn.MLP(3, "scalar", 4, 2, jnp.sin, key=jax.random.key(0))
    f = lambda x: layers.apply(params, x)[0] * mlp(x)
    expected = np.trace(jax.jit(jax.hessian(f))(POINT))
    np.testing.assert_allclose(jax.jit(prim.laplacian(f))(POINT), expected, rtol=1e-9)


def test_a_primitive_with_no_rule_is_logged_with_its_line(caplog):
    cube_p = Primitive("cube")
    cube_p.def_impl(lambda x: x**3)
    cube_p.def_abstract_eval(lambda x: x)
    ad.defjvp(cube_p, lambda t, x: 3 * x * x * t)
    batching.defvectorized(cube_p)
    mlir.register_lowering(cube_p, mlir.lower_fun(lambda x: x**3, multiple_results=False))
    with caplog.at_level(logging.WARNING, "prim.taylor"):
        assert prim.derivative(lambda x: cube_p.bind(x * x), 6)(1.0) == pytest.approx(720)
    assert "cube at" in caplog.text and "test_interpreter.py" in caplog.text


@pytest.mark.parametrize(
    "f",
    [
        lambda m, x: m.tanh(m.sin(x) * m.tanh(2 * x) + x) / (1 + m.exp(-x)),
        lambda m, x: m.log(1 + x * x) * m.sqrt(2 + x) + (1 + x) ** x,
        lambda m, x: m.atan2(m.sin(x), 2 + x) + m.asinh(x) * m.tan(x),
    ],
)
@pytest.mark.sweep(3)
def test_orders_up_to_10_against_mpmath(f):
    with mpmath.workdps(60):
        expected = list(map(float, mpmath.diffs(lambda x: f(mpmath, x), mpmath.mpf(0.4), 10)))
    got = jax.jit(prim.derivatives_up_to(lambda x: f(jnp, x), 10))(0.4)
    np.testing.assert_allclose(got, expected, rtol=1e-9)


def size(f, *args):
    return sum(1 for _ in walker.equations(jax.make_jaxpr(f)(*args)))


def test_cost_is_polynomial_in_the_order():
    f = lambda t: jnp.linalg.solve(matrix(jnp.tanh(t * POINT)), jnp.arctan2(t, 1 + t * POINT))
    assert size(prim.derivative(f, 10), 0.1) < 2**4 * size(prim.derivative(f, 5), 0.1)


def test_zero_coefficients_cost_nothing():
    f = lambda t: A @ (A @ (t * POINT))
    assert str(jax.make_jaxpr(prim.derivatives_up_to(f, 8))(1.0)).count("dot_general") == 4


def test_the_log_of_a_tiny_value_does_not_overflow():
    f = lambda t: jnp.log(jnp.sum(np.float32(1e-25) * jnp.exp(t * t * np.ones(2, "float32"))))
    np.testing.assert_allclose(
        prim.derivatives_up_to(f, 4)(np.float32(0.5))[1:], [1, 2, 0, 0], atol=1e-4
    )


@pytest.mark.parametrize("library", [jnp, prim])
def test_products_at_a_high_order(library):
    roots = np.arange(7.0) - 2
    for f in (library.prod, lambda x: library.cumprod(x, 0)[-1]):
        got = prim.derivative(lambda t, f=f: f(t - roots), 5)(1.0)
        np.testing.assert_allclose(got, np.polynomial.Polynomial.fromroots(roots).deriv(5)(1.0))
