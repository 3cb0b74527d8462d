import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import derivatives, staging
from transformations import both_modes, repeat

import prim


@both_modes
def test_kinks_have_slope_zero_and_no_curvature_to_report(mode):
    at_kinks = [
        lambda t: prim.std(jnp.stack([1 + t, 1 + t, 1 + t])),
        lambda t: prim.std(jnp.stack([0.1 + t, 0.1, 0.1])),
        lambda t: prim.norm(jnp.stack([3 * t, 4 * t])),
        lambda t: prim.norm(jnp.stack([3 * t, 4 * t]), 3),
        lambda t: prim.norm(jnp.stack([t, 1]), -1),
    ]
    for f in at_kinks:
        first, second = derivatives(mode, f, 2)(0.0)
        assert first == 0
        assert not np.isfinite(second)


@both_modes
def test_std_keeps_its_curvature_at_an_outlier(mode):
    got = derivatives(mode, lambda t: prim.std(jnp.stack([t, 1, 2])), 3)(300.0)
    exact = lambda t: mpmath.sqrt((t * t - 3 * t + 3) / 3)
    assert_allclose(got, [float(mpmath.diff(exact, 300, n)) for n in (1, 2, 3)], rtol=1e-3)


@pytest.mark.parametrize("p", [2, 1, 0.5, -2, 40, -np.inf])
def test_norm_neither_overflows_nor_underflows(p):
    x, scales = np.array([0.75, -1.0, 0.875]), np.array([1e-30, 1, 1e30, 2e37])
    value, grad = jax.jit(jax.vmap(jax.value_and_grad(lambda x: prim.norm(x, p))))(
        np.float32(scales[:, None] * x)
    )
    length = np.linalg.norm(x, p)
    slope = np.abs(x) == length if np.isinf(p) else (np.abs(x) / length) ** (p - 1)
    assert_allclose(value, scales * length, rtol=1e-5)
    assert_allclose(grad, np.tile(np.sign(x) * slope, (4, 1)), rtol=1e-4)


@both_modes
def test_an_even_norm_is_smooth_at_a_zero_entry(mode):
    f = lambda t: prim.norm(jnp.stack([t, 1]), 4)
    assert_allclose(derivatives(mode, f, 4)(0.0), [0, 0, 0, 6], atol=1e-6)


def test_norms_made_of_abs_follow_jax_numpy_at_zeros_and_ties():
    x = jnp.array([[0.0, -2.0, 2.0], [0.0, 0.0, 0.0]])
    grads = lambda norm: [jax.grad(lambda x: norm(x, p, 1).sum())(x) for p in (0, 1, np.inf)]  # noqa: B023
    assert_allclose(*jax.jit(lambda: (grads(prim.norm), grads(jnp.linalg.norm)))())
    assert_array_equal(prim.norm(x, 0, 1), [2, 0])


def test_variance_corrections_and_integers():
    x = [1, 2, 6]
    got = prim.var(x), prim.var(x, unbiased=False), prim.var(x, correction=2), prim.mean(x)
    assert_allclose(got, [7, 14 / 3, 14, 3], rtol=1e-6)
    assert np.isnan(prim.std([1.0]))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.norm([1.0], "nuc"), ValueError, "norm: p is 'nuc'"),
        (lambda: prim.var([1.0], unbiased=True, correction=0), ValueError, "var: .* only one"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@both_modes
@pytest.mark.parametrize("length", [3, 40])
def test_norm_keeps_its_curvature_with_and_without_a_dominant_entry(mode, length):
    def curvatures(first, scale):
        f = lambda t: prim.norm(scale * jnp.append(first + t, jnp.ones(length - 1))) / scale
        return [repeat(mode, f, n)(0.0) for n in (2, 3)]

    curvatures, rest = staging(mode)(curvatures), length - 1
    for first, scale in (2.0, 1.0), (2.0, 1e-6), (30.0, 1.0), (1e7, 1.0):
        square = first**2 + rest
        expected = [rest / square**1.5, -3 * first * rest / square**2.5]
        assert_allclose(curvatures(first, scale), expected, 1e-5)
