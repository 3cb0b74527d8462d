import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import staging
from transformations import forward, repeat

import prim

INF = math.inf
MODES = [jax.grad, forward]
with_logits = prim.binary_cross_entropy_with_logits


def orders(transform, f, highest):
    return staging(transform)(
        lambda *args: [repeat(transform, f, n)(*args) for n in range(highest + 1)]
    )


ENTRYWISE = {
    "mse_loss": ({}, lambda p, y: (p - y) ** 2),
    "smooth_l1_loss": (
        dict(delta=0.25, is_huber=False),
        lambda p, y: np.where(abs(p - y) < 0.25, 2 * (p - y) ** 2, abs(p - y) - 0.125),
    ),
    "binary_cross_entropy": (
        dict(weight=2.0),
        lambda p, y: -2 * (y * np.log(p) + (1 - y) * np.log(1 - p)),
    ),
    "binary_cross_entropy_with_logits": (
        dict(weight=2.0, pos_weight=3.0),
        lambda x, y: 2 * (3 * y * np.logaddexp(0, -x) + (1 - y) * np.logaddexp(0, x)),
    ),
    "kl_div": (dict(log_target=True), lambda x, y: np.exp(y) * (y - x)),
}


@pytest.mark.parametrize("name", ENTRYWISE)
def test_entrywise_losses(name):
    options, formula = ENTRYWISE[name]
    f = partial(getattr(prim, name), **options)
    p, y = np.float32([[0.1, 0.5, 0.9], [0.3, 0.6, 0.7]]), np.float32([0.2, 1, 0])
    want = formula(p, y)
    got = jax.jit(lambda p, y: [f(p, y, reduction=r) for r in ("none", "sum", "mean")])(p, y)
    for one, expected in zip(got, (want, want.sum(), want.mean())):
        assert_allclose(one, expected, 1e-5)
    with jax.numpy_dtype_promotion("strict"):
        for shape in [(), (0, 2)]:
            half = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
            out = jax.eval_shape(jax.value_and_grad(f, (0, 1)), half, half)
            assert {leaf.dtype for leaf in jax.tree.leaves(out)} == {half.dtype}


def test_half_precision_accumulates_in_float32():
    x = np.zeros(1000, np.float16)
    x[0] = 1000  # its square overflows float16
    assert prim.mse_loss(x, 0.0) == 1000


def test_log_loss():
    p, y = np.array([0.1, 0.3, 1]), np.array([0, 0.4, 0])
    want = -y * np.log(p + 1e-4) - (1 - y) * np.log(1 - p + 1e-4)
    assert_allclose(prim.log_loss(p, y), want, 1e-5)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "f",
    [
        lambda t: with_logits(t, 1.0),
        lambda t: with_logits(-t, 0.0),
        lambda t: prim.cross_entropy(jnp.stack([0.0, t, -INF]), 1),
        lambda t: prim.cross_entropy(jnp.stack([0.0, t, -INF]), [0.0, 1, 0], soft_label=True),
    ],
)
def test_a_confident_right_answer_keeps_its_digits(f, mode):
    derivatives = orders(mode, f, 3)
    for t in (15.0, 18.0, 40.0):
        assert_allclose(derivatives(t), np.exp(-t) * np.array([1, -1, 1, -1]), 1e-5)


@pytest.mark.parametrize("mode", MODES)
def test_outcomes_without_probability(mode):
    for f, at, want in [
        (lambda x: with_logits(x, 0.0), -INF, [0, 0, 0]),
        (lambda x: with_logits(x, 1.0), -INF, [INF, -1, 0]),
        (lambda p: prim.binary_cross_entropy(p, 0.0), 0.0, [0, 1, 1]),
        (lambda p: prim.binary_cross_entropy(p, 0.0), 1e-30, [1e-30, 1, 1]),
        (lambda p: prim.binary_cross_entropy(p, 0.0), 1.0, [100, 0, 0]),
        (lambda x: prim.kl_div(x, 0.0), -INF, [0, 0, 0]),
        (lambda x: prim.kl_div(x, x, log_target=True), -INF, [0, 0, 0]),
    ]:
        assert_allclose(orders(mode, f, 2)(at), want, 1e-6)


def test_valid_input_does_not_trip_debug_nans():
    p = jnp.array([[0.0, 0.4, 1.0]])
    loss = lambda p: prim.binary_cross_entropy(p, 0.5) + prim.cross_entropy(p, [1])
    with jax.debug_nans(True):
        assert np.isfinite(jax.grad(loss)(p)).all()
    assert np.isnan(prim.binary_cross_entropy([-0.5, 1.5], [0.0, 1.0], reduction="none")).all()


def test_kl_div_batchmean():
    x, y = np.log([[0.5, 0.5], [0.1, 0.9]]), np.array([[0.2, 0.8], [0.6, 0.4]])
    assert_allclose(prim.kl_div(x, y, "batchmean"), (y * (np.log(y) - x)).sum() / 2, 1e-5)


X = np.float32([[1, 2, 4], [0, -1, 3]])


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.mse_loss(X, X, "avg"), ValueError, "mse_loss: reduction is 'avg'"),
        (lambda: prim.kl_div(X, X.T), ValueError, "kl_div: .* do not broadcast"),
        (lambda: prim.smooth_l1_loss(X, X, delta=0), ValueError, "smooth_l1_loss: delta is 0"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
