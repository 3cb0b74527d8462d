"""Sparse Jacobians, Hessians and higher tensors equal JAX's dense ones, and store little else."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.experimental.sparse import BCOO
from uncompiled import uncompiled

import prim

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("error::UserWarning")]

N = 12
rng = np.random.default_rng(0)
X, W = rng.normal(size=(N, 3)), rng.normal(size=(3, 5))
# A ragged graph: a ring, with a hub at 0.
SENDERS = np.r_[np.arange(N), np.arange(2, N - 2, 2)]
RECEIVERS = np.r_[(np.arange(N) + 1) % N, np.zeros(4, int)]
TRIPLES = np.stack([np.arange(N - 2), np.arange(1, N - 1), np.arange(2, N)], 1)


def lengths(x, i=SENDERS, j=RECEIVERS):
    return jnp.linalg.norm(x[i] - x[j], axis=1)


def angles(x):
    a, b = (x[TRIPLES[:, k]] - x[TRIPLES[:, 1]] for k in (0, 2))
    return jnp.einsum("ta,ta->t", a, b) * jnp.linalg.norm(jnp.cross(a, b), axis=1)


def messages(x):
    h = jnp.ones((N, 5))
    for _ in range(2):
        filters = jnp.sin(lengths(x)[:, None] * W[0])
        both = jnp.concatenate([h[SENDERS] * filters, filters[:, :1]], 1)
        h += jax.nn.silu(jax.ops.segment_sum(both, RECEIVERS, N) @ np.r_[W, W] / 4)
    return h


def halved(wrap):
    """With a wrong rule, under which jax.hessian is not even symmetric."""
    f = wrap(lambda x: jnp.sin(x) * jnp.roll(x, 1, 0))
    if wrap is jax.custom_jvp:
        f.defjvp(lambda xs, ts: (f.fun(*xs), jax.jvp(f.fun, xs, ts)[1] / 2))
    else:
        f.defvjp(lambda x: (f.fun(x), x), lambda x, g: jax.vjp(f.fun, x)[1](g / 2))
    return lambda x: jax.ops.segment_sum(f(x)[SENDERS], RECEIVERS, N)


def matrices(x):
    return jnp.sin(x[TRIPLES]) + 3 * jnp.eye(3)


def accumulate(x):
    add = lambda k, total: total.at[k].add(jnp.sin(x[k] @ x[k + 1]))
    return lax.fori_loop(0, N - 1, add, jnp.zeros(N))


CONVOLUTION = linen.Conv(4, (2, 2), strides=(1, 2), feature_group_count=1, param_dtype=float)
with jax.enable_x64():
    KERNEL = {"params": {"kernel": rng.normal(size=(2, 2, 3, 4)), "bias": rng.normal(size=4)}}
    MLP = equinox.nn.MLP(3, 2, 4, 1, jax.nn.gelu, key=jax.random.key(0))

FUNCTIONS = {
    "pairs": lengths,
    "angles": angles,
    "messages": messages,
    "flat": lambda x: lengths(x.ravel()[::-1].reshape(N, 3)),
    "all pairs": lambda x: (np.eye(N, k=1) * jnp.exp(-((x[:, None] - x) ** 2).sum(-1))).sum(1),
    "stencil": lambda x: (jnp.roll(x, 1, 0) - jnp.pad(x[1:], [(0, 1), (0, 0)]) * x) ** 2,
    "columns": lambda x: jnp.stack([x[:, 0] * x[:, 1], jnp.tile(x[::2, 2], 2)], 1).T,
    "arrow": lambda x: jnp.concatenate([x.ravel() ** 2, x[0, :1] * x[-1, :1]]),
    "writes": lambda x: (
        x.at[np.array([3, 1]), 1:].set(x[5:7, :2] ** 2).at[SENDERS].max(x[RECEIVERS])
    ),
    "updates": lambda x: lax.dynamic_update_slice(
        x, lax.dynamic_slice(x, (2, 0), (3, 2)) ** 2, (7, 1)
    ),
    "out of range": lambda x: jnp.take(x, np.array([1, 50, 2]), 0, fill_value=1) * x[:3],
    "selections": lambda x: (
        jnp.where(x > 0, x[::-1] ** 2, jnp.sort(x, 1)).max(1) * jnp.cumsum(x, 1)[:, 1]
    ),
    "banded matrix": lambda x: (np.eye(N * 3, k=2) - np.eye(N * 3)) @ jnp.sin(x).ravel(),
    "determinants": lambda x: jnp.log(jax.vmap(jnp.linalg.det)(matrices(x))),
    "solves": lambda x: jnp.linalg.solve(matrices(x), x[2:, :, None])[..., 0],
    "eigenvalues": lambda x: jnp.linalg.eigvalsh(matrices(x) @ matrices(x).mT),
    "fft": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2, 3),
    "flax": lambda x: linen.max_pool(CONVOLUTION.apply(KERNEL, x.reshape(1, 6, 2, 3)), (2, 1)),
    "equinox": lambda x: jax.vmap(MLP)(x[SENDERS] - x[RECEIVERS]),
    "ops": lambda x: prim.softmax(
        prim.index_add(x, RECEIVERS, 0, prim.layer_norm(prim.index_select(x, SENDERS), [3]))
    ),
    "custom_jvp": halved(jax.custom_jvp),
    "custom_vjp": halved(jax.custom_vjp),
    "time steps": lambda x: lax.scan(
        lambda u, _: (u + jnp.sin(jnp.roll(u, 1, 0)), u[0]), x, length=2
    )[0],
    "map": lambda x: lax.map(
        lambda edge: jnp.sin(x[edge[0]] @ x[edge[1]]), np.c_[SENDERS, RECEIVERS]
    ),
    "accumulate": accumulate,
    "cond": lambda x: lax.cond(
        x[0, 0] > 9, lambda: jnp.sqrt(x - 9), jax.checkpoint(lambda: x * x[::-1])
    ),
    "forces": lambda x: jax.grad(lambda x: jnp.cos(lengths(x)).sum())(x),
}


KINKED = ("selections", "writes", "flax", "cond")


def total(f):
    return lambda x: jnp.sin(f(x)).sum()


def dense(tensor):
    out = np.zeros(tensor.shape)
    np.add.at(out, tuple(np.asarray(tensor.indices).T), tensor.data)
    return out


def assert_equal(tensor, expected):
    assert isinstance(tensor, BCOO) and (tensor.n_batch, tensor.n_dense) == (0, 0)
    np.testing.assert_allclose(dense(tensor), expected, 1e-9, 1e-9, equal_nan=False)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jacobian_and_hessian(name):
    f = FUNCTIONS[name]
    got = uncompiled(
        lambda x: (prim.jacobian(f, sparse=True)(x), prim.hessian(total(f), sparse=True)(x))
    )(X)
    plain = uncompiled(lambda x: (jax.jacobian(f)(x), jax.hessian(total(f))(x)))
    points = [X, *np.random.default_rng(1).normal(size=(30 if name in KINKED else 2, N, 3))]
    for tensor, references in zip(got, zip(*map(plain, points))):
        assert_equal(tensor, references[0])
        assert len(np.unique(tensor.indices, axis=0)) == tensor.nse
        slack = 5 if name in ("selections", "writes") else 1.5  # a maximum's rivals may all meet
        assert tensor.nse <= slack * np.count_nonzero(np.any(references, 0))


@pytest.mark.parametrize(
    ("name", "order"),
    [("pairs", 3), ("messages", 3), ("stencil", 3), ("angles", 3), ("custom_jvp", 3), ("pairs", 4)],
)
def test_higher_orders(name, order):
    f = total(FUNCTIONS[name])
    vectors = rng.normal(size=(order - 1, N, 3))
    slope, got = jax.grad(f), uncompiled(prim.derivative_tensor(f, order))(X)
    indices, terms = np.asarray(got.indices), np.asarray(got.data)
    for k, v in enumerate(vectors, 1):
        slope = lambda x, slope=slope, v=v: jax.jvp(slope, [x], [v])[1]
        terms = terms * v[indices[:, 2 * k], indices[:, 2 * k + 1]]
    assert got.shape == X.shape * order and len(np.unique(indices, axis=0)) == got.nse
    assert_equal(BCOO((terms, indices[:, :2]), shape=X.shape), uncompiled(slope)(X))


@pytest.mark.parametrize("name", ["pairs", "columns"])
def test_the_hessian_of_an_array(name):
    ours, plain = prim.hessian(FUNCTIONS[name], sparse=True), jax.hessian(FUNCTIONS[name])
    assert_equal(uncompiled(ours)(X), uncompiled(plain)(X))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["jacobian", "hessian"])
@pytest.mark.sweep(2)
def test_pytrees_argnums_and_aux(name, sparse):
    def f(scale, p, x, *, power):
        energy = (scale * p["a"] * lengths(x) ** power).sum()
        return {"e": energy, "none": jnp.ones(2), "b": (p["b"] ** 2,)}, {"x": x[0], "tag": "text"}

    args = 2.0, {"a": lengths(X), "b": 0.5}, X
    got, aux = getattr(prim, name)(f, (1, -1), sparse=sparse, has_aux=True)(*args, power=3)
    expected = jax.jit(getattr(jax, name)(lambda *args: f(*args, power=3)[0], (1, 2)))(*args)
    if sparse:
        got = jax.tree.map(BCOO.todense, got, is_leaf=lambda leaf: isinstance(leaf, BCOO))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9, strict=True), got, expected
    )
    assert aux["tag"] == "text" and aux["x"].tolist() == X[0].tolist()


def padded_pairs(x, i, j):
    return jnp.where(i < N, jnp.exp(-jnp.sqrt(((x[i] - x[j]) ** 2).sum(1))), 0).sum()


def test_a_traced_list_with_padding_compiles_once():
    run = jax.jit(prim.hessian(padded_pairs, sparse=True))
    for count in (10, 16):
        i, j = (np.pad(a[:count], (0, 20 - count), constant_values=N) for a in (SENDERS, RECEIVERS))
        assert_equal(run(X, i, j), jax.hessian(padded_pairs)(X, i[:count], j[:count]))
    assert run._cache_size() == 1


NEIGHBOURS = (np.arange(N)[:, None] + np.array([1, 3, 4])) % N
TRACED = {
    "fixed width": lambda x, k: jnp.sqrt(jnp.exp(-((x[k] - x[:, None]) ** 2).sum(-1)).sum(1)).sum(),
    "two hops": lambda x, k: jnp.sin(jnp.tanh(x[k].sum(1) @ W)[k].prod(1)).sum(),
    "a linear sum": lambda x, k: (
        jax.ops.segment_sum(lengths(x, k[:, 0], k[:, 1]), k[:, 2], N)[1:] @ np.arange(N - 1)
    ),
}


@pytest.mark.parametrize("name", TRACED)
def test_traced_indices(name):
    got = jax.jit(prim.hessian(TRACED[name], sparse=True))(X, NEIGHBOURS)
    assert_equal(got, uncompiled(jax.hessian(TRACED[name]))(X, NEIGHBOURS))


def test_a_traced_sum():
    density = lambda x, j: jax.ops.segment_sum(lengths(x, SENDERS, j), j, N + 1)[:-1]
    energy = lambda x, j: (density(x, j) ** 2).sum()
    assert_equal(
        jax.jit(prim.jacobian(density, sparse=True))(X, RECEIVERS),
        jax.jacobian(density)(X, RECEIVERS),
    )
    with pytest.raises(ValueError, match="how many entries .* scatter-add at .*test_tensors.py"):
        jax.jit(prim.hessian(energy, sparse=True, method="assembly"))(X, RECEIVERS)
    expected = jax.hessian(energy)(X, RECEIVERS)
    np.testing.assert_allclose(jax.jit(prim.hessian(energy))(X, RECEIVERS), expected, atol=1e-9)
    assert_equal(jax.jit(prim.hessian(energy, sparse=True))(X, RECEIVERS), expected)


def test_under_vmap_and_grad():
    energy = lambda x, a: jnp.exp(-a * jax.ops.segment_sum(lengths(x), RECEIVERS, N)).sum()
    ours = lambda x, a: prim.hessian(energy, sparse=True)(x, a).todense()
    loss = lambda hessian: (
        lambda x, a: (jax.vmap(hessian, (0, None))(jnp.stack([x, 2 * x]), a) ** 2).sum()
    )
    got, expected = (
        uncompiled(jax.grad(loss(h), (0, 1)))(X, 0.5) for h in (ours, jax.hessian(energy))
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-9), got, expected)
    batch = jax.vmap(prim.hessian(energy, sparse=True), (None, 0))(X, jnp.array([0.5, 1]))
    np.testing.assert_allclose(batch.todense()[0], jax.hessian(energy)(X, 0.5), atol=1e-9)


def test_the_pattern_holds_at_every_point():
    run = prim.hessian(lambda x: jax.nn.relu(x[1:] * x[:-1]).sum(), sparse=True)
    np.testing.assert_array_equal(run(jnp.ones(9)).indices, run(jnp.zeros(9)).indices)


@jax.custom_jvp
def outside(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@jax.custom_vjp
def reversed_outside(x):
    return x[::-1]


outside.defjvp(lambda xs, ts: (outside(*xs), jnp.cos(xs[0]) * ts[0]))
reversed_outside.defvjp(
    lambda x: (x[::-1], None),
    lambda _, g: (jax.pure_callback(lambda g: g[::-1], g, g, vmap_method="sequential"),),
)


def test_what_cannot_be_opened_is_right_and_gets_a_warning():
    x = X[:, 0]
    assert prim.jacobian(outside, sparse=True)(x).nse == N
    with pytest.warns(UserWarning, match="(reversed_outside|pure_callback) at .*test_tensors.py"):
        assert_equal(
            prim.jacobian(lambda x: reversed_outside(x**2), sparse=True)(x), np.diag(2 * x)[::-1]
        )
    spread = lambda y: y + jnp.sin(jnp.roll(y, 1)) / 9
    loop, x = lambda x: lax.while_loop(lambda y: y.sum() < 41, spread, x), np.ones(40)
    with pytest.warns(UserWarning, match="while at .*test_tensors.py"):
        assert_equal(prim.jacobian(loop, sparse=True)(x), jax.jacfwd(loop)(x))


def test_a_result_that_fills_in_is_refused():
    f = lambda x: jnp.sum(x**2) + jnp.sin(jnp.sum(x))
    with pytest.raises(
        MemoryError, match="10,000,000,000 entries in .*reduce_sum at .*test_tensors.py"
    ):
        prim.hessian(f, sparse=True)(jnp.ones(100_000))


def test_a_dense_result_that_cannot_fit_is_refused():
    f, x = lambda x: jnp.sin(x).sum(), jax.ShapeDtypeStruct((10**6,), float)
    with pytest.raises(MemoryError, match="1,000,000,000,000 entries.*rows="):
        jax.eval_shape(prim.hessian(f), x)
    assert jax.eval_shape(prim.hessian(f, rows=[3]), x).shape == (1, 10**6)


def test_a_higher_order_of_a_sparse_tensor():
    f = lambda x: jnp.sqrt(1 + (jnp.diff(x, axis=0) ** 2).sum(1)).sum()
    assert prim.derivative_tensor(f, 3).plan(jnp.ones((5000, 3))).entries == 27 * (5000 + 6 * 4999)


def test_temporaries_are_within_twice_the_result_and_128_mib():
    size = 8000
    i = np.repeat(np.arange(size), 12)
    j, weights = (i + np.tile(np.arange(1, 13), size)) % size, np.ones((3, 16), np.float32)

    def f(x):
        bonds, h = jnp.sin((x[i] - x[j]) @ weights), jnp.ones((size, 16), x.dtype)
        for _ in range(2):
            h = jnp.tanh(jax.ops.segment_sum(h[j] * bonds, i, size))
        return h.sum()

    x = jax.ShapeDtypeStruct((size, 3), np.float32)
    used = jax.jit(prim.hessian(f, sparse=True)).lower(x).compile().memory_analysis()
    assert used.temp_size_in_bytes <= 2 * used.output_size_in_bytes + 2**27


def test_a_hub_costs_only_its_own_entries():
    size = 30_000
    to = np.where(np.arange(size) % 2, 0, np.arange(size))
    found = prim.jacobian(lambda x: jnp.tanh(jax.ops.segment_sum(x, to, size)), sparse=True)(
        jnp.zeros(size)
    )
    assert found.nse == found.data.sum() == size


@pytest.mark.parametrize(
    "f",
    [
        total(lengths),
        lambda x: jnp.sin(jnp.tanh(x.ravel() @ np.cos(np.arange(36 * 9000).reshape(36, -1)))).sum(),
    ],
    ids=["sparse", "in blocks"],
)
def test_dense_results(f):
    np.testing.assert_allclose(prim.hessian(f)(X), uncompiled(jax.hessian(f))(X), atol=1e-8)


def test_a_dense_result_takes_little_more_memory_than_itself():
    x, matrix = jnp.ones(1000), jax.ShapeDtypeStruct((1000, 30_000), float)
    f = lambda x, matrix: jnp.sin(jnp.tanh(x @ matrix)).sum()
    ours, plain = (
        jax.jit(h(f)).lower(x, matrix).compile().memory_analysis()
        for h in (prim.hessian, jax.hessian)
    )
    assert ours.temp_size_in_bytes < min(
        3 * ours.output_size_in_bytes, plain.temp_size_in_bytes / 8
    )


def test_an_eager_call_compiles_once_and_sees_what_changed(caplog):
    box = {"scale": jnp.ones(9), "power": 2}
    run = prim.hessian(lambda x: (box["scale"] * jax.nn.relu(x) ** box["power"]).sum(), sparse=True)
    x, other = jnp.ones(9), 5 * jnp.ones(9)
    run(x)
    box["scale"] = other
    with jax.log_compiles():
        found = run(x)
    assert "Compiling" not in caplog.text and found.data[0] == 10
    box["power"] = 3
    assert run(x).data[0] == 30


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: prim.hessian(jnp.sum)(np.arange(3)), TypeError, "hessian: the point holds int"),
        (lambda: prim.jacobian(jnp.fft.fft)(X), TypeError, "jacobian: f's result holds complex"),
        (lambda: prim.jacobian(jnp.sin, 1)(X), TypeError, "argnums is 1, but there are 1"),
        (lambda: prim.hessian(jnp.sum, has_aux=True)(X), TypeError, r"Return \(out, aux\)"),
        (lambda: prim.derivative_tensor(jnp.sum, 0), ValueError, "order is 0"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_batched_determinants_keep_their_blocks(x64):
    f, x = lambda x: jnp.sin(prim.det(x)).sum(), np.random.default_rng(0).normal(size=(6, 4, 4))
    found = uncompiled(prim.hessian(f, sparse=True))(x)
    assert found.nse == 6 * 16**2
    np.testing.assert_allclose(found.todense(), uncompiled(jax.hessian(f))(x), atol=1e-10)
