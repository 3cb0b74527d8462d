import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal

import prim

INF = math.inf


def log_softmax(x, axis):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


@settings(max_examples=8)
@given(array_shapes(max_dims=3, max_side=3), st.data())
def test_cross_entropy_follows_its_formula(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    soft, weighted, use_softmax = (data.draw(st.booleans()) for _ in range(3))
    smoothing = data.draw(st.sampled_from([0.0, 0.2]))
    rng, classes = np.random.default_rng(0), shape[axis]
    x, weight = rng.uniform(0.1, 1, shape), rng.uniform(0.5, 2, classes)
    label = rng.integers(0, classes, np.delete(shape, axis))
    one_hot = np.moveaxis(np.eye(classes)[label], -1, axis)
    target = (1 - smoothing) * one_hot + smoothing / classes
    loss = -(target * (log_softmax(x, axis) if use_softmax else np.log(x))).sum(axis)
    weights = np.moveaxis(target, axis, -1) @ weight if weighted else None
    got = prim.cross_entropy(
        x,
        one_hot if soft else label,
        weight if weighted else None,
        soft_label=soft,
        axis=axis,
        use_softmax=use_softmax,
        label_smoothing=smoothing,
    )
    assert_allclose(got, np.average(loss, weights=weights), 1e-5)


X = np.float32([[1, 2, 4], [0, -1, 3]])
FIRST = -log_softmax(X, 1)[0, 1]


def test_ignored_samples():
    padded = np.float32([X[0], [-INF] * 3])
    assert_allclose(prim.cross_entropy(padded, [1, -100], reduction="none"), [FIRST, 0], 1e-6)
    assert_allclose(prim.cross_entropy(padded, [1, -100]), FIRST / 2, 1e-6)
    assert_allclose(prim.cross_entropy(padded, [1, -100], [1.0, 2, 3]), FIRST, 1e-6)
    assert_allclose(prim.cross_entropy(padded, [[1], [7]], ignore_index=7), FIRST, 1e-6)
    assert prim.cross_entropy(padded, [2, 2], ignore_index=2) == 0
    assert_array_equal(jax.jit(jax.grad(prim.cross_entropy))(padded, np.array([1, -100]))[1], 0)
    # 156 is -100 in eight bits.
    assert_allclose(prim.cross_entropy(np.zeros(200), np.uint8(156)), math.log(200), 1e-6)


@pytest.mark.parametrize("wrong", [3, -1])
def test_labels_out_of_range(wrong):
    label = np.array([1, wrong])
    with pytest.raises(IndexError, match=f"cross_entropy: label holds {wrong}"):
        prim.cross_entropy(X, label)
    loss, grad = jax.jit(jax.value_and_grad(prim.cross_entropy))(X, label)
    assert np.isnan(loss) and np.isfinite(grad).all() and not grad[1].any()
    with pytest.raises(IndexError, match="cross_entropy: label"):
        prim.with_bounds_checks(jax.jit(prim.cross_entropy))(X, label)


def test_cross_entropy_takes_a_symbolic_batch():
    (n,) = jax.export.symbolic_shape("n")
    x, label = jax.ShapeDtypeStruct((n, 3), "float32"), jax.ShapeDtypeStruct((n,), "int32")
    assert jax.eval_shape(jax.grad(prim.cross_entropy), x, label).shape == (n, 3)


def test_cross_entropy_needs_memory_linear_in_its_input():
    x, label = jnp.zeros((2, 100_000)), jnp.zeros(2, int)
    f = lambda x, label: prim.cross_entropy(x, label, x[0], label_smoothing=0.1)
    curvature = jax.grad(lambda x, label: (jax.grad(f)(x, label) ** 2).sum())
    memory = jax.jit(curvature).lower(x, label).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 12 * x.nbytes


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.cross_entropy(X, X), TypeError, "cross_entropy: .* soft_label=True"),
        (lambda: prim.cross_entropy(X, [0, 1, 2]), ValueError, r"label shape \(2,\)"),
        (lambda: prim.cross_entropy(X, X[0], soft_label=True), ValueError, "the soft label"),
        (lambda: prim.cross_entropy(X, [0, 1], [1.0]), ValueError, "cross_entropy: weight"),
        (lambda: prim.cross_entropy(X, [0, 1], label_smoothing=2), ValueError, "label_smoothing"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
