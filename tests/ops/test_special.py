"""Bessel and gamma functions against mpmath: at 0, near 0 and far from it."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from references import exact, orders
from transformations import both_modes, forward, repeat

import prim
from composite_rules import special
from composite_rules._incomplete_gamma import gammainc_partial

SIZES = np.float32([1e-20, 1e-6, 0.5, 6, 12.2, 19, 33, 88, 600, 1e9]).astype(float)
POINTS = np.array([0, *SIZES, *-SIZES[1::3]])


def assert_close(got, want, dtype, rtol):
    fits = np.abs(want) <= np.finfo(dtype).max
    np.testing.assert_allclose(np.array(got, float)[fits], want[fits], rtol, 1e-30)


def bessel(kind, is_scaled, order, x):
    """From `2 I'(v) = I(v - 1) + I(v + 1)`, and Leibniz's rule for the scale."""
    near = [mp.besseli(v, x) for v in range(kind + order + 1)]
    plain = lambda n: sum(mp.binomial(n, k) * near[abs(kind - n + 2 * k)] for k in range(n + 1))
    slope = -mp.sign(x) * is_scaled
    terms = (
        mp.binomial(order, n) * slope ** (order - n) * plain(n) / 2**n for n in range(order + 1)
    )
    return mp.exp(slope * x) * sum(terms)


@pytest.mark.parametrize("name", ["i0", "i1", "i0e", "i1e"])
@pytest.mark.sweep(3)
def test_bessel_functions(name, x64):
    formula, reference = getattr(special, f"{name}_derivative"), (int(name[1]), "e" in name)
    with mp.workdps(80):
        want = np.array([[bessel(*reference, n, x) for x in POINTS] for n in range(5)], float)
    ours = jax.jit(lambda x: [getattr(prim, name)(x), *(formula(x, n) for n in range(1, 5))])
    for dtype, rtol in (np.float32, 1e-5), (np.float64, 1e-13):
        assert_close(ours(POINTS.astype(dtype)), want, dtype, rtol)


@both_modes
def test_a_ratio_of_scaled_bessel_functions_is_smooth_at_0(mode):
    """It is x / 2 - x ** 3 / 16 + ..."""
    got = orders(mode, lambda x: prim.i1e(x) / prim.i0e(x), 3)(np.float32([0]))
    np.testing.assert_allclose(np.ravel(got), [0, 1 / 2, 0, -3 / 8], 1e-6)


def test_polygamma(x64):
    x = np.float32([-7.25, -0.3, 1e-3, 0.9, 11.5, 1e6])
    with mp.workdps(30):
        want = np.array([[mp.psi(n, v) for v in x.tolist()] for n in range(2, 6)], float)
    for dtype, rtol in (np.float32, 1e-4), (np.float64, 1e-11):
        got = orders(forward, lambda x: prim.polygamma(x, 2), 3, jax.jit)(x.astype(dtype))
        assert_close(got, want, dtype, rtol)


@pytest.mark.parametrize(("i", "j"), [(1, 0), (2, 0), (3, 0), (0, 1), (0, 4), (1, 2), (2, 1)])
@pytest.mark.sweep(2)
def test_partials_of_the_incomplete_gamma_function(i, j, x64):
    points = np.float32([(1e-3, 0.5), (0.3, 1e-6), (1, 1), (3, 9), (2.5, 30), (12, 3), (300, 290)])
    whole = lambda a, y: mp.gammainc(a, 0, y, regularized=True)
    density = lambda a, y: y ** (a - 1) * mp.exp(-y) * mp.rgamma(a)
    with mp.workdps(30):
        f, n = (density, j - 1) if j else (whole, 0)
        want = np.array([mp.diff(f, point, (i, n)) for point in points.tolist()], float)
    for dtype, rtol in (np.float32, 1e-4), (np.float64, 1e-11):
        got = jax.jit(gammainc_partial, static_argnums=(2, 3))(*points.T.astype(dtype), i, j)
        assert_close(got, want, dtype, rtol)


def test_the_incomplete_gamma_function_at_its_ends():
    """For a shape of 3, it is y ** 3 / 6 - y ** 4 / 8 + ..."""
    got = orders(jax.grad, lambda y: prim.gammainc(3.0, y), 4)(np.float32([0, np.inf]))
    np.testing.assert_allclose(np.transpose(got), [[0, 0, 0, 1, -3], [1, 0, 0, 0, 0]], 1e-5)
    slopes = jax.jit(jax.vmap(jax.grad(prim.gammaincc, (0, 1))))
    got = slopes(jnp.array([0.5, 1, -1]), jnp.array([0.0, 0, 1]))
    np.testing.assert_allclose(got, [[0, 0, np.nan], [-np.inf, -1, np.nan]], 1e-6)


@pytest.mark.parametrize(
    ("f", "reference", "points"),
    [
        (prim.log2, lambda x: mp.log(x, 2), [1e-8, 0.3, 1e8]),
        (prim.log10, mp.log10, [1e-8, 0.3, 1e8]),
        (lambda x: prim.celu(x, 0.5), lambda x: mp.expm1(2 * x) / 2, [-30, -1e-8, 0]),
        (lambda x: prim.selu(x, 2, 1.5), lambda x: 3 * mp.expm1(x), [-60, -1e-8, 0]),
    ],
)
def test_logarithms_and_exponential_units(f, reference, points):
    points = np.float32(points)
    np.testing.assert_allclose(orders(jax.grad, f, 3)(points), exact(reference, points, 3), 1e-5)


def test_prelu_has_only_a_mixed_second_derivative():
    f = lambda p: prim.prelu(p[:2], p[2:]).sum()
    got = jax.jit(jax.hessian(f))(jnp.array([-2.0, 3.0, 0.25]))
    np.testing.assert_array_equal(got, [[0, 0, 1], [0, 0, 0], [1, 0, 0]])
    assert repeat(jax.grad, lambda t: prim.prelu(-t, t * t), 3)(2.0) == -6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.polygamma(1.0, -1), ValueError, "polygamma: n is -1"),
        (lambda: prim.polygamma(1.0, 1.5), TypeError, "polygamma: n"),
        (lambda: prim.i0(1j), TypeError, "i0: x must be real"),
        (lambda: prim.gammainc(np.ones(2), np.ones(3)), ValueError, "gammainc: x of shape"),
        (lambda: prim.celu(1.0, 0), ValueError, "celu: alpha is 0"),
        (lambda: prim.prelu(np.ones((1, 3)), np.ones(2)), ValueError, "prelu: weight has shape"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
