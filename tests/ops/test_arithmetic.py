"""Arithmetic, rounding, complex parts, and the partial derivatives of two-input functions."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from transformations import forward, repeat
from uncompiled import uncompiled

import prim

POSITIVE = [1e-30, 1e-12, 0.3, 7, 1e20]
SIGNED = [-0.3, *POSITIVE]
PAIRS = {
    "atan2": (mp.atan2, [0, *SIGNED], POSITIVE),
    "hypot": (mp.hypot, [0, *SIGNED], SIGNED),
    "divide": (lambda x, y: x / y, [0, *SIGNED], SIGNED),
    "xlogy": (lambda x, y: x * mp.log(y), [0, *SIGNED], POSITIVE),
    "pow": (mp.power, POSITIVE, [0, 1e-6, 0.5, 2, -3]),
    "logaddexp": (lambda x, y: mp.log(mp.exp(x) + mp.exp(y)), [0, 1e-20, -40, 90], [0, 1e-6, 20]),
}


def in_x(f):
    return lambda x, y: forward(lambda x: f(x, y))(x)


def in_y(f):
    return lambda x, y: jax.grad(lambda y: f(x, y).sum())(y)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.sweep(2)
def test_partials_against_mpmath(name, x64):
    function, xs, ys = PAIRS[name]
    points = np.array([(x, y) for x in xs for y in ys], np.float32)
    orders = [(1, 0), (0, 1), (1, 1), (0, 2), (1, 3)]
    orders += [] if name in ("divide", "xlogy") else [(4, 0), (2, 1)]
    with mp.workdps(130):
        want = [[mp.diff(function, p, order) for p in points.tolist()] for order in orders]
    want = np.array(want, float)
    partials = [repeat(in_x, repeat(in_y, getattr(prim, name), j), i) for i, j in orders]
    for dtype, rtol, atol in (np.float32, 1e-3, 1e-30), (np.float64, 1e-9, 1e-55):
        got = jax.jit(lambda x, y: [f(x, y) for f in partials])(*points.T.astype(dtype))
        fits = np.abs(want) < float(np.finfo(dtype).max) / 1e3
        np.testing.assert_allclose(np.array(got, float)[fits], want[fits], rtol, atol)


@pytest.mark.parametrize("mode", [jax.grad, forward])
@pytest.mark.parametrize(
    ("f", "order", "want"),
    [
        (lambda t: prim.pow(3 + t, t), 2, 1.87362),
        (lambda t: prim.pow(t, [0.0, 1.0, 2.0, 3.0]).sum(), 2, 2),
        (lambda t: prim.pow(t, np.arange(4)).sum(), 2, 2),
        (lambda t: sum(prim.pow(t, n) for n in range(4)), 3, 6),
        (lambda t: prim.pow(t - 2, -2), 2, 0.375),
        (lambda t: prim.pow(t - 2, 3.0), 2, -12),
        (lambda t: prim.pow(0.0, 2 + t), 2, 0),
        (lambda t: prim.logaddexp(t - np.inf, 3 * t - np.inf), 1, 2),
        (lambda t: prim.logaddexp(t - np.inf, 3 * t), 2, 0),
        (lambda t: prim.divide(7 + t, 2 + t, rounding_mode="floor"), 1, 0),
    ],
)
def test_hard_points(f, order, want, mode):
    with jax.debug_nans():
        np.testing.assert_allclose(jax.jit(repeat(mode, f, order))(0.0), want, 1e-5)


@pytest.mark.parametrize(
    "name", ["maximum", "minimum", "fmax", "fmin", "heaviside", "remainder", "clip", "abs"]
)
def test_kinks_and_ties_are_those_of_jax(name):
    count = {"clip": 3, "abs": 1}.get(name, 2)
    values = [-1.0, 0.0, 2.0] + ([] if name in ("heaviside", "remainder") else [np.nan])
    args = [axis.ravel() for axis in np.meshgrid(*[values] * count)]
    if name == "remainder":
        args[1] = np.where(args[1] == 0, 0.5, args[1])

    def results(f, *args):
        out, pullback = jax.vjp(f, *args)
        seeds = tuple(jnp.full_like(x, 3.0**k) for k, x in enumerate(args))
        return out, *pullback(jnp.ones_like(out)), jax.jvp(f, args, seeds)[1]

    got, want = (jax.jit(results, static_argnums=0)(getattr(m, name), *args) for m in (prim, jnp))
    np.testing.assert_allclose(got, want, 1e-6)


def test_hypot_at_the_origin_is_a_norm():
    f = lambda t: prim.hypot(3 * t, 4 * t)
    *slopes, second = jax.jit(lambda t: [way(f)(t) for way in (jax.grad, forward, jax.hessian)])(
        0.0
    )
    assert slopes == [0, 0] and not np.isfinite(second)


def test_complex_derivatives_follow_jax(x64):
    def curvature(m, v):
        def f(v):
            z = (prim.complex if m is prim else jax.lax.complex)(v[0], v[1])
            w = m.pow(z, m.conj(z)) + m.divide(m.square(z), 1 + z)
            return m.abs(w) * m.angle(w) + m.real(w) * m.imag(z)

        return jax.hessian(f)(v)

    got, want = (uncompiled(partial(curvature, m))(np.array([0.7, -1.2])) for m in (prim, jnp))
    np.testing.assert_allclose(got, want, 1e-10)


def test_a_complex_sign_turns_with_its_input():
    np.testing.assert_allclose(forward(lambda t: prim.sign(2 + 1j * t))(0.0), 0.5j, atol=1e-7)
    assert prim.sign(0j) == 0


@given(
    st.sampled_from(["subtract", "divide", "maximum", "hypot", "pow", "remainder"]),
    mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3, max_dims=3),
)
def test_broadcast_gradients(name, shapes):
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes.input_shapes)
    grads = lambda f: uncompiled(jax.grad(lambda x, y: jnp.sin(f(x, y)).sum(), (0, 1)))(x, y)
    for got, want in zip(grads(getattr(prim, name)), grads(getattr(jnp, name))):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5, strict=True)


def test_values():
    same = np.testing.assert_array_equal
    same(prim.round([0.5, 1.5, 2.5, -2.5]), [0, 2, 2, -2])
    same(prim.round([1.25, 3e38], 1), np.float32([1.2, 3e38]))
    same(prim.round([15, 25], -1), [15, 25])
    same(prim.divide([7, -7], 2), [3.5, -3.5])
    same(prim.divide([7, -7], 2, rounding_mode="floor"), [3, -4])
    same(prim.divide([7, -7], 2, rounding_mode="trunc"), [3, -3])
    same(prim.add(1.0, 2.0, alpha=3), 7)
    same(prim.clip([1, 2, 5], 1.5, 3.5), [1.5, 2, 3.5])
    same(prim.angle([-1.0, 0.0, 1.0]), np.float32([np.pi, 0, 0]))
    same(jax.grad(lambda x: prim.add_n(x) + prim.add_n([x, x]))(1.0), 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.add_n([[1.0], [1.0, 2.0]]), ValueError, "add_n: .* of one shape"),
        (lambda: prim.add_n([]), ValueError, "add_n: .* one or more"),
        (lambda: prim.clip(1.0, 3, 1), ValueError, "clip: min is 3"),
        (lambda: prim.divide(1, 2, rounding_mode="up"), ValueError, "divide: rounding_mode"),
        (lambda: prim.pow([1, 2], [1, 2, 3]), ValueError, "pow: .* do not broadcast"),
        (lambda: prim.hypot(1j, 1), TypeError, "hypot: x must be real"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
