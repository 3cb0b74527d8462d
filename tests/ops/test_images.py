"""Convolutions, pooling and resampling. `cases/paddle_images.json` holds their forward values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from uncompiled import uncompiled

import prim


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


X, W, GRID = normal(1, 2, 4, 4), normal(2, 1, 2, 2), normal(1, 2, 2, 2)


def test_convolution_rules_agree_with_jax_where_windows_miss_the_edge(x64):
    """Under vmap too, where the shared weight's gradient is one convolution."""
    ours = partial(
        prim.conv2d, stride=3, padding=[3, 0, 0, 1], dilation=(2, 1), groups=2, data_format="NHWC"
    )
    numbers = ("NHWC", "OIHW", "NHWC")
    plain = lambda x, w: lax.conv_general_dilated(
        x, w, (3, 3), [(3, 0), (0, 1)], None, (2, 1), numbers, 2
    )

    def penalty_grad(conv, *args):
        grad = jax.grad(lambda x, w: jnp.sin(jax.vmap(conv, (0, None))(x, w)).sum(), (0, 1))
        return jax.grad(lambda *a: sum((g**2).sum() for g in grad(*a)), (0, 1))(*args)

    args = normal(2, 2, 5, 6, 4), normal(6, 2, 2, 2)
    for got, expected in zip(*(jax.jit(partial(penalty_grad, f))(*args) for f in (ours, plain))):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    "op",
    [
        partial(prim.avg_pool2d, kernel_size=(1, 4), stride=(2, 1), padding=[0, 0, 3, 1]),
        partial(prim.interpolate, size=(2, 70), mode="bilinear"),
        partial(prim.interpolate, size=(3, 2), mode="area"),
        partial(prim.interpolate, size=(1, 9)),
    ],
)
def test_a_linear_op_s_grad_is_its_transpose(x64, op):
    def both(x):
        out, pullback = jax.vjp(op, x)
        return (out * normal(*out.shape)).sum(), (pullback(normal(*out.shape))[0] * x).sum()

    np.testing.assert_allclose(*uncompiled(both)(X), rtol=1e-12)


def plain_max_pool(x):
    padding = [(0, 0), (0, 0), (1, 1), (1, 1)]
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)


@pytest.mark.parametrize("pool", [plain_max_pool, lambda x: prim.max_pool2d(x, 3, 2, 1)])
def test_the_operators_follow_the_first_of_tied_maxima(pool):
    x, v = np.float32(X.round()), np.float32(normal(1, 2, 4, 4, 1)[..., 0])
    padded = np.pad(x[0], [(0, 0), (1, 1), (1, 1)], constant_values=-np.inf)
    wins = np.zeros(padded.shape)
    for c, i, j in np.ndindex(2, 2, 2):
        row, column = divmod(padded[c, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3].argmax(), 3)
        wins[c, 2 * i + row, 2 * j + column] += 1
    terms = wins[:, 1:-1, 1:-1] * np.exp(2 * x)
    f = lambda x: (pool(jnp.exp(x)) ** 2).sum()
    fourth = prim.derivative(lambda t: f(x + t * v), 4)
    got = jax.jit(lambda x: (jax.grad(f)(x), prim.laplacian(f)(x), fourth(0.0)))(x)
    for value, expected in zip(got, (2 * terms, 4 * terms.sum(), (16 * terms * v**4).sum())):
        np.testing.assert_allclose(value, expected, rtol=1e-5)


def test_max_pool_at_nan_infinity_and_an_empty_window():
    x = np.float32([[[[-np.inf, 1, np.nan, np.nan, 2]]]])
    pool = lambda x: prim.max_pool2d(x, (1, 2), padding=(0, 1), ceil_mode=True, return_mask=True)
    out, pullback, mask = jax.vjp(pool, x, has_aux=True)
    np.testing.assert_array_equal(out.ravel(), [-np.inf, np.nan, np.nan, -np.inf])
    np.testing.assert_array_equal(mask.ravel(), [0, 2, 3, -1])
    np.testing.assert_array_equal(pullback(jnp.ones_like(out))[0].ravel(), [1, 0, 1, 1, 0])


def test_an_infinity_reaches_only_the_samples_that_read_it():
    x = np.float32([[[np.inf, 0, 2, 4]]])
    out = prim.interpolate(x, 7, mode="linear", align_corners=True)
    np.testing.assert_array_equal(out.ravel(), [np.inf, np.inf, 0, 1, 2, 3, 4])
    grid = np.float32([[[[np.inf, 0], [-1e30, 0], [np.nan, 0], [1, 0]]]])
    np.testing.assert_array_equal(prim.grid_sample(x[None], grid).ravel(), [0, 0, np.nan, 4])


def test_integers_stay_integers_where_entries_are_only_copied():
    x = np.int32([[[[2**30 + 1, -3]]]])
    assert prim.max_pool2d(x, (1, 2)).item() == 2**30 + 1
    assert prim.interpolate(x, (1, 4)).ravel().tolist() == [2**30 + 1] * 2 + [-3] * 2
    assert prim.avg_pool2d(x % 5, (1, 2)).item() == 1.0


def network(x):
    y = prim.max_pool2d(prim.conv2d(jnp.sin(x), W, groups=2), 2, 1)
    return jnp.sin(prim.grid_sample(prim.interpolate(y, (2, 3), mode="bicubic"), GRID)).sum()


def test_a_sparse_hessian_holds_only_pixels_that_share_a_window(x64):
    f = lambda x: jnp.sin(prim.max_pool2d(prim.conv2d(x, W, groups=2), (1, 3))).sum()
    sparse, dense = jax.jit(lambda x: (prim.hessian(f, sparse=True)(x), jax.hessian(f)(x)))(X)
    np.testing.assert_allclose(sparse.todense(), dense, atol=1e-12)
    assert sparse.nse == 2 * 10 * 4**2  # channels, pairs of rows at most 1 apart, pairs of columns


def test_rewrite_and_decompose_keep_a_network_s_gradient(x64):
    program = prim.decompose(prim.gradients(prim.make_program(network, X), ["x"]))
    assert not {"conv2d", "max_pool2d_grad", "grid_sample_grad"} & set(program.op_names)
    f, v, h = uncompiled(network), normal(1, 2, 4, 4, 1)[..., 0], 1e-6
    for grad in (program, jax.grad(prim.rewrite(network))):
        slope = (jax.tree.leaves(uncompiled(grad)(X))[-1] * v).sum()
        np.testing.assert_allclose(slope, (f(X + h * v) - f(X - h * v)) / (2 * h), rtol=1e-7)


@pytest.mark.parametrize("batch", ["0", "n"])
def test_the_batch_may_be_empty_or_symbolic(batch):
    def f(x):
        y = prim.conv2d_transpose(prim.conv2d(x, W, W[:, 0, 0, 0], groups=2), W, groups=2)
        y = prim.interpolate(prim.avg_pool2d(prim.max_pool2d(y, 2), 1), 3, mode="bicubic")
        return prim.grid_sample(y, x[..., :2]).sum()

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 2, 4, 4"), np.float32)
    assert jax.eval_shape(jax.grad(f), x).shape == x.shape


@pytest.mark.parametrize(
    "name, args, options, message",
    [
        ("conv2d", (X[0], W), {}, "x has shape"),
        ("conv2d", (X, W), {}, "weight has shape .* 2 channels"),
        ("conv2d", (X, W), dict(groups=3), "groups is 3"),
        ("conv2d", (X, W, np.ones(1)), dict(groups=2), "bias has shape"),
        ("conv2d", (X, W), dict(groups=2, stride=0), "stride is 0"),
        ("conv2d", (X, W), dict(groups=2, dilation=4), "the kernel spans"),
        ("conv2d", (X, W), dict(padding=[[0, 0], [1, 0], [0, 0], [0, 0]]), "padding is"),
        ("conv2d", (X, W), dict(padding=-1), "padding is"),
        ("conv2d_transpose", (X, W), dict(output_padding=1), "output_padding asks"),
        ("conv2d_transpose", (X, W), dict(output_size=4), "output_size asks"),
        ("max_pool2d", (X, 2), dict(padding="full"), "padding is"),
        ("max_pool2d", (X, 2), dict(data_format="NCL"), "data_format is"),
        ("avg_pool2d", (X, 2), dict(divisor_override=0), "divisor_override is"),
        ("interpolate", (X, 2, 2.0), {}, "size is"),
        ("interpolate", (X,), dict(scale_factor=0.1), "scale_factor is"),
        ("interpolate", (X, 2), dict(mode="linear"), "mode is"),
        ("grid_sample", (X, X), {}, "x has shape .* grid has shape"),
        ("grid_sample", (X, GRID), dict(padding_mode="wrap"), "padding_mode is"),
    ],
)
def test_bad_arguments_are_named(name, args, options, message):
    with pytest.raises(ValueError, match=f"^{name}: {message}"):
        getattr(prim, name)(*args, **options)
