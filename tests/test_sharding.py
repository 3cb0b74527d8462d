"""Many devices: eight simulated ones, against the result on one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import prim

rng = np.random.default_rng(0)
BATCH = 48
W, XS = np.float32(rng.normal(size=(3, 3))), np.float32(rng.normal(size=(BATCH, 3)))
DATA, EVERYWHERE = PartitionSpec("data"), PartitionSpec()


@prim.op
def layer(x, w):
    return jnp.sin(x @ w)


@layer.grad
def layer_grad(x, w, out_grad):
    inner = out_grad * prim.cos(x @ w)
    return inner @ w.T, x.T @ inner


def network(w):
    return lambda x: jnp.tanh(jnp.tanh(x @ w) @ w).sum()


def rows(w, xs):
    return prim.index_select(w, prim.argsort(xs, axis=1)[:, 0])


LOSSES = {
    "ops": lambda w, xs: prim.mean(prim.multiply(prim.softmax(prim.matmul(xs, w)), rows(w, xs))),
    "mapped ops": lambda w, xs: jax.vmap(lambda x: prim.tanh(prim.matmul(x, rows(w, x[None]).T)))(
        xs
    ).mean(),
    "a user's op": lambda w, xs: layer(xs, w).mean(),
    "rewrite": prim.rewrite(
        lambda w, xs: jnp.where(xs > 0, jnp.sqrt(xs * w[0] ** 2), jax.nn.silu(xs @ w)).mean()
    ),
    "biharmonic": lambda w, xs: jax.vmap(prim.biharmonic(lambda x: network(w)(x @ W[:2])))(
        xs[:, :2]
    ).mean(),
    "laplacian": lambda w, xs: jax.vmap(prim.laplacian(lambda x: network(w)(x.sum(0))))(
        xs[:, None] * W
    ).mean(),
    "batch_mean": lambda w, xs: prim.batch_mean(
        prim.laplacian(network(w)), xs, tile=4 if len(xs) < BATCH else 32
    ),
}


def second_order(loss):
    return jax.grad(lambda w, xs: jnp.sin(jax.grad(loss)(w, xs)).sum())


@functools.cache
def on_one_device(name):
    return jax.jit(second_order(LOSSES[name]))(W, XS)


@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.sweep(5)
def test_a_sharded_step_is_right_and_only_reduces(name, mode):
    loss = LOSSES[name]
    expected = on_one_device(name)
    mesh = jax.make_mesh(
        (8,), ("data",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )
    if mode == "shard_map":
        local = lambda w, xs: jax.lax.pmean(LOSSES[name](w, xs), "data")
        loss = jax.shard_map(local, mesh=mesh, in_specs=(EVERYWHERE, DATA), out_specs=EVERYWHERE)
    args = jax.device_put((W, XS), (NamedSharding(mesh, EVERYWHERE), NamedSharding(mesh, DATA)))
    with jax.set_mesh(mesh):
        compiled = jax.jit(second_order(loss)).lower(*args).compile()
        got = compiled(*args)
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-4 * np.abs(expected).max())
    collectives = re.findall(
        r"= (\S.*?) (all-\w+|all-to-all|collective-permute)[-\w]*\(", compiled.as_text()
    )
    assert {kind for _, kind in collectives} == {"all-reduce"}
    assert not [
        shape for shape, _ in collectives if re.search(rf"\[({BATCH}|{BATCH // 8})\b", shape)
    ]


def test_rewrite_and_taylor_mode_around_a_shard_map():
    mesh = jax.make_mesh((8,), ("data",), (AxisType.Auto,))
    local = lambda t, xs: jax.lax.psum(jnp.tanh(t * xs).sum(), "data")
    f = lambda t: jax.shard_map(
        local, mesh=mesh, in_specs=(EVERYWHERE, DATA), out_specs=EVERYWHERE
    )(t, XS)
    expected = jax.hessian(lambda t: jnp.tanh(t * XS).sum())(0.5)
    for second in (prim.derivative(f, 2), jax.hessian(prim.rewrite(f))):
        np.testing.assert_allclose(jax.jit(second)(0.5), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "collective",
    [
        lambda y: jax.lax.ppermute(y, "data", [(i, (i + 1) % 8) for i in range(8)]),
        lambda y: 1 / jax.lax.psum(y, "data"),
    ],
    ids=["ppermute", "psum"],
)
def test_what_one_device_discards_another_may_keep(collective):
    mesh = jax.make_mesh((8,), ("data",), axis_types=(AxisType.Auto,))
    local = lambda x: jnp.where(x > 0, collective(jnp.exp(x)), 0)
    f = lambda x: jax.shard_map(local, mesh=mesh, in_specs=DATA, out_specs=DATA)(x).sum()
    ours, plain = (jax.jit(jax.grad(g))(XS[:8, 0]) for g in (prim.rewrite(f), f))
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
