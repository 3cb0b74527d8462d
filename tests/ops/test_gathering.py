"""Reading by index arrays and by masks, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from affine import assert_affine, cubed_derivatives, largest_array, numbers
from hypothesis import given
from hypothesis import strategies as st

import composite_rules
import prim

MASK = np.array([[True, False, True], [False, False, True]])
POINTS = np.array([[1, -1], [0, 0], [1, 2]])

# name -> (ours, NumPy's, the shapes of their arguments)
CASES = {
    "where": (
        lambda x, y: prim.where(MASK, x, y),
        lambda x, y: np.where(MASK, x, y),
        (3,),
        (2, 1, 1),
    ),
    "where, one side constant": (
        lambda x: prim.where(MASK[0], np.ones((2, 3), np.float32), x),
        lambda x: np.where(MASK[0], np.ones((2, 3)), x),
        (),
    ),
    "masked_fill": (
        lambda x, v: prim.masked_fill(x, MASK, v),
        lambda x, v: np.where(MASK, v, x),
        (3,),
        (),
    ),
    "masked_select": (lambda x: prim.masked_select(x, MASK), lambda x: x[MASK], (2, 3)),
    "masked_select broadcast": (
        lambda x: prim.masked_select(x, MASK),
        lambda x: x[[0, 2, 2]],
        (3,),
    ),
    "masked_select nothing": (lambda x: prim.masked_select(x, False), lambda x: x[:0], (3,)),
    "gather": (lambda x: prim.gather(x, [2, -1, 0], -1), lambda x: x[:, [2, 2, 0]], (2, 3)),
    "gather a column": (lambda x: prim.gather(x, [[1], [1]]), lambda x: x[[1, 1]], (2, 3)),
    "gather 0-d": (lambda x: prim.gather(x, -1, 1), lambda x: x[:, -1], (2, 3)),
    "gather nothing": (lambda x: prim.gather(x, []), lambda x: x[:0], (2, 3)),
    "gather_nd": (lambda x: prim.gather_nd(x, POINTS), lambda x: x[tuple(POINTS.T)], (2, 3, 2)),
    "gather_nd one point": (lambda x: prim.gather_nd(x, [1, 2]), lambda x: x[1, 2], (2, 3)),
    "gather_nd no coordinates": (
        lambda x: prim.gather_nd(x, POINTS[:2, :0]),
        lambda x: np.stack([x, x]),
        (3,),
    ),
    "take_along_axis, a corner": (
        lambda x: prim.take_along_axis(x, [[2, -1]], 1, False),
        lambda x: x[:1, [2, 2]],
        (2, 3),
    ),
    "index_sample": (
        lambda x: prim.index_sample(x, POINTS),
        lambda x: np.take_along_axis(x, POINTS, 1),
        (3, 3),
    ),
    "embedding": (
        lambda w: prim.embedding(POINTS, w, padding_idx=-1),
        lambda w: (w * [[1], [1], [0]])[POINTS],
        (3, 2),
    ),
}

# Each reads the given rows of a matrix with one column.
READS = {
    "gather": prim.gather,
    "gather_nd": lambda x, i, **options: prim.gather_nd(x, i[:, None], **options),
    "take_along_axis": lambda x, i, **options: prim.take_along_axis(x, i[:, None], 0, **options),
    "index_sample": lambda x, i, **options: prim.index_sample(x.T, i[None], **options).T,
    "embedding": lambda x, i, **options: prim.embedding(i, x, **options),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_rules_match_numpy(name):
    ours, reference, *sizes = CASES[name]
    assert_affine(ours, reference, *(numbers(*shape, seed=i) for i, shape in enumerate(sizes)))


@given(st.lists(st.sampled_from([(2, 2), (1, 3), (3, 1), (1, 1), (0, 1)]), max_size=2), st.data())
def test_take_along_axis_matches_numpy(others, data):
    place = data.draw(st.integers(0, len(others)))
    shape, index_shape = zip(*others[:place], (3, data.draw(st.integers(1, 4))), *others[place:])
    indices = numbers(*index_shape).astype(int) % 6 - 3
    axis = place - len(shape) * data.draw(st.booleans())
    ours = lambda x: prim.take_along_axis(x, indices, axis)
    assert_affine(ours, lambda x: np.take_along_axis(x, indices, axis), numbers(*shape))


@pytest.mark.parametrize("name", READS)
def test_an_index_out_of_range(name):
    read, x, index = READS[name], np.array([[1.0], [2.0]], np.float32), np.array([2, -1, -3])
    with pytest.raises(IndexError, match=f"^{name}: .* holds 2.*fill_value="):
        read(x, index)
    with pytest.raises(IndexError, match=f"^{name}: .* holds 2"):
        prim.with_bounds_checks(jax.jit(read))(x, index)

    @jax.jit
    def traced(x, index):
        out, pullback = jax.vjp(lambda x: read(x, index), x)
        return out, jax.jvp(lambda x: read(x, index), (x,), (x,))[1], pullback(out)[0]

    out, tangent, gradient = map(np.ravel, traced(x, index))
    np.testing.assert_array_equal(out, [np.nan, 2, np.nan])
    assert tangent.tolist() == [0, 2, 0] and gradient.tolist() == [0, 2]
    assert read(x, np.array([2**32, -1, -3]), fill_value=7).ravel().tolist() == [7, 2, 7]


@pytest.mark.parametrize("name", READS)
def test_an_empty_array_reads_as_the_fill_value(name):
    assert READS[name](np.zeros((0, 1)), np.array([0, -1]), fill_value=7).tolist() == [[7], [7]]


@pytest.mark.parametrize("name", READS)
def test_gradients_of_half_precision_duplicates_do_not_stall(name):
    total = lambda x: READS[name](x, np.zeros(1024, int)).astype(float).sum()
    assert jax.jit(jax.grad(total))(jnp.ones((1, 1), jnp.bfloat16)) == 1024


@pytest.mark.parametrize("name", READS)
def test_memory_is_linear(name):
    n = 10**5
    assert largest_array(cubed_derivatives(READS[name]), numbers(n, 1), np.zeros(n, int)) <= 2 * n


def test_take_along_axis_does_not_broadcast_arr_in_memory():
    read = cubed_derivatives(lambda x, i: prim.take_along_axis(x, i, 1))
    assert largest_array(read, numbers(1, 1000), np.zeros((1000, 1), int)) == 1000


def test_where_discards_a_cotangent_that_is_not_finite():
    pullback = jax.vjp(lambda x: prim.where(MASK[0], x, 0), jnp.ones(3))[1]
    assert pullback(jnp.array([1, np.nan, np.inf]))[0].tolist() == [1, 0, np.inf]


def test_python_numbers_take_the_dtype_of_the_array():
    x = jnp.ones(3, jnp.float16)
    with jax.numpy_dtype_promotion("strict"):
        for f in (lambda x, v: prim.where(MASK, x, v), lambda x, v: prim.masked_fill(x, MASK, v)):
            out, tangent = jax.jvp(f, (x, 2.0), (x, 1.0))
            assert out.dtype == tangent.dtype == np.float16


def test_where_alone_finds_indices():
    np.testing.assert_array_equal(prim.where(MASK), np.nonzero(MASK))


def test_a_mask_that_decides_the_shape_must_be_concrete():
    with pytest.raises(TypeError, match="^masked_select: mask is traced"):
        jax.jit(prim.masked_select)(numbers(2, 3), MASK)
    with pytest.raises(TypeError, match="^where: condition is traced"):
        jax.jit(prim.where)(MASK)
    positive_part = lambda x: prim.masked_select(x, x > 0).sum()
    assert jax.grad(positive_part)(jnp.array([1.0, -1.0])).tolist() == [1, 0]


def test_masked_select_grad_takes_the_mask_as_the_op_does():
    gradient = composite_rules.masked_select_grad((2, 3), MASK, jnp.ones(3))
    np.testing.assert_array_equal(gradient, MASK)


def test_embedding_scales_long_rows_down():
    table = jnp.array([[3.0, 4.0], [0.0, 0.0], [0.3, 0.4]])
    look_up = lambda w: prim.embedding([0, 1, 2], w, max_norm=1.0)
    np.testing.assert_allclose(look_up(table), [[0.6, 0.8], [0, 0], [0.3, 0.4]], rtol=1e-6)
    gradient = jax.jit(jax.grad(lambda w: look_up(w)[:, 0].sum()))(table)
    np.testing.assert_allclose(gradient, [[16 / 125, -12 / 125], [1, 0], [1, 0]], rtol=1e-5)


def test_embedding_scales_derivatives_by_frequency():
    look_up = lambda w: prim.embedding([0, -1, 2, 2], w, scale_grad_by_freq=True).sum()
    value, gradient = jax.jit(jax.value_and_grad(look_up))(jnp.array([[1.0], [np.inf], [2.0]]))
    assert value == 7
    np.testing.assert_allclose(gradient.ravel(), [1, 0, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: prim.where(MASK, x), "where: y is None"),
        (lambda x: prim.where(MASK.T, x, x), "where: condition of shape"),
        (lambda x: prim.masked_select(x, [0, 1, 1]), "masked_select: mask must hold booleans"),
        (lambda x: prim.masked_select(x, MASK.T), "masked_select: x of shape"),
        (lambda x: prim.gather(x, [[0, 1]]), "gather: index must have one axis"),
        (lambda x: prim.gather(x, [0.0]), "gather: index must hold integers"),
        (lambda x: prim.gather_nd(x, [[0, 0, 0]]), "gather_nd: .*at most 2 coordinates"),
        (lambda x: prim.take_along_axis(x, [0], 0), "take_along_axis: .*same number of axes"),
        (lambda x: prim.take_along_axis(x, [[0, 0]], 0), "take_along_axis: .*broadcast=False"),
        (lambda x: prim.index_sample(x, [[0]]), "index_sample: .*same number of rows"),
        (lambda x: prim.embedding([0], x, 2), "embedding: padding_idx holds 2"),
        (lambda x: prim.embedding([0], x[0]), "embedding: weight has shape"),
    ],
)
def test_errors_name_the_op_and_the_remedy(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=f"^{message}"):
        call(numbers(2, 3))
