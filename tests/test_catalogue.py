"""What holds for every op in the registry, on its samples."""

import json
from functools import lru_cache
from operator import itemgetter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from uncompiled import uncompiled

import composite_rules
import prim
from prim.checking import derivatives
from prim.checking.assumptions import kind_rows
from prim.checking.precision import canonical
from prim.checking.references import forward_rows, reverse_rows
from prim.checking.samples import all_samples
from prim.checking.subject import Subject
from prim.checking.trial import Trial, attempt
from prim.checking.variants import (
    absent_rows,
    hessian_rows,
    linearity_rows,
    narrow_rows,
)
from prim.core.op import our_ops
from prim.graph import walker
from prim.graph.calls import call_of
from prim.program.decomposition import BASE_PRIMITIVES

OPS = sorted(our_ops())
each_op = pytest.mark.parametrize("name", OPS)


def subjects(name):
    return [Subject(prim.registry()[name], *sample) for sample in all_samples()[name]]


def two_orders(f, count):
    """`derivatives.reverse` to order 2, with no products of its own to trace."""

    def first(point):
        outs, pullback = jax.vjp(f, point[:count])
        return [*pullback(point[count:])[0], *outs]

    def both(point, direction):
        gradient, pullback = jax.vjp(first, list(point))
        return [gradient, *pullback(list(direction))]

    return both


class QuickTrial(Trial):
    """The comparisons of `prim.check`, on traces that are not compiled."""

    def __init__(self, f):
        self.staged = jax.jit(two_orders(f, len(f.inputs)))
        super().__init__(f, order=2, rtol=None, seed=0, widen=True)

    def compile(self, f):
        return uncompiled(f)

    def reverse_of(self, f, order=None):
        return uncompiled(self.staged if f is self.f else two_orders(f, self.count))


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
@pytest.mark.sweep(0)
def test_checks(name):
    """`test_mode` compares the same modes. Here XLA compiles each."""
    for args, kwargs in all_samples()[name]:
        prim.check(prim.registry()[name], *args, kwargs=kwargs).raise_if_failed()


def vmap_rows(trial):
    """The integer inputs are traced too, unless they decide a shape."""
    f, integers = trial.f, list(map(np.array, trial.f.integers))
    if integers and attempt(lambda: jax.eval_shape(f, trial.inputs, integers))[1]:
        integers = []
    neighbour = [x * trial.rng.uniform(0.999, 1, x.shape) for x in trial.inputs]

    def run(integers, *args):
        mapped = derivatives.under_vmap(lambda xs: f(xs, integers), neighbour)
        return two_orders(mapped, trial.count)(*args)

    got = uncompiled(run)(integers, trial.point, trial.direction)
    return [
        trial.row("vmap", k, "rev", **trial.compare(trial.names, *pair))
        for k, pair in enumerate(zip(got, trial.gradients), 1)
    ]


def laplacian_rows(trial):
    """Taylor mode in every entry of the inputs, against the trace of reverse mode's Hessian."""
    f, seeds, trace = trial.f, trial.point[trial.count :], 0.0
    for i, x in enumerate(trial.inputs):
        for entry in np.ndindex(x.shape):
            for step in (1, 1j) if np.iscomplexobj(x) else (1,):
                unit = list(map(np.zeros_like, trial.point))
                unit[i][entry] = step
                trace += (trial.reverse(trial.point, unit)[1][i][entry] * step).real
    parts = [[x.real, x.imag] if np.iscomplexobj(x) else [x] for x in trial.inputs]
    of_parts = lambda parts: f([jax.lax.complex(*p) if p[1:] else p[0] for p in parts])
    outs = uncompiled(prim.laplacian(of_parts))(parts)
    got = sum(np.sum(out * seed).real for out, seed in zip(outs, seeds, strict=True))
    return [trial.row("laplacian", 2, "rev", **trial.compare(["inputs"], [got], [trace]))]


MODES = {
    "reverse": reverse_rows,
    "cotangents": lambda trial: linearity_rows(trial) + absent_rows(trial),
    "forward": forward_rows,
    "hessian": hessian_rows,
    "vmap": vmap_rows,
    "kind": kind_rows,
    "taylor": laplacian_rows,
}


@lru_cache(maxsize=1)
def trial_of(name, sample):
    """An op's modes run one after another, and share its traces."""
    with jax.enable_x64(True):
        trial = QuickTrial(subjects(name)[sample])
        _ = trial.gradients  # their size scales every mode's tolerance
    return trial


def modes_of(f, sample):
    if not f.inputs:
        return ["closure"]
    modes = [*(("reverse", "kind") if sample else MODES), "float32", "closure"]
    if f.op.kind not in ("linear", "bilinear", "elementwise"):
        modes.remove("kind")
    is_real = not any(map(np.iscomplexobj, f.inputs)) and f.name not in ("complex", "cast")
    return modes + ["float16", "bfloat16"] * (is_real and not sample)


@pytest.mark.parametrize(
    ("name", "sample", "mode"),
    [
        (f.name, i, mode)
        for op in OPS
        for i, f in enumerate(subjects(op))
        for mode in modes_of(f, i)
    ],
)
def test_mode(name, sample, mode):
    if mode in MODES:
        with jax.enable_x64(True):
            assert_ok(MODES[mode](trial_of(name, sample)))
    elif mode == "float32":
        trial = trial_of(name, sample)
        with jax.numpy_rank_promotion("raise"):
            assert_ok(narrow_rows(trial))
    elif mode == "closure":
        assert_closed_and_lowers(name, sample)
    else:
        assert_keeps_its_dtype(name, jnp.dtype(mode))


def assert_ok(rows):
    """A comparison may be left out only where plain JAX has no finite derivative to give."""
    lacks = ("NotImplementedError", "not finite")
    is_excused = lambda row: (
        (row.reference, row.status) == ("jax.grad", "unavailable") and row.note.startswith(lacks)
    )
    assert rows and not [row for row in rows if row.status != "ok" and not is_excused(row)]


def primitives(jaxpr):
    for eqn in walker.equations(jaxpr):
        yield from primitives(call.flat()) if (call := call_of(eqn)) else [eqn.primitive.name]


def assert_closed_and_lowers(name, sample):
    """Two orders of derivatives come down to the base primitives, and lower for accelerators."""
    f = subjects(name)[sample]
    staged, args = jax.jit(f), [[]]
    if f.inputs:
        trial = trial_of(name, sample)
        staged, args = trial.staged, [list(map(canonical, trial.point))] * 2
    with jax.numpy_rank_promotion("raise"):
        used = set(primitives(jax.make_jaxpr(staged)(*args)))
        assert used <= BASE_PRIMITIVES
        if "prim_host" not in used:  # a callback is lowered only beside its device
            assert jax.export.export(staged, platforms=("cuda", "tpu"))(
                *args
            ).mlir_module_serialized


def assert_keeps_its_dtype(name, dtype):
    narrow = lambda x: x.astype(dtype) if getattr(x, "dtype", None) == np.float64 else x
    f = Subject(prim.registry()[name], *jax.tree.map(narrow, all_samples()[name][0]))
    inputs = [x.astype(dtype) for x in f.inputs]
    with jax.numpy_dtype_promotion("strict"):
        point = [*inputs, *jax.eval_shape(f, inputs)]
        results = jax.eval_shape(two_orders(f, len(inputs)), point, point)
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype(dtype)}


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
def test_against_paddle(x64, case):
    values = uncompiled(lambda t: outputs(case, t))(0.0)
    for value, expected in zip(values, moved(case["out"], 0.0), strict=True):
        assert value.shape == expected.shape
        np.testing.assert_allclose(value, expected, rtol=1e-6, atol=1e-6)
    if "derivatives" in case:  # of sum(sin(y[i]) * cos(1 + i)), over all the floats y in the result
        floats = lambda t: [out for out in outputs(case, t) if out.dtype.kind == "f"]
        orders = uncompiled(prim.derivatives_up_to(floats, 3))(0.0)
        y, a, b, c = (np.concatenate([out.ravel() for out in outs]) for outs in orders)
        sin, cos = np.sin(y), np.cos(y)
        chained = [cos * a, cos * b - sin * a**2, cos * (c - a**3) - 3 * sin * a * b]
        got = np.array(chained) @ np.cos(1 + np.arange(len(y)))
        np.testing.assert_allclose(got, case["derivatives"], rtol=2e-5, atol=2e-5)
