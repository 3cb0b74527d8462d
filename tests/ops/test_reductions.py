import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from numpy.testing import assert_allclose, assert_array_equal
from references import derivatives, value_and_grad
from transformations import both_modes
from uncompiled import uncompiled

import prim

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


@given(shapes.array_shapes(min_dims=1, max_dims=3, min_side=2, max_side=3), st.data())
def test_any_axes_give_what_jax_numpy_gives(shape, data):
    name, keep = data.draw(st.sampled_from(sorted(PLAIN))), data.draw(st.booleans())
    axis = data.draw(st.none() | shapes.valid_tuple_axes(len(shape), min_size=1))
    ours = lambda x: getattr(prim, name)(x, axis=axis, keepdim=keep)
    plain = lambda x: PLAIN[name](x, axis=axis, keepdims=keep)
    x = np.random.default_rng(0).normal(size=shape).astype("float32")
    results = uncompiled(lambda x: (value_and_grad(ours, x), value_and_grad(plain, x)))(x)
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
            ours, plain = (uncompiled(jacobian(f))(x) for f in (getattr(prim, name), PLAIN[name]))
            assert_allclose(ours, plain)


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
    got = list(map(derivatives(mode, lambda t: f(jnp.stack([1, t, 1])), 4), np.float32(points)))
    with mpmath.workdps(80):
        want = [[float(mpmath.diff(exact, t, n)) for n in range(1, 5)] for t in points]
    assert_allclose(got, want, rtol=1e-4)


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

    for got, want in uncompiled(lambda: [tuple(map(orders, pair)) for pair in pairs])():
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
        (lambda: prim.trace([[1.0]], 0, 1, -1), "trace: .* different axes"),
    ],
)
def test_errors_name_the_op_and_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
