"""Whose function, rule or op it is does not follow from a name or a file."""

import functools
import inspect
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.scipy import special

import prim

X = jnp.float32([[0.3, 0.6], [0.2, 0.7]])


def slope_7(wrap, function):
    """`function`, with a rule that says that each entry of its result has slope 7 in x[0, 0]."""
    if function in (jax.nn.logsumexp, jnp.linalg.norm):  # their defaults must stay static
        original = function
        function = functools.wraps(original)(lambda x: original(x))
        function.__signature__ = inspect.signature(lambda x: x)
    f = (jax.custom_vjp if wrap == "vjp" else jax.custom_jvp)(function)
    tangent = lambda t, out, *_: jnp.full_like(out, 7 * t[0, 0])
    if wrap == "vjp":
        f.defvjp(
            lambda x: (f(x), None), lambda _, g: (jnp.zeros((2, 2)).at[0, 0].set(7 * g.sum()),)
        )
    else:
        f.defjvps(tangent)
    return jax.jit(f) if wrap == "jit" else f


@pytest.mark.parametrize("wrap", ["jvp", "vjp", "jit"])
@pytest.mark.parametrize(
    "function",
    [
        jax.nn.softplus,
        jax.nn.relu,
        special.logit,
        special.i0,
        jax.nn.logsumexp,
        jnp.linalg.det,
        jnp.linalg.norm,
    ],
    ids=lambda function: function.__name__,
)
def test_a_rule_round_one_of_jaxs_functions_is_kept(function, wrap):
    f = lambda x: slope_7(wrap, function)(x).mean()
    decomposed = prim.decompose(prim.make_program(f, X))
    gradients = lambda x: (
        [jax.grad(g)(x) for g in (prim.rewrite(f), decomposed)]
        + [prim.value_grad_laplacian(f)(x)[1]]
    )
    np.testing.assert_allclose(jax.jit(gradients)(X), [[[7, 0], [0, 0]]] * 3)


def test_a_straight_through_relu_discards_nothing():
    relu = jax.custom_jvp(jax.nn.relu)
    relu.defjvps(lambda t, out, x: t)
    f = lambda t: relu(jnp.log(t))
    assert jax.grad(prim.rewrite(f))(0.5) == prim.derivative(f)(0.5) == 2


def test_a_rule_inside_a_function_with_a_name_of_jaxs():
    sigmoid = jax.custom_jvp(jax.nn.sigmoid)
    sigmoid.defjvps(lambda t, out, x: 0 * t)
    silu = jax.jit(functools.wraps(jax.nn.silu)(lambda x: x * sigmoid(x)))
    assert jax.grad(prim.rewrite(silu))(1.0) == pytest.approx(1 / (1 + np.exp(-1)))


def test_a_package_whose_name_starts_with_jax():
    file, namespace = jax.__path__[0] + "_tools" + os.sep + "nn.py", {}
    exec(compile("def _softmax(x): return 2 * x", file, "exec"), namespace)
    f = jax.custom_jvp(namespace["_softmax"])
    f.defjvps(lambda t, out, x: 7 * t)
    assert jax.grad(prim.decompose(prim.make_program(f, 1.0)))(1.0) == 7


def test_an_op_round_one_of_ours_is_the_users():
    mine = prim.op(prim.tanh)
    mine.grad(lambda out_grad: 7 * out_grad)
    assert prim.registry()["tanh"] is prim.tanh
    assert prim.derivative(mine)(0.0) == 7 and prim.derivative(jnp.tanh)(0.0) == 1
    linear = prim.op(prim.assign, kind="linear")
    linear.grad(lambda out_grad: 7 * out_grad)
    assert prim.derivative(linear)(0.0) == 7


def test_the_rule_of_a_composite_is_used():
    f = prim.op(lambda x: prim.sin(x), kind="composite")
    f.grad(lambda x, out_grad: 7 * x * out_grad)
    assert jax.grad(f)(1.0) == jax.grad(prim.rewrite(f))(1.0) == prim.derivative(f, 2)(1.0) == 7
    assert prim.check(f, 1.0, order=1, modes="rev").failures[0].rule


def read(x, i):
    return prim.index_select(x, i).sum()


def in_jvp(function, rule):
    f = jax.custom_jvp(function)
    f.defjvp(lambda xs, ts: (f(*xs), rule(ts[0], xs[1])))
    return f


def in_vjp(function, rule):
    f = jax.custom_vjp(function)
    f.defvjp(lambda x, i: (f(x, i), i), lambda i, g: (rule(g * jnp.ones(3), i) * jnp.ones(3), None))
    return f


def in_grad(function, rule):
    f = prim.op(lambda x, i: function(x, i), wrt="x")
    f.grad(lambda i, out_grad: rule(out_grad * jnp.ones(3), i) * jnp.ones(3))
    return f


@pytest.mark.parametrize("wrap", [in_jvp, in_vjp, in_grad])
def test_bounds_are_checked_in_a_custom_function_and_in_its_rule(wrap):
    x, total = jnp.ones(3), lambda x, i: x.sum()
    with pytest.raises(IndexError, match="index_select: index holds 3"):
        prim.with_bounds_checks(jax.jit(wrap(read, total)))(x, jnp.array([3]))
    checked = prim.with_bounds_checks(wrap(total, read))
    assert checked(x, jnp.array([3])) == 3
    np.testing.assert_array_equal(
        jax.grad(checked)(x, jnp.array([2])), jax.grad(wrap(total, read))(x, jnp.array([2]))
    )
    for f in (
        jax.grad(checked),
        jax.value_and_grad(prim.with_bounds_checks(jax.jit(wrap(total, read)))),
    ):
        with pytest.raises(IndexError, match="index holds 3"):
            f(x, jnp.array([3]))


@pytest.mark.parametrize(
    "around",
    [
        jax.checkpoint,
        lambda f: lambda x, i: prim.batch_mean(lambda row: f(x, row), jnp.stack([i, i]), 1),
    ],
    ids=["checkpoint", "batch_mean"],
)
def test_bounds_are_checked_in_a_region(around):
    with pytest.raises(IndexError, match="index_select: index holds 3"):
        prim.with_bounds_checks(around(read))(jnp.ones(3), jnp.array([3]))


@pytest.mark.parametrize("tool", [prim.rewrite, prim.with_bounds_checks])
def test_a_body_that_cannot_be_opened_gets_a_warning(tool):
    sealed = Primitive("sealed")
    sealed.def_abstract_eval(lambda x, jaxpr: x)
    f = lambda x: sealed.bind(x, jaxpr=jax.make_jaxpr(lax.sin)(x))
    with pytest.warns(UserWarning, match="cannot open sealed at .*test_library.py"):
        jax.eval_shape(tool(f), X)
