"""In units such as metres, one step's derivatives leave float32's range before the result's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from uncompiled import uncompiled

import prim

SCALES, ORDER = 10.0 ** np.arange(-27, 28, 6), 4
V = [0.25, 0.5]

# Of a value u that is about s, with functions from the module m.
FUNCTIONS = {
    "sqrt": lambda m, u, s: m.sqrt(u),
    "reciprocal": lambda m, u, s: m.reciprocal(u) * s,
    "divide": lambda m, u, s: m.divide(s, u),
    "log": lambda m, u, s: m.log(u),
    "log1p": lambda m, u, s: m.log1p(u),
    "log2": lambda m, u, s: m.log2(u),
    "atan": lambda m, u, s: m.atan(u),
    "asinh": lambda m, u, s: m.asinh(u),
    "acosh": lambda m, u, s: m.acosh(2 + u),
    "hypot": lambda m, u, s: m.hypot(u, s),
    "atan2": lambda m, u, s: m.atan2(u, s),
    "rsqrt": lambda m, u, s: (prim if m is prim else jax.lax).rsqrt(u),
    "xlogy": lambda m, u, s: (prim if m is prim else special).xlogy(u, u),
    "logit": lambda m, u, s: (prim if m is prim else special).logit(jnp.where(s < 1, u, u / s / 4)),
    "softsign": lambda m, u, s: prim.softsign(u) if m is prim else jax.nn.soft_sign(u),
    "a Gaussian": lambda m, u, s: m.exp(-u / s),
    "a screened charge": lambda m, u, s: m.tanh(u * (1 / s)) / u,
}


def nested(f, forward):
    slope = lambda g: lambda t, s: jax.jvp(lambda t: g(t, s), [t], [jnp.ones_like(t)])[1]
    found = [f]
    for _ in range(ORDER):
        found.append((slope if forward else jax.grad)(found[-1]))
    return lambda t, s: jnp.stack([g(t, s) for g in found[1:]])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_right_at_every_scale_where_jax_is(name):
    of = lambda m: lambda t, s: FUNCTIONS[name](m, (s * jnp.cos(t * jnp.array(V))).sum(), s)
    run = lambda f, dtype: uncompiled(jax.vmap(f, (None, 0)))(dtype(0.75), SCALES.astype(dtype))
    with jax.enable_x64(True):
        exact = run(nested(of(jnp), True), np.float64)
    largest = abs(exact).max(1, keepdims=True)
    is_right = lambda f, rtol: abs(run(f, np.float32) - exact) <= rtol * largest + 1e-30
    taylor = lambda t, s: jnp.stack(prim.derivatives_up_to(of(jnp), ORDER)(t, s)[1:])
    with jax.enable_x64(False):
        forwards, backwards = (is_right(nested(of(jnp), mode), 1e-5) for mode in (True, False))
        assert forwards.mean() > 0.3 and backwards.mean() > 0.3
        assert is_right(taylor, 1e-4)[forwards].all()
        assert is_right(nested(prim.rewrite(of(jnp)), True), 1e-4)[forwards].all()
        assert is_right(nested(of(prim), False), 1e-4)[backwards].all()


@pytest.mark.parametrize("width", [1e-10, 1e12])
def test_the_laplacian_of_a_gaussian_in_metres(width):
    with jax.enable_x64(False):
        found = prim.laplacian(lambda x: jnp.exp(-(x @ x) / width**2))(jnp.full(3, width))
        of_width = prim.laplacian(lambda x, scale: jnp.exp(-((x @ x) * scale)))
        passed = jax.jit(lambda x: of_width(x, width**-2))(jnp.full(3, width))
    np.testing.assert_allclose([found, passed], 6 * np.exp(-3) / width**2, rtol=1e-5)
