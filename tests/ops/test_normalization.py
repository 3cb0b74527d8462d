from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal
from transformations import forward, repeat
from uncompiled import uncompiled

import prim

rng = np.random.default_rng(0)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / (x.var(axes, keepdims=True) + 1e-5) ** 0.5


# name -> (the op, its formula), for x of shape (2, 3, 4) with its 4 features last
CASES = {
    "layer_norm": (
        lambda x, w, b: prim.layer_norm(x, 4, w, b),
        lambda x, w, b: standardized(x, -1) * w + b,
    ),
    "rms_norm": (
        lambda x, w, b: prim.rms_norm(x, [4], w),
        lambda x, w, b: x / ((x * x).mean(-1, keepdims=True) + 1e-5) ** 0.5 * w,
    ),
    "group_norm": (
        lambda x, w, b: prim.group_norm(x, 2, 1e-5, w, b, "NLC"),
        lambda x, w, b: standardized(x.reshape(2, 3, 2, 2), (1, 3)).reshape(x.shape) * w + b,
    ),
    "instance_norm": (
        lambda x, w, b: prim.instance_norm(x, bias=b, data_format="NLC"),
        lambda x, w, b: standardized(x, 1) + b,
    ),
    "batch_norm": (
        lambda x, w, b: prim.batch_norm(x, None, None, w, b, True, data_format="NLC"),
        lambda x, w, b: standardized(x, (0, 1)) * w + b,
    ),
}


@pytest.mark.parametrize("mode", [jax.grad, forward])
def test_statistics_are_not_constants_at_order_3(mode):
    f = lambda t: prim.layer_norm(jnp.stack([1 + t, 2.0, 4 - t]), 3)[0]
    assert_allclose(jax.jit(repeat(mode, f, 3))(0.0), 0.341884, 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_values_and_curvature_follow_the_formula(name, x64):
    args, steps = ((rng.normal(size=(2, 3, 4)), *rng.normal(size=(2, 4))) for _ in range(2))

    def expansion(f):
        gradient = jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1, 2))
        return jax.tree.leaves(uncompiled(lambda *a: (f(*a), jax.jvp(gradient, a, steps)))(*args))

    for got, want in zip(*map(expansion, CASES[name]), strict=True):
        assert_allclose(got, want, 1e-9, 1e-12)


@pytest.mark.parametrize("name", CASES)
def test_half_precision_accumulates_in_float32(name):
    ours, formula = CASES[name]
    x = (300 * rng.normal(size=(2, 3, 4))).astype(np.float16)  # its squares overflow float16
    w, b = np.ones(4, np.float16), np.zeros(4, np.float16)
    with jax.numpy_dtype_promotion("strict"):
        out = ours(x, w, b)
        grads = jax.eval_shape(jax.hessian(lambda *a: ours(*a).sum(), (0, 1, 2)), x, w, b)
    assert {leaf.dtype for leaf in jax.tree.leaves((out, grads))} == {x.dtype}
    assert_allclose(out, formula(x.astype(float), w, b), 1e-3)


@settings(max_examples=4)
@given(array_shapes(min_dims=2, max_dims=4, max_side=3), st.data())
def test_layouts(shape, data):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    axes, w = tuple(range(x.ndim)), np.arange(1.0, x.shape[1] + 1)
    first = data.draw(st.sampled_from(axes))
    per_channel = w.reshape((-1,) + (1,) * (x.ndim - 2))
    close = partial(assert_allclose, rtol=1e-3, atol=1e-4)
    close(prim.layer_norm(x, shape[first:]), standardized(x, axes[first:]))
    close(prim.group_norm(x, 1, weight=w), standardized(x, axes[1:]) * per_channel)
    close(prim.instance_norm(x, weight=w), standardized(x, axes[2:]) * per_channel)


def test_a_large_mean_and_constant_or_empty_data():
    assert_allclose(prim.layer_norm([1e4 - 1, 1e4 + 1], 2), [-1, 1], 1e-4)
    f = lambda x: (prim.layer_norm(x, 2) ** 2).sum()
    assert_allclose(jax.jit(jax.hessian(f))(jnp.ones(2)), [[1e5, -1e5], [-1e5, 1e5]], 1e-5)
    assert jax.grad(f)(jnp.ones((0, 2))).shape == (0, 2)


def test_batch_norm_statistics():
    x, mean, variance = np.float32([[1, 2], [3, 8]]), np.float32([1, -1]), np.float32([4, 1])
    norm = partial(prim.batch_norm, x, mean, variance, epsilon=0, return_stats=True)
    trained = [[[-1, -1], [1, 1]], [1.1, -0.4], [3.7, 1.8]]
    inferred = [[[0, 3], [1, 9]], mean, variance]
    for options, want in [
        (dict(training=True), trained),
        (dict(use_global_stats=False), trained),
        (dict(), inferred),
        (dict(training=True, use_global_stats=True), inferred),
    ]:
        for got, expected in zip(norm(**options), want, strict=True):
            assert_allclose(got, expected, 1e-6)
    assert_array_equal(prim.batch_norm(x, mean, variance, epsilon=0), inferred[0])
    for training in (False, True):
        half = partial(prim.batch_norm, training=training, return_stats=True)
        outs = jax.eval_shape(half, x.astype(jnp.bfloat16), mean, variance)
        assert [out.dtype for out in outs] == [jnp.bfloat16, np.float32, np.float32]


X = np.ones((2, 4, 3), np.float32)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.layer_norm(X, 4), ValueError, "layer_norm: normalized_shape"),
        (lambda: prim.layer_norm(X, 3, [1.0]), ValueError, r"layer_norm: weight .* \(3,\)"),
        (lambda: prim.rms_norm(X * 1j, 3), TypeError, "rms_norm: .* must be real"),
        (lambda: prim.group_norm(X, 3), ValueError, "group_norm: num_groups is 3"),
        (lambda: prim.group_norm(X, 2, data_format="CN"), ValueError, "group_norm: data_format"),
        (lambda: prim.instance_norm([1.0]), ValueError, "instance_norm: x has shape"),
        (lambda: prim.instance_norm(X, use_input_stats=False), ValueError, "prim.batch_norm"),
        (lambda: prim.batch_norm(X, None, None), TypeError, "batch_norm: running_mean"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
