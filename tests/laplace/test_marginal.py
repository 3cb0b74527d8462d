"""`prim.laplace_marginal`, against closed forms and a dense approximation in plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.experimental.sparse import BCOO
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import multivariate_normal, norm, poisson
from scipy import optimize, sparse
from uncompiled import uncompiled

import prim

pytestmark = pytest.mark.usefixtures("x64")

N = 12
counts = lambda: np.random.default_rng(0).poisson(3, N).astype(float)
forward = lambda f: lambda t: jax.jvp(f, [t], [1.0])[1]


def dense(f, u0, theta, *args):
    """The mode is SciPy's. Three Newton steps from there have its derivatives to order 7."""
    flat, shaped = ravel_pytree(u0)
    g = lambda u, theta: f(shaped(u), theta, *args)
    both = jax.jit(lambda u, theta: (g(u, theta), jax.grad(g)(u, theta)))
    start = optimize.minimize(both, flat, (theta,), jac=True, tol=1e-10).x
    hessian = jax.jacrev(jax.grad(g))

    def marginal(theta):
        step = lambda u, _: (u - jnp.linalg.solve(hessian(u, theta), jax.grad(g)(u, theta)), None)
        u, _ = lax.scan(step, start, length=3)
        return g(u, theta) + jnp.linalg.slogdet(hessian(u, theta) / (2 * np.pi))[1] / 2

    return marginal


def walk(u, theta, y):
    return -norm.logpdf(jnp.diff(u), 0, jnp.exp(theta)).sum() - poisson.logpmf(y, jnp.exp(u)).sum()


def test_a_linear_gaussian_model_is_exact_to_order_3():
    y, sums = counts(), np.tri(N)

    def f(u, t):
        steps = jnp.diff(u, prepend=t)
        return -norm.logpdf(steps, 0, jnp.exp(t)).sum() - norm.logpdf(y, u, 1 + t**2).sum()

    def exact(t):
        covariance = jnp.exp(2 * t) * sums @ sums.T + (1 + t**2) ** 2 * np.eye(N)
        return -multivariate_normal.logpdf(y, t * np.ones(N), covariance)

    def orders(f):
        return lambda t: [
            f(t),
            jax.grad(f)(t),
            forward(jax.grad(f))(t),
            jax.grad(forward(jax.grad(f)))(t),
        ]

    found = jax.jit(orders(lambda t: prim.laplace_marginal(f)(np.zeros(N), t)))(0.4)
    np.testing.assert_allclose(found, uncompiled(orders(exact))(0.4), 1e-11)
    _, posterior = prim.laplace_marginal(f, return_posterior=True)(np.zeros(N), 0.4)
    assert posterior.converged and posterior.steps == 1


@pytest.mark.parametrize("modes", ["fr", "rr", "ff", "rrr", "taylor", "in a scan"])
@pytest.mark.sweep(0)
def test_higher_orders_of_a_poisson_model(modes):
    y, u0 = counts(), np.zeros(N)
    ours, theirs = lambda t: prim.laplace_marginal(walk)(u0, t, y), dense(walk, u0, -0.5, y)
    if modes == "taylor":
        ours, theirs, modes = prim.derivative(ours, 3), forward(forward(forward(theirs))), ""
    if modes == "in a scan":
        ours, modes = lambda t, once=ours: lax.map(once, t[None])[0], "rr"
    for mode in modes[::-1]:
        ours, theirs = jax.grad(ours) if mode == "r" else forward(ours), forward(theirs)
    np.testing.assert_allclose(*(jax.jit(f)(jnp.array(-0.5)) for f in (ours, theirs)), 1e-8)


def with_missing_values(u, t, y):
    y = jnp.where(np.arange(N) % 3, y, np.nan)
    terms = jnp.where(jnp.isnan(y), 0, norm.logpdf(y, jnp.exp(u), jnp.exp(t)))
    return -terms.sum() - norm.logpdf(u).sum()


def without_missing_values(u, t, y):
    kept = np.flatnonzero(np.arange(N) % 3)
    return -norm.logpdf(y[kept], jnp.exp(u[kept]), jnp.exp(t)).sum() - norm.logpdf(u).sum()


def in_a_scan(u, t, y):
    step = lambda carry, new: (
        (new, carry[1] - norm.logpdf(new, jnp.tanh(carry[0]), jnp.exp(t))),
        None,
    )
    return lax.scan(step, (0.0, 0.0), u)[0][1] - poisson.logpmf(y, jnp.exp(u)).sum()


def with_a_precision(u, t, y, is_dense=False):
    line = BCOO.from_scipy_sparse(
        sparse.coo_array(2 * np.eye(N) - np.eye(N, k=1) - np.eye(N, k=-1))
    )
    q = BCOO((jnp.exp(t * (line.data > 0)) * line.data, line.indices), shape=line.shape)
    q = q.todense() if is_dense else q
    logdet = jnp.linalg.slogdet(q)[1] if is_dense else prim.factorize(q, True).logdet()
    return (u @ (q @ u) - logdet) / 2 - poisson.logpmf(y, jnp.exp(u)).sum()


def summing_to_zero(u, t, y):
    return walk(u, t, y) + 50 * u.sum() ** 2


def through_an_ode(u, t, y):
    ends = odeint(
        lambda x, _, rate: rate * x * (1 - x / 5),
        np.ones(3),
        np.arange(2.0),
        u[:3],
        rtol=1e-11,
        atol=1e-11,
    )
    return -norm.logpdf(y[:3], ends[1], jnp.exp(t)).sum() - norm.logpdf(u).sum()


def the_odes_solution(u, t, y):
    return (
        -norm.logpdf(y[:3], 5 / (1 + 4 * jnp.exp(-u[:3])), jnp.exp(t)).sum() - norm.logpdf(u).sum()
    )


def in_a_while_loop(u, t, y):
    improve = lambda state: (state[0] + 1, (state[1] + jnp.exp(2 * u) / state[1]) / 2)
    rate = lax.while_loop(lambda state: state[0] < 30, improve, (0, 1 + jnp.exp(2 * u)))[1]
    return -norm.logpdf(jnp.diff(u), 0, jnp.exp(t)).sum() - poisson.logpmf(y, rate).sum()


SPELLINGS = {
    with_missing_values: without_missing_values,
    summing_to_zero: summing_to_zero,
    in_a_scan: in_a_scan,
    with_a_precision: lambda *args: with_a_precision(*args, is_dense=True),
    through_an_ode: the_odes_solution,
    in_a_while_loop: walk,
}


@pytest.mark.parametrize("f", SPELLINGS, ids=lambda f: f.__name__)
@pytest.mark.sweep(6)
def test_a_spelling(f):
    y, u0 = counts(), np.zeros(N)
    found = jax.jit(jax.value_and_grad(prim.laplace_marginal(f), 1))(u0, 0.3, y)
    expected = jax.jit(jax.value_and_grad(dense(SPELLINGS[f], u0, 0.3, y)))(0.3)
    np.testing.assert_allclose(found, expected, 1e-8)


def test_pytrees_under_vmap():
    def f(u, theta, y):
        rates = jnp.exp(u["own"] + u["shared"][:, None] + theta["mean"])
        return (
            sum((x**2).sum() / 2 for x in u.values()) - poisson.logpmf(y.reshape(3, 4), rates).sum()
        )

    u0, means = dict(own=np.zeros((3, 4), int), shared=np.zeros(3)), np.array([0.5, np.nan, -1.0])
    marginal = lambda mean: prim.laplace_marginal(f, True)(u0, dict(mean=mean), counts())
    values, posterior = jax.jit(jax.vmap(marginal))(means)
    assert posterior.converged.tolist() == [True, False, True] and np.isnan(values[1])
    start, theta = jax.tree.map(np.float64, u0), dict(mean=-1.0)
    np.testing.assert_allclose(values[2], dense(f, start, theta, counts())(theta), 1e-10)
    mode, factor = jax.tree.map(lambda x: x[2], (posterior.mode, posterior.factor))
    flat, shaped = ravel_pytree(mode)
    inverse = np.linalg.inv(jax.hessian(lambda u: f(shaped(u), theta, counts()))(flat))
    np.testing.assert_allclose(ravel_pytree(factor.inverse_diagonal())[0], np.diag(inverse), 1e-9)


# Each is a function of one variable, with its mode's f and curvature, or with no mode.
CURVES = {
    "a double well, from its top": (lambda u: (u**2 - 1) ** 2, 0, 8),
    "a step that overflows": (lambda u: jnp.exp(u) - 1e9 * u, 1e9 * (1 - np.log(1e9)), 1e9),
    "far up a wall": (lambda u: jnp.exp(u + 600) - (u + 600), 1, 1),
    "far down a slope": (lambda u: jnp.exp(u - 600) - (u - 600), 1, 1),
    "a step into NaN": (lambda u: 100 * (u + 1) - jnp.log(u + 1), 1 + np.log(100), 1e4),
    "heavy tails": (lambda u: jnp.log1p((u - 300) ** 2), 0, 2),
    "tiny units": (lambda u: jnp.cosh(1e40 * u - 3), 1, 1e80),
    "huge units": (lambda u: jnp.cosh(1e-40 * u - 3), 1, 1e-80),
    "a large offset": (lambda u: jnp.cosh(u - 3) + 1e13 * jnp.exp(0 * u), 1 + 1e13, 1),
    "all but flat": (lambda u: (u - 1) ** 4 + 1e-4 * (u - 1) ** 2, 0, 2e-4),
    "levels off": (lambda u: jnp.exp(-u), None, None),
    "all successes": (lambda u: jax.nn.softplus(u) - u, None, None),
    "a power's tail": (lambda u: 1 / (1 + u**2) + 0.1 / (1 + jnp.exp(u)), None, None),
    "a flat minimum": (lambda u: (u - 1) ** 4, None, None),
    "unbounded": (lambda u: -(u**2), None, None),
    "a line": (lambda u: u, None, None),
    "a constant": (lambda u: 0 * u, None, None),
    "a kink": (lambda u: abs(u - 1) + u**2 / 9, None, None),
}


def test_the_search():
    """Each curve stands beside many easy variables, and then along no axis."""
    curves = [curve for curve, _, _ in CURVES.values()]

    def f(u, k, angle):
        first, second = (jnp.cos(angle) * u[0] + s * jnp.sin(angle) * u[1] for s in (1, -1))
        second = jnp.where(angle == 0, u[1], second)
        return lax.switch(k, curves, first) + second**2 / 2 + (jnp.exp(u[2:]) - 3 * u[2:]).sum()

    marginal, rest = jax.jit(prim.laplace_marginal(f, True)), 48 * (3 - 2.5 * np.log(3))
    for k, (name, (_, least, curvature)) in enumerate(CURVES.items()):
        for angle in [0.0] if "units" in name else [0.0, np.pi / 4]:
            value, posterior = marginal(np.zeros(50), k, angle)
            assert posterior.converged == (least is not None) == np.isfinite(value), (name, angle)
            if least is None:
                assert np.isnan(posterior.mode).all() and not posterior.factor.ok
            else:
                expected = least + rest + np.log(curvature) / 2 - 25 * np.log(2 * np.pi)
                np.testing.assert_allclose(value, expected, 1e-14, 1e-5, err_msg=name)


@pytest.mark.sweep(0)
def test_float32_and_a_change_of_the_data():
    data, expected = dict(y=counts()), dense(walk, np.zeros(N), 0.0, 2 * counts())(0.0)
    with jax.enable_x64(False):
        marginal = prim.laplace_marginal(lambda u, t: walk(u, t, data["y"]))
        marginal(np.zeros(N), 0.0)
        data["y"] = 2 * counts()
        found = marginal(np.zeros(N), 0.0)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, 1e-5)


def test_errors():
    with pytest.raises(TypeError, match="Return one real scalar"):
        prim.laplace_marginal(lambda u, t: u**2)(np.zeros(2), 0.0)
    with pytest.raises(ValueError, match="at least one real number"):
        prim.laplace_marginal(lambda u, t: t)(np.zeros(0), 0.0)
