"""Plain JAX code under `prim.rewrite`. The right values are worked out by hand or with mpmath."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.ode import odeint
from jax.scipy import special
from transformations import DERIVATIVES, WRAPPERS, forward, repeat, while_loop

import prim

norm, array = jnp.linalg.norm, jnp.array


def masked_pairs(t):
    p = array([[0, 0], [3 + 3 * t, 4 + 4 * t]])
    return ((1 - jnp.eye(2)) * norm(p[:, None] - p[None], axis=-1) ** 3).sum()


def missing_labels(t):
    labels = np.array([1.0, np.nan])
    return jnp.where(np.isnan(labels), 0, (t - labels) ** 2).sum()


def missing_rows(t):
    rows = np.array([[1.0, 2.0], [np.nan, 0.0]])
    return jnp.where(np.array([True, False]), jnp.sin(rows @ array([t, t])), 0).sum()


# name -> (f, t, its first derivatives)
MENDED = {
    "discarded branch": (lambda t: jnp.where(t > 0, jnp.sqrt(t), 3 * t), -2.0, [3, 0]),
    "branch discarded by its own value": (
        lambda t: jnp.nan_to_num(t * jnp.log(t)) + t,
        -1.0,
        [1, 0],
    ),
    "overflowing branch": (lambda t: jnp.where(t > 20, t, jnp.log(1 + jnp.exp(t))), 1e3, [1, 0]),
    "broadcast operand": (
        lambda t: jnp.where(np.arange(2) > 0, t / np.arange(2.0), 0).sum(),
        1.0,
        [1, 0],
    ),
    "discarded entry": (
        lambda t: jnp.arctan2(array([1 + t, t]), array([2.0, 0]))[0],
        0.0,
        [0.4, -0.16],
    ),
    "gathered entry": (
        lambda t: jnp.sqrt(array([t, 1 + t]))[np.array([1, 1])].sum(),
        0.0,
        [1, -0.5],
    ),
    "overwritten entry": (lambda t: jnp.log(array([t, 1 + t])).at[0].set(0).sum(), 0.0, [1, -1]),
    "clipped entry": (lambda t: jnp.maximum(jnp.sqrt(t), 1) * t, 0.0, [1, 0]),
    "clamped entry": (lambda t: lax.clamp(1.0, jnp.sqrt(t), 5.0) * t, 0.0, [1, 0]),
    "bound not reached": (lambda t: lax.clamp(jnp.sqrt(t), 1 + t**2, 5.0), 0.0, [0, 2]),
    "-inf logits in base 2": (
        lambda t: jnp.logaddexp2(jnp.logaddexp2(t - jnp.inf, t - jnp.inf), 2 * t),
        0.5,
        [2, 0],
    ),
    "-inf logits, running": (
        lambda t: lax.cumlogsumexp(array([-t, t, t - jnp.inf, t - jnp.inf]), reverse=True)[0],
        0.0,
        [0, 1],
    ),
    "missing labels": (missing_labels, 0.0, [-2, 2]),
    "missing rows": (missing_rows, 0.0, [3, 0]),
    "masked pairs": (masked_pairs, 0.0, [750, 1500]),
    "all logits -inf": (
        lambda t: jnp.logaddexp(jax.nn.logsumexp(array([t, 2 * t]) - jnp.inf), 2 * t),
        0.5,
        [2, 0],
    ),
    "all logits masked": (
        lambda t: jnp.logaddexp(jax.nn.logsumexp(array([t, t]), where=np.zeros(2, bool)), 2 * t),
        0.5,
        [2, 0],
    ),
    "all weighted logits -inf": (
        lambda t: jnp.logaddexp(jax.nn.logsumexp(array([t, t]) - jnp.inf, b=array([t, 1])), 2 * t),
        0.5,
        [2, 0],
    ),
    "hinge": (lambda t: jax.nn.relu(jnp.sqrt(t) - 1) + t, 0.0, [1, 0]),
    "named for a checkpoint": (
        lambda t: checkpoint_name(jnp.log(array([t, 1 + t])), "log")[1],
        0.0,
        [1, -1],
    ),
    "operand of the other branch": (
        lambda t: lax.cond(t > 0, lambda root: root, lambda _: 3 * t, jnp.sqrt(t)),
        -2.0,
        [3, 0],
    ),
    "zero weight": (
        lambda t: jax.nn.logsumexp(array([0.0, 1]), b=array([1, t])),
        0.0,
        [np.e, -(np.e**2)],
    ),
    "square of a norm": (lambda t: norm(array([3 * t, 4 * t])) ** 2, 0.0, [0, 50]),
    "gaussian of a norm": (
        lambda t: jnp.exp(-((norm(array([[3 * t, 4 * t]]), axis=1)[:, None] / 5) ** 2)).sum(),
        0.0,
        [0, -2],
    ),
    "root written out": (lambda t: jnp.square(jnp.sqrt(t**2 + (2 * t) ** 2)), 0.0, [0, 10]),
    "our norm": (lambda t: prim.norm(array([3 * t, 4 * t])) ** 2.0, 0.0, [0, 50]),
    "gaussian by a product": (
        lambda t: jnp.exp(-0.5 * (r := norm(array([3 * t, 4 * t]))) * r),
        0.0,
        [0, -25],
    ),
    "variance by its root": (lambda t: jnp.std(array([t, -t])) ** 2, 0.0, [0, 2]),
    "huge factor": (
        lambda t: (norm(array([t])) / np.float32(1e25)) ** 2 * 1e35,
        np.float32(1e15),
        [2, 0],
    ),
    "filled gather": (
        lambda t: ((jnp.take(jnp.sqrt(array([t + 1])), array([5]), fill_value=3) * t) ** 2).sum(),
        0.0,
        [0, 18],
    ),
    "entry below the maximum": (lambda t: jnp.sqrt(array([t, t + 4])).max(), 0.0, [1 / 4, -1 / 32]),
    "shared zero weight": (
        lambda t: jax.nn.logsumexp(array([[0.0, 1]] * 2), 1, array([1, t])).mean(),
        0.0,
        [np.e, -(np.e**2)],
    ),
    "inside batch_mean": (
        lambda t: prim.batch_mean(
            lambda a: jnp.where(a * t > 0, jnp.sqrt(a * t), 0), array([1.0, -1]), 1
        ),
        1.0,
        [1 / 4, -1 / 8],
    ),
    "whole powers": (lambda t: (t ** jnp.arange(4)).sum(), 0.0, [1, 2]),
    "constant zero factor": (lambda t: special.xlogy(0, t), 0.0, [0, 0]),
    "product over duplicates": (
        lambda t: array([5.0]).at[np.array([0, 0])].multiply(array([2 + t, 3 + t]))[0],
        0.0,
        [25, 10],
    ),
    "singular matrix": (lambda t: jnp.linalg.det(jnp.diag(array([t, t, 1, 1]))), 0.0, [0, 2]),
    "singular matrices": (
        lambda t: jax.vmap(jnp.linalg.det)(jnp.diag(array([t, t, 1, 1]))[None])[0],
        0.0,
        [0, 2],
    ),
    "singular matrices on inner axes": (
        lambda t: jax.vmap(jax.vmap(jnp.linalg.det, 1), 3)(
            jnp.einsum("ij,a,b->iajb", jnp.diag(array([t, t, 1, 1])), np.arange(4.0), np.ones(4))
        )[1, 2],
        0.0,
        [0, 32],
    ),
    "zero factor at log1p's pole": (lambda t: special.xlog1py(0, t), -1.0, [0, 0]),
    "xlog1py near 0": (lambda t: special.xlog1py(t, t) * 1e20, 1e-20, [2, 2e20]),
    "square of a complex norm": (lambda t: norm(array([3 * t, 4j * t])) ** 2, 0.0, [0, 50]),
    "tail": (special.log_ndtr, np.float32(-100), [100.009998, -0.99990006]),
}


def first_two(f):
    """In reverse mode, in forward mode, in both, and in Taylor mode."""
    g = prim.rewrite(f)
    modes = [[jax.grad(g), repeat(jax.grad, g, 2)], [forward(g), repeat(forward, g, 2)]]
    modes += [[jax.grad(g), jax.hessian(g)], [prim.derivative(f), prim.derivative(f, 2)]]
    return jax.jit(lambda t: array([[d(t) for d in mode] for mode in modes]))


@pytest.mark.parametrize("name", MENDED)
@pytest.mark.sweep(4)
def test_a_fault_is_mended_and_the_value_stays(x64, name):
    f, t, expected = MENDED[name]
    np.testing.assert_allclose(first_two(f)(t), [expected] * 4, rtol=1e-5, atol=1e-12)
    np.testing.assert_array_equal(jax.jit(prim.rewrite(f))(t), jax.jit(f)(t))


@pytest.mark.parametrize(
    ("f", "order", "right"),
    [
        (lambda t: jnp.sqrt(t) ** 2, 1, 1),
        (lambda t: jnp.sqrt(t - 1) ** 2, 1, None),
        (lambda t: norm(array([t, t])), 2, None),
        (lambda t: jnp.where(t >= 0, jnp.sqrt(t), 0), 1, None),
        (lambda t: t * jnp.sqrt(t), 2, None),
        (lambda t: jax.nn.logsumexp(jnp.log(array([1, t]))), 1, 1),
        (
            lambda t: (
                jnp.linalg.eigvalsh(2 * jnp.eye(2) + t * array([[1, 1], [1, 0]])) ** 2
            ).sum(),
            2,
            6,
        ),
    ],
)
def test_no_plausible_wrong_number(x64, f, order, right):
    for value in np.asarray(first_two(f)(0.0))[:, order - 1]:
        assert not np.isfinite(value) or value == pytest.approx(right)


def test_a_custom_rule_may_index_a_constant_operand():
    decay = lambda a: odeint(lambda y, t, a: -a * y, 1.0, array([0.0, 1.0]), a)[-1]
    assert jax.grad(prim.rewrite(decay))(0.5) == pytest.approx(-np.exp(-0.5), rel=1e-5)


def test_large_logits_in_base_2_keep_their_difference():
    slopes = jax.grad(prim.rewrite(jnp.logaddexp2), (0, 1))(1e6, 1e6 + 1)
    np.testing.assert_allclose(slopes, [1 / 3, 2 / 3], rtol=1e-6)


def test_a_true_infinity_stays():
    assert jax.grad(prim.rewrite(jnp.sqrt))(0.0) == np.inf


def test_a_zero_factor_that_is_differentiated_discards_nothing():
    f = prim.rewrite(lambda w, x: w * jnp.sqrt(x))
    assert jax.grad(jax.grad(f, 1), 0)(0.0, 4.0) == 0.25


@pytest.mark.parametrize("name", [*DERIVATIVES, *WRAPPERS, "itself"])
@pytest.mark.sweep(2)
def test_composes_inside_and_out(x64, name):
    transform = (DERIVATIVES | WRAPPERS | {"itself": prim.rewrite})[name]
    f = lambda t: jnp.where(t > 9, jnp.sqrt(t - 9), jax.nn.softplus(t) * jax.nn.silu(t))
    smooth = lambda t: jnp.log1p(jnp.exp(t)) * t / (1 + jnp.exp(-t))
    expected = jax.jit(jax.grad(transform(smooth)))(0.5)
    np.testing.assert_allclose(jax.jit(jax.grad(transform(prim.rewrite(f))))(0.5), expected)
    inner = f if name not in DERIVATIVES else lambda t: jax.nn.softplus(t) * jax.nn.silu(t)
    np.testing.assert_allclose(jax.jit(jax.grad(prim.rewrite(transform(inner))))(0.5), expected)


def test_inside_a_while_loop():
    slope = forward(prim.rewrite(while_loop(jnp.tanh)))(10.0)
    np.testing.assert_allclose(
        slope,
        np.cos(np.tanh(np.sin(1))) / np.cosh(np.sin(1)) ** 2 * np.cos(1) / np.cosh(10) ** 2,
        rtol=1e-4,
    )


def test_the_users_own_functions_and_rules_are_kept():
    @jax.jit
    def softplus(x):
        return x**3

    @jax.custom_vjp
    def flipped(x):
        return jnp.tanh(x)

    flipped.defvjp(lambda x: (flipped(x), None), lambda _, g: (-g,))
    f = lambda x: softplus(x) + flipped(x) + lax.stop_gradient(jnp.sqrt(x - 2))
    assert jax.grad(prim.rewrite(f))(2.0) == 11


def test_other_arguments():
    @prim.rewrite
    def f(params, key, times, *, mode, rate):
        noise = jax.random.normal(key) if rate > 0 else 0
        return {"y": repeat(jnp.tanh, params["x"], times) + noise, "mode": mode}

    run = lambda x: f({"x": x}, jax.random.key(0), 2, mode="train", rate=0.5)
    assert run(jnp.float32(1))["mode"] == "train"
    assert jax.grad(lambda x: run(x)["y"])(jnp.float32(0)) == 1
    assert run(jnp.float32(3))["y"].shape == ()


def test_numpy_arguments_whose_values_are_needed():
    f = prim.rewrite(lambda x, mask: x[mask].sum())
    assert jax.grad(f)(jnp.ones(2), np.array([True, False])).tolist() == [1, 0]


def test_modules_that_change():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it fails on JAX 0.12.2
    linear, x = nnx.Linear(2, 1, rngs=nnx.Rngs(0)), jnp.ones((3, 2))
    f = prim.rewrite(linear)
    before = f(x)
    linear.kernel[...] *= 2
    np.testing.assert_allclose(f(x), 2 * before)
    normalise, g = nnx.BatchNorm(2, rngs=nnx.Rngs(0)), prim.rewrite(lambda m, x: m(x).sum())
    g(normalise, x)
    assert normalise.mean[0] > 0
    with pytest.raises(TypeError, match="in place.*nnx.split"):
        jax.grad(g, 1)(normalise, x)


KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(3, 4))


def flax_model(module, **kwargs):
    return lambda: (
        jax.jit(lambda: module.init(KEY, X, **kwargs))(),
        lambda p: module.apply(p, X, **kwargs),
    )


def equinox_model(make, call):
    def build():
        params, static = equinox.partition(make(), equinox.is_inexact_array)
        return params, lambda p: call(equinox.combine(p, static))

    return build


nn, LABELS = equinox.nn, np.array([0, 3, 1])
MODELS = {
    "flax attention": flax_model(linen.MultiHeadDotProductAttention(2), mask=np.tri(3, dtype=bool)),
    "flax norms": flax_model(
        linen.Sequential([linen.Dense(4), linen.LayerNorm(), linen.gelu, linen.RMSNorm()])
    ),
    "flax lstm": flax_model(linen.RNN(linen.LSTMCell(2, param_dtype=float))),
    "equinox mlp": equinox_model(
        lambda: nn.MLP(4, 2, 3, 2, jax.nn.softplus, key=KEY), lambda m: jax.vmap(m)(X)
    ),
    "equinox attention": equinox_model(
        lambda: nn.MultiheadAttention(2, 4, key=KEY), lambda m: m(X, X, X, np.tri(3, dtype=bool))
    ),
    "equinox norm": equinox_model(lambda: nn.GroupNorm(1, 3), lambda m: m(X)),
    "equinox gru": equinox_model(
        lambda: nn.GRUCell(4, 2, key=KEY),
        lambda m: lax.scan(lambda h, x: (m(x, h), h), jnp.ones(2), X)[0],
    ),
    "optax losses": lambda: (
        X,
        lambda x: array(
            [
                optax.softmax_cross_entropy_with_integer_labels(x, LABELS).sum(),
                optax.sigmoid_binary_cross_entropy(x, X > 0).sum(),
                optax.huber_loss(x, X[::-1] + 0.1).sum(),
                optax.cosine_distance(x, X[::-1]).sum(),
                optax.log_cosh(x).sum(),
            ]
        ),
    ),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(4)
def test_other_peoples_models(x64, name):
    params, model = MODELS[name]()
    params = jax.tree.map(lambda p: p.astype(float), params)
    loss = lambda p: jnp.sin(model(p)).sum()
    got, expected = (jax.jit(forward_over_reverse(f))(params) for f in (prim.rewrite(loss), loss))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-10), got, expected
    )


def forward_over_reverse(f):
    return lambda p: jax.jvp(jax.grad(f), (p,), (jax.tree.map(jnp.cos, p),))


def test_an_example_that_discards_a_sum_still_adds_to_it():
    f = prim.rewrite(lambda x: jnp.where(x > 0, lax.psum(jnp.exp(x), "i"), 0))
    x = np.float32([-1, 2])
    grad = jax.grad(lambda x: jax.vmap(f, axis_name="i")(x).sum())(x)
    np.testing.assert_allclose(grad, np.exp(x), rtol=1e-6)


def test_references():
    def f(x):
        total, y = jax.new_ref(jnp.zeros(2)), jnp.sin(x)
        lax.fori_loop(0, 2, lambda *_: jax.ref.addupdate(total, ..., y), None)
        return y[0] + total[...].sum()

    x = np.float32([1, 2])
    np.testing.assert_allclose(jax.grad(prim.rewrite(f))(x), np.cos(x) * [3, 2], rtol=1e-6)
    with pytest.raises(NotImplementedError, match="test_rewriter.py.*in an array"):
        prim.laplacian(f)(x)
