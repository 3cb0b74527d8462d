"""JAX's own functions are accurate in their tails once rewritten, and in Taylor mode."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from jax.scipy import special
from transformations import repeat

import prim

logistic = lambda x: 1 / (1 + mp.exp(-x))
softplus = lambda x: mp.log1p(mp.exp(x))
SHAPE_CURVATURE = float(mp.diff(lambda a: mp.gammainc(a, 0, 1, regularized=True), 2, 2))
EVERYWHERE = [-40, -10.3, -1e-6, 1e-3, 0.9, 20.1]
FUNCTIONS = {
    "tanh": (jnp.tanh, mp.tanh, EVERYWHERE),
    "sigmoid": (jax.nn.sigmoid, logistic, EVERYWHERE),
    "softplus": (jax.nn.softplus, softplus, EVERYWHERE),
    "silu": (jax.nn.silu, lambda x: x * logistic(x), EVERYWHERE),
    "mish": (jax.nn.mish, lambda x: x * mp.tanh(softplus(x)), EVERYWHERE),
    "sinc": (jnp.sinc, mp.sincpi, EVERYWHERE[1:]),
    "asinh": (jnp.arcsinh, mp.asinh, [*EVERYWHERE, 1e20]),
    "logit": (special.logit, lambda x: mp.log(x / (1 - x)), [1e-6, 0.3, 0.9]),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), [-1e4, -100, -0.9, 5.2]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep(2)
def test_orders_1_to_4_in_float32(name):
    f, reference, points = FUNCTIONS[name]
    points = np.float32(points)
    with mp.workdps(150):
        expected = np.array(
            [list(mp.diffs(reference, mp.mpf(float(x)), 4))[1:] for x in points], float
        )
    nested = lambda x: [repeat(jax.grad, prim.rewrite(f), k)(x) for k in range(1, 5)]
    for way in (nested, lambda x: prim.derivatives_up_to(f, 4)(x)[1:]):
        np.testing.assert_allclose(
            np.transpose(jax.jit(jax.vmap(way))(points)), expected, 1e-3, 1e-30
        )


@pytest.mark.parametrize(
    ("f", "order", "at", "expected"),
    [
        (special.i0, 4, [0, 1e-6], 3 / 8),
        (jnp.i0, 4, [0, 1e-6], 3 / 8),
        (special.i1, 3, [0, -1e-6], 3 / 8),
        (lambda t: special.i0e(t) * jnp.exp(jnp.abs(t)), 2, [0, 1e-6], 1 / 2),
        (lambda t: special.i1e(t) / special.i0e(t), 3, [0, 1e-6], -3 / 8),
        (lambda t: special.gammainc(2.0, t), 2, [0], 1),
        (lambda t: special.gammaincc(t, 1.0), 2, [2], -SHAPE_CURVATURE),
        (jax.grad(lambda t: special.gammainc(t, 1.0)), 1, [2], SHAPE_CURVATURE),
        (lambda t: special.polygamma(1, t), 2, [-0.3], float(mp.psi(3, -0.3))),
        (jax.nn.celu, 2, [-40], np.exp(-40)),
        (jax.nn.selu, 2, [-40], 1.7580993 * np.exp(-40)),
    ],
)
def test_special_functions(f, order, at, expected):
    ways = lambda x: [repeat(jax.grad, prim.rewrite(f), order)(x), prim.derivative(f, order)(x)]
    np.testing.assert_allclose(jax.jit(jax.vmap(ways))(np.float32(at)), expected, 2e-5)
