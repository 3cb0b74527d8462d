"""The checker finds planted faults, and says where they are."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim
from prim import cli

X, Y = jnp.array([0.3, -1.2, 0.8]), jnp.array([1.5, 0.4, -0.7])


def wave(fault=None):
    """sin(x) * y."""
    off = lambda name, factor: factor if fault == name else 1

    @prim.op(name="wave")
    def wave(x, y):
        return jnp.sin(x) * y

    @wave.grad
    def wave_grad(x, y, out_grad):
        g = jnp.clip(out_grad, -5, 5) if fault == "clipped" else out_grad
        one_entry = jnp.array([1, off("one entry", 1.001), 1])
        return off("sign", -1) * one_entry * g * y * jnp.cos(x), off("only y", 1.001) * g * jnp.sin(
            x
        )

    @wave.double_grad
    def wave_double_grad(x, y, out_grad, grad_x_grad, grad_y_grad):
        dx = 0 * x if grad_x_grad is None else grad_x_grad
        dy = (
            grad_y_grad
            if fault == "no None"
            else off("absent", 0) - 1
            if grad_y_grad is None
            else grad_y_grad
        )
        cos = jax.lax.stop_gradient(jnp.cos(x)) if fault == "order 3" else jnp.cos(x)
        return (
            out_grad * (off("missing term", 0) * dy * cos - dx * y * jnp.sin(x)),
            off("order 2", 1.001) * dx * out_grad * cos,
            off("forward", 2) * (dx * y * jnp.cos(x) + dy * jnp.sin(x)),
        )

    return wave


def test_right_rules_pass_every_kind_of_comparison():
    report = prim.check(wave(), X, Y, order=3)
    report.raise_if_failed()
    assert {row.status for row in report.rows} == {"ok"}
    assert {row.mode for row in report.rows} == {
        "rev",
        "fwd",
        "fwd of rev",
        "linearity",
        "no jit",
        "vmap",
        "float32",
        "derivative",
        "laplacian",
        "no grad_x_grad",
        "no grad_y_grad",
    }
    assert "finite differences" in str(report) and "<table" in report._repr_html_()
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("fault", "rule", "order", "name"),
    [
        ("sign", "wave_grad", 1, "x"),
        ("only y", "wave_grad", 1, "y"),
        ("missing term", "wave_double_grad", 2, "x"),
        ("order 2", "wave_double_grad", 2, "y"),
        ("forward", "wave_double_grad", 1, "x"),
        ("absent", "wave_double_grad", 2, None),
        ("order 3", "wave_double_grad", 3, None),
    ],
)
@pytest.mark.sweep(2)
def test_a_planted_fault_is_located(fault, rule, order, name):
    first = prim.check(wave(fault), X, Y, order=max(order, 2)).failures[0]
    assert (first.op, first.rule, first.order) == ("wave", rule, order)
    assert name in (None, first.mismatch.input)


def test_both_references_show_the_entry_and_both_values():
    report = prim.check(wave("one entry"), X, Y, order=1, modes=("rev",))
    assert {row.reference for row in report.failures} == {"jax.grad", "finite differences"}
    for row in report.failures:
        assert row.mismatch.entry == (1,)
        assert row.mismatch.got / row.mismatch.expected == pytest.approx(1.001, rel=1e-6)
    with pytest.raises(AssertionError, match=r"order 1.*wave_grad; input x, entry \(1,\): got"):
        report.raise_if_failed()


def test_a_rule_that_is_not_linear_or_that_raises():
    assert "not linear in out_grad" in str(prim.check(wave("clipped"), X, Y, order=1))
    first = prim.check(wave("no None"), X, Y).failures[0]
    assert first.rule == "wave_double_grad" and "TypeError" in first.note


def test_the_op_is_found_inside_a_function():
    faulty = wave("order 2")

    def model(params, x):
        step = lambda h, _: (prim.tanh(jax.vmap(faulty, (0, None))(h, params["w"])), None)
        return jax.lax.scan(step, jnp.stack([x, 2 * x]), length=2)[0].sum()

    report = prim.check(model, {"w": Y, "count": 3}, X, modes=("rev",))
    assert (report.failures[0].op, report.failures[0].rule) == ("wave", "wave_double_grad")
    assert "params['w']" in str(report)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda c: lambda x: jnp.sin(x * c),
        lambda c: jax.jit(lambda x: jax.lax.mul(x, c)),
        lambda c: lambda x: jax.lax.scan(lambda h, y: (h + y, h), np.float32(0), x * c)[0],
        lambda c: lambda x: jax.lax.scan(lambda h, _: (h * c, 0), x, length=2)[0],
    ],
)
@pytest.mark.sweep(3)
def test_a_numpy_constant_is_float32_again_afterwards(scaled):
    c, x = np.array([0.1, 0.2]), jnp.ones(2)
    f = scaled(c)
    prim.check(f, x, order=1).raise_if_failed()
    np.testing.assert_array_equal(jax.jit(lambda x: x * c)(x), np.float32(c), strict=True)


@pytest.mark.sweep(0)
def test_a_million_parameters():
    w = np.random.default_rng(0).normal(size=(1000, 1000)).astype("float32") / 30
    rows = np.array([1, 2])
    f = lambda w, x: prim.index_select(prim.tanh(prim.matmul(x, w)), rows)
    prim.check(f, w, jnp.ones(1000)).raise_if_failed()
    assert f(w, jnp.ones(1000)).shape == (2,)


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_a_callback_is_checked_by_differences_alone(factor):
    host = lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
    sine = prim.op(host)
    sine.grad(lambda x, out_grad: factor * out_grad * jnp.cos(x))
    report = prim.check(sine, X)
    assert report.ok == (factor == 1), report
    assert {row.status for row in report.rows if row.reference == "jax.grad"} == {"unavailable"}


def test_no_reference_is_not_ok():
    report = prim.check(prim.sqrt, -1.0)
    assert not report.ok and not report.failures
    with pytest.raises(AssertionError, match="no reference"):
        report.raise_if_failed()


def test_a_kink_is_left_to_jax():
    report = prim.check(jax.nn.relu, jnp.array([0.0, 1.0]))
    assert report.ok and "not smooth here" in str(report)


def test_functions_that_cannot_be_jitted_or_widened():
    prim.check(lambda x: x**3 if x > 0 else -x, 2.0).raise_if_failed()
    scanned = lambda x: jax.lax.scan(lambda c, v: (prim.tanh(c + v), None), np.float32(0), x)[0]
    prim.check(scanned, X).raise_if_failed()


def test_a_tiny_function_is_held_to_its_own_scale():
    tiny = prim.op(lambda x: 1e-20 * x**2)
    tiny.grad(lambda x, out_grad: 2.002e-20 * x * out_grad)
    assert not prim.check(tiny, X, order=1).ok


@pytest.mark.parametrize("options", [dict(order=0), dict(order=1.5), dict(modes=("back",))])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"check: {next(iter(options))} is"):
        prim.check(prim.exp, X, **options)


def test_the_command(capsys, monkeypatch):
    assert cli.main(["check", "exp", "--order", "1", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["ops"][0]["op"] == "exp" and "[1/1] exp ok" in printed.err
    faulty = prim.op(lambda x: jnp.exp(x))
    faulty.grad(lambda out_grad: out_grad)
    monkeypatch.setattr(cli, "registry", lambda: {"exp": faulty})
    assert cli.main(["check", "exp", "--order", "1"]) == 1
    with pytest.raises(SystemExit):
        cli.main(["check", "index_ad"])
    assert "Did you mean index_add" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_a_custom_vjp_that_computes_in_float32(factor):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    assert prim.check(lambda x: sine(x.astype("float32")), X, order=1).ok == (factor == 1)


@pytest.mark.parametrize(
    ("kind", "f", "args"),
    [
        ("elementwise", lambda x: jnp.tanh(x - x.mean()), [X]),
        ("elementwise", lambda x: x * x[::-1], [np.zeros(2) + [0, 1]]),
        ("elementwise", lambda x, y: x * y.sum(), [X, Y]),
        ("elementwise", lambda x: jnp.sin(x).sum(), [X]),
        ("linear", lambda x: x + 1e-3 * x**3, [0 * X]),
        ("linear", lambda x, y: x * y, [X, Y]),
        ("bilinear", lambda x, y: x * y + x, [X, Y]),
        ("bilinear", lambda x, y: x * jnp.abs(y), [X, Y]),
    ],
)
@pytest.mark.sweep(2)
def test_a_wrong_kind_fails(kind, f, args):
    report = prim.check(prim.op(f, kind=kind), *args, order=1, modes="rev")
    assert "kind" in {row.mode for row in report.failures}


def test_a_wrong_kind_inside_a_function_fails_through_the_operators():
    centred = prim.op(lambda x: jnp.tanh(x - x.mean()), kind="elementwise", name="centred")
    centred.grad(lambda x, out_grad: jax.vjp(lambda x: jnp.tanh(x - x.mean()), x)[1](out_grad)[0])
    report = prim.check(lambda x: jnp.sin(centred(x)).sum(), X)
    assert {"derivative", "laplacian"} <= {row.mode for row in report.failures}
    assert (report.failures[0].op, report.failures[0].mode) == ("centred", "kind")
