import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import forward, repeat
from uncompiled import uncompiled

import composite_rules
import prim
from prim.graph import walker
from prim.graph.calls import call_of

rng = np.random.default_rng(0)
close = np.testing.assert_allclose


def ops_in(f, *args):
    return [call.name for e in walker.equations(jax.make_jaxpr(f)(*args)) if (call := call_of(e))]


def test_index_put_gradients():
    loss = lambda x, value: prim.sum(prim.index_put(x + 1, ([0, 1, 3],), value))
    args = jnp.zeros((4, 2, 5)), jnp.ones(5, jnp.float16)
    expected = np.broadcast_to(np.array([0, 0, 1, 0])[:, None, None], (4, 2, 5)), np.full(5, 6)
    both, shapes = jax.grad(loss, (0, 1))(*args), jax.eval_shape(jax.grad(loss, (0, 1)), *args)
    for i, arg in enumerate(args):
        for grad in (both[i], jax.grad(loss, i)(*args)):
            np.testing.assert_array_equal(grad, expected[i])
            assert grad.dtype == shapes[i].dtype == arg.dtype and shapes[i].shape == arg.shape


@pytest.mark.parametrize(("accumulate", "first"), [(False, 10), (True, 13)])
def test_index_put_mixes_masks_and_integers(accumulate, first):
    x, indices = np.arange(12.0).reshape(3, 4), (np.array([True, False, True]), [3, 0])
    put = lambda x, value: prim.index_put(x, indices, value, accumulate)
    assert put(x, [10.0, 20.0])[0, 3] == first
    x_grad, value_grad = jax.vjp(put, x, np.ones(2))[1](jnp.asarray(x + 1))
    assert value_grad.tolist() == [4, 9] and x_grad[2, 0] == 9 * accumulate and x_grad[1, 1] == 6


@pytest.mark.parametrize("accumulate", [False, True])
def test_index_put_with_a_traced_mask(accumulate):
    x = jnp.array([[1.0, -2.0], [3.0, 4.0]])
    put = jax.jit(lambda x, value: prim.index_put(x, (x > 0,), value, accumulate))
    close(put(x, 7.0), np.where(x > 0, 7 + accumulate * x, x))
    x_grad, value_grad = jax.grad(lambda *args: put(*args).sum(), (0, 1))(x, 7.0)
    close(x_grad, np.where(x > 0, accumulate, 1))
    assert value_grad == 3


def test_a_traced_mask_takes_one_value_for_all_it_selects():
    x, write = jnp.zeros((2, 3)), jax.jit(lambda x, m, v: prim.setitem(x, (slice(None), m), v))
    mask = jnp.array([True, False, True])
    assert write(x, mask, jnp.array([[1.0], [2.0]])).tolist() == [[1, 0, 1], [2, 0, 2]]
    with pytest.raises(TypeError, match="setitem: key holds a traced mask.*prim.where"):
        write(x, mask, jnp.ones(3))


INDEX = rng.integers(-3, 3, 16)
X, VALUE = rng.normal(size=(4, 3, 2)), rng.normal(size=(4, 16, 2))


def test_index_add_double_grad_in_all_four_cases(x64):
    rule = lambda a, b: composite_rules.index_add_double_grad(INDEX, jnp.ones_like(X), a, b, 1)
    added = np.zeros_like(X)
    np.add.at(added, (slice(None), INDEX), VALUE)
    close(rule(X, VALUE), X + added)
    assert rule(X, None) is X
    close(rule(None, VALUE), added)
    np.testing.assert_array_equal(rule(None, None), np.zeros_like(X), strict=True)
    assert ops_in(lambda value: rule(None, value), VALUE) == ["full", "index_add"]


def test_index_add_scales_by_alpha_at_every_order(x64):
    def orders(add):
        f = lambda t: jnp.sum(add(jnp.sin(t * X), jnp.cos(t * VALUE), 1 + t) ** 2)
        return uncompiled(lambda t: [repeat(jax.grad, f, n)(t) for n in range(4)])(0.3)

    ours = orders(lambda x, value, alpha: prim.index_add(x, INDEX, 1, value, alpha=alpha))
    close(ours, orders(lambda x, value, alpha: x.at[:, INDEX].add(alpha * value)), 1e-12)


def test_alpha_keeps_the_dtype_of_x_and_does_not_overflow():
    for x, value, alpha, expected in [
        (np.int32([1]), np.int8([100]), 3, np.int32([301])),
        (np.float16([1]), np.float32([2**20]), 2.0**-18, np.float16([5])),
        (np.float32([1]), np.float16([2**15]), 4, np.float32([2**17 + 1])),
    ]:
        add = uncompiled(lambda x, value, alpha=alpha: prim.index_add(x, [0], 0, value, alpha))
        np.testing.assert_array_equal(add(x, value), expected, strict=True)


@pytest.mark.parametrize("inputs", [(0,), (1,), (0, 1)])
def test_index_add_then_tanh_differentiated_in_the_cotangent(x64, inputs):
    def total(seed):
        grads = jax.vjp(lambda x, v: prim.tanh(prim.index_add(x, INDEX, 1, v)), X, VALUE)[1](seed)
        return sum(grads[i].sum() for i in inputs)

    added = X.copy()
    np.add.at(added, (slice(None), INDEX), VALUE)
    uses = (0 in inputs) + (1 in inputs) * np.bincount(INDEX % 3)[:, None]
    close(jax.grad(total)(np.ones_like(X)), uses / np.cosh(added) ** 2)
    assert "index_add_double_grad" in ops_in(jax.grad(total), X)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_setitem_with_combined_indexing_is_one_write(dtype):
    x, v = jnp.zeros((3, 4, 5), dtype), jnp.ones((3, 1), dtype)
    write = lambda x, v: prim.setitem(x, (1, [2, 0, 1]), v)
    grad = jax.grad(lambda v: write(x, v).sum())(v)
    assert grad.dtype == dtype and grad.tolist() == [[5]] * 3
    text = jax.jit(write).lower(x, v).as_text()
    assert re.findall(
        r"stablehlo\.(scatter|gather|dynamic_update_slice|dynamic_slice)\b(?!<)", text
    ) == ["scatter"]


KEYS = [
    (),
    -1,
    (1, -2, 3),
    np.s_[::-1],
    np.s_[1:, 3:0:-2],
    np.s_[..., None, 1::2],
    np.s_[2:1],
    np.s_[None, -2, ...],
    np.s_[::-1, 1:3],
    [2, 0, -1],
    np.s_[:, [[0], [3]], [1, -4, 1]],
    np.s_[[0, 2], :, -1],
    np.s_[-1, ::-2, [4, 4]],
    np.s_[:, np.array([True, False, True, True])],
    np.arange(12).reshape(3, 4) % 3 == 0,
    True,
    np.s_[1, False],
    np.s_[np.array([True, False, True]), None, [1, 2]],
    np.s_[:, np.zeros(0, int)],
    np.array(2, "uint8"),
]


@pytest.mark.parametrize("key", KEYS, ids=lambda key: " ".join(repr(key).split())[:40])
def test_numpy_keys(key):
    x = np.arange(60, dtype="float32").reshape(3, 4, 5)
    value = 100 + np.arange(x[key].size, dtype="float32").reshape(x[key].shape)
    written, added = x.copy(), np.zeros_like(x)
    written[key] = value
    np.add.at(added, key, value)

    @uncompiled
    def run(x, value):
        read, pull_read = jax.vjp(lambda x: prim.getitem(x, key), x)
        out, pull_write = jax.vjp(lambda x, v: prim.setitem(x, key, v), x, value)
        return read, *pull_read(value), out, *pull_write(out)

    expected = x[key], added, written, x * (written < 100), value * np.isin(value, written)
    for got, want in zip(run(x, value), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("count", [5, 200])
def test_the_last_traced_write_wins_and_only_it_gets_gradient(count):
    rows, columns = rng.integers(-2, 2, (2, count))
    value, expected = np.arange(1.0, count + 1), np.zeros((2, 2))
    for row, column, v in zip(rows, columns, value):
        expected[row, column] = v
    put = jax.jit(lambda value, *indices: prim.index_put(jnp.zeros((2, 2)), indices, value))
    close(put(value, rows, columns), expected)
    close(jax.grad(lambda v: put(v, rows, columns).sum())(value), np.isin(value, expected))


def test_index_select_double_grad(x64):
    x, index = rng.normal(size=(2, 2, 2, 2)), np.array([-2, 1, -1])
    seed, v = rng.normal(size=(2, 2, 3, 2)), rng.normal(size=x.shape)
    close(composite_rules.index_select_double_grad(index, v, 2), v[:, :, index])
    along = lambda seed: jnp.vdot(
        jax.vjp(lambda x: prim.index_select(x, index, 2), x)[1](seed)[0], v
    )
    steps = 1e-4 * np.eye(seed.size).reshape(-1, *seed.shape)
    differences = [(along(seed + h) - along(seed - h)) / 2e-4 for h in steps]
    close(jax.grad(along)(seed).ravel(), differences, atol=1e-9)


def test_four_increments():
    f = lambda x: repeat(prim.increment, x, 4)
    assert jax.value_and_grad(f)(1.0) == (5, 1)
    assert f([1]).tolist() == [5] and f([1]).dtype == "int32"
    assert ops_in(composite_rules.increment_grad, 1.0) == ["scale"]


@pytest.mark.parametrize("transform", [jax.grad, forward])
def test_duplicates(transform):
    overwritten = lambda t: prim.sum(prim.index_put(np.zeros(2), ([0, 0],), [1 + 2 * t, 1 + 5 * t]))
    added = lambda t: prim.sum(prim.index_add([1 + t, 2 + t], [0, 0], 0, [2 + t, 3 + t]) ** 3)
    assert transform(overwritten)(0.0) == 5 and repeat(transform, added, 2)(0.0) == 336


READS = {"index_select": prim.index_select, "getitem": prim.getitem}
WRITES = {
    "index_add": lambda x, i, **k: prim.index_add(x, i, 0, 10 * x[:2], **k),
    "index_put": lambda x, i, **k: prim.index_put(x, (i,), 10 * x[:2], **k),
    "setitem": lambda x, i, **k: prim.setitem(x, i, 10 * x[:2], **k),
}


@pytest.mark.parametrize(("name", "outside"), list(itertools.product(READS | WRITES, [3, -4])))
def test_an_index_out_of_range(name, outside):
    f, x, index = (READS | WRITES)[name], jnp.array([1.0, 2.0, 3.0]), jnp.array([-1, outside])
    legal = dict(fill_value=9) if name in READS else dict(drop=True)
    with pytest.raises(
        IndexError, match=f"{name}: .* holds {outside}.*-3 to 2.*{next(iter(legal))}"
    ):
        f(x, index)
    last = 13 if name == "index_add" else 10
    close(jax.jit(f)(x, index), [3, np.nan] if name in READS else [1, 2, last])
    close(f(x, index, **legal), [3, 9] if name in READS else [1, 2, last])
    expected = (
        [[0, 0, 1], [0, 0, 0]] if name in READS else [[1, 0, 0], [0, 1, 0], [10, 0, last > 10]]
    )
    close(jax.jit(lambda *a: (jax.jacfwd(f)(*a), jax.jacrev(f)(*a)))(x, index), [expected] * 2)
    with pytest.raises(IndexError, match=f"{name}: .* holds {outside}"):
        prim.with_bounds_checks(jax.jit(f))(x, index)
    assert np.isfinite(prim.with_bounds_checks(lambda x, i: f(x, i, **legal))(x, index)).all()


def test_bounds_checks_reach_into_transformations():
    def f(x, indices):
        each = lambda c, i: (c + prim.index_select(x, i[None]).sum() ** 2, None)
        return jax.vmap(lambda row: jax.lax.scan(jax.checkpoint(each), 0.0, row)[0])(indices).sum()

    x, checked = jnp.arange(3.0), jax.grad(prim.with_bounds_checks(jax.jit(f)))
    assert checked(x, jnp.array([[1, 2], [2, -3]])).tolist() == [0, 2, 8]
    with pytest.raises(IndexError, match="holds 7"):
        checked(x, jnp.array([[1, 2], [7, 0]]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="index_select: index holds 7"):
        jax.block_until_ready(jax.jit(checked)(x, jnp.array([[1, 2], [7, 0]])))


def test_narrow_and_huge_indices():
    x = jnp.arange(300.0)
    assert jax.jit(prim.index_select)(x, jnp.array([-1], "int8")).tolist() == [299]
    assert prim.index_select(x, np.array([2**32]), fill_value=-1).tolist() == [-1]


def test_empty_indices():
    x, none = jnp.ones((2, 3)), jnp.zeros((2, 0))
    assert prim.index_select(x, [], 1).shape == (2, 0)
    close(jax.grad(lambda x: prim.index_select(x, [], 1).sum())(x), 0)
    close(jax.grad(lambda x: prim.index_add(x, [], 1, none).sum())(x), 1)
    close(prim.index_put(x, ([],), 5.0), x)
    close(prim.index_select(none, [0], 1, fill_value=4), [[4], [4]])


def test_half_precision_adds_in_float32():
    ones = jnp.ones(1000, jnp.bfloat16)
    assert prim.index_add(0 * ones[:1], np.zeros(1000, int), 0, ones).tolist() == [1000]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: prim.index_select(x, [0.5]),
            TypeError,
            "index_select: index must hold integers",
        ),
        (lambda x: jax.jit(prim.getitem)(x, x), TypeError, "getitem: key must hold integers"),
        (lambda x: prim.getitem(x, 1.0), TypeError, "getitem: key holds 1.0"),
        (lambda x: prim.index_select(x, [0], 2), ValueError, "axis is 2.*from -2 to 1"),
        (lambda x: prim.index_select(x, [[0]]), ValueError, "index must have one axis"),
        (lambda x: prim.index_add(x, [0], 0, x), ValueError, r"value has shape \(2, 3\).*\(1, 3\)"),
        (lambda x: prim.index_add(x, [0, 1], 0, x, x), TypeError, "alpha is .* one number"),
        (lambda x: prim.index_add([1], [0], 0, [1], 0.5), TypeError, "alpha is 0.5, but x is int"),
        (lambda x: prim.setitem(x, 0, x), ValueError, r"setitem: value has shape \(2, 3\)"),
        (lambda x: prim.setitem(x.astype(int), 0, x[0]), TypeError, "cannot hold"),
        (lambda x: prim.getitem(x, (0, 0, 0)), IndexError, "indexes 3 axes"),
        (lambda x: prim.getitem(x, (0, 3)), IndexError, "holds 3"),
        (lambda x: prim.getitem(x, ([0, 1], [0, 1, 2])), IndexError, "do not broadcast"),
        (lambda x: prim.index_put(x, ([True] * 3,), 0), IndexError, r"mask.*shape \(3,\)"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((2, 3)))
