import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import DERIVATIVES, WRAPPERS, repeat

import prim

pytestmark = pytest.mark.usefixtures("x64")

rng = np.random.default_rng(0)
K = rng.normal(size=5)
close = lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)


def wave(x):
    """Each derivative in x[i] multiplies it by K[i]."""
    return jnp.exp(x.ravel() @ K[: x.size])


def test_partials():
    indices = [(), (0,), (1, 1), (0, 0, 1), (2, 0, 1), (-1, 0), (0, 1, 0, 1), (1, 1, 1, 2, 2)]
    x = rng.normal(size=3)
    close(
        jax.jit(prim.partials(wave, indices))(x), [wave(x) * K[:3][list(i)].prod() for i in indices]
    )
    assert prim.partials(wave, [()])(x) == (wave(x),)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_biharmonic(size):
    x = rng.normal(size=size)
    close(jax.jit(prim.biharmonic(wave))(x), wave(x) * (K[:size] ** 2).sum() ** 2)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "weights", [np.array([[1, -2], [0, 3]]), np.zeros((2, 2)), rng.normal(size=(2,) * 4)]
)
def test_weights(weights, traced):
    x, k = rng.normal(size=(2, 2)), K[:4]
    matrix = weights.reshape(4, 4) if weights.ndim == 4 else np.diag(weights.ravel())
    both = lambda w: (
        prim.laplacian(wave, weights=w)(x),
        *prim.value_grad_laplacian(wave, weights=w)(x),
    )
    alone, value, gradient, laplacian = (
        jax.jit(both)(weights) if traced else jax.jit(lambda: both(weights))()
    )
    close([alone, laplacian], [wave(x) * k @ matrix @ k] * 2)
    close(gradient, value * k.reshape(2, 2))


def test_weights_have_a_gradient_at_the_identity():
    grad = jax.grad(lambda w: prim.laplacian(wave, weights=w)(jnp.zeros(2)))(jnp.eye(2))
    close(grad, np.outer(K[:2], K[:2]))


def test_pytrees_aux_and_further_arguments():
    def f(x, scale, *, power):
        return {"each": scale * x**power, "constant": 2.0}, ("label", x.sum())

    x = jnp.array([1.0, 2.0])
    (value, gradient, laplacian), aux = prim.value_grad_laplacian(f, has_aux=True)(x, 2, power=3)
    assert aux == ("label", 3) and value["constant"] == 2 and laplacian["constant"] == 0
    close(gradient["each"], np.diag([6, 24]))
    close(laplacian["each"], [12, 24])
    assert gradient["constant"].tolist() == [0, 0]
    assert prim.derivative(jnp.sin, 0)(1.0) == jnp.sin(1.0)


@pytest.mark.parametrize("name", DERIVATIVES | WRAPPERS)
@pytest.mark.sweep(3)
def test_composes_in_a_parameter(name):
    net = lambda w: lambda x: jnp.tanh(jnp.tanh(w * x * K[:2] + 1) @ K[2:4])
    functions = [
        lambda w, d=d: d(net(w))(0.3)
        for d in (lambda f: prim.derivative(f, 3), lambda f: repeat(jax.grad, f, 3))
    ]
    close(*(jax.jit(jax.grad((DERIVATIVES | WRAPPERS)[name](f)))(0.7) for f in functions))


def test_the_gradient_of_a_biharmonic():
    net = lambda w: lambda x: jnp.tanh(jnp.sin(x @ w) @ w).sum()
    twice = lambda f: repeat(lambda f: lambda x: jnp.trace(jax.hessian(f)(x)), f, 2)
    w, x = rng.normal(size=(2, 2)), rng.normal(size=2)
    close(
        *(jax.jit(jax.grad(lambda w, op=op: op(net(w))(x)))(w) for op in (prim.biharmonic, twice))
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.derivative(wave, -1), ValueError, "order is -1"),
        (lambda: prim.derivative(wave, 1.5), TypeError, "order is 1.5.*whole number"),
        (lambda: prim.derivatives_up_to(wave, 1000), ValueError, "limit, 16"),
        (lambda: prim.derivative(wave, 8)(np.float16(1)), TypeError, "float16.*order 7"),
        (lambda: prim.derivative(wave)(1), TypeError, "x is int.*float dtype"),
        (lambda: prim.derivative(wave)(K), ValueError, r"scalar, but has shape \(5,\).*vmap"),
        (lambda: prim.partials(wave, [(5,)])(K), ValueError, r"holds \(5,\).*0 to 4"),
        (lambda: prim.partials(wave, [0, 1]), TypeError, "list of tuples"),
        (lambda: prim.laplacian(wave, weights=[1, 1])(K), ValueError, r"weights has shape \(2,\)"),
        (lambda: prim.laplacian(wave, has_aux=True)(K), TypeError, r"Return \(out, aux\)"),
        (lambda: prim.laplacian(wave)({"x": "y"}), TypeError, "not an array"),
        (lambda: prim.laplacian(wave, argnums=1)(K), TypeError, "argnums is 1"),
        (lambda: prim.laplacian(wave, weights=np.inf * K)(K), ValueError, "finite"),
        (lambda: prim.laplacian(wave, samples=2), TypeError, "Give both"),
        (
            lambda: prim.laplacian(wave, samples=0, key=jax.random.key(0)),
            ValueError,
            "samples is 0",
        ),
        (lambda: prim.laplacian(wave, samples=2, key=0), TypeError, "key is 0"),
        (lambda: prim.partials(jnp.add, [(1,)])(1.0, 2.0), ValueError, "argnums="),
        (lambda: prim.partials(wave, [("t",)])(1.0), ValueError, r"'t'.*\['x'\]"),
        (lambda: prim.partials(wave, [("x",)])(K), ValueError, "scalar.*vmap"),
        (lambda: prim.partials(wave, ["xx"]), TypeError, "list of tuples"),
        (lambda: prim.partials(wave, [("x", 0)]), TypeError, "not both"),
        (lambda: prim.divergence(wave)(K), ValueError, "x's structure"),
        (lambda: prim.jet(wave, (K,), ([K[:2]],)), ValueError, r"series\[0\]"),
        (lambda: prim.jet(jnp.add, (K, K), ([K], [K, K])), ValueError, "one length"),
        (lambda: prim.jet(jnp.sin, (1,), ([1.0],)), TypeError, "float or complex"),
        (lambda: prim.batch_mean(K, wave), TypeError, "f must be a function"),
        (lambda: prim.batch_mean(jnp.add, K, K), ValueError, "one tuple"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "f",
    [
        lambda a, z: jnp.sin(z[0]) * jnp.exp(-a * z[1]),
        lambda a, z: jnp.tanh(a * (np.outer(K, K[:2]) @ z)).sum(),
        lambda a, z: jnp.sin(jnp.exp(z[0]) + a * z[1] ** 2),
    ],
)
@pytest.mark.sweep(3)
def test_gradients_when_only_some_coefficients_move(f):
    def nested(a, z):
        return jnp.einsum("iijj", jax.hessian(jax.hessian(f, 1), 1)(a, z))

    ours = lambda a, z: prim.biharmonic(lambda z: f(a, z))(z)
    for argument in (0, 1):
        close(*(jax.jit(jax.grad(g, argument))(0.7, K[:2]) for g in (ours, nested)))


@pytest.mark.parametrize("activation", [jnp.tanh, jax.nn.softplus])
def test_gradients_in_a_bias_and_in_an_activations_own_parameter(activation):
    def loss(nth, weight, bias, shape):
        layer = lambda h: activation(jnp.sin(h * weight + bias) + shape)
        return nth(lambda x: layer(layer(x * K[:2])).sum())(0.3)

    ours, nested = (lambda f: prim.derivative(f, 3)), (lambda f: repeat(jax.grad, f, 3))
    args = K[:2], K[1:3], K[2:4]
    expected = jax.jit(jax.grad(lambda *a: loss(nested, *a), (0, 1, 2)))(*args)
    close(jax.jit(jax.grad(lambda b: loss(ours, args[0], b, args[2])))(args[1]), expected[1])
    close(jax.jit(jax.grad(lambda *a: loss(ours, *a), (0, 1, 2)))(*args), expected)


def test_the_gradient_in_a_constant_of_the_traced_operator():
    shape = jnp.asarray(K[:2])

    def gradient(nth):
        traced = jax.make_jaxpr(nth(lambda x: jnp.tanh(jnp.sin(x * K[2:4]) + shape).sum()))(0.3)
        (at,) = [i for i, c in enumerate(traced.consts) if np.array_equal(c, shape)]
        run = lambda consts: jax.core.eval_jaxpr(traced.jaxpr, consts, 0.3)[0]
        return jax.jit(jax.grad(run, allow_int=True))(list(traced.consts))[at]

    close(gradient(lambda f: prim.derivative(f, 3)), gradient(lambda f: repeat(jax.grad, f, 3)))


@pytest.mark.parametrize("size", [2, 6, 9])  # directions apart, stacked, and in slots
@pytest.mark.parametrize(
    "f, expected",
    [
        (lambda z: jnp.sqrt(z).sum(), -0.25),
        (lambda z: jnp.sin(z[:-1]).sum() * (2 * z[-1]) ** 1.5 + (z[:-1] ** 2).sum(), 2),
    ],
)
def test_a_singularity_in_a_variable_that_is_not_differentiated(f, expected, size):
    point = np.r_[np.ones(size - 1), 0]
    operators = [
        prim.laplacian(f, weights=point),
        lambda z: prim.value_grad_laplacian(f, weights=point)(z)[2],
        lambda z: sum(prim.partials(f, [(i, i) for i in range(size)])(z)[:-1]),
    ]
    close([jax.jit(g)(point) for g in operators], expected * (size - 1))
    assert not np.isfinite(jax.jit(prim.laplacian(f))(point + np.eye(size)[0]))


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("dtype", [int, bool])
def test_a_product_with_a_matrix_of_integers(size, dtype):
    matrix, x = np.tri(size, dtype=dtype), np.linspace(0, 1, size)
    got = jax.jit(prim.laplacian(lambda x: jnp.sin(matrix @ x).sum()))(x)
    close(got, -np.sin(x.cumsum()) @ (1 + np.arange(size)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]],
        [[1, 0.5, 0.25], [0.5, 1, -0.5], [0.25, -0.5, 2]],
        [[0, 1, 0], [1, 0, 0], [0, 0, 1]],
        [[1, 2, 3], [2, 4, 6], [3, 6, 9]],
    ],
    ids=["blocks", "definite", "indefinite", "rank one"],
)
def test_matrix_weights_of_very_different_sizes(shape, traced):
    units = np.array([1, 1, 1e-9])
    hessian = np.array([[2, 1, 3], [1, 0.5, -1], [3, -1, 2]])
    f = lambda x: (x / units) @ hessian @ (x / units) / 2 + x @ np.array([1, 2, 3])
    run = lambda weights: prim.value_grad_laplacian(f, weights=weights)(jnp.zeros(3))
    _, gradient, got = (jax.jit(run) if traced else run)(shape * np.outer(units, units))
    np.testing.assert_allclose(got, np.sum(shape * hessian), rtol=1e-5)
    np.testing.assert_allclose(gradient, [1, 2, 3], rtol=1e-5)
