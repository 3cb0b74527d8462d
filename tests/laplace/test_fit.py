"""`prim.laplace_fit`, on Gaussian models whose likelihood has a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from scipy import optimize

import prim

pytestmark = pytest.mark.usefixtures("x64")

GROUPS, ROWS = 70, 210


def data(seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    group, x = rng.permutation(np.arange(ROWS) % GROUPS), rng.normal(size=ROWS)
    noise = rng.normal(size=ROWS)
    noise -= (not spread) * np.bincount(group, noise)[group] / 3
    return 2 + 0.5 * x + spread * rng.normal(size=GROUPS)[group] + noise, x, group


def mixed(u, theta, y, x, group):
    (mean, slope), (noise, spread) = theta["beta"], jnp.exp(theta["log_sd"])
    prior = norm.logpdf(u, 0, spread).sum()
    return -prior - norm.logpdf(y, mean + slope * x + u[group], noise).sum()


def start():
    return np.zeros(GROUPS), dict(beta=np.zeros(2), log_sd=np.zeros(2))


def exact(y, x, group):
    """In a flat theta: the likelihood, and the mean and the covariance of u."""
    z = np.eye(GROUPS)[group]

    def likelihood(t):
        covariance = jnp.exp(2 * t[2]) * np.eye(ROWS) + jnp.exp(2 * t[3]) * z @ z.T
        return -multivariate_normal.logpdf(y, t[0] + t[1] * x, covariance)

    variance = lambda t: 1 / (z.sum(0) * jnp.exp(-2 * t[2]) + jnp.exp(-2 * t[3]))
    return (
        likelihood,
        lambda t: variance(t) * jnp.exp(-2 * t[2]) * ((y - t[0] - t[1] * x) @ z),
        variance,
    )


def test_estimates_errors_and_reports():
    fit, (likelihood, mean, variance) = prim.laplace_fit(mixed, *start(), data()), exact(*data())
    best = optimize.minimize(
        jax.jit(jax.value_and_grad(likelihood)), np.zeros(4), jac=True, tol=1e-9
    )
    covariance = np.linalg.inv(jax.jit(jax.hessian(likelihood))(best.x))
    flat = lambda theta: np.r_[theta["beta"], theta["log_sd"]]
    assert fit.converged and not fit.at_bound and not fit.unidentified
    np.testing.assert_allclose(fit.value, best.fun, 0, 1e-6)
    np.testing.assert_allclose(flat(fit.theta), best.x, 0, 1e-4)
    np.testing.assert_allclose(fit.covariance, covariance, 0, 1e-6)
    np.testing.assert_allclose(flat(fit.theta_errors), np.diag(covariance) ** 0.5, 1e-4)
    np.testing.assert_allclose(fit.mode, mean(best.x), 0, 1e-4)

    def errors(g):
        direct = jax.jacfwd(g)(mean(best.x), best.x).reshape(-1, GROUPS)
        total = jax.jacfwd(lambda t: g(mean(t), t))(best.x).reshape(-1, 4)
        return np.sqrt(direct**2 @ variance(best.x) + (total @ covariance * total).sum(1))

    np.testing.assert_allclose(fit.mode_errors, errors(lambda u, t: u), 1e-4)
    for g in [
        lambda u, t: jnp.exp(t[3]) + u[0],
        lambda u, t: jnp.exp(t[0] + u - jnp.roll(u, 9) - u.mean()),
        lambda u, t: jnp.cumsum(u) * t[1],
    ]:
        value, found = fit.report(lambda u, theta, g=g: g(u, jnp.hstack(jax.tree.leaves(theta))))
        np.testing.assert_allclose(value, g(fit.mode, flat(fit.theta)), 1e-12)
        np.testing.assert_allclose(np.ravel(found), errors(g), 1e-3)
    assert f"beta[1]   {best.x[1]:12.5g}"[:-2] in str(fit)


def test_new_data_compile_nothing(caplog):
    prim.laplace_fit(mixed, *start(), data())
    with jax.log_compiles():
        fit = prim.laplace_fit(mixed, *start(), data(seed=1))
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(
        fit.value, exact(*data(1))[0](np.hstack(jax.tree.leaves(fit.theta))), 1e-12
    )


@pytest.mark.parametrize(
    "bounds",
    [
        (None, dict(beta=np.array([np.inf, 0.2]), log_sd=None)),
        [(None, None), (-1, 0.2), (-5, 5), (None, 5)],
    ],
)
def test_a_parameter_at_a_bound_has_no_error(bounds):
    fit = prim.laplace_fit(mixed, *start(), data(), bounds)
    assert fit.converged and fit.at_bound == ["beta[1]"] and fit.theta["beta"][1] == 0.2
    assert "at a bound" in str(fit) and np.isnan(fit.theta_errors["beta"][1])
    hessian = jax.jit(jax.hessian(exact(*data())[0]))(np.hstack(jax.tree.leaves(fit.theta)))
    rest = np.ix_([0, 2, 3], [0, 2, 3])
    np.testing.assert_allclose(fit.covariance[rest], np.linalg.inv(hessian[rest]), 1e-6, 1e-15)


def test_a_variance_that_tends_to_zero_is_not_identified():
    fit = prim.laplace_fit(mixed, *start(), data(spread=0))
    assert fit.converged and fit.unidentified == ["log_sd[1]"] and "not identified" in str(fit)
    assert np.isfinite(np.diag(fit.covariance)).tolist() == [True, True, True, False]


@pytest.mark.sweep(0)
@pytest.mark.parametrize("mean", [lambda a, b: a + 1e3 * b, lambda a, b: a * b])
def test_confounded_parameters_are_not_identified(mean):
    def f(u, t, *args):
        return mixed(u, dict(beta=(mean(t[0], t[1]), 1e-5 * t[2]), log_sd=t[3:5]), *args)

    fit, plain = (
        prim.laplace_fit(f, start()[0], np.ones(6), data()),
        prim.laplace_fit(mixed, *start(), data()),
    )
    assert fit.converged and fit.unidentified == ["theta[0]", "theta[1]", "theta[5]"]
    np.testing.assert_allclose(1e-5 * fit.theta_errors[2], plain.theta_errors["beta"][1], 1e-3)
    np.testing.assert_allclose(fit.mode_errors, plain.mode_errors, 1e-3)
    _, errors = fit.report(lambda u, t: (mean(t[0], t[1]), t[0], t[5]))
    np.testing.assert_allclose(errors, [plain.theta_errors["beta"][0], np.nan, np.nan], 1e-3)


@pytest.mark.sweep(0)
def test_the_optimiser_steps_back_from_nan():
    y = 0.1 * np.cos(np.arange(40.0))
    f = lambda u, variance: -norm.logpdf(u, 0, variance**0.5).sum() - norm.logpdf(y, u, 0.01).sum()
    fit = prim.laplace_fit(f, np.zeros(40), 0.5)
    assert fit.converged
    np.testing.assert_allclose(fit.theta, np.mean(y**2) - 1e-4, 1e-3)
    failed = prim.laplace_fit(f, np.zeros(40), -0.5)
    assert not failed.converged and np.isnan([failed.value, failed.theta_errors]).all()
    assert "NOT CONVERGED" in str(failed)


def test_errors():
    with jax.enable_x64(False), pytest.raises(TypeError, match="jax_enable_x64"):
        prim.laplace_fit(mixed, *start(), data())
    with pytest.raises(TypeError, match="Compute it in float64"):
        prim.laplace_fit(lambda *xs: mixed(*xs).astype(np.float32), *start(), data())
    for bounds in (1, 0), [(0, 1)] * 3, 5:
        with pytest.raises(ValueError, match="bounds is"):
            prim.laplace_fit(mixed, *start(), data(), bounds)
    with pytest.raises(TypeError, match="Give a tuple"):
        prim.laplace_fit(mixed, *start(), data()[0])
