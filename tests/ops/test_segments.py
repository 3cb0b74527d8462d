"""Reductions over segments and graphs: ties, empty segments, padding and bad ids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from uncompiled import uncompiled

import prim

DATA, IDS = np.float32([4, 1, 4, -2, np.nan]), np.array([2, 2, 2, 0, -1])


@pytest.mark.parametrize(
    ("how", "values", "shares"),
    [
        ("sum", [-2, 0, 9], [1, 1, 1]),
        ("mean", [-2, 0, 3], [1 / 3, 1 / 3, 1 / 3]),
        ("max", [-2, 0, 4], [0.5, 0, 0.5]),
        ("min", [-2, 0, 1], [0, 1, 0]),
    ],
)
def test_unsorted_traced_ids_with_a_tie_an_empty_segment_and_padding(how, values, shares):
    by_segment = lambda x, ids: getattr(prim, f"segment_{how}")(x, ids, 3, drop=True)
    by_edge = lambda x, ids: prim.send_u_recv(
        x, np.arange(5), jnp.where(ids < 0, 9, ids), how, 3, drop=True
    )
    jacobian = np.array([[0, 0, 0, 1, 0], [0] * 5, [*shares, 0, 0]])
    for f in by_segment, by_edge:
        curvature = jax.hessian(lambda x, ids, f=f: jnp.sum(f(x, ids) ** 2) / 2)
        ways = f, jax.jacfwd(f), jax.jacrev(f), curvature
        got = uncompiled(lambda *args, ways=ways: [way(*args) for way in ways])(DATA, IDS)
        for value, want in zip(got, (values, jacobian, jacobian, jacobian.T @ jacobian)):
            np.testing.assert_allclose(value, want, 1e-6)


def test_each_example_has_its_own_graph():
    x, dst = np.float32([1, 2, 4]), np.array([[0, 0, 1], [2, 1, 1]])
    f = lambda x, dst: jnp.sum(prim.send_u_recv(x, np.arange(3), dst, "max") ** 3)
    got = jax.jit(jax.vmap(prim.laplacian(f), (None, 0)))(x, dst)
    np.testing.assert_allclose(got, [6 * (2 + 4), 6 * (1 + 4)])


def test_no_rows_and_many_rows_in_half_precision():
    assert prim.segment_max(np.ones((0, 2)), np.zeros(0, int)).shape == (0, 2)
    assert prim.segment_sum(jnp.ones(1024, jnp.bfloat16), np.zeros(1024, int)) == 1024


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.segment_sum(DATA, IDS), IndexError, "segment_ids holds -1"),
        (lambda: prim.segment_sum(DATA, [0, 1]), ValueError, "one id for each row"),
        (lambda: jax.jit(prim.segment_max)(DATA, IDS), ValueError, "Pass num_segments"),
        (lambda: prim.send_u_recv(DATA, [5], [0]), IndexError, "src_index"),
        (lambda: prim.send_u_recv(DATA, [0], [0], "prod"), ValueError, "reduce_op is 'prod'"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
