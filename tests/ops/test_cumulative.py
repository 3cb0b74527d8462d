import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from references import derivatives
from transformations import both_modes
from uncompiled import uncompiled

import prim


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_values_match_numpy(axis):
    x = np.random.default_rng(0).normal(size=(2, 5)).astype("float32")
    ops = prim.cumsum, prim.cumprod, prim.logcumsumexp, prim.cummax, prim.cummin
    ufuncs = np.add, np.multiply, np.logaddexp, np.maximum, np.minimum
    for got, ufunc in zip(uncompiled(lambda x: [op(x, axis) for op in ops])(x), ufuncs):
        want = ufunc.accumulate(x.ravel() if axis is None else x, axis or 0)
        assert_allclose(jax.tree.leaves(got)[0], want, rtol=1e-5, strict=True)


@both_modes
def test_zeros_in_a_running_product(mode):
    f = lambda t: prim.cumprod(jnp.stack([t, 2 + t, 3 + t])).sum()
    assert_array_equal(derivatives(mode, f, 4)(0.0), [9, 12, 6, 0])
    f = lambda t: prim.cumprod(jnp.stack([2, t, t, t])).sum()
    assert_array_equal(derivatives(mode, f, 3)(0.0), [2, 4, 12])


def test_the_index_of_a_running_extreme_is_the_last_tie_or_nan():
    assert_array_equal(prim.cummax([1, 3, 3, 2])[1], [0, 1, 2, 2])
    assert_array_equal(prim.cummin([1, np.nan, 0, np.nan, 1])[1], [0, 1, 1, 3, 3])


@pytest.mark.parametrize(
    ("ours", "plain", "n"), [("cummax", lax.cummax, 7), ("cummin", lax.cummin, 10)]
)
def test_ties_share_the_derivative_as_in_jax(ours, plain, n):
    x = np.random.default_rng(0).integers(0, 3, (30, n)).astype("float32")
    want = uncompiled(jax.vmap(jax.jacfwd(plain)))(x)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_allclose(
            uncompiled(jax.vmap(jacobian(lambda x: getattr(prim, ours)(x)[0])))(x), want
        )


@pytest.mark.parametrize("n", [1, 2, 5, 6])
def test_jacobians_follow_jax_at_odd_and_even_lengths_and_at_infinities(n):
    x = np.random.default_rng(0).choice([-np.inf, 0, 2, np.inf, np.nan], (40, n)).astype("float32")
    finite = np.nan_to_num(x, nan=3, posinf=0.5, neginf=-1.5)
    ours = lambda x, y: (prim.cummax(x)[0], prim.cummin(x)[0], prim.cumprod(y))
    plain = lambda x, y: (lax.cummax(x), lax.cummin(x), lax.cumprod(y))
    found = lambda jacobian, f: jax.tree.leaves(
        uncompiled(jax.vmap(jacobian(f, (0, 1))))(x, finite)
    )
    want = found(jax.jacfwd, plain)
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_allclose(found(jacobian, ours), want)


@both_modes
def test_logcumsumexp_in_the_tails_and_past_minus_infinity(mode):
    points = [-50, 0, 20, 60]
    f = lambda t: prim.logcumsumexp(jnp.stack([t - jnp.inf, -jnp.inf, 1, t, t - jnp.inf, 1]))[-1]
    exact = lambda t: mpmath.log(mpmath.exp(t) + 2 * mpmath.e)
    with mpmath.workdps(80):
        want = [[float(mpmath.diff(exact, t, n)) for n in range(1, 4)] for t in points]
    assert_allclose(list(map(derivatives(mode, f, 3), np.float32(points))), want, rtol=1e-4)


def test_logcumsumexp_weighs_huge_entries_evenly():
    grad = jax.jit(jax.grad(lambda x: prim.logcumsumexp(x)[-1]))(jnp.full(4, 1e9))
    assert_allclose(grad, 0.25, rtol=1e-5)


def test_scalars_empty_arrays_and_half_precision():
    ops = prim.cumsum, prim.cumprod, prim.logcumsumexp, lambda *a: prim.cummax(*a)[0]
    grads = jax.jit(lambda x: [jax.grad(lambda x: op(x, 0).sum())(x) for op in ops])  # noqa: B023
    assert_array_equal(grads(jnp.float16(2)), np.ones(4, "float16"), strict=True)
    assert all(grad.shape == (0, 2) for grad in grads(jnp.zeros((0, 2))))
    assert prim.cumsum(jnp.ones(1000, jnp.bfloat16))[-1] == 1000


@pytest.mark.parametrize("op", [prim.cumprod, prim.logcumsumexp, prim.cummax, prim.sort])
def test_no_array_of_a_second_derivative_outgrows_the_data(op):
    n = 10**6
    grad = jax.grad(lambda x: jnp.sin(jax.tree.leaves(op(x))[0]).sum())
    second = jax.grad(lambda x: (grad(x) ** 2).sum())
    text = jax.jit(second).lower(jax.ShapeDtypeStruct((n,), "float32")).as_text()
    sizes = [
        np.prod([int(d) for d in s.split("x")[:-1]]) for s in re.findall(r"<([\dx]+x\w+)>", text)
    ]
    assert max(sizes) <= 2 * n


def test_errors_name_the_op_and_the_argument():
    with pytest.raises(ValueError, match="cumprod: dim is 2"):
        prim.cumprod([1.0], 2)
    with pytest.raises(TypeError, match="cummax: dtype"):
        prim.cummax([1.0], 0, "float32")
