import math
from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal
from references import derivatives, exact, staging
from transformations import both_modes, repeat
from uncompiled import uncompiled

import prim

INF = math.inf


@both_modes
@pytest.mark.parametrize("log", [False, True])
def test_a_dominant_logit_costs_no_digits(mode, log):
    start, step, mix = [0, 1, -0.5], [1, -0.5, 2], [0.7, 0, 0] if log else [0.7, -0.2, 0.4]

    def reference(gap, t):
        e = [mp.exp(a + t * b + gap * (i == 0)) for i, (a, b) in enumerate(zip(start, step))]
        p = [entry / sum(e) for entry in e]
        return mp.fdot(mix, map(mp.log, p) if log else p)

    def ours(gap, t):
        x = jnp.append(jnp.array(start).at[0].add(gap) + t * jnp.array(step), t - INF)
        return (prim.log_softmax if log else prim.softmax)(x)[:3] @ jnp.array(mix)

    gaps = np.float32([0, 3, 12, 17, 40])
    each = lambda gap: [repeat(mode, partial(ours, gap), n)(0.0) for n in range(5)]
    want = np.hstack([exact(partial(reference, float(gap)), [0], 4) for gap in gaps])
    assert_allclose(staging(mode)(jax.vmap(each))(gaps), want, 1e-4)


def test_softmax_edges():
    assert_array_equal(prim.log_softmax([0.0, -INF]), [0, -INF])
    assert_allclose(prim.log_softmax([2.0, 2.0, 2.0]), [-math.log(3)] * 3, 1e-6)
    assert np.isnan(prim.softmax([-INF, -INF])).all()
    assert (prim.softmax(3.0), prim.log_softmax(3.0)) == (1, 0)
    x = jnp.zeros(4096, jnp.bfloat16)
    assert prim.softmax(x)[0] == 1 / 4096
    assert prim.softmax(x, dtype="float32").dtype == np.float32
    grad = jax.grad(lambda x: prim.log_softmax(x, dtype="float32")[0])(x)
    assert grad.dtype == x.dtype and grad[1] == -1 / 4096


@settings(max_examples=3)
@given(array_shapes(max_dims=3, max_side=3), st.data())
def test_softmaxes_agree_with_jax(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, v = 2 * np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)

    def second_order(module, x):
        loss = lambda x: (v * module.softmax(x, axis) + jnp.sin(module.log_softmax(x, axis))).sum()
        return jax.jvp(jax.value_and_grad(loss), (x,), (v,))

    run = lambda module: uncompiled(partial(second_order, module))(x)
    for got, want in zip(*(jax.tree.leaves(run(m)) for m in (prim, jax.nn))):
        assert_allclose(got, want, 1e-4, 1e-4)


@both_modes
def test_logsumexp_leaves_out_minus_infinity(mode):
    masked = lambda t: prim.logsumexp(jnp.stack([t, t - jnp.inf, 1]))
    plain = lambda t: jnp.logaddexp(t, 1)
    assert_allclose(derivatives(mode, masked, 3)(0.0), derivatives(mode, plain, 3)(0.0), 1e-5)
    nothing = lambda t: prim.logsumexp(jnp.stack([t, 2 * t]) - jnp.inf)
    assert nothing(0.0) == -np.inf
    assert_array_equal(derivatives(mode, nothing, 3)(0.0), 0)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.softmax([1.0], 1), ValueError, "softmax: axis is 1"),
        (lambda: prim.softmax([1.0], dtype="int32"), TypeError, "softmax: dtype"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
