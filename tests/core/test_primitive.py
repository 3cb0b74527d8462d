"""Ops under every ordering of JAX's transformations, against the same function in plain JAX."""

import itertools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transformations import DERIVATIVES, WRAPPERS, forward, repeat, while_loop

import prim


@prim.op(attrs="beta")
def soft(x, beta=1.0):
    return jnp.logaddexp(beta * x, 0) / beta


@soft.grad
def soft_grad(x, out_grad, beta):
    return out_grad * prim.sigmoid(beta * x)


def ours(t):
    x = prim.multiply(t, np.array([1.0, -2.0]))
    picked = prim.index_select(soft(x, 2.0), [1, 1, -2])
    return prim.matmul(prim.tanh(prim.index_add(x, [0, -1, 0], 0, picked)), x)


def plain(t):
    x = t * np.array([1.0, -2.0])
    picked = (jnp.log1p(jnp.exp(2 * x)) / 2)[np.array([1, 1, 0])]
    return jnp.tanh(x.at[np.array([0, 1, 0])].add(picked)) @ x


ALL = DERIVATIVES | WRAPPERS
# `hessian` is `jacfwd` of `jacrev`, which are `vmap` of `jvp` and of `grad`.
BASIC = [name for name in ALL if name not in ("jacfwd", "jacrev", "hessian")]
PAIRS = [pair for pair in itertools.product(BASIC, repeat=2) if set(pair) & {"grad", "jvp"}]
PAIRS += [("hessian", name) for name in ("vmap_shared", "scan")] + [("scan", "hessian")]


def deep_ordering(seed):
    rng = random.Random(seed)
    names = rng.choices([name for name in DERIVATIVES if name != "hessian"], k=4)
    names.insert(rng.randrange(4), list(WRAPPERS)[seed])
    return tuple(names)


@pytest.mark.parametrize("names", PAIRS + [deep_ordering(i) for i in range(6)], ids="-".join)
@pytest.mark.sweep(7)
def test_ordering(x64, names):
    functions = [ours, plain]
    for name in names:
        functions = list(map(ALL[name], functions))
    got, expected = jax.jit(lambda t: [f(t) for f in functions])(0.4)
    np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_forward_mode_through_while_loop(x64):
    got, expected = (jax.jit(repeat(forward, while_loop(f), 4))(0.4) for f in (ours, plain))
    np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_without_jit():
    np.testing.assert_allclose(jax.hessian(ours)(0.4), jax.jit(jax.hessian(plain))(0.4), rtol=1e-5)


def test_a_linear_op_can_be_transposed():
    transposed = jax.linear_transpose(lambda x: prim.index_select(x, [2, 2]), jnp.zeros(3))
    assert transposed(jnp.array([1.0, 2.0]))[0].tolist() == [0, 0, 3]


@pytest.mark.parametrize(
    "order", [("grad",), ("grad", "grad"), ("grad", "jvp"), ("jvp", "jvp", "grad"), ("grad",) * 3]
)
def test_no_more_matrix_products_than_plain_jax(order):
    def products(matmul, tanh):
        def f(weights, x):
            for w in weights:
                x = tanh(matmul(x, w))
            return x.sum()

        def loss(weights, x):
            g = lambda x: f(weights, x)
            for name in order:
                g = (lambda d: lambda x: (d(x) ** 2).sum())(DERIVATIVES[name](g))
            return g(x)

        compiled = jax.jit(jax.grad(loss)).lower([jnp.ones((8, 8))] * 3, jnp.ones((4, 8))).compile()
        return len(re.findall(r" dot\(", compiled.as_text()))

    assert 0 < products(prim.matmul, prim.tanh) <= products(jnp.matmul, jnp.tanh)
