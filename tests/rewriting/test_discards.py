"""Padding changes no derivative. The reference is plain JAX on the data without its padding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import forward
from uncompiled import uncompiled

import prim
from prim.graph import walker

rng = np.random.default_rng(0)
ROWS, W = np.float32(rng.uniform(0.5, 1, (3, 4))), np.float32(rng.uniform(0.5, 1, 4))


def with_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (g(*xs), jax.jvp(f, xs, ts)[1]))
    return g


def with_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda *xs: (g(*xs), xs), lambda xs, ct: jax.vjp(f, *xs)[1](ct))
    return g


def with_grad(f):
    g = prim.op(lambda x, w: f(x, w))
    g.grad(lambda x, w, out_grad: jax.vjp(f, x, w)[1](out_grad))
    return g


def square(x):
    return x.reshape(-1, 2, 2) * np.float32([[3, 1], [1, 3]])


def attention(x, w):
    heads = (x * w).reshape(-1, 2, 1, 2)
    return jax.nn.dot_product_attention(heads, jnp.sin(heads), heads)


BODIES = {
    "entries": lambda x, w: jnp.log(x * w[0]) ** 2,
    "rows": lambda x, w: jnp.sqrt(x @ w),
    "reversed": lambda x, w: jnp.log(x[::-1] * w).reshape(-1)[::-1].reshape(x.shape),
}
# (rows, weights that all the rows share) -> a result for each row
LAYERS = {
    **{
        f"{name} {wrap.__name__}": wrap(body)
        for name, body in BODIES.items()
        for wrap in (with_jvp, with_vjp, with_grad)
    },
    "op with no rule": prim.op(BODIES["entries"]),
    "mapped rule": jax.vmap(with_vjp(BODIES["rows"]), (0, None)),
    "softmax": lambda x, w: jax.nn.softmax(jnp.log(x) * w),
    "inv": lambda x, w: jnp.linalg.inv(square(x * w)),
    "solve": lambda x, w: jax.vmap(jnp.linalg.solve, (0, None))(square(x), w[:2]),
    "solve with one matrix": lambda x, w: jnp.linalg.solve(jnp.diag(w) + 0.1, x.T).T,
    "slogdet": lambda x, w: jnp.linalg.slogdet(square(x * w))[1],
    "our solve": lambda x, w: prim.solve(square(x), w.reshape(1, 2, 2)),
    "our det": lambda x, w: prim.det(square(x * w)),
    "cholesky": lambda x, w: jnp.linalg.cholesky(square(x * w)),
    "eigvalsh": lambda x, w: jnp.linalg.eigvalsh(square(x * w)),
    "convolution": lambda x, w: lax.conv(x[:, None], w[None, None], (1,), "SAME"),
    "causal convolution": lambda x, w: (
        lax.conv(x.T[None], jnp.outer(w, w[:2])[None], (1,), "VALID")[0]
        .T[:, 0]
        .at[:]
        .get()[np.arange(len(x)).clip(1) - 1]
    ),
    "running": lambda x, w: lax.cumlogsumexp(x * w) + jnp.cumprod(x * w, 0),
    "segment_max": lambda x, w: jax.ops.segment_max(
        (x * w).ravel(), np.arange(x.size) // 4, len(x)
    ),
    "multiply": lambda x, w: (
        (x * w).at[np.arange(len(x)), 0].multiply(x[:, 1], unique_indices=True)
    ),
    "layer_norm": lambda x, w: prim.layer_norm(x, [4], w, w),
    "attention": attention,
}


def derivatives(loss, x):
    """Of orders 1 and 2, in reverse mode and in Taylor mode."""
    gradient = jax.grad(prim.rewrite(loss), (0, 1))
    second = jax.grad(lambda x, w: gradient(x, w)[1] @ w, (0, 1))
    return gradient(x, W), second(x, W), prim.derivative(lambda t: loss(x + t * x, W + t), 2)(0.0)


def reference(loss, x):
    gradient = jax.grad(loss, (0, 1))
    second = jax.grad(lambda x, w: gradient(x, w)[1] @ w, (0, 1))
    along = jax.grad(jax.grad(lambda t: loss(x + t * x, W + t)))(0.0)
    pad = lambda pair: (jnp.pad(pair[0], [(0, 1), (0, 0)]), pair[1])
    return pad(gradient(x, W)), pad(second(x, W)), along


def assert_close(got, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-3, 2e-4, False), got, expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sweep(5)
def test_a_padded_row(name):
    loss = lambda x, w: jnp.sin(LAYERS[name](jnp.sqrt(x), w)[:3]).sum()
    ours, expected = (
        uncompiled(lambda x: derivatives(loss, x)),
        uncompiled(lambda x: reference(loss, x))(ROWS),
    )
    for padding in (0, -1):  # a singular matrix or logits of -inf, and NaN
        assert_close(ours(np.pad(ROWS, [(0, 1), (0, 0)], constant_values=padding)), expected)


def attend(scores, masked):
    def loss(x, w):
        h, keep = jnp.sqrt(x) * w, np.arange(len(x)) < 3
        return jnp.where(keep[:, None], jnp.sin(scores(masked(h @ h.T, keep), keep) @ h), 0).sum()

    return loss


softmax = lambda logits, keep: jax.nn.softmax(logits)
keeps = lambda x: np.arange(len(x))[:, None] < 3
MASKS = {
    "boolean column": lambda x, w: (jnp.sqrt(x) @ jnp.outer(w, w) * keeps(x)).sum(),
    "constant column": lambda x, w: (
        jnp.sin(jnp.sqrt(x) @ jnp.outer(w, w)) * np.float32(keeps(x))
    ).sum(),
    "in a product": lambda x, w: np.float32(keeps(x))[:, 0] @ jnp.sqrt(x) @ w**2,
    "on the other factor": lambda x, w: (jnp.sqrt(x) * (jnp.cos(x * w) * keeps(x))).sum(),
    "index out of range": lambda x, w: jnp.sin(
        jax.ops.segment_sum(jnp.sqrt(x) * w, np.arange(len(x)), 3)
    ).sum(),
    "keys at -inf": attend(softmax, lambda s, keep: jnp.where(keep & keep[:, None], s, -jnp.inf)),
    "keys with a bias": attend(softmax, lambda s, keep: (s + jnp.where(keep, 0, -1e9)) / 2),
    "keys by where=": attend(lambda s, keep: jax.nn.softmax(s, where=keep), lambda s, keep: s),
    "keys in dot_product_attention": lambda x, w: jax.nn.dot_product_attention(
        *[(jnp.sqrt(x) * w)[None, :, None]] * 3, key_value_seq_lengths=np.int32([3])
    )[0, :3].sum(),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sweep(2)
def test_a_mask(name):
    got = uncompiled(lambda x: derivatives(MASKS[name], x))(np.pad(ROWS, [(0, 1), (0, 0)]))
    assert_close(got, uncompiled(lambda x: reference(MASKS[name], x))(ROWS))


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda c: jnp.diag(jnp.sqrt(c)).sum(), [[4, -1], [-1, 4]], np.eye(2) / 4),
        (lambda x: jnp.sqrt(x).at[0].subtract(1.0)[0], [1, -1], [0.5, 0]),
        (
            lambda x: jnp.ones(2).at[np.array([0, 1, 0, 1])].multiply(jnp.sqrt(x))[0],
            [1, -1, 4, 0],
            [1, 0, 0.25, 0],
        ),
        (lambda x: lax.pad(jnp.sqrt(x), 0.0, [(0, -1, 0)]).sum(), [1, -1], [0.5, 0]),
    ],
)
def test_moves(f, x, expected):
    np.testing.assert_allclose(jax.grad(prim.rewrite(f))(np.float32(x)), expected)


@pytest.mark.parametrize("wrap", [jax.custom_jvp, jax.custom_vjp, prim.op])
def test_a_rule_that_mixes_entries_where_its_function_does_not(wrap):
    f = wrap(lambda x: 2 * x)
    if wrap is jax.custom_jvp:
        f.defjvp(lambda xs, ts: (f(*xs), ts[0][::-1]))
    elif wrap is jax.custom_vjp:
        f.defvjp(lambda x: (f(x), None), lambda _, g: (g[::-1],))
    else:
        f.grad(lambda out_grad: out_grad[::-1])
    loss, x = lambda x: f(jnp.sqrt(x))[0], np.float32([1, 4])
    assert jax.grad(prim.rewrite(loss))(x).tolist() == [0, 0.25]
    assert prim.value_grad_laplacian(loss)(x)[1].tolist() == [0, 0.25]


def test_a_weight_that_underflows_by_itself_discards_nothing():
    f = lambda t: jnp.exp(jnp.log(t)) * jnp.sqrt(t)
    assert not np.isfinite(forward(prim.rewrite(f))(0.0))


@pytest.mark.parametrize(
    "use",
    [
        lambda h: sum(part.sum() for part in jnp.split(h, 2)),
        lambda h: h[0] @ h[1:].sum(0),
        lambda h: (h @ np.ones((2, 3)))[:, 0].sum(),
    ],
    ids=["split", "slices", "one output"],
)
def test_a_value_that_is_used_whole_gets_no_mask(use):
    jaxpr = jax.make_jaxpr(prim.rewrite(lambda x: use(jnp.log(x))))(np.ones((4, 2)))
    steps = [eqn for eqn in walker.equations(jaxpr) if eqn.primitive.name in ("log", "select_n")]
    assert steps[0].primitive.name == "log"
    assert not [eqn for eqn in steps[1:] if eqn.invars[-1] is steps[0].outvars[0]]


def test_an_operand_that_only_a_library_rule_reads_is_not_discarded():
    def root(a):
        newton = lambda g, x: jax.lax.fori_loop(0, 12, lambda _, x: x - g(x) / (3 * x**2 + 1), x)
        solve = lambda g, y: y / g(jnp.ones_like(y))
        return jax.lax.custom_root(lambda x: x**3 + x - a, jnp.ones_like(a), newton, solve)

    f = lambda a: jax.vmap(root)(a)[:, :2].sum()
    found = jax.grad(prim.rewrite(f))(jnp.full((2, 3), 2.0))  # each root is 1
    np.testing.assert_allclose(found, [[0.25, 0.25, 0]] * 2, 1e-6)
