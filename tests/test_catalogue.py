"""What holds for every op in the registry, on its samples."""

import json
from operator import itemgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import composite_rules
import prim
from prim.checking import derivatives
from prim.checking.assumptions import kind_rows
from prim.checking.references import reverse_rows
from prim.checking.samples import all_samples
from prim.checking.subject import Subject
from prim.checking.trial import Trial
from prim.core.op import our_ops
from prim.graph import walker
from prim.graph.calls import call_of
from prim.program.decomposition import BASE_PRIMITIVES

OPS = sorted(our_ops())
each_op = pytest.mark.parametrize("name", OPS)


def subjects(name):
    return [Subject(prim.registry()[name], *sample) for sample in all_samples()[name]]


def up_to(order, f, dtype=np.float32):
    """A function that gives f's derivatives in reverse mode, and its argument."""
    inputs = [x.astype(np.complex64 if np.iscomplexobj(x) else dtype) for x in f.inputs]
    outs = jax.eval_shape(f, inputs)
    point = [*inputs, *(np.ones(out.shape, out.dtype) for out in outs)]
    if not inputs or not outs:
        return lambda point: [f(point[: len(inputs)])], point
    return lambda point: derivatives.reverse(f, len(inputs), order)(point, point), point


def test_every_op_is_public_and_has_samples_and_named_rules():
    assert sorted(all_samples()) == OPS
    for name in OPS:
        op = getattr(prim, name)
        assert name in prim.__all__ and ">>>" in op.__doc__
        for role in ("grad", "double_grad") if op.wrt else ():
            assert (
                getattr(composite_rules, f"{name}_{role}") is our_ops()[name].rules[role].function
            )
        assert op.wrt or "no derivative" in " ".join(op.__doc__.split())


@pytest.mark.slow
@each_op
@pytest.mark.sweep(50)
def test_checks(name):
    """In every mode and under every transformation, which the binding serves alike for all ops."""
    (args, kwargs), *_ = all_samples()[name]
    prim.check(prim.registry()[name], *args, kwargs=kwargs).raise_if_failed()
    for f in subjects(name)[1:]:
        check_rules(name, f, reverse_rows, kind_rows)


@each_op
def test_grad_and_double_grad(name):
    """Against finite differences. Paddle's cases below go on to order 3."""
    check_rules(name, subjects(name)[0], reverse_rows)


def check_rules(name, f, *checks):
    with jax.enable_x64(True):
        if our_ops()[name].wrt and f.inputs and jax.eval_shape(f, f.inputs):
            trial = Trial(f, 2, None, 0, True)
            prim.Report(
                name, tuple(row for rows in checks for row in rows(trial))
            ).raise_if_failed()


def primitives(jaxpr):
    for eqn in walker.equations(jaxpr):
        yield from primitives(call.flat()) if (call := call_of(eqn)) else [eqn.primitive.name]


@each_op
@pytest.mark.sweep(3)
def test_closed_under_differentiation_and_lowers_for_accelerators(name):
    for f in subjects(name):
        derivative, point = up_to(2, f)
        with jax.numpy_rank_promotion("raise"):
            assert set(primitives(jax.make_jaxpr(derivative)(point))) <= BASE_PRIMITIVES
        both = jax.jit(
            lambda point, f=f, derivative=derivative: (f(point[: len(f.inputs)]), derivative(point))
        )
        assert jax.export.export(both, platforms=("cuda", "tpu"))(point).mlir_module_serialized


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@each_op
@pytest.mark.sweep(3)
def test_half_precision_keeps_its_dtype(name, dtype):
    op, (args, kwargs) = prim.registry()[name], all_samples()[name][0]
    narrow = lambda x: x.astype(dtype) if getattr(x, "dtype", None) == np.float64 else x
    f = Subject(op, *jax.tree.map(narrow, (args, kwargs)))
    if not f.inputs or any(map(np.iscomplexobj, f.inputs)) or name in ("complex", "cast"):
        pytest.skip("its dtype does not come from a real input")
    derivative, point = up_to(2, f, dtype)
    with jax.numpy_dtype_promotion("strict"):
        outs = jax.eval_shape(f, point[: len(f.inputs)])
    assert {x.dtype for x in jax.tree.leaves((outs, jax.eval_shape(derivative, point)))} == {
        np.dtype(dtype)
    }


# Forward values from PaddlePaddle 3.3.1, and finite differences of its kernels along `direction`.
FILES = sorted((Path(__file__).parent / "cases").glob("paddle*.json"))
CASES = [case for path in FILES for case in json.loads(path.read_text())]


def moved(value, t):
    if isinstance(value, list):
        return [moved(item, t) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(moved(value["tuple"], t))
    array = np.array(value["array"], value["dtype"])
    return array + t * np.array(value["direction"]) if "direction" in value else array


def outputs(case, t):
    kwargs = {name: moved(value, t) for name, value in case["kwargs"].items()}
    return jax.tree.leaves(getattr(prim, case["op"])(*moved(case["args"], t), **kwargs))


@pytest.mark.parametrize("case", CASES, ids=itemgetter("op"))
def test_values_against_paddle(x64, case):
    values = jax.jit(lambda t: outputs(case, t))(0.0)
    for value, expected in zip(values, moved(case["out"], 0.0), strict=True):
        assert value.shape == expected.shape
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("case", [c for c in CASES if "derivatives" in c], ids=itemgetter("op"))
@pytest.mark.sweep(6)
def test_derivatives_against_paddle(x64, case):
    def probe(t):
        y = jnp.concatenate([out.ravel() for out in outputs(case, t) if out.dtype.kind == "f"])
        return jnp.sin(y) @ np.cos(1 + np.arange(len(y)))

    _, *got = jax.jit(prim.derivatives_up_to(probe, 3))(0.0)
    np.testing.assert_allclose(got, case["derivatives"], rtol=2e-5, atol=2e-5)
