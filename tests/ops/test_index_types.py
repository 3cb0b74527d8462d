"""An index means the same in every integer type, on an axis too long for the narrow ones."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from transformations import forward, repeat
from uncompiled import uncompiled

import prim

N = 70_000
X = np.linspace(1, 2, N)
TYPES = ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"]
COUNT = 8


def indices(dtype):
    """The type's ends, a duplicate, and what a careless cast would wrap into range."""
    info = np.iinfo(dtype)
    wanted = [info.max, info.min, -1, 5, 5, 100, 2**32 + 3, -N - 1]
    return np.array([min(max(i, info.min), info.max) for i in wanted], dtype)


def places(name, index):
    """Where each index points in that op, or N if it is out of range."""
    lowest = 0 if name.startswith("segment") else -N
    return np.array([i % N if lowest <= i < N else N for i in index.tolist()], np.int32)


def read(x, i):
    return x.at[i].get(mode="fill", fill_value=0)


def added(x, i):
    return x.at[i].add(x[:COUNT], mode="drop")


def written(x, i):
    is_overwritten = jnp.triu(i[:, None] == i, 1).any(1)
    return x.at[jnp.where(is_overwritten, N, i)].set(x[:COUNT], mode="drop", unique_indices=True)


def summed(x, i):
    return jax.ops.segment_sum(x[:COUNT], i, N)


def by_frequency(x, i):
    rows = read(x, i)
    return lax.stop_gradient(rows) + (rows - lax.stop_gradient(rows)) / (i[:, None] == i).sum(1)


FILL, DROP = {"fill_value": 0}, {"drop": True}
# name -> (ours, plain JAX's on `places`)
CASES = {
    "index_select": (lambda x, i: prim.index_select(x, i, **FILL), read),
    "getitem": (lambda x, i: prim.getitem(x[None], (0, i), **FILL), read),
    "gather": (lambda x, i: prim.gather(x, i, **FILL), read),
    "gather_nd": (lambda x, i: prim.gather_nd(x, i[:, None], **FILL), read),
    "take_along_axis": (lambda x, i: prim.take_along_axis(x, i, 0, **FILL), read),
    "index_sample": (lambda x, i: prim.index_sample(x[None], i[None], **FILL)[0], read),
    "embedding": (
        lambda x, i: prim.embedding(i, x[:, None], 7, scale_grad_by_freq=True, **FILL)[:, 0],
        by_frequency,
    ),
    "index_add": (lambda x, i: prim.index_add(x, i, 0, x[:COUNT], **DROP), added),
    "index_put": (lambda x, i: prim.index_put(x, (i,), x[:COUNT], True, **DROP), added),
    "setitem": (lambda x, i: prim.setitem(x, i, x[:COUNT], **DROP), written),
    "scatter": (lambda x, i: prim.scatter(x, i, x[:COUNT], **DROP), written),
    "scatter_nd": (lambda x, i: prim.scatter_nd(i[:, None], x[:COUNT], [N], **DROP), summed),
    "scatter_nd_add": (lambda x, i: prim.scatter_nd_add(x, i[:, None], x[:COUNT], **DROP), added),
    "put_along_axis": (lambda x, i: prim.put_along_axis(x, i, x[:COUNT], 0, **DROP), written),
    "index_fill": (
        lambda x, i: prim.index_fill(x, i, 0, 0, **DROP),
        lambda x, i: x.at[i].set(0, mode="drop"),
    ),
    "one_hot": (lambda x, i: prim.one_hot(i, N, **DROP) @ x, read),
    "segment_sum": (lambda x, i: prim.segment_sum(x[:COUNT], i, N, **DROP), summed),
    "segment_mean": (
        lambda x, i: prim.segment_mean(x[:COUNT], i, N, **DROP),
        lambda x, i: summed(x, i) / jnp.maximum(summed(jnp.ones_like(x), i), 1),
    ),
    "segment_max": (
        lambda x, i: prim.segment_max(x[:COUNT], i, N, **DROP),
        lambda x, i: jnp.maximum(jax.ops.segment_max(x[:COUNT], i, N), 0),
    ),
    "send_u_recv": (
        lambda x, i: prim.send_u_recv(x, i, i[::-1], **DROP),
        lambda x, i: summed(read(x, i), i[::-1]),
    ),
}


def with_derivatives(f, x):
    """The value, and the results of the grad rule and of the double-grad rule."""
    out, pullback = jax.vjp(f, x)
    gradient, double_pullback = jax.vjp(pullback, out)
    return [out, *gradient, *double_pullback((x,))]


def assert_all_close(got, expected, rtol=1e-12):
    for one, other in zip(got, expected, strict=True):
        assert_allclose(one, other, rtol)


@pytest.mark.parametrize(("name", "other"), list(zip(CASES, itertools.cycle(TYPES[1:]))))
def test_traced_indices(x64, name, other):
    """Each op takes the narrowest type, and the others in turn."""
    ours, plain = (
        uncompiled(lambda x, i, f=f: with_derivatives(lambda x: f(x, i), x)) for f in CASES[name]
    )
    for index in map(indices, ("int8", other)):
        assert_all_close(ours(X, index), plain(X, places(name, index)))


@pytest.mark.parametrize("name", CASES)
def test_concrete_indices_do_not_wrap_around_when_jax_narrows_them(name):
    (ours, plain), x = CASES[name], X.astype(np.float32)
    got = uncompiled(lambda x: [ours(x, indices(dtype)) for dtype in TYPES[-2:]])(x)
    plain = uncompiled(plain)
    assert_all_close(got, [plain(x, places(name, indices(dtype))) for dtype in TYPES[-2:]], 1e-6)


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_the_largest_label_may_be_ignored(dtype):
    largest, logits = int(np.iinfo(dtype).max), np.zeros((2, 300), np.float32)
    loss = lambda label, ignored: prim.cross_entropy(logits, label, None, ignored, "sum")
    both = uncompiled(lambda label: [loss(label, largest), loss(label[:1].repeat(2), 2**32 + 3)])
    assert_allclose(both(np.array([3, largest], dtype)), np.log([300, 300**2]), 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_traced_repeats_past_the_end_are_cut_off(x64, dtype):
    largest = np.iinfo(dtype).max
    repeat = uncompiled(lambda x, repeats: prim.repeat_interleave(x, repeats, output_size=200))
    got = repeat(np.arange(3.0), np.array([1, largest, largest], dtype))
    assert_allclose(got, np.repeat([0, 1, 2], [1, min(largest, 199), 199])[:200])


def reading(mode):
    return lambda x, i: x.at[i].get(mode=mode, fill_value=2.0)


def adding(mode):
    return lambda x, i: x.at[i].add(x[:COUNT] ** 2, mode=mode)


@pytest.mark.parametrize(
    ("move", "dtype"),
    [
        (reading("clip"), "uint8"),
        (reading("fill"), "uint32"),
        (CLAMPED := reading("promise_in_bounds"), "int16"),
        (adding("clip"), "uint16"),
        (adding("drop"), "int64"),
        (adding("promise_in_bounds"), "int16"),
        (lambda x, i: lax.dynamic_slice(x, [i[0]], [COUNT]), "uint16"),
        (lambda x, i: lax.dynamic_update_slice(x, x[:COUNT] ** 2, [i[0]]), "uint64"),
    ],
)
def test_taylor_mode_follows_plain_jax_out_of_range(x64, move, dtype):
    """A read that its value clamps is dropped, as in reverse mode."""
    mode = jax.grad if move is CLAMPED else forward
    x, index = np.linspace(1, 2, 300), indices(dtype)
    f = lambda x, i: jnp.sum(move(jnp.sin(x) * x[::-1], i) ** 3)
    second = lambda v, i: repeat(mode, lambda t: f(x + t * v, i), 2)(0.0)
    along = uncompiled(jax.vmap(second, (0, None)))(np.vstack([x, np.eye(len(x))]), index)
    traced = uncompiled(prim.derivative(lambda t, i: f(x + t * x, i), 2))(0.0, index)
    concrete = uncompiled(prim.laplacian(lambda x: f(x, index)))(x)
    assert_all_close([traced, concrete], [along[0], along[1:].sum()], 1e-10)


def test_a_narrow_start_on_a_long_axis():
    x = np.linspace(1, 2, 300, dtype=np.float32)
    f = lambda t: jnp.sum(lax.dynamic_slice(jnp.sin(t * x), [np.uint8(255)], [COUNT]))
    part = x[255 : 255 + COUNT]
    assert_allclose(prim.derivative(f, 2)(1.0), -np.sum(part**2 * np.sin(part)), 1e-5)
