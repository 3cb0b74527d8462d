import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from transformations import forward, repeat

import prim


def regular(*shape, imaginary=0):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=shape) + imaginary * rng.normal(size=shape)
    return noise + 3 * np.eye(shape[-1])[::-1]


def det_derivative(x, v, order):
    """Of `det(x + t * v)` at 0: det is linear in each row, so `order` of them come from v."""
    rows = np.arange(x.shape[-1])[:, None]
    picks = itertools.permutations(range(x.shape[-1]), order)
    return sum(np.linalg.det(np.where(np.isin(rows, pick), v, x)) for pick in picks)


@pytest.mark.parametrize(("mode", "order"), [(jax.grad, 3), (forward, 4)], ids=["rev", "fwd"])
def test_det_at_every_rank_and_near_it(x64, mode, order):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=(5, rank)) @ rng.normal(size=(rank, 5)) for rank in range(6)]
    x += [x[3] + 1e-9 * x[5], np.diag([0.0, 0, 1, 1, 1]), np.ones((5, 5))]
    x, v = np.stack(x), rng.normal(size=(5, 5))

    def derivatives(x):
        f = lambda t: prim.det(x + t * v)
        return [repeat(mode, f, n + 1)(0.0) for n in range(order)]

    want = [det_derivative(x, v, n + 1) for n in range(order)]
    assert_allclose(jax.jit(jax.vmap(derivatives))(x), want, rtol=1e-9, atol=1e-11)


def test_det_of_badly_scaled_matrices():
    x, v = np.stack([regular(4, 4)] * 2), regular(4, 4).T
    x[:, 0] = 0
    x[0, 2] *= 1e9
    x[1, :, 3] *= 1e9
    f = lambda t: prim.det(x + t * v)
    assert_allclose(jax.jit(repeat(forward, f, 2))(0.0), det_derivative(x, v, 2), rtol=1e-4)
    assert_allclose(prim.det(np.diag([1e25, 1e25, -1e-25, 1e-25])), -1, rtol=1e-4)


def test_det_keeps_the_small_entries_of_its_hessian_in_mixed_units():
    units, a = np.array([1, 1e-3, 1e-6, 1e3]), regular(4, 4)
    x, inverse = units[:, None] * a * units[::-1], np.linalg.inv(a).T / units[:, None] / units[::-1]
    pairs = np.einsum("ij,kl->ijkl", inverse, inverse)
    exact = np.linalg.det(x) * (pairs - pairs.transpose(0, 3, 2, 1))
    found = jax.jit(jax.hessian(prim.det))(np.float32(x))
    assert_allclose(found[exact != 0], exact[exact != 0], rtol=2e-3)


def test_det_mends_only_the_singular_matrices_of_a_complex_batch(x64):
    x, v = regular(70, 4, 4, imaginary=1j), regular(4, 4)
    x[::3, 0] = 0
    x[::6, 2] = x[::6, 1]
    f = lambda t: prim.det(x + t * v)
    assert_allclose(jax.jit(repeat(forward, f, 2))(0.0), det_derivative(x, v, 2), rtol=1e-9)


@pytest.mark.parametrize("n", [0, 1, 2, 3, 4])
def test_det_and_slogdet_match_numpy(n):
    x = np.float32([regular(n, n), -regular(n, n), np.zeros((n, n))])
    value, pair = jax.jit(lambda x: (prim.det(x), prim.slogdet(x)))(x)
    assert_allclose(value, np.linalg.det(x), rtol=1e-5)
    assert_allclose(pair, np.linalg.slogdet(x), rtol=1e-5)


def test_a_complex_sign_has_a_derivative(x64):
    x = regular(3, 3, imaginary=1j)
    sign = lambda x: jnp.linalg.det(x) / abs(jnp.linalg.det(x))
    both = lambda sign, log: (sign * (1 + 2j) * log).real
    ours = lambda x: both(*prim.slogdet(x))
    plain = lambda x: both(sign(x), jnp.log(abs(jnp.linalg.det(x))))
    assert_allclose(
        *(jax.jit(lambda f=f: jax.jvp(jax.grad(f), (x,), (x.T,)))() for f in (ours, plain))
    )


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "left"),
    [((2, 3, 3), (3,), True), ((2, 1, 3, 3), (4, 3, 2), True), ((3, 3), (2, 1, 3), False)],
)
def test_solve_matches_jax(x64, x_shape, y_shape, left):
    x, y = regular(*x_shape, imaginary=1j), np.random.default_rng(1).normal(size=y_shape)
    ours = lambda x, y: prim.solve(x, y, left)
    plain = jnp.linalg.solve if left else lambda x, y: jnp.linalg.solve(x.mT, y.mT).mT
    results = lambda f: (f(x, y), jax.grad(lambda *xs: jnp.sin(f(*xs)).real.sum(), (0, 1))(x, y))
    for got, want in zip(*map(jax.tree.leaves, jax.jit(lambda: (results(ours), results(plain)))())):
        assert_allclose(got, want, rtol=1e-9, strict=True)


def test_solve_takes_a_batch_of_vectors_as_paddle_does():
    assert_array_equal(prim.solve([[[1, 0], [0, 2]]] * 2, [[1, 2], [3, 4]]), [[1, 1], [3, 2]])


@pytest.mark.parametrize("f", [lambda x: prim.solve(x, x[0]).sum(), lambda x: prim.slogdet(x)[1]])
def test_one_factorisation_serves_every_order(f):
    third = repeat(jax.grad, lambda t: f(t * regular(4, 4)), 3)
    assert jax.jit(third).lower(1.0).compile().as_text().count('target="lapack_sgetrf') == 1


def test_errors_name_the_op_and_the_argument():
    with pytest.raises(ValueError, match=r"det: x has shape \(1, 2\)"):
        prim.det([[1.0, 2.0]])
    with pytest.raises(ValueError, match=r"solve: .* y has shape \(3,\)"):
        prim.solve(np.eye(2), np.ones(3))
