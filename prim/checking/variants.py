"""Compare every other way of taking a derivative with reverse mode."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking import derivatives
from prim.checking.comparison import Tolerance, compare
from prim.checking.precision import canonical, retried
from prim.checking.report import Row
from prim.checking.subject import Flat, without_rules
from prim.checking.trial import Trial, attempt
from prim.graph.types import Mask, Values

_REVERSE = "rev"


def linearity_rows(trial: Trial) -> list[Row]:
    """Forward mode and every higher order rely on a rule being linear in its cotangent."""
    if attempt(lambda: trial.gradients)[1]:
        return []
    factor = -128
    point = [*trial.inputs, *(factor * w for w in trial.point[trial.count :])]

    def rows() -> Iterator[Row]:
        got = [np.asarray(g) / factor for g in trial.reverse(point, trial.direction)[0]]
        fields = trial.compare(trial.f.names, got, trial.gradients[0])
        if fields["status"] == "failed":
            fields["note"] = "the rule is not linear in out_grad"
        yield trial.row("linearity", 1, _REVERSE, **fields)

    return trial.guarded("linearity", 1, rows)


def _variant(trial: Trial, mode: str, take: Callable[[Flat], Values]) -> list[Row]:
    """`take` gives a function's gradients of each order, with None for an order that it skips."""

    def rows() -> Iterator[Row]:
        for k, got in enumerate(take(trial.f), 1):
            if got is not None:
                fields = trial.compare(trial.names_at(k), got, trial.gradients[k - 1])
                yield trial.row(mode, k, _REVERSE, **fields)

    order = 1 if mode == "no jit" else trial.order
    return trial.guarded(mode, order, rows, lambda: take(without_rules(trial.f)))


def hessian_rows(trial: Trial) -> list[Row]:
    def take(f: Flat) -> Values:
        second = trial.compile(derivatives.forward_over_reverse(f, trial.count))
        return [None, second(trial.point, trial.direction)]

    return _variant(trial, "fwd of rev", take)


def transformed_rows(trial: Trial) -> list[Row]:
    """Without `jit`, under `vmap`, and under `jit` with the integer inputs traced too."""
    if not trial.traceable:
        return []
    point, direction, count = trial.point, trial.direction, trial.count
    neighbour = [(x * trial.rng.uniform(0.999, 1, x.shape)).astype(x.dtype) for x in trial.inputs]

    def eager(f: Flat) -> Values:
        return [derivatives.with_some_outputs(f, count, (True,) * len(trial.out_names), point)]

    def mapped(f: Flat) -> Values:
        return trial.reverse_of(derivatives.under_vmap(f, neighbour))(point, direction)

    def traced(f: Callable[..., Values]) -> Values:
        def run(integers: Values, *args: Values) -> Values:
            return derivatives.reverse(lambda xs: f(xs, integers), count, trial.order)(*args)

        return trial.compile(run)(list(map(np.array, trial.f.integers)), point, direction)

    rows = _variant(trial, "no jit", eager) + _variant(trial, "vmap", mapped)
    return rows + _variant(trial, "jit", traced) if trial.f.integers else rows


class _Absence(NamedTuple):
    order: int
    names: str  # of the absent cotangents
    run: Callable[[Values, Values], Values]  # (point, direction) -> the gradients without them
    zeroed: tuple[Values, Values]  # the point and the direction with zeros in their place


def absent_rows(trial: Trial) -> list[Row]:
    """Each subset of absent cotangents gives what zeros in their place give."""
    cases, args = list(_absences(trial)), (trial.point, trial.direction)
    if not cases:
        return []
    together = trial.compile(lambda *args: [case.run(*args) for case in cases])
    results, error = attempt(partial(together, *args))

    def rows(i: int, case: _Absence) -> Iterator[Row]:
        got = trial.compile(case.run)(*args) if error else results[i]
        expected = trial.reverse(*case.zeroed)[case.order - 1]
        fields = trial.compare(trial.names_at(case.order), got, expected)
        yield trial.row(f"no {case.names}", case.order, _REVERSE, **fields)

    return [
        row
        for i, case in enumerate(cases)
        for row in trial.guarded(f"no {case.names}", case.order, partial(rows, i, case))
    ]


def _absences(trial: Trial) -> Iterator[_Absence]:
    f, count = trial.f, trial.count

    def first_order(outputs: Mask, point: Values, _: Values) -> Values:
        return derivatives.with_some_outputs(f, count, outputs, point)

    for mask, names in _subsets(trial.names[count:], trial.names[count:]):
        point = [*trial.inputs, *(w * keep for w, keep in zip(trial.point[count:], mask))]
        yield _Absence(1, names, partial(first_order, mask), (point, trial.direction))
    if trial.order > 1:
        cotangents = lambda names: [f"grad_{name}_grad" for name in names]
        for mask, names in _subsets(cotangents(f.names), cotangents(f.owners)):
            direction = [v * (i < count and mask[i]) for i, v in enumerate(trial.direction)]
            run = partial(derivatives.with_some_inputs, f, mask)
            yield _Absence(2, names, run, (trial.point, direction))


def _subsets(names: Sequence[str], owners: Sequence[str]) -> Iterator[tuple[Mask, str]]:
    """Which arrays are present, and the names of the absent. Many arrays go by their owners."""
    labels = names if len(names) <= 4 else owners
    groups = list(dict.fromkeys(labels))
    sizes = range(1, len(groups)) if len(groups) <= 4 else (1, len(groups) - 1)
    for size in sizes:
        for absent in itertools.islice(itertools.combinations(groups, size), 8):
            yield tuple(label not in absent for label in labels), ", ".join(absent)


def narrow_rows(trial: Trial) -> list[Row]:
    """In the dtypes the caller gave. Run this under the caller's float64 setting."""
    inputs = list(map(canonical, trial.f.inputs))
    if all(x.dtype == wide.dtype for x, wide in zip(inputs, trial.inputs)):
        return []
    dtype = max((x.dtype for x in inputs), key=lambda dtype: float(jnp.finfo(dtype).eps))
    eps = float(jnp.finfo(dtype).eps)
    tolerance = Tolerance(max(trial.rtol or 0, 4e-3, 30 * eps), 10 * eps * trial.magnitude)

    def rows() -> list[Row]:
        likes = [*inputs, *jax.eval_shape(trial.f, inputs)] if trial.traceable else inputs
        narrow = lambda xs: [x.astype(a.dtype) for x, a in zip(xs, likes)] + xs[len(likes) :]
        got = trial.reverse_of(trial.f)(narrow(trial.point), narrow(trial.direction))
        return [
            trial.row(dtype.name, k, _REVERSE, **compare(trial.names_at(k), *pair, tolerance))
            for k, pair in enumerate(zip(got, trial.gradients), 1)
        ]

    return trial.guarded(dtype.name, trial.order, partial(retried, rows))
