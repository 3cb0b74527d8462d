"""Writing by index arrays, against loops that make one write at a time."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from affine import assert_affine, cubed_derivatives, largest_array, numbers
from hypothesis import given
from hypothesis import strategies as st
from transformations import forward
from uncompiled import uncompiled

import prim

REDUCTIONS = {
    "assign": lambda terms: terms[-1],
    "add": sum,
    "mul": lambda terms: functools.reduce(operator.mul, terms),
    "mean": lambda terms: sum(terms) / len(terms),
    "amax": max,
    "amin": min,
}

# Each writes the given entries of a vector.
WRITES = {
    "scatter": prim.scatter,
    "scatter_nd_add": lambda x, i, v, **options: prim.scatter_nd_add(x, i[:, None], v, **options),
    "scatter_nd": lambda x, i, v, **options: prim.scatter_nd(i[:, None], v, x.shape, **options),
    "index_fill": lambda x, i, v, **options: prim.index_fill(x, i, 0, v[1], **options),
    "put_along_axis": functools.partial(prim.put_along_axis, axis=0),
}


def put_in_a_loop(arr, indices, values, axis, reduce, include_self=True):
    terms = {}
    for place in np.ndindex(indices.shape):
        entry = (*place[:axis], indices[place] % arr.shape[axis], *place[axis + 1 :])
        terms.setdefault(entry, [arr[entry]] if include_self else []).append(values[place])
    out = arr.copy()
    for entry, found in terms.items():
        out[entry] = REDUCTIONS[reduce](found)
    return out


def added(x, key, updates):
    x = x.copy()
    np.add.at(x, key, updates)
    return x


def derivatives(transform, f, orders):
    chain = [f]
    for _ in range(orders):
        chain.append(transform(chain[-1]))
    return uncompiled(lambda t: jnp.stack([g(t) for g in chain]))(0.0)


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("index", [[2, 0, -1], [[1], [1]], []])
def test_scatter_matches_a_loop(overwrite, index):
    rows = np.broadcast_to(np.reshape(index, (len(index), 1)).astype(int), (len(index), 2))
    reduce = "assign" if overwrite else "add"
    reference = lambda x, v: put_in_a_loop(x, rows, v, 0, reduce, include_self=False)
    ours = lambda x, v: prim.scatter(x, index, v, overwrite)
    assert_affine(ours, reference, numbers(3, 2), numbers(3, 2, seed=1))


@pytest.mark.parametrize("coordinates", [1, 2])
def test_scatter_nd_adds_duplicates(coordinates):
    index = np.array([[1, -1], [0, 0], [-1, 2]])[:, :coordinates]
    assert_affine(
        lambda x, v: [prim.scatter_nd_add(x, index, v), prim.scatter_nd(index, v, x.shape)],
        lambda x, v: [added(x, tuple(index.T), v), added(0 * x, tuple(index.T), v)],
        numbers(2, 3),
        numbers(3, *(2, 3)[coordinates:]),
    )


def test_index_fill_counts_a_repeated_index_once():
    ours = lambda x, v: prim.index_fill(x, [2, -1, 0], -1, v)
    assert_affine(ours, lambda x, v: np.where([1, 0, 1], v, x), numbers(2, 3), numbers())


@given(st.sampled_from(["assign", "add", "mean"]), st.booleans(), st.booleans(), st.data())
def test_linear_reductions_match_a_loop(reduce, include_self, broadcast, data):
    axis, count = data.draw(st.integers(0, 1)), data.draw(st.sampled_from([0, 1, 4, 70]))
    shaped = lambda lines: (count, lines) if axis == 0 else (lines, count)
    indices = numbers(*shaped(data.draw(st.sampled_from([1, 3])))).astype(int) % 6 - 3
    value_shape = data.draw(st.sampled_from([(), shaped(3)]))

    def reference(x, v):
        spread = np.broadcast_to(indices, shaped(3)) if broadcast else indices
        values = np.broadcast_to(v, shaped(3)).astype(float)
        return put_in_a_loop(x.astype(float), spread, values, axis, reduce, include_self)

    ours = lambda x, v: prim.put_along_axis(
        x, indices, v, axis - 2, reduce, include_self, broadcast
    )
    assert_affine(ours, reference, numbers(3, 3), numbers(*value_shape, seed=1))


@pytest.mark.parametrize(("size", "count"), [(2, 3), (9, 3), (150, 70)])
@pytest.mark.parametrize("lines", [1, 2])
def test_the_last_write_wins_whether_writes_are_many_or_few(size, count, lines):
    indices = numbers(lines, count).astype(int) % 2 - 1
    spread = np.broadcast_to(indices, (2, count))
    ours = lambda x, v: prim.put_along_axis(x, indices, v, 1)
    reference = lambda x, v: put_in_a_loop(x, spread, v, 1, "assign")
    assert_affine(ours, reference, numbers(2, size), numbers(2, count, seed=1))


@pytest.mark.parametrize("transform", [jax.grad, forward])
def test_a_product_over_duplicates(transform):
    f = lambda t: prim.put_along_axis([5.0], [0, 0], [2 + t, 3 + t], 0, "mul")[0]
    assert derivatives(transform, f, 2).tolist() == [30, 25, 10]


@pytest.mark.parametrize(("transform", "include_self"), [(jax.grad, True), (forward, False)])
def test_a_product_is_exact_at_zeros(transform, include_self):
    arr, indices = np.array([[0.0, 2.0, 3.0]]), np.array([[1, 0, -2, 0, 1]])
    values, weights = np.array([[0.0, 3.0, 0.0, 0.0, 2.0]]), np.array([[1.0, 2.0, 3.0]])

    def f(t):
        out = prim.put_along_axis(arr + t, indices, values + 2 * t, 1, "mul", include_self)
        return jnp.sum(out * weights)

    line = lambda x, slope: np.array([[np.polynomial.Polynomial([a, slope]) for a in x[0]]])
    exact = put_in_a_loop(line(arr, 1), indices, line(values, 2), 1, "mul", include_self)
    expected = [(exact * weights).sum().deriv(order)(0) for order in range(4)]
    assert derivatives(transform, f, 3).tolist() == expected


def test_an_infinite_or_dropped_factor_stays_out_of_other_products():
    def f(x, v):
        return prim.put_along_axis(x, [0, 1, 1, 5, 5], v, 0, "mul", drop=True).sum()

    x_grad, v_grad = jax.jit(jax.grad(f, (0, 1)))(jnp.ones(2), jnp.array([np.inf, 2, 3, np.nan, 1]))
    assert x_grad.tolist() == [np.inf, 6] and v_grad.tolist() == [1, 3, 2, 0, 0]


def test_a_complex_product_follows_jax():
    z = jnp.array([1 + 2j, 3 - 1j])
    f = lambda z: prim.put_along_axis(z[:1], [0, 0], z, 0, "mul")[0]
    with jax.numpy_dtype_promotion("strict"):
        got = jax.jit(jax.grad(f, holomorphic=True))(z)
    np.testing.assert_allclose(got, [2 * z[0] * z[1], z[0] ** 2])


@pytest.mark.parametrize(("reduce", "sign"), [("amax", 1), ("amin", -1)])
@pytest.mark.parametrize("include_self", [True, False])
def test_ties_for_an_extreme_share_the_derivative(reduce, sign, include_self):
    point = sign * np.array([4, 9, 1, 4, 4, 0, 2], np.float32)
    f = lambda p: prim.put_along_axis(p[:3], [0, 0, 0, 1], p[3:], 0, reduce, include_self)
    winners = [[0, 3, 4], [1], [2]] if include_self else [[3, 4], [6], [2]]
    expected = np.array([np.eye(7)[tied].mean(0) for tied in winners])
    out, *jacobians = uncompiled(lambda p: (f(p), jax.jacrev(f)(p), jax.jacfwd(f)(p)))(point)
    np.testing.assert_allclose(out, expected @ point)
    np.testing.assert_allclose(jacobians, [expected, expected], rtol=1e-6)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reductions_of_integers_and_of_half_precision(reduce):
    arr, indices, values = np.array([-5, 6, 7]), np.array([0, 0, 2]), np.array([-1, -2, 4])
    expected = put_in_a_loop(arr.astype(float), indices, values, 0, reduce, include_self=False)
    put = lambda x, v: prim.put_along_axis(x, indices, v, 0, reduce, include_self=False)
    np.testing.assert_array_equal(put(arr, values), np.floor(expected))
    halves = (arr.astype(np.float16), values.astype(np.float16))
    with jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(put(*halves), expected.astype(np.float16), strict=True)
        results = jax.eval_shape(cubed_derivatives(lambda x: put(x, x)), halves[0])
    assert all(result.dtype == np.float16 for result in results)


def test_a_half_precision_mean_does_not_stall():
    ones = jnp.ones(1000, jnp.bfloat16)
    assert prim.put_along_axis(ones[:1], np.zeros(1000, int), ones, 0, "mean") == 1


@pytest.mark.parametrize("name", WRITES)
def test_an_index_out_of_range(name):
    write, index = WRITES[name], np.array([2, -1, -3])
    x, values = np.zeros(2, np.float32), np.array([np.nan, 5, np.nan], np.float32)
    with pytest.raises(IndexError, match=f"^{name}: .* holds 2.*drop=True"):
        write(x, index, values)
    with pytest.raises(IndexError, match=f"^{name}: .* holds 2"):
        prim.with_bounds_checks(jax.jit(write))(x, index, values)
    assert write(x, index, values, drop=True).tolist() == [0, 5]

    @jax.jit
    def traced(index, v):
        f = lambda v: write(x, index, v)
        return f(v), jax.jacrev(f)(v), jax.jacfwd(f)(v)

    out, *jacobians = traced(index, values)
    assert out.tolist() == [0, 5]
    np.testing.assert_array_equal(jacobians, [[[0, 0, 0], [0, 1, 0]]] * 2)


@pytest.mark.parametrize("reduce", ["assign", "mul", "mean", "amax"])
def test_memory_is_linear(reduce):
    n = 300
    put = lambda x, i: prim.put_along_axis(x, i, x, 0, reduce)
    assert largest_array(cubed_derivatives(put), numbers(n), np.zeros(n, int)) <= 2 * n


def test_one_hot():
    np.testing.assert_array_equal(prim.one_hot([[2], [0]]), np.eye(3)[[[2], [0]]])
    assert jax.jit(lambda x: prim.one_hot(x, 2))(jnp.array([-1, 2])).tolist() == [[0, 1], [0, 0]]
    with pytest.raises(IndexError, match="^one_hot: x holds 2"):
        prim.one_hot([2], 2)
    with pytest.raises(ValueError, match="^one_hot: num_classes is -1"):
        jax.jit(prim.one_hot)(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: prim.scatter(x, [0, 1], x[:1]), "scatter: updates has shape"),
        (lambda x: prim.scatter_nd_add(x, [[0]], x), "scatter_nd_add: updates has shape"),
        (lambda x: prim.scatter_nd([[0, 0]], x, [2]), "scatter_nd: index has shape"),
        (lambda x: prim.index_fill(x, [0], 0, x[0]), "index_fill: value has shape"),
        (lambda x: prim.put_along_axis(x, [[0]], 1, 0, "max"), "put_along_axis: reduce is 'max'"),
        (lambda x: prim.put_along_axis(x, [[0]], x, 0), "put_along_axis: values has shape"),
        (lambda x: prim.put_along_axis(x[:1], [[0], [0]], 1, 1), "put_along_axis: .*no larger"),
        (
            lambda x: prim.put_along_axis(x * 1j, [[0]], 1, 0, "amax"),
            "put_along_axis: .*no meaning",
        ),
    ],
)
def test_errors_name_the_op_and_the_remedy(call, message):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call(numbers(2, 3))
