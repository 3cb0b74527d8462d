"""Declarations, the registry, and what a faulty rule is told."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import prim


def soft(x, beta=1.0):
    return jnp.logaddexp(beta * x, 0) / beta


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(wrt=("z",)), r"soft: wrt names 'z'.*Choose from: x, beta"),
        (dict(wrt="beta", attrs="beta"), r"wrt names 'beta', which is an attribute.*from: x\."),
        (dict(wrt=("x", "x")), "twice"),
        (dict(attrs=("gamma",)), r"attrs names 'gamma'.*x, beta"),
        (dict(kind="smooth"), "kind is 'smooth'.*linear, bilinear"),
        (dict(kind="bilinear", wrt="x"), "two inputs"),
        (dict(name="tanh"), "one of prim's ops"),
    ],
)
def test_a_bad_op_is_refused(options, message):
    with pytest.raises(prim.RuleError, match=message):
        prim.op(**options)(soft)


def test_a_bad_rule_is_refused():
    op = prim.op(soft, attrs="beta")
    with pytest.raises(prim.RuleError, match=r"soft: the double_grad rule.*no grad rule"):
        op.double_grad(lambda grad_x_grad: None)
    with pytest.raises(prim.RuleError, match=r"soft.*'g'.*x, beta, x_shape, out, out_grad\."):
        op.grad(lambda x, g: g)
    with pytest.raises(prim.RuleError, match="'grad_x_grad'"):
        op.grad(lambda grad_x_grad: None)
    op.grad(lambda out_grad: out_grad)
    with pytest.raises(prim.RuleError, match="soft already has the grad rule"):
        op.grad(lambda out_grad: out_grad)
    with pytest.raises(prim.RuleError, match=r"'grad_beta_grad'.*grad_x_grad"):
        op.double_grad(lambda grad_beta_grad: None)


def test_a_notebook_cell_can_run_again():
    def cell(slope):
        op = prim.op(soft, attrs="beta")
        op.grad(lambda out_grad: slope * out_grad)
        return op

    for slope in (2.0, 3.0):
        op = cell(slope)
        assert jax.grad(op)(1.0) == slope and prim.registry()[f"{__name__}.soft"] is op


def test_a_users_op_does_not_replace_ours():
    @prim.op
    def tanh(x):
        return x

    assert prim.registry()["tanh"] is prim.tanh
    with pytest.raises(TypeError):
        prim.registry()["tanh"] = tanh


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda out_grad: out_grad, "returned 1 result.*must return 2: one for each of x, y"),
        (lambda out_grad: (out_grad,) * 3, "returned 3 result"),
        (lambda out_grad: (out_grad[0], None), r"shape \(\) for x, which has shape \(3,\)"),
        (lambda out_grad: (jnp.stack([out_grad] * 2), None), r"shape \(2, 3\) for x"),
        (lambda out_grad: ([out_grad], None), "must mirror its input"),
        (lambda out_grad: ("zero", None), "returned a str for x"),
    ],
)
def test_a_result_that_does_not_fit_is_refused(rule, message):
    add = prim.op(lambda x, y: x + y)
    add.grad(rule)
    with pytest.raises(prim.RuleError, match=message):
        jax.grad(lambda x: add(x, x).sum())(jnp.ones(3))


def test_closing_over_a_tracer_is_refused():
    with pytest.raises(prim.RuleError, match="closes over.*Pass the value"):
        jax.grad(lambda w: prim.op(lambda x: x * w)(2.0))(1.0)


def test_a_traced_attribute_is_refused():
    with pytest.raises(TypeError, match="sum: axis must be known while tracing"):
        jax.jit(prim.sum)(jnp.ones(2), 0)


def test_a_wrong_keyword_lists_the_parameters():
    with pytest.raises(TypeError, match="sum: .*'axes'.*x, axis, dtype, keepdim"):
        prim.sum(1.0, axes=0)


def test_ops_pickle():
    assert pickle.loads(pickle.dumps(prim.index_add)) is prim.index_add


@pytest.mark.parametrize("package", ["prim", "composite_rules"])
def test_importing_changes_no_setting_and_starts_no_back_end(package):
    script = (
        f"import jax; before = dict(jax.config.values); import {package}, prim;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "jax.config.update('jax_num_cpu_devices', 3); assert len(jax.devices('cpu')) == 3"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
