"""Slices, diagonals, triangles and repeats, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from affine import assert_affine, numbers
from hypothesis import given
from hypothesis import strategies as st

import prim

bounds = st.integers(-7, 7)


@given(bounds, bounds, st.sampled_from([1, 2, -1, -3]))
def test_slices_follow_python(start, end, stride):
    assert_affine(
        lambda x: [
            prim.slice(x, [-1], [start], [end]),
            prim.strided_slice(x, [1, 0], [start, 1], [end, 9], [stride, 1]),
        ],
        lambda x: [x[:, start:end], x[1:, start:end:stride]],
        numbers(3, 5),
    )


@pytest.mark.parametrize("k", [-4, -1, 0, 2, 5])
def test_diagonals_and_triangles_match_numpy(k):
    def ours(x, v, padding):
        triangles = [prim.tril(x, k), prim.triu(x, k)]
        return [
            *triangles,
            prim.diagonal(x, k, -1, 1),
            prim.diag(x[0], k),
            prim.diag(v, k, padding),
        ]

    def reference(x, v, padding):
        square = np.where(np.diag(np.ones(2), k), np.diag(v, k), padding)
        return [np.tril(x, k), np.triu(x, k), np.diagonal(x, k, -1, 1), np.diag(x[0], k), square]

    assert_affine(ours, reference, numbers(2, 3, 4), numbers(2), numbers())


def test_what_lies_off_a_diagonal_does_not_reach_its_gradient():
    seed = jnp.array([[1, np.inf], [np.nan, 2]])
    assert jax.vjp(prim.diag, jnp.ones(2))[1](seed)[0].tolist() == [1, 2]
    assert prim.tril(seed.at[1, 0].set(3)).tolist() == [[1, 0], [3, 2]]


@pytest.mark.parametrize(
    ("repeats", "axis"), [(2, None), (3, -2), (0, 1), ([0, 3, 1], -1), ([2, 0], 0), ([2], 1)]
)
def test_repeat_interleave_matches_numpy(repeats, axis):
    ours = lambda x: prim.repeat_interleave(x, repeats, axis)
    assert_affine(ours, lambda x: np.repeat(x, repeats, axis), numbers(2, 3))


def test_traced_repeats_fill_the_places_to_spare():
    def ours(x):
        repeats = jax.lax.optimization_barrier(jnp.array([2, 0, 1]))
        return prim.repeat_interleave(x, repeats, output_size=5, fill_value=7)

    assert_affine(ours, lambda x: np.append(x[[0, 0, 2]], [7, 7]), numbers(3))
    with pytest.raises(TypeError, match="^repeat_interleave: repeats is traced.*output_size="):
        jax.jit(prim.repeat_interleave)(numbers(3), np.array([2, 0, 1]))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("slice", ([0, 1], [0], [1]), "lists of one length"),
        ("slice", ([0, -3], [0, 0], [1, 1]), "repeats an axis"),
        ("strided_slice", ([0], [0], [1], [0]), "other than 0"),
        ("repeat_interleave", ([1, 2], 1), "one for each"),
        ("repeat_interleave", (1.5,), "Give one integer"),
        ("repeat_interleave", (-1,), "0 or more"),
        ("diag", (), "a vector or a matrix"),
        ("diagonal", (0, 2, -1), "the same axis"),
        ("tril", (0.5,), "must be an integer"),
    ],
)
def test_errors_name_the_op_and_the_remedy(name, args, message):
    with pytest.raises((TypeError, ValueError), match=f"^{name}: .*{message}"):
        getattr(prim, name)(numbers(2, 3, 2), *args)
