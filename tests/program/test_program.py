import shutil
import subprocess
import sys
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from transformations import repeat

import prim
from prim import cli

close = np.testing.assert_allclose
INDEX = np.array([0, -1, 0])
X, VALUE = jnp.array([0.1, 0.2]), jnp.array([0.3, -0.4, 0.5])


def added(x, value):
    return prim.sum(prim.tanh(prim.index_add(x, INDEX, 0, value)))


def test_index_put():
    f = lambda x, value: prim.sum(prim.index_put(x + 1, ([0, 1, 3],), value))
    args = jnp.zeros((4, 2, 5)), jnp.ones(5)
    p = prim.make_program(f, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args))
    backward = prim.append_backward(p)
    loss, grads = jax.jit(backward)(*args)
    assert (
        loss == 40
        and grads["x"][:, 0, 0].tolist() == [0, 0, 1, 0]
        and grads["value"].tolist() == [6] * 5
    )
    assert (
        backward.outputs[1]["value"]
        == backward.inputs["value"]
        == jax.ShapeDtypeStruct((5,), "float32")
    )
    pruned = prim.append_backward(p, no_grad_set={"x"})
    assert pruned(*args)[1]["x"] is None
    assert [prim.decompose(q).op_names.count("scatter") for q in (backward, pruned)] == [2, 1]


def test_integer_gradients(x64):
    x = np.array([1], "int64")
    p = prim.make_program(lambda x: repeat(prim.increment, x, 4), x)
    backward = prim.gradients(p, ["x"])
    assert p(x).tolist() == [5]
    np.testing.assert_array_equal(backward(x)["x"], x, strict=True)
    names = prim.decompose(backward).op_names
    assert "scale" in names and not any("increment" in name for name in names)
    index = INDEX.copy()  # JAX remembers the dtype it gave an array, after x64 is off again
    mixed = prim.make_program(lambda n: (3 * n[index]).sum() * 2.0 + X[n[0]], np.array([1, 2]))
    assert prim.gradients(mixed, "n")(np.array([1, 2]))["n"].tolist() == [12, 6]
    with pytest.raises(TypeError, match="reaches max.*as a float"):
        prim.gradients(prim.make_program(lambda n: jnp.maximum(n, 0), x), ["n"])


def test_the_second_backward_of_index_add():
    first = prim.gradients(prim.make_program(added, X, VALUE), ["value"])
    second = prim.gradients(first, ["x"])
    assert "index_add_double_grad" in second.op_names and "sum" not in second.op_names
    names = prim.decompose(second, whitelist=["index_add_double_grad"]).op_names
    assert names[names.index("full") + 1] == "index_add"
    assert {"full", "index_add"} <= set(prim.decompose(second).op_names)
    plain = lambda x, value: jnp.tanh(x.at[INDEX].add(value)).sum()
    expected = jax.grad(lambda x: jax.grad(plain, 1)(x, VALUE).sum())(X)
    for program in (second, prim.decompose(second)):
        close(program(X, VALUE)["x"], expected, rtol=1e-5)


def model(params, x, unused):
    def step(h, w):
        return lax.cond(
            h[0] > 0,
            prim.silu,
            jnp.sin,
            jax.checkpoint(lambda h: prim.index_select(h, [1, 0]))(h) * w,
        ), None

    return lax.scan(step, x, params["layers"][0])[0] @ params["out"]


ARGS = {"layers": [jnp.arange(6.0).reshape(3, 2), X], "out": X}, X, X


def test_paths_control_flow_and_unreached_inputs():
    p = prim.make_program(model, *ARGS)
    expected = jax.grad(model)(*ARGS)
    for backward in (
        prim.append_backward(p),
        prim.decompose(prim.append_backward(p)),
        prim.append_backward(prim.decompose(p)),
    ):
        grads = backward(*ARGS)[1]
        assert grads["unused"] is None and grads["params"]["layers"][1] is None
        close(grads["params"]["layers"][0], expected["layers"][0], rtol=1e-5)
    some = prim.append_backward(p, ["params['out']", "params.layers"], ["params/layers/0"])(*ARGS)[
        1
    ]
    assert some["params.layers"] is None
    close(some["params['out']"], expected["out"], rtol=1e-5)
    assert "silu" in p.op_names and "silu" not in prim.decompose(p).op_names
    assert "silu(" in repr(p)


def test_target_gradients():
    p = prim.make_program(lambda x: {"a": x**2, "b": 3 * x}, X)
    close(prim.gradients(p, ["x"])(X)["x"], 2 * X + 3)
    for seeds in ({"a": [1.0, 0.0], "b": None}, [np.array([1.0, 0.0]), None]):
        close(prim.gradients(p, ["x"], seeds)(X)["x"], [3.2, 3])


def test_blacklist_whitelist_and_repeats():
    p = prim.make_program(
        lambda x: (jnp.cos(x), prim.silu(x) * prim.silu(x) + prim.softmax(x))[1], X
    )
    assert prim.decompose(p, blacklist=["silu", "softmax"]).op_names == [
        "silu",
        "mul",
        "softmax",
        "add",
    ]
    assert prim.decompose(p, ["silu"], ["silu"]).op_names == ["silu", "mul", "softmax", "add"]
    names = prim.decompose(p, whitelist=["softmax"]).op_names
    assert "silu" in names and "softmax" not in names
    close(prim.decompose(p)(X), p(X), rtol=1e-6)


def test_the_listing():
    p = prim.append_backward(prim.make_program(lambda x: prim.sum(prim.exp(x), 0), X))
    assert repr(p).splitlines() == [
        "program_grad(x: f32[2]):",
        "  v1: f32[2] = exp(x)",
        "  v2: f32[] = sum(v1, axis=0)",
        "  v3: f32[2] = sum_grad(1)",
        "  v4: f32[2] = exp_grad(v1, v3)",
        "  return (v2, {'x': v4})",
    ]


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_the_graph_tells_rules_apart_and_escapes_names():
    key = '<b>&amp;"\\N'
    p = prim.make_program(lambda x: prim.exp(x[key]) ** 2, {key: X})
    svg = ElementTree.fromstring(prim.gradients(prim.gradients(p, "x"), "x")._repr_svg_())
    nodes = {
        g.find("{*}text").text: g[1].get("fill") for g in svg.iterfind(".//{*}g[@class='node']")
    }
    assert f"x[{key!r}]" in nodes
    assert len({nodes[name] for name in ("exp", "exp_grad", "exp_double_grad")}) == 3


def test_without_graphviz_there_is_only_the_listing(monkeypatch):
    p = prim.make_program(prim.exp, X)
    monkeypatch.setenv("PATH", "")
    assert p._repr_svg_() is None
    monkeypatch.setitem(sys.modules, "graphviz", None)
    assert p._repr_svg_() is None


def test_an_exported_second_derivative_runs_without_prim(tmp_path):
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), "float32")
    p = prim.make_program(lambda x: prim.tanh(prim.index_select(x, [1], axis=1)), shape)
    second = prim.gradients(prim.gradients(p, ["x"]), ["x"])
    expected = -2 * np.tanh(1) / np.cosh(1) ** 2
    close(second(jnp.ones((3, 2)))["x"], [[0, expected]] * 3, rtol=1e-5)
    exported = second.export()
    assert exported.platforms == ("cpu", "cuda", "tpu")
    (tmp_path / "second").write_bytes(exported.serialize())
    script = (
        "import sys, jax, numpy as np;"
        "f = jax.export.deserialize(bytearray(open('second', 'rb').read()));"
        "print(f.call(np.ones((5, 2), 'float32'))['x'][4, 1]); assert 'prim' not in sys.modules"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True
    )
    close(float(printed.stdout), expected, rtol=1e-5)


def test_a_long_program_hits_no_recursion_limit():
    p = prim.make_program(lambda x: repeat(prim.exp, x, 1500), 0.0)
    assert len(prim.decompose(prim.append_backward(p)).op_names) >= 2999
    assert "more lines" in repr(p)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: prim.gradients(p, ["y"]), ValueError, "inputs names 'y'.*x, value"),
        (
            lambda p: prim.append_backward(p, no_grad_set=["y"]),
            ValueError,
            "no_grad_set names 'y'.*x, value",
        ),
        (
            lambda p: prim.decompose(p, ["tan_h"]),
            ValueError,
            "blacklist names 'tan_h'.*index_add, tanh, sum",
        ),
        (
            lambda p: prim.append_backward(prim.gradients(p, "x")),
            ValueError,
            r"scalar.*float32\[2\]",
        ),
        (lambda p: prim.gradients(p, "x", X), ValueError, r"shape \(2,\) for out"),
        (lambda p: p(X, X), ValueError, r"value has shape \(2,\).*value: float32\[3\]"),
        (lambda p: p(X), TypeError, "x, value"),
        (lambda p: p(X, INDEX), TypeError, "value has dtype int"),
        (lambda p: p.export(["gpu"]), ValueError, "cpu, cuda"),
        (lambda p: prim.gradients(added, "x"), TypeError, "make_program"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(prim.make_program(added, X, VALUE))


def test_show(capsys):
    assert cli.main(["show", "index_add"]) == 0
    _, grad, double_grad = capsys.readouterr().out.split("\n\n")
    assert "= index_select(out_grad, index" in grad and "= index_add(grad_x_grad" in double_grad


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        ("matmul", "is written by hand"),
        ("i0", "comes from a closed form"),
        ("gammainc", "comes from a closed form"),
        ("cross_entropy", "comes from differentiating the composite"),
        ("floor", "is zero"),
        ("one_hot", "does not exist"),
    ],
)
def test_show_says_how_each_rule_came_about(name, origin, capsys):
    assert cli.main(["show", name]) == 0
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("#")]
    assert notes == [f"# {name}_grad {origin}.", f"# {name}_double_grad {origin}."]
