import math
from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from references import exact, orders
from transformations import forward
from uncompiled import uncompiled

import composite_rules
import prim

INF = math.inf
MODES = [jax.grad, forward]


def logistic(x):
    return 1 / (1 + mp.exp(-x))


def gelu_logit(x):
    return mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3)


# name -> (the op, its closed form, the function in mpmath, its slopes at -inf and inf)
SMOOTH = {
    "sigmoid": (prim.sigmoid, composite_rules.activations.sigmoid_derivative, logistic, (0, 0)),
    "silu": (
        prim.silu,
        composite_rules.activations.silu_derivative,
        lambda x: x * logistic(x),
        (0, 1),
    ),
    "log_sigmoid": (
        prim.log_sigmoid,
        composite_rules.activations.log_sigmoid_derivative,
        lambda x: -mp.log1p(mp.exp(-x)),
        (1, 0),
    ),
    "softplus": (
        partial(prim.softplus, beta=0.5, threshold=INF),
        partial(composite_rules.activations.softplus_derivative, beta=0.5),
        lambda x: 2 * mp.log1p(mp.exp(x / 2)),
        (0, 1),
    ),
    "gelu": (
        prim.gelu,
        composite_rules.activations.gelu_derivative,
        lambda x: x * mp.ncdf(x),
        (0, 1),
    ),
    "gelu_tanh": (
        partial(prim.gelu, approximate=True),
        partial(composite_rules.activations.gelu_derivative, approximate=True),
        lambda x: x * logistic(gelu_logit(x)),
        (0, 1),
    ),
    "mish": (
        prim.mish,
        composite_rules.activations.mish_derivative,
        lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
        (0, 1),
    ),
}


@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.sweep(2)
def test_smooth_activations_keep_their_digits(name, x64):
    f, _, reference, slopes = SMOOTH[name]
    half = np.float32([1e-20, 1e-5, 0.07, 0.124, 0.126, 0.9, 5.2, 10.3, 40])
    points = np.concatenate([-half, [0], half])
    want = exact(reference, points, 4)
    far = np.array([-INF, -1e30, 1e30, INF])
    for dtype, rtol, atol in ((np.float32, 1e-4, 1e-30), (np.float64, 1e-11, 1e-100)):
        for mode in MODES:
            got = np.array(orders(mode, f, 4)(np.concatenate([points, far]).astype(dtype)))
            assert_allclose(got[:, :-4], want, rtol, atol)
            assert not np.isnan(got[0]).any()
            assert_array_equal(got[1, -4:], np.repeat(slopes, 2))
            assert_array_equal(got[2:, -4:], 0)


@pytest.mark.parametrize("name", SMOOTH)
def test_closed_forms_hold_to_order_12(name, x64):
    _, formula, reference, _ = SMOOTH[name]
    points = np.array([-9.1, -1.7, -0.13, 1e-9, 0.6, 3.3, 9.1])
    got = uncompiled(lambda x: [formula(x, n) for n in range(1, 13)])(points)
    assert_allclose(got, exact(reference, points, 12, digits=45)[1:], 1e-10, 1e-100)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (prim.relu, jax.nn.relu),
        (prim.relu6, jax.nn.relu6),
        (partial(prim.leaky_relu, negative_slope=2), partial(jax.nn.leaky_relu, negative_slope=2)),
        (partial(prim.elu, alpha=0.5), partial(jax.nn.elu, alpha=0.5)),
        (prim.hardsigmoid, jax.nn.hard_sigmoid),
        (partial(prim.hardsigmoid, slope=1 / 6), jax.nn.hard_sigmoid),
        (prim.hardswish, jax.nn.hard_swish),
        (prim.softsign, jax.nn.soft_sign),
    ],
)
def test_kinks_are_those_of_jax_nn(ours, theirs, x64):
    x = np.array([-7, -3, -1, 0, 1, 3, 6, 7.0])
    want = orders(jax.grad, theirs, 3, uncompiled)(x)
    backward = orders(jax.grad, ours, 3)
    assert_allclose([backward(x), orders(forward, ours, 3)(x)], [want, want], 1e-6)
    ends = np.array(backward(np.array([-INF, INF, np.nan] * 2 + [0, 0])))
    assert not np.isnan(ends[:, :2]).any() and np.isnan(ends[0, 2])


@pytest.mark.parametrize("mode", MODES)
def test_softplus_bends_up_to_its_threshold(mode):
    value, first, second = orders(mode, prim.softplus, 2)(np.float32([18, 21]))
    assert_allclose(second, [1.52300e-8, 0], 1e-5)
    assert (value[1], first[1]) == (21, 1)


@pytest.mark.parametrize("f", [prim.sigmoid, prim.silu, partial(prim.gelu, approximate=True)])
def test_all_orders_share_one_exponential_and_one_division(f):
    text = orders(forward, f, 4, jax.jit).lower(np.zeros(64, np.float32)).compile().as_text()
    assert (text.count(" exponential("), text.count(" divide(")) == (1, 1)


UNARY = (
    "relu relu6 leaky_relu elu gelu sigmoid log_sigmoid silu swish mish softplus softsign "
    "hardsigmoid hardswish swiglu softmax log_softmax"
)


@pytest.mark.parametrize("name", UNARY.split())
def test_types_and_shapes(name):
    f = getattr(prim, name)
    slope = jax.grad(lambda x: (f(x) ** 2).sum())
    with jax.numpy_dtype_promotion("strict"):
        for shape, dtype in [((0, 2), jnp.float16), ((2, 0), jnp.float32), ((2,), jnp.bfloat16)]:
            x = jax.ShapeDtypeStruct(shape, dtype)
            assert jax.eval_shape(f, x).dtype == jax.eval_shape(jax.jacfwd(slope), x).dtype == dtype
    if name != "swiglu":
        assert jax.eval_shape(slope, 1.0).shape == ()
    if name != "swiglu" and "softmax" not in name:
        assert jax.eval_shape(f, 1.0).weak_type
    out = jax.eval_shape(f, np.arange(2))
    assert out.dtype == (np.int32 if name in ("relu", "relu6") else np.float32)


@pytest.mark.parametrize(
    "f, reference",
    [
        (prim.sigmoid, logistic),
        (prim.swish, SMOOTH["silu"][2]),
        (prim.softplus, lambda z: mp.log(1 + mp.exp(z))),
        (prim.log_sigmoid, lambda z: -mp.log(1 + mp.exp(-z))),
        (prim.mish, SMOOTH["mish"][2]),
        (lambda z: prim.softmax(jnp.stack([z, 0 * z]))[0], logistic),
    ],
)
def test_complex(f, reference):
    points = np.complex64([0.05 + 0.02j, -1 + 0.5j, 2 + 4j])
    want = [[complex(d) for d in mp.diffs(reference, complex(z), 2)] for z in points]
    assert_allclose(np.transpose(orders(forward, f, 2)(points)), want, 1e-4)


def test_swiglu():
    x = np.float32([[1, -2, 3, 4]])
    want = jax.nn.silu(x[:, :2]) * x[:, 2:]
    assert_allclose(prim.swiglu(x), want, 1e-6)
    assert_allclose(prim.swiglu(x[:, :2], x[0, 2:]), want, 1e-6)


def test_dropout():
    x, key = jnp.ones((40, 50)), jax.random.key(1)
    drop = partial(prim.dropout, p=0.2, key=key)
    out, tangent = jax.jvp(drop, (x,), (x,))
    assert set(np.unique(out)) == {0, 1.25} and abs(out.mean() - 1) < 0.05
    assert_array_equal(tangent, out)
    assert_array_equal(jax.grad(lambda x: drop(x).sum())(x), out)
    assert_array_equal(
        composite_rules.dropout_grad(x, 0.2, None, True, "upscale_in_train", key), out
    )
    assert_array_equal(drop(x, mode="downscale_in_infer"), out > 0)
    columns = drop(x, axis=-1)
    assert (columns == columns[0]).all() and not (columns == columns[0, 0]).all()
    each = jax.vmap(lambda key: prim.dropout(x, key=key))(np.uint32([[0, 1], [0, 2]]))
    assert (each[0] != each[1]).any()
    assert prim.dropout(2.0, training=False) == prim.dropout(2.0, 0) == 2
    assert prim.dropout(2.0, 0.25, training=False, mode="downscale_in_infer") == 1.5
    assert prim.dropout(INF, 1) == 0


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: prim.relu(1j), TypeError, "relu: x must be real"),
        (lambda: prim.gelu(1.0, "fast"), ValueError, "gelu: approximate is 'fast'"),
        (lambda: prim.softplus(1.0, 0), ValueError, "softplus: beta is 0"),
        (lambda: prim.swiglu([1.0, 2.0, 3.0]), ValueError, "swiglu: .* cannot be halved"),
        (lambda: prim.dropout([1.0]), TypeError, "dropout: .* key="),
        (lambda: prim.dropout([1.0], 2), ValueError, "dropout: p is 2"),
        (lambda: prim.dropout([1.0], mode="x"), ValueError, "dropout: mode is 'x'"),
        (lambda: prim.dropout([1.0], inplace=True), ValueError, "dropout: inplace"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
