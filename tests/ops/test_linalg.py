import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from numpy.testing import assert_allclose

import prim


def draw(*sizes, dtype="float32"):
    rng = np.random.default_rng(0)
    unit = 1j if dtype == "complex64" else 0
    return [np.asarray(rng.normal(size=s) + unit * rng.normal(size=s), dtype) for s in sizes]


def loss(f):
    return lambda xs: jnp.sin(f(*xs) / 4).real.sum()


def squared_grad(f):
    return lambda xs: sum((g * g).real.sum() for g in jax.grad(f)(xs))


def assert_agree(ours, plain, xs, twice=True):
    """In value, gradient and, if `twice`, second derivatives by both modes."""

    def results(f):
        if not twice:
            return f(*xs), jax.grad(loss(f))(xs)
        second = jax.grad(squared_grad(loss(f)))(xs)
        return f(*xs), jax.jvp(jax.grad(loss(f)), (xs,), (xs,)), second

    pair = jax.jit(lambda: (results(ours), results(plain)))()
    for got, want in zip(*map(jax.tree.leaves, pair)):
        assert_allclose(got, want, rtol=1e-3, atol=1e-5, strict=True)


def swapped(x, transpose):
    return x.mT if transpose and x.ndim > 1 else x


@given(shapes.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2), st.data())
def test_matmul_over_ranks_broadcasts_and_transposes(drawn, data):
    tx, ty = data.draw(st.booleans()), data.draw(st.booleans())
    x, y = draw(*drawn.input_shapes)
    ours = lambda x, y: prim.matmul(x, y, tx, ty)
    plain = lambda x, y: swapped(x, tx) @ swapped(y, ty)
    assert_agree(ours, plain, [swapped(x, tx), swapped(y, ty)], twice=False)


@pytest.mark.parametrize(
    ("ours", "plain", "sizes"),
    [
        (prim.dot, lambda x, y: (x * y).sum(-1), [(2, 3), (2, 3)]),
        (prim.kron, jnp.kron, [(2,), (2, 1, 3)]),
        (prim.linear, lambda x, w, b: x @ w + b, [(2, 1, 3), (3, 2), (2,)]),
        (
            lambda *xs: prim.baddbmm(*xs, beta=0.5, alpha=2),
            lambda c, x, y: 0.5 * c + 2 * x @ y,
            [(2,), (2, 1, 3), (2, 3, 2)],
        ),
    ],
    ids=["dot", "kron", "linear", "baddbmm"],
)
def test_products_of_complex_arrays_match_jax(ours, plain, sizes):
    assert_agree(ours, plain, draw(*sizes, dtype="complex64"))


@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("iij->ji", [(2, 2, 3)]),
        ("...kj, ...ak", [(2, 1, 3, 2), (4, 2, 3)]),
        ("abcd,dbea->ceb", [(2, 3, 4, 5), (5, 3, 1, 2)]),
        ("ij,j,,jkl->k", [(2, 3), (1,), (), (3, 2, 2)]),
    ],
)
def test_einsum_matches_jax(equation, sizes):
    ours, plain = (lambda *xs, f=f: f(equation, *xs) for f in (prim.einsum, jnp.einsum))
    assert_agree(ours, plain, draw(*sizes))


def test_no_more_products_than_plain_jax():
    cases = [
        (prim.matmul, jnp.matmul, [(2, 3, 4), (4, 5)]),
        (prim.addmm, lambda c, x, y: c + x @ y, [(5,), (3, 4), (4, 5)]),
        (
            lambda *xs: prim.einsum("ij,jk,kl", *xs),
            lambda *xs: jnp.einsum("ij,jk,kl", *xs),
            [(2, 3), (3, 4), (4, 5)],
        ),
    ]
    for (ours, plain, sizes), order in zip(cases, (3, 2, 3)):
        counts = []
        for f in map(loss, (ours, plain)):
            for _ in range(order - 1):
                f = squared_grad(f)
            lowered = jax.jit(jax.grad(f)).lower(draw(*sizes))
            counts.append(lowered.cost_analysis()["flops"])
        assert counts[0] <= 1.02 * counts[1]


def test_beta_zero_does_not_read_the_input():
    assert prim.addmm([np.nan], [[2.0]], [[3.0]], beta=0) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prim.matmul([1.0], [1.0, 2.0]), "matmul: .* 1 columns"),
        (lambda: prim.bmm([[1.0]], [[1.0]]), r"bmm: .* \(b, m, k\)"),
        (lambda: prim.dot([[1.0]], [1.0]), "dot: .* one shape"),
        (lambda: prim.addmm([1.0, 2.0], [[1.0]], [[1.0]]), "addmm: input has shape"),
        (lambda: prim.linear([1.0, 2.0], [[1.0, 2.0]]), "linear: .* one row for each"),
        (lambda: prim.einsum("i,i", [1.0]), "einsum: .* 2 input"),
        (lambda: prim.einsum("i,i", [1.0, 2.0], [1.0, 2.0, 3.0]), "einsum: "),
    ],
)
def test_errors_name_the_op_and_the_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call()
