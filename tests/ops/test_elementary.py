"""The smooth elementwise functions against mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from transformations import forward, repeat
from uncompiled import uncompiled

import prim
from composite_rules import arithmetic, elementary, special

FORMULAS = vars(arithmetic) | vars(elementary) | vars(special)
SIZES = [1e-20, 1e-3, 0.3, 0.5, 0.9, 0.9999, 1.0001, 1.6, 2.9, 5.2, 10.3, 20.1, 10000.25, 1e20]
POINTS = np.array([0, *SIZES, *(-size for size in SIZES)], np.float32).astype(np.float64)
ANY, MODEST, UNIT = np.isfinite(POINTS), abs(POINTS) < 25, abs(POINTS) < 1
POSITIVE = POINTS > 0
BOUNDS = {np.float32: (1e-3, 1e-30), np.float64: (1e-9, 1e-50)}
SLOW = {"erfinv": 3, "lgamma": 4, "log_ndtr": 2}  # in mpmath: take every n-th point


def log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


# name -> the function in mpmath, and its points
FUNCTIONS = {
    **{name: (getattr(mp, name), ANY) for name in ("sin", "cos", "tan", "atan", "asinh")},
    **{name: (getattr(mp, name), MODEST) for name in ("expm1", "sinh", "cosh", "tanh", "erf")},
    **{name: (getattr(mp, name), UNIT) for name in ("asin", "acos", "atanh", "erfinv")},
    **{name: (getattr(mp, name), POSITIVE) for name in ("log", "sqrt")},
    "log1p": (mp.log1p, POINTS > -1),
    "acosh": (mp.acosh, POINTS > 1),
    "rsqrt": (lambda x: 1 / mp.sqrt(x), POSITIVE),
    "reciprocal": (lambda x: 1 / x, POINTS != 0),
    "logit": (lambda x: mp.log(x / (1 - x)), POSITIVE & UNIT),
    "sinc": (mp.sincpi, ANY),
    "log_ndtr": (log_ndtr, (POINTS > -1e5) & (POINTS < 25)),
    "lgamma": (lambda x: mp.loggamma(x).real, MODEST & (POINTS != 0)),
}


def assert_within_bounds(got, want, dtype):
    rtol, atol = BOUNDS[dtype]
    fits = np.abs(want) < float(np.finfo(dtype).max) / 1e3
    np.testing.assert_allclose(np.array(got, np.float64)[fits], want[fits], rtol, atol)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep(2)
def test_closed_forms(name, x64):
    function, where = FUNCTIONS[name]
    x, formula = POINTS[where], FORMULAS[f"{name}_derivative"]
    x = x[:: SLOW.get(name, 1)]
    orders = [1, 2, 3, 4, 12]
    with mp.workdps(25 if name in SLOW else 50):
        want = np.array([[mp.diff(function, v, n) for v in x.tolist()] for n in orders], float)
    for dtype, count in (np.float32, 4), (np.float64, 5):
        got = jax.jit(lambda x, count=count: [formula(x, n) for n in orders[:count]])
        assert_within_bounds(got(x.astype(dtype)), want[:count], dtype)


def test_values(x64):
    points = {name: POINTS[where & MODEST] for name, (_, where) in FUNCTIONS.items()}
    got = jax.jit(lambda points: {name: getattr(prim, name)(x) for name, x in points.items()})(
        points
    )
    with mp.workdps(40):
        for name, x in points.items():
            want = np.array([FUNCTIONS[name][0](mp.mpf(v)) for v in x], float)
            np.testing.assert_allclose(got[name], want, 1e-9, err_msg=name)


@pytest.mark.parametrize("mode", [jax.grad, forward])
@pytest.mark.parametrize(
    ("f", "order", "at", "want"),
    [
        (prim.tanh, 1, 10.0, 8.24461e-9),
        (prim.sinc, 4, 1e-3, 19.4817),
        (lambda t: prim.atan2(t, 2e-12), 2, 1e-12, -1.6e23),
        (prim.log_ndtr, 2, -100.0, -0.999900),
        (prim.digamma, 2, 1.0, -2.4041138),
        (lambda t: prim.xlogy(0.0, t), 2, 0.0, 0.0),
        (lambda t: prim.logit(t, 0.1), 2, 0.0, 0.0),
        (prim.sqrt, 1, 0.0, np.inf),
        (prim.sqrt, 2, 0.0, -np.inf),
    ],
)
def test_hard_points_in_float32(f, order, at, want, mode):
    np.testing.assert_allclose(jax.jit(repeat(mode, f, order))(at), want, 1e-5)


def test_derivatives_vanish_at_infinity():
    names = ["tanh", "erf", "atan", "asinh", "acosh", "log", "log_ndtr", "sinc", "digamma"]
    formulas = [FORMULAS[f"{name}_derivative"] for name in names]
    got = jax.jit(lambda x: [f(x, n) for f in formulas for n in (1, 2)])(np.float32("inf"))
    np.testing.assert_array_equal(got, 0)


def test_complex_inputs_take_the_principal_branch(x64):
    names = [name for name in FUNCTIONS if name not in ("erf", "logit", *SLOW)]
    z = np.array([0.3 + 0.2j, -1.7 + 0.9j, -0.4 - 2.2j, 2.5 - 0.1j])
    got = uncompiled(lambda z: [repeat(forward, getattr(prim, name), 2)(z) for name in names])(z)
    want = [[mp.diff(FUNCTIONS[name][0], v, 2) for v in z.tolist()] for name in names]
    np.testing.assert_allclose(got, np.array(want, complex), 1e-9)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    def results(x):
        ops = (prim.tanh, prim.sinc, prim.logit, prim.log_ndtr)
        return [out for f in ops for out in jax.jvp(f, (x,), (jnp.ones_like(x),))]

    x = jnp.array([0.01, 0.3, 0.51, 0.97], dtype)
    got, want = jax.jit(results)(x), jax.jit(results)(x.astype(jnp.float32))
    assert {out.dtype for out in got} == {jnp.dtype(dtype)}
    np.testing.assert_allclose(np.array(got, np.float32), want, float(jnp.finfo(dtype).eps))


def test_edges():
    np.testing.assert_array_equal(prim.logit([0.0, 1.0, 1.1]), [-np.inf, np.inf, np.nan])
    np.testing.assert_allclose(prim.logit([-1.0, 1.0], 0.2), np.log([0.25, 4]), 1e-6)
    np.testing.assert_array_equal(prim.xlogy(0, [0, -1, np.inf, np.nan]), [0, 0, 0, np.nan])
    np.testing.assert_array_equal(prim.log_ndtr([-np.inf, np.inf]), [-np.inf, 0])
    assert prim.digamma(0.0) == -np.inf


def test_errors():
    with pytest.raises(ValueError, match="logit: eps is 0.6"):
        prim.logit(0.5, 0.6)
    with pytest.raises(TypeError, match="erf: x must be real"):
        prim.erf(1j)
