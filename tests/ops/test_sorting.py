import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as shapes
from numpy.testing import assert_array_equal
from uncompiled import uncompiled

import prim


@given(shapes.array_shapes(max_dims=3, max_side=4), st.data())
def test_values_and_indices_are_those_of_a_stable_sort(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    k, down = data.draw(st.integers(1, shape[axis])), data.draw(st.booleans())
    dtype = data.draw(st.sampled_from(["float32", "float16", "int32", "uint8"]))
    x = np.random.default_rng(0).integers(0, 4, shape).astype(dtype)
    ranked = lambda x: (
        (prim.sort(x, axis, down), prim.argsort(x, axis, down)),
        prim.topk(x, k, axis, down),
        prim.kthvalue(x, k, axis, keepdim=True),
    )
    order = np.argsort(-x.astype(int) if down else x, axis, kind="stable")
    kth = np.argsort(x, axis, kind="stable").take([k - 1], axis)
    for (values, indices), want in zip(
        uncompiled(ranked)(x), [order, order.take(range(k), axis), kth]
    ):
        assert_array_equal(indices, want)
        assert_array_equal(values, np.take_along_axis(x, want, axis), strict=True)


@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])
def test_ties_get_the_derivatives_that_jax_gives(jacobian):
    x = jnp.array([[2.0, 1.0, 2.0, 1.0], [0.0, 0.0, 0.0, 0.0]])
    ours = lambda x: (
        prim.sort(x, 0),
        prim.sort(x, 1, True),
        prim.topk(x, 3)[0],
        prim.kthvalue(x, 2)[0],
    )
    plain = lambda x: (
        jnp.sort(x, 0),
        jnp.sort(x, descending=True),
        jax.lax.top_k(x, 3)[0],
        jnp.sort(x)[:, 1],
    )
    for got, want in zip(uncompiled(jacobian(ours))(x), uncompiled(jacobian(plain))(x)):
        assert_array_equal(got, want)


def test_nan_of_either_sign_ranks_highest():
    x = np.float32([1, -np.nan, 3])
    assert_array_equal(prim.topk(x, 2)[1], [1, 2])
    assert_array_equal(prim.topk(x, 2, largest=False)[1], [0, 2])
    assert_array_equal(prim.argsort(x, descending=True), [1, 2, 0])


def test_the_backward_pass_does_not_sort_again():
    grad = jax.grad(lambda x: jnp.sin(prim.sort(x)).sum())
    assert jax.jit(grad).lower(jnp.ones(5)).as_text().count("stablehlo.sort") == 1


def test_scalars_and_empty_results():
    for f in (prim.sort, lambda x: prim.topk(x, 1)[0], lambda x: prim.kthvalue(x, 1)[0]):
        assert jax.jit(jax.value_and_grad(f))(2.0) == (2, 1)
    assert_array_equal(jax.jit(jax.grad(lambda x: prim.topk(x, 0)[0].sum()))(jnp.ones(2)), 0)


def test_errors_name_the_op_and_the_argument():
    with pytest.raises(ValueError, match="topk: k is 3, but the axis has 2"):
        prim.topk([1.0, 2.0], 3)
    with pytest.raises(ValueError, match="kthvalue: k is 0"):
        prim.kthvalue([1.0, 2.0], 0)
    with pytest.raises(TypeError, match="sort: .* no order"):
        prim.sort([1j])
