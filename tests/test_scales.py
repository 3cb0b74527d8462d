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


def nested(f, forward, orders=ORDER):
    slope = lambda g: lambda t, s: jax.jvp(lambda t: g(t, s), [t], [jnp.ones_like(t)])[1]
    found = [f]
    for _ in range(orders):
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


LENGTHS = 10.0 ** np.arange(-18, 19, 3)


def assert_right_where_jax_is(f, scales, orders=ORDER):
    """Through `rewrite`, of f(t, s). The reference is plain JAX in float64."""
    run = lambda f, dtype: uncompiled(jax.vmap(f, (None, 0)))(dtype(0.75), scales.astype(dtype))
    with jax.enable_x64(True):
        exact = run(nested(f, True, orders), np.float64)
    is_right = lambda f, rtol: abs(run(f, np.float32) - exact) < rtol * abs(exact)
    with jax.enable_x64(False):
        for forward in True, False:
            wanted = is_right(nested(f, forward, orders), 1e-4) & (abs(exact) > 1e-35)
            assert wanted.mean() > 0.3
            assert is_right(nested(prim.rewrite(f), forward, orders), 2e-3)[wanted].all()


ROOTS = {"hypot": jnp.hypot, "abs": lambda x, y: abs(x + 1j * y)}
RADIAL = {
    "a Gaussian": lambda r, s: jnp.exp(-((r / s) ** 2)),
    "a product": lambda r, s: jnp.exp(-(r / s / s) * r),
    "a series": lambda r, s: jnp.sinc(r / s),
}


@pytest.mark.parametrize("name", RADIAL)
@pytest.mark.parametrize("root", ROOTS)
def test_even_functions_of_a_length(root, name):
    def at(x, s):
        return RADIAL[name](ROOTS[root](x, 0.2 * s), s)

    def third(f, dtype):
        slope = jax.vmap(jax.grad(jax.grad(jax.grad(f))))
        return uncompiled(slope)(dtype(0.12 * scales), dtype(scales))

    scales = 10.0 ** np.arange(-12, 12)
    with jax.enable_x64(True):
        exact = third(at, np.float64)
    with jax.enable_x64(False):
        np.testing.assert_allclose(third(prim.rewrite(at), np.float32), exact, 1e-4)


def test_a_gaussian_of_hypot_when_compiled():
    f, x = lambda x: jnp.exp(-((jnp.hypot(x, 8e9) / 1e10) ** 2)), np.float32(6e9)
    found = jax.grad(jax.grad(jax.grad(prim.rewrite(f))))(x)
    np.testing.assert_allclose(found, (12 * 0.6 - 8 * 0.6**3) * np.exp(-1) * 1e-30, 1e-4)


@pytest.mark.parametrize("shape", [0.5, 1.0, 1.5])
def test_the_incomplete_gamma_function_near_0(shape):
    f = lambda t, s: special.gammainc(shape, s * jnp.cos(t / 2))
    assert_right_where_jax_is(f, 10.0 ** np.arange(-30, 1, 5))


@pytest.mark.parametrize(
    "f",
    [
        lambda a, s: jnp.exp(-jnp.linalg.eigvalsh(a) / s).sum(),
        lambda a, s: jnp.log(jnp.linalg.svdvals(a)).sum(),
    ],
)
def test_functions_of_a_spectrum(f):
    of = lambda t, s: f(s * jnp.array([[jnp.cos(t), 0.3], [0.3, 3 * t]]), s)
    assert_right_where_jax_is(of, LENGTHS, 3)


def test_a_smooth_function_of_a_tiny_matrix():
    f = lambda t: prim.spectral_map(jnp.exp, jnp.diag(jnp.array([1e-15, 3e-15]) + t))[0, 0]
    with jax.enable_x64(False):
        np.testing.assert_allclose(uncompiled(jax.grad(jax.grad(jax.grad(f))))(0.0), 1, 1e-5)


def test_two_extreme_factors():
    f = lambda x: 1e-25 * (1e-25 * jnp.exp(x))
    found = jax.jvp(prim.rewrite(f), [np.float32(70)], [np.float32(1)])
    np.testing.assert_allclose(found, 1e-50 * np.exp(70), 1e-5)


@pytest.mark.parametrize(("size", "k"), [(1e-25, 1e20), (1e30, 1e-22)])
def test_a_small_factor_of_a_large_tangent(size, k):
    x, waves = np.float32([1 / k, 2 / k]), lambda x: size * jnp.sin(k * x)
    exact = -size * k**2 * np.sin([1, 2])
    passed = prim.hessian(lambda x, size, k: (size * jnp.sin(k * x)).sum())
    found = passed(x, *jnp.float32([size, k]))
    np.testing.assert_allclose(found, np.diag(exact), 1e-5)
    beside = prim.hessian(lambda x: jnp.append(waves(x[:2]), x[2] ** 3), sparse=True)
    found = beside(np.float32([*x, 2])).todense()
    np.testing.assert_allclose(found, np.eye(3)[:, None] * np.diag([*exact, 12])[..., None], 1e-5)
