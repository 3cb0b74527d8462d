"""`low_rank=True`, against `jax.hessian` and dense solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree
from uncompiled import uncompiled

import prim

pytestmark = pytest.mark.usefixtures("x64")

N = 60
walk = lambda x: (jnp.diff(x) ** 2).sum() / 2
basis = lambda: np.cos(np.outer(np.arange(3), np.arange(N)) / 7)
straight_through = jax.custom_jvp(jnp.tanh)
straight_through.defjvp(lambda xs, ts: (jnp.tanh(*xs), ts[0]))

# Each with its rank, and whether it is positive definite.
ENERGIES = {
    "sum to zero": (lambda x: walk(x) + 50 * x.sum() ** 2, 1, True),
    "two walks": (
        lambda x: walk(x[:25]) + walk(x[25:]) + x[:25].sum() ** 2 + x.sum() ** 2,
        2,
        True,
    ),
    "second order": (lambda x: walk(jnp.diff(x)) + ((basis()[:2] @ x) ** 2).sum(), 2, True),
    "mean field": (lambda x: walk(x) + jnp.cosh(x - x.mean()).sum() + (x**2).sum(), 2, True),
    "volume": (
        lambda x: walk(x) + (jnp.exp(x).sum() - 1.001 * np.exp(start()).sum()) ** 2 / 99,
        1,
        True,
    ),
    "variance": (lambda x: walk(x) + jnp.log(x.var()) - (x**4).sum(), 3, False),
    "logsumexp": (lambda x: walk(x) + prim.logsumexp(x) + (x**2).sum(), 1, True),
    "in a scan": (lambda x: lax.scan(lambda s, v: (s + v, 0), 0.0, x)[0] ** 2 + walk(x), 1, True),
    "negative": (lambda x: walk(x) + (x**2).sum() - x.sum() ** 2, 1, False),
    "a rule": (lambda x: walk(x) + (straight_through(x).sum() * x**2).sum(), 2, False),
    "none": (lambda x: walk(x) + jnp.exp(x).sum(), 0, True),
}


def start():
    return np.random.default_rng(0).normal(size=N) / 2


def assert_close(found, expected, tolerance=1e-9):
    np.testing.assert_allclose(found, expected, 0, tolerance * np.abs(expected).max())


@pytest.mark.parametrize("name", ENERGIES)
def test_a_hessian_and_its_factor(name):
    (f, rank, is_positive), x, b = ENERGIES[name], start(), np.sin(np.arange(N))
    h = uncompiled(prim.hessian(f, sparse=True, low_rank=True))(x)
    dense = uncompiled(jax.hessian(f))(x)
    assert h.sparse.nse <= 5 * N and h.left.shape == h.right.shape and h.left.shape[1] <= 2 * rank
    assert h.left.shape[1] == rank or name == "variance"

    def methods(h):
        general, positive = prim.factorize(h), prim.factorize(h, positive_definite=True)
        found = h.todense(), h @ b, general.solve(b), general.solve(b, True), general.logdet()
        return (
            found,
            positive.ok,
            positive.inverse_diagonal(),
            positive.selected_inverse().todense(),
        )

    found, ok, diagonal, selected = jax.jit(methods)(h)
    inverse = np.linalg.inv(dense)
    for pair in zip(
        found, [dense, dense @ b, inverse @ b, b @ inverse, np.linalg.slogdet(dense)[1]]
    ):
        assert_close(*pair)
    assert ok == is_positive
    if is_positive:
        assert np.linalg.eigvalsh(dense)[0] > 0
        assert_close(diagonal, np.diag(inverse))
        assert_close(selected, inverse * (selected != 0))
        assert np.count_nonzero(selected) == h.sparse.nse
    else:
        assert np.isnan(diagonal).all()


@pytest.mark.parametrize("name", ["sum to zero", "volume"])
def test_samples(name, monkeypatch):
    """With the identity for noise, the draws are a root of the inverse."""
    f, x = ENERGIES[name][0], start()
    factor = jax.jit(
        lambda x: prim.factorize(prim.hessian(f, sparse=True, low_rank=True)(x), True)
    )(x)
    monkeypatch.setattr(jax.random, "normal", lambda row, *_: row)
    root = jax.vmap(factor.sample)(np.eye(N))
    assert_close(root.T @ root, np.linalg.inv(uncompiled(jax.hessian(f))(x)))


def test_second_derivatives_through_a_singular_sparse_part():
    x = start()[:20] / 9
    f = lambda x, t: t * jnp.cosh(jnp.diff(x)).sum() + jnp.cosh(t * x.sum())

    def ours(t):
        factor = prim.factorize(prim.hessian(f, sparse=True, low_rank=True)(t * x, t), True)
        return factor.logdet() + factor.solve(x)[3]

    def dense(t):
        h = jax.hessian(f)(t * x, t)
        return jnp.linalg.slogdet(h)[1] + jnp.linalg.solve(h, x)[3]

    assert_close(jax.jit(jax.hessian(ours))(1.3), uncompiled(jax.hessian(dense))(1.3))


def test_a_jacobian_of_a_pytree():
    def f(p):
        u = jnp.sin(p["u"]) - jnp.tanh(p["u"].mean()) * p["v"]
        return dict(u=u / jnp.linalg.norm(u) + p["u"], v=p["v"] ** 3)

    p = dict(u=start().reshape(20, 3), v=np.array([1.0, 2.0, 3.0]))
    found = jax.jit(prim.jacobian(f, sparse=True, low_rank=True))(p)
    assert found.left.shape == (63, 2)
    expected = uncompiled(jax.jacobian(f))(p)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-10, 1e-14), found.todense(), expected
    )
    x = jax.jit(lambda j: prim.factorize(j).solve(p))(found)
    assert_close(*(ravel_pytree(y)[0] for y in (jax.jvp(f, [p], [x])[1], p)))


def test_a_singular_sum_is_not_ok():
    h = prim.hessian(lambda x: ((x - x.mean()) ** 2).sum(), sparse=True, low_rank=True)(start())
    assert not prim.factorize(h).ok and np.isnan(prim.factorize(h).solve(start())).all()


def test_the_plan_is_the_sparse_parts():
    hessian = prim.hessian(ENERGIES["sum to zero"][0], sparse=True, low_rank=True)
    assert hessian.plan(jax.ShapeDtypeStruct((10**5,), float)).entries == 3 * 10**5 - 2
    with pytest.raises(ValueError, match="pass sparse=True"):
        prim.hessian(walk, low_rank=True)
    with pytest.raises(ValueError, match="only for a scalar"):
        prim.hessian(jnp.sin, sparse=True, low_rank=True)(start())
