import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from numpy.testing import assert_allclose, assert_array_equal
from transformations import forward

import prim

both_modes = pytest.mark.parametrize("mode", [jax.grad, forward], ids=["rev", "fwd"])

PLAIN = {
    "sum": jnp.sum,
    "mean": jnp.mean,
    "prod": jnp.prod,
    "max": jnp.max,
    "min": jnp.min,
    "amax": jnp.max,
    "amin": jnp.min,
    "var": lambda x, **how: jnp.var(x, ddof=1, **how),
    "std": lambda x, **how: jnp.std(x, ddof=1, **how),
    "logsumexp": jax.nn.logsumexp,
    "norm": jnp.linalg.vector_norm,
}


def derivatives(mode, f, order):
    chain = [f]
    for _ in range(order):
        chain.append(mode(chain[-1]))
    return jax.jit(lambda t: jnp.stack([g(t) for g in chain[1:]]))


def value_and_grad(f, x):
    return f(x), jax.grad(lambda x: jnp.sin(f(x)).real.sum())(x)


@given(shapes.array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=3), st.data())
def test_any_axes_give_what_jax_numpy_gives(shape, data):
    name, keep = data.draw(st.sampled_from(sorted(PLAIN))), data.draw(st.booleans())
    axis = data.draw(st.none() | shapes.valid_tuple_axes(len(shape), min_size=1))
    ours = lambda x: getattr(prim, name)(x, axis=axis, keepdim=keep)
    plain = lambda x: PLAIN[name](x, axis=axis, keepdims=keep)
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    results = jax.jit(lambda x: (value_and_grad(ours, x), value_and_grad(plain, x)))(x)
    for got, want in zip(*results):
        assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@both_modes
def test_zeros_in_a_product(mode):
    f = lambda t: prim.prod(jnp.stack([t, 2 * t, 5]))
    assert_array_equal(derivatives(mode, f, 3)(0.0), [0, 20, 0])


def test_ties_share_the_derivative():
    x = jnp.array([3.0, 1.0, 3.0, 1.0, 3.0])
    for name in ("max", "min", "amax", "amin"):
        for jacobian in (jax.jacrev, jax.jacfwd):
            ours, plain = (jax.jit(jacobian(f))(x) for f in (getattr(prim, name), PLAIN[name]))
            assert_allclose(ours, plain)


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
@pytest.mark.parametrize(
    ("f", "exact", "points"),
    [
        (prim.logsumexp, lambda t: mpmath.log(mpmath.exp(t) + 2 * mpmath.e), [-50, 0, 20, 60]),
        (prim.norm, lambda t: mpmath.sqrt(t * t + 2), [-1e4, 1e-6, 0.3, 300]),
    ],
    ids=["logsumexp", "norm"],
)
def test_a_dominant_entry_costs_no_digits(mode, f, exact, points):
    got = jax.vmap(derivatives(mode, lambda t: f(jnp.stack([1, t, 1])), 4))(np.float32(points))
    with mpmath.workdps(80):
        want = [[float(mpmath.diff(exact, t, n)) for n in range(1, 5)] for t in points]
    assert_allclose(got, want, rtol=1e-4)


@both_modes
def test_std_keeps_its_curvature_at_an_outlier(mode):
    got = derivatives(mode, lambda t: prim.std(jnp.stack([t, 1, 2])), 3)(300.0)
    exact = lambda t: mpmath.sqrt((t * t - 3 * t + 3) / 3)
    assert_allclose(got, [float(mpmath.diff(exact, 300, n)) for n in (1, 2, 3)], rtol=1e-3)


@both_modes
def test_logsumexp_leaves_out_minus_infinity(mode):
    masked = lambda t: prim.logsumexp(jnp.stack([t, t - jnp.inf, 1]))
    plain = lambda t: jnp.logaddexp(t, 1)
    assert_allclose(derivatives(mode, masked, 3)(0.0), derivatives(mode, plain, 3)(0.0), 1e-5)
    nothing = lambda t: prim.logsumexp(jnp.stack([t, 2 * t]) - jnp.inf)
    assert nothing(0.0) == -np.inf
    assert_array_equal(derivatives(mode, nothing, 3)(0.0), 0)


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


def test_complex_derivatives_follow_jax(x64):
    x, v = np.array([1 + 2j, -0.5j, 0.3 - 1j]), np.array([1j, 2, 1 - 1j])
    pairs = [(getattr(prim, n), PLAIN[n]) for n in ("prod", "var", "std", "logsumexp")]
    pairs += [
        (lambda x, p=p: prim.norm(x, p), lambda x, p=p: jnp.linalg.norm(x, p))
        for p in (2, 3, np.inf)
    ]

    def orders(f):
        grad = jax.grad(lambda x: (f(x) ** 2 * (1 + 2j)).real)
        return *jax.jvp(grad, (x,), (v,)), jax.vjp(grad, x)[1](v)[0]

    for got, want in jax.jit(lambda: [tuple(map(orders, pair)) for pair in pairs])():
        assert_allclose(got, want, rtol=1e-10, atol=1e-12)


def test_half_precision_accumulates_in_float32():
    dtype = jnp.float16  # which holds neither the count nor the sums
    x = jnp.asarray(np.random.default_rng(0).normal(1, 4, 70_000), dtype)
    names = ("mean", "var", "std", "logsumexp", "norm")
    run = jax.jit(lambda x: [jax.value_and_grad(getattr(prim, name))(x) for name in names])
    with jax.numpy_dtype_promotion("strict"):
        narrow = jax.tree.leaves(run(x))
    for got, want in zip(narrow, jax.tree.leaves(run(x.astype("float32")))):
        assert got.dtype == dtype
        assert_allclose(np.float32(got), want, rtol=1e-2, atol=2e-7)


def test_scalars_and_empty_arrays():
    names, empty = ("sum", "prod", "logsumexp", "norm"), np.zeros((0, 2), "float32")
    got = jax.jit(lambda x: [value_and_grad(getattr(prim, n), x) for n in names])(empty)
    assert [value for value, _ in got] == [0, 1, -np.inf, 0]
    assert all(grad.shape == (0, 2) for _, grad in got)
    got = jax.jit(lambda x: [jax.value_and_grad(getattr(prim, n))(x, -1) for n in names])(2.0)
    assert_allclose(got, [(2, 1)] * 4)


def test_variance_corrections_and_integers():
    x = [1, 2, 6]
    got = prim.var(x), prim.var(x, unbiased=False), prim.var(x, correction=2), prim.mean(x)
    assert_allclose(got, [7, 14 / 3, 14, 3], rtol=1e-6)
    assert np.isnan(prim.std([1.0]))


def test_trace_matches_numpy():
    x = np.arange(24.0).reshape(2, 3, 4)
    for where in [(0, 0, 1), (1, -1, 1), (-1, 0, 2), (9, 1, 2)]:
        assert_array_equal(prim.trace(x, *where), np.trace(x, *where))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prim.mean([1.0], 1), "mean: axis is 1"),
        (lambda: prim.prod([1.0], [0, -1]), "prod: .* repeats"),
        (lambda: prim.max(np.zeros((0, 2)), 0), "max: .* no entry"),
        (lambda: prim.min([1j]), "min: .* no order"),
        (lambda: prim.norm([1.0], "nuc"), "norm: p is 'nuc'"),
        (lambda: prim.var([1.0], unbiased=True, correction=0), "var: .* only one"),
        (lambda: prim.trace([[1.0]], 0, 1, -1), "trace: .* different axes"),
    ],
)
def test_errors_name_the_op_and_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
