"""`spectral_map` and `polar`, against mpmath where values repeat and nearly repeat."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.linalg
from transformations import forward

import prim
from prim.ops._divided import _tuples, table_of
from prim.ops._scalar import staged

GAPS = [0, 1e-15, 1e-11, 1e-7, 1e-5, 1e-3, 0.03, 0.1, 0.3, 1]
rng = np.random.default_rng(0)
DRAWN = rng.normal(size=(3, 3, 3)) + 1j * rng.normal(size=(3, 3, 3))
TURN, STEP = np.linalg.qr(DRAWN[0])[0], (DRAWN[1] + DRAWN[1].conj().T) / 4


def exact_map(f, a):
    w, v = mp.eigh((a + a.H) / 2)
    return v * mp.diag([f(x) for x in w]) * v.H


def exact_slope(f, order, *arrays):
    """Of f(t, *matrices) at 0."""
    with mp.workdps(90):
        matrices = [mp.matrix(a.tolist()) for a in arrays]
        return float(mp.diff(lambda t: f(t, *matrices), 0, order, h=mp.mpf(10) ** -12))


@pytest.mark.parametrize(
    ("f", "exact", "start", "dtype"),
    [
        (jnp.log, mp.log, 1e-3, np.float32),
        (lambda x: jax.nn.sigmoid(200 * x), lambda x: mp.sigmoid(200 * x), -0.011, np.float64),
        (lambda x: jnp.exp(x) - 1 - x, lambda x: mp.exp(x) - 1 - x, 0, np.float32),
        (lambda x: jnp.maximum(x, 0), lambda x: max(x, 0), -0.011, np.float64),
    ],
    ids=["a small scale", "a steep step", "cancellation", "a kink"],
)
@pytest.mark.sweep(2)
def test_divided_differences_at_every_gap(x64, f, exact, start, dtype):
    scalar, _ = staged(f, jax.typeof(jnp.zeros((), dtype)))
    table = jax.jit(lambda w: table_of(scalar, (), w, 4)[0])
    for gap in GAPS:
        w = (start + gap * np.array([0, 1, 2.3])).astype(dtype)
        with mp.workdps(200):
            points = [
                [mp.mpf(float(w[i])) + mp.mpf(10) ** -35 * k for k, i in enumerate(indices)]
                for indices in zip(*_tuples(3, 4))
            ]
            term = lambda x, xs: exact(x) / mp.fprod(x - y for y in xs if y != x)
            want = np.array([float(sum(term(x, xs) for x in xs)) for xs in points])
        tolerance = 100 * np.finfo(dtype).eps * max(abs(want).max(), 1e-3)
        np.testing.assert_allclose(table(w), want, rtol=0, atol=tolerance)


def test_order_4_of_a_hermitian_root_in_a_batch():
    a = np.stack([TURN * [1, 1 + gap, 1 + 2 * gap] @ TURN.conj().T for gap in GAPS])
    a, step = a.astype(np.complex64), STEP.astype(np.complex64)
    got = prim.derivative(lambda t: prim.spectral_map(jnp.sqrt, a + t * step)[:, 0, 1].imag, 4)(0.0)
    entry = lambda t, a, step: exact_map(mp.sqrt, a + t * step)[0, 1].imag
    np.testing.assert_allclose(got, [exact_slope(entry, 4, each, step) for each in a], atol=1e-5)


def test_a_complex_function_that_closes_over_the_variable(x64):
    """At t = 0 the function is constant, and its slope in t is not."""
    a, step = np.diag([1, 1 + 1e-9, 30]), STEP.real
    f = lambda t: prim.spectral_map(lambda x: x ** (t * (1 + 2j)), a + t * step)[0, 2].imag
    exact = lambda t, a, step: exact_map(lambda x: x ** (t * (1 + 2j)), a + t * step)[0, 2].imag
    got = jax.jit(forward(jax.grad(f)))(0.0)
    np.testing.assert_allclose(got, exact_slope(exact, 2, a, step), rtol=1e-12)


def test_the_function_is_rewritten():
    """JAX's own second derivative of this power is NaN at 0."""
    f = lambda t: prim.spectral_map(lambda x: x**1.0, t * jnp.ones((1, 1)))[0, 0]
    assert jax.jit(jax.grad(jax.grad(f)))(0.0) == 0


def test_a_table_too_long_to_be_a_constant(x64):
    w, step = np.linspace(0, 2, 30).repeat(2), rng.normal(size=(60, 60))
    step = step + step.T
    got = prim.derivative(lambda t: prim.spectral_map(jnp.exp, np.diag(w) + t * step), 2)(0.0)
    blocks = np.kron(np.eye(3), np.diag(w)) + np.kron(np.eye(3, k=1), step)
    np.testing.assert_allclose(got, 2 * scipy.linalg.expm(blocks)[:60, 120:], atol=1e-10)


def test_a_new_lambda_is_the_same_function_only_if_it_computes_the_same():
    scaled = lambda c: staged(lambda x: jnp.sin(c * x), jax.typeof(0.0))[0]
    assert scaled(2.0) == scaled(2.0) != scaled(3.0)


def test_polar_of_a_tall_matrix_to_order_4(x64):
    a, step = np.stack([TURN[:, :2] * [1, 1 + gap] for gap in GAPS]), DRAWN[2, :, :2]
    got = prim.derivative(lambda t: prim.polar(a + t * step)[0][:, 2, 1].imag, 4)(0.0)
    u = lambda x: x * exact_map(lambda w: 1 / mp.sqrt(w), x.H * x)
    want = [exact_slope(lambda t, a, step: u(a + t * step)[2, 1].imag, 4, x, step) for x in a]
    np.testing.assert_allclose(got, want, rtol=1e-11)


def test_polar_is_scipys():
    for a in (DRAWN[0, :2], DRAWN[0, :, :2].real):
        for got, want in zip(prim.polar(a), scipy.linalg.polar(a)):
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_bad_arguments():
    with pytest.raises(TypeError, match="spectral_map: f is .* Give the function first"):
        prim.spectral_map(np.eye(2), jnp.exp)
    with pytest.raises(TypeError, match="spectral_map: f returned .* Return a scalar"):
        prim.spectral_map(lambda x: x * jnp.ones(2), np.eye(2))
    with pytest.raises(ValueError, match=r"spectral_map: a has shape \(2, 3\)"):
        prim.spectral_map(jnp.exp, np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"polar: a has shape \(2,\)"):
        prim.polar(np.ones(2))
