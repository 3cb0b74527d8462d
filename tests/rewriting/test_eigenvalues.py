"""Symmetric functions of repeated eigenvalues, against differences of the values."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy.linalg import eigvalsh, svd, svdvals

import prim
from prim.graph import jaxprs, walker
from prim.graph.dataflow import active_variables
from prim.rewriting.eigenvalues import with_traces
from prim.rewriting.symmetry import spectrum_of

RATES = np.array([0.5, 1.0, 2.0])
TURN = np.linalg.qr(np.sin(np.arange(9.0) ** 2).reshape(3, 3))[0]


def ogden(w):
    a, b, c = jnp.sqrt(w)
    volume = a * b * c
    a, b, c = (x * volume ** (-1 / 3) for x in (a, b, c))
    return 0.4 * (a**1.3 + b**1.3 + c**1.3 - 3) + (volume - 2) ** 2


def mooney_rivlin(w):
    a, b, c = w
    return (a * b) ** 2 + (b * c) ** 2 + (c * a) ** 2.0


def pairs(w):
    return sum(w[i] * jnp.exp(w[j]) for i, j in permutations(range(len(w)), 2))


SYMMETRIC = {
    "ogden": ogden,
    "mooney_rivlin": mooney_rivlin,
    "pairs": pairs,
    "hencky": lambda w: sum(jnp.log(x) ** 2 - 2 * x for x in w),
    "von_mises": lambda w: (w[0] - w[1]) ** 2 + (w[1] - w[2]) ** 2 + (w[..., 2] - w[-3]) ** 2,
    "restacked": lambda w: jnp.sum(jnp.array([w[2], w[0], w[1]]) ** 3 * w.mean()),
    "rolled": lambda w: jnp.sum(w / jnp.roll(w, 1) + w / jnp.roll(w, 2)),
    "sorted": lambda w: sum(x**3 for x in jnp.sort(-w)[::-1]),
    "product": lambda w: jnp.prod(1 + w) / 2 + 3 * w[0] * w[2] * w[1],
    "our_ops": lambda w: prim.mean(prim.exp(w[::-1])) + prim.prod(w),
    "our_arithmetic": lambda w: prim.add(prim.multiply(w[0], w[1]), w[2] * w[0]) + w[1] * w[2],
    "parameters": lambda w: jnp.log(jnp.exp(-RATES * w[:, None]).sum(0)) @ RATES,
}
NOT_SYMMETRIC = {
    "weights": lambda w: jnp.sum(RATES * w**2),
    "reversed": lambda w: jnp.sum(w * w[::-1]),
    "some": lambda w: jnp.sum(w[1:] ** 3) + jnp.prod(w[:2]),
    "twice": lambda w: w[0] + w[1] + w[1] + w[2],
    "sign": lambda w: w[0] + w[1] - w[2],
    "powers": lambda w: w[0] ** 1.5 + w[1] ** 1.5 + w[2] ** 2.5,
    "cyclic": lambda w: w[0] ** 2 * w[1] + w[1] ** 2 * w[2] + w[2] ** 2 * w[0],
    "quotient": lambda w: w[0] * w[1] / w[2],
    "two_orders": lambda w: w[0] + w[1] + jnp.sort(w * (2 - w))[2],
    "two_matrices": lambda w: w[0] + w[1] + eigvalsh(jnp.outer(RATES, RATES) + w[0])[2],
    "along_the_batch": lambda w: jnp.sum(jnp.stack([w, w]), 0)[0],
}


@pytest.mark.parametrize("name", [*SYMMETRIC, *NOT_SYMMETRIC])
def test_only_a_symmetric_function_is_differentiated_without_the_eigenvalues(name):
    f = jax.vmap((SYMMETRIC | NOT_SYMMETRIC)[name])
    jaxpr = walker.inline(jax.make_jaxpr(lambda a: f(eigvalsh(a)))(jnp.ones((3, 3, 3))))
    traced = with_traces(jaxpr, lambda f: f)
    assert (traced is jaxpr) == (name in NOT_SYMMETRIC)
    active = active_variables(traced := jaxprs.dce(traced), (True,))
    assert any(spectrum_of(eqn) in active for eqn in traced.eqns) == (name in NOT_SYMMETRIC)


def along_a_curve(f, a):
    step = np.cos(np.arange(a.size) ** 2).reshape(a.shape) * (1 + 0.5j if np.iscomplexobj(a) else 1)
    return lambda t: f(a + t * step + t**2 * step[..., ::-1])


def by_differences(g, order):
    """The derivatives at 0 of a polynomial through g's values."""
    ts = 0.1 * np.polynomial.chebyshev.chebpts1(16)
    fit = np.polynomial.Chebyshev.fit(ts, jax.jit(jax.vmap(g))(ts), 15)
    return [fit.deriv(k)(0.0) for k in range(1, order + 1)]


@pytest.mark.parametrize(
    "f, a, order",
    [
        (lambda a: ogden(eigvalsh(a.T @ a)), np.eye(3), 2),
        (lambda a: SYMMETRIC["parameters"](prim.eigvalsh(a, "U")), np.eye(3), 2),
        (lambda a: jax.vmap(pairs)(prim.svd(a, True)[1]).sum(), TURN[None, :2] * [[1j], [6]], 2),
        (lambda a: mooney_rivlin(svd(a)[1]), TURN * [1, 1, 0], 4),
    ],
    ids=["at rest", "parameters", "wide, complex and steep", "singular"],
)
def test_taylor_mode(x64, f, a, order):
    g = along_a_curve(f, a)
    got = jax.jit(prim.derivatives_up_to(g, order))(0.0)[1:]
    np.testing.assert_allclose(got, by_differences(g, order), rtol=1e-7)


def test_reverse_and_forward_mode(x64):
    g = along_a_curve(lambda a: jnp.sum(svdvals(a) ** 1.5), np.eye(2))
    third = jax.grad(jax.jacfwd(jax.grad(prim.rewrite(g))))
    np.testing.assert_allclose(jax.jit(third)(0.0), by_differences(g, 3)[-1], rtol=1e-7)


def test_the_gradient_at_any_rank():
    f = prim.rewrite(lambda a: jnp.sum(svdvals(a) ** 2))
    a = np.eye(4, 3, dtype=np.float32) * np.float32([[[2, 1, 0]], [[2, 0, 0]], [[0, 0, 0]]])
    np.testing.assert_allclose(jax.jit(jax.grad(f))(a), 2 * a, rtol=1e-6)


def test_a_steep_product_keeps_its_digits_in_float32():
    """Without care its minor would subtract two terms that are e ** 30 times too large."""
    f = lambda t: jnp.prod(jnp.exp(eigvalsh(jnp.array([[t, t], [t, 30 + t]]))))
    np.testing.assert_allclose(jax.jit(prim.derivative(f, 2))(0.0), 4 * np.exp(30.0), rtol=1e-5)


def test_explain_names_the_remedies():
    remedy = prim.explain(lambda a: prim.svd(a)[0][0, 1], jnp.eye(2)).remedy
    assert all(name in remedy for name in ("sum(f(w))", "prim.spectral_map", "prim.polar"))
