import inspect

import jax
import jax.numpy as jnp
import pytest

import prim

X = jnp.array([2.0, 0.0, 1.0])


def test_it_names_the_op_the_line_and_the_entry_inside_jit_and_scan():
    def step(total, v):
        return total + jnp.sqrt(v), None

    found = prim.explain(jax.jit(lambda x: jax.lax.scan(step, 0.0, x)[0]), X)
    assert (found.ok, found.op, found.order, found.entry) == (False, "sqrt", 1, (1,))
    assert f"test_explainer.py:{inspect.getsourcelines(step)[1] + 1}" in str(found)
    assert "Remedy" in str(found)


@pytest.mark.parametrize(
    ("f", "op", "order"),
    [
        (lambda x: jnp.log(x - 1).sum(), "log", 0),
        (lambda x: (x**1.5).sum(), "pow", 2),
        (lambda x: jnp.where(x > 1, jnp.log(x), 0).sum(), "log", 1),
        (lambda x: jnp.linalg.norm(x - X), "norm", 1),
        (lambda x: prim.sqrt(x).sum(), "sqrt", 1),
        (lambda x: jnp.linalg.eigh(jnp.eye(3) + x[1] * jnp.ones((3, 3)))[1].sum(), "eigh", 1),
        (lambda x: jax.nn.softmax(x + jnp.log(X))[0] + jnp.arcsin(x[2]), "arcsin", 1),
    ],
)
def test_causes(f, op, order):
    found = prim.explain(f, X, order=2)
    assert (found.op.replace("asin", "arcsin"), found.order) == (op, order)
    assert "test_explainer.py" in found.source
    assert ("repeated eigenvalues" in found.remedy) == (op == "eigh")


def test_all_is_finite():
    assert "All is finite" in str(prim.explain(lambda x: (x**1.5).sum(), X))
    assert prim.explain(prim.rewrite(lambda x: jnp.where(x > 1, jnp.log(x), 0)), X, order=2).ok


def test_an_input_that_is_already_nan():
    found = prim.explain(lambda p: p["w"].sum(), {"w": X.at[2].set(jnp.nan)})
    assert (found.op, found.input, found.entry) == (None, "p['w']", (2,))


@pytest.mark.parametrize("tile", [1, 2])
def test_inside_an_operator_and_a_batch_mean(tile):
    def radius(z):
        return jnp.sqrt(z[0] ** 2 + z[1] ** 2)

    loss = lambda zs: prim.batch_mean(prim.laplacian(radius), zs, tile)
    found = prim.explain(loss, jnp.array([[1.0, 1.0], [0.0, 0.0]]))
    assert not found and found.op == "sqrt"
    assert f"test_explainer.py:{inspect.getsourcelines(radius)[1] + 1}" in found.source


def test_a_rule_that_fails_only_in_reverse_mode():
    found = prim.explain(lambda t: jnp.linalg.det(jnp.diag(jnp.array([t, t, 1, 1]))), 0.0, order=2)
    assert found.op == "det" and "rewrite" in found.remedy


@pytest.mark.parametrize("around", [lambda f: f, jax.jit, jax.checkpoint], ids=["", "jit", "remat"])
def test_a_rewritten_function_keeps_its_line_and_is_not_told_to_rewrite(around):
    def f(x):
        kept = jnp.where(x > 1, jnp.log(x), 0)
        return (kept + jnp.sqrt(x)).sum()

    found = prim.explain(prim.rewrite(around(f)), X)
    assert (found.op, found.entry) == ("sqrt", (1,))
    assert f"test_explainer.py:{inspect.getsourcelines(f)[1] + 2}" in found.source
    assert "rewrite" not in found.remedy and "rewrite" in prim.explain(f, X).remedy


def cross_entropy(x):
    return (jnp.maximum(x, 0) - x / 4 + jnp.log1p(jnp.exp(-jnp.abs(x)))).sum()


def guarded(x):
    return jnp.where(x == 0, 1, x / jnp.expm1(x)).sum()


@pytest.mark.parametrize(
    ("f", "ops"),
    [
        (cross_entropy, ["maximum", "abs"]),
        (guarded, ["where"]),
        (lambda x: jax.lax.map(lambda v: v * jnp.sign(v) + jax.nn.relu(v), x), ["sign", "relu"]),
        (lambda x: prim.clip(x, 0.0, 5.0), ["maximum"]),
        (lambda x: jnp.where(X > 0, jnp.abs(x), 0), []),  # padding
        (lambda x: jnp.abs(x[:, None] - x) + jax.nn.softplus(x), []),
        (prim.rewrite(guarded), []),
    ],
)
def test_ties(f, ops):
    assert [tie.op for tie in prim.explain(f, X).ties] == ops


def test_both_tools_give_the_line_of_a_tie():
    for found in prim.explain(cross_entropy, X), prim.check(cross_entropy, X, order=1):
        line = f"test_explainer.py:{inspect.getsourcelines(cross_entropy)[1] + 1}"
        assert found.ties[0].entry == (1,) and line in found.ties[0].source and line in str(found)


def test_an_infinite_numerator():
    found = prim.explain(lambda t: jnp.tanh(jnp.inf / t), 2.0)
    assert found.op == "div" and "infinite" in found.remedy and "divides" not in found.remedy


def test_a_product_over_duplicate_indices():
    f = lambda x: jnp.ones(2).at[jnp.array([0, 0, 1])].multiply(x)
    assert "rewrite" in prim.explain(f, X).remedy and prim.explain(prim.rewrite(f), X).ok
