"""Compare both modes with the two references: plain JAX, and finite differences."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from prim.checking import derivatives
from prim.checking.comparison import Fields, largest
from prim.checking.differences import central
from prim.checking.report import Mismatch, Row
from prim.checking.subject import without_rules
from prim.checking.trial import Trial, attempt, summary
from prim.graph.types import Values

_JAX, _DIFFERENCES = "jax.grad", "finite differences"
_COARSEST = float(np.finfo(np.float32).eps)  # in half precision, differences tell nothing


def reverse_rows(trial: Trial) -> list[Row]:
    def rows() -> Iterator[Row]:
        plain = partial(trial.reverse_of(without_rules(trial.f)), trial.point, trial.direction)
        yield from _against_jax(trial, "rev", trial.gradients, plain)
        if trial.eps > _COARSEST:
            yield from _unavailable(trial, "rev")
        else:
            yield trial.row("rev", 1, _DIFFERENCES, **_gradient_by_differences(trial))
            yield from _higher_gradients_by_differences(trial)

    return trial.guarded("rev", _first_order_that_raises(trial), rows)


def forward_rows(trial: Trial) -> list[Row]:
    ours = trial.compile(derivatives.forward(trial.f, trial.order))
    plain = trial.compile(derivatives.forward(without_rules(trial.f), trial.order))
    direction = trial.direction[: trial.count]

    def along(direction: Values) -> list[Row]:
        got = ours(trial.inputs, direction)
        trial.magnitude = max(trial.magnitude, largest(got))
        rows = _against_jax(trial, "fwd", got[1:], lambda: plain(trial.inputs, direction)[1:])
        if trial.eps > _COARSEST:
            return rows + _unavailable(trial, "fwd")
        slopes = _slopes(trial, lambda xs: ours(xs, direction)[:-1], trial.inputs, direction)
        return rows + [
            trial.row("fwd", k, _DIFFERENCES, **trial.compare(trial.out_names, got[k], *slope))
            for k, slope in enumerate(slopes, 1)
        ]

    def with_its_input(place: int, row: Row) -> Row:
        """Forward mode shows an output's entry. One input at a time finds whose it is."""
        if row.mismatch is None:
            return row
        for i, name in enumerate(trial.f.names):
            alone = along([v * (i == j) for j, v in enumerate(direction)])[place]
            if alone.mismatch:
                return _charged_to(name, alone, alone.mismatch)
        return _charged_to(" with ".join(trial.f.names), row, row.mismatch)

    rows = lambda: itertools.starmap(with_its_input, enumerate(along(direction)))
    return trial.guarded("fwd", 1, rows, lambda: plain(trial.inputs, direction))


def _charged_to(inputs: str, row: Row, mismatch: Mismatch) -> Row:
    note = f"the entry is of {mismatch.input}"
    return replace(row, mismatch=replace(mismatch, input=inputs), note=note)


def _against_jax(trial: Trial, mode: str, got: Any, reference: Callable[[], Any]) -> list[Row]:
    expected, error = attempt(reference)
    if error:
        return _unavailable(trial, mode, _JAX, summary(error))
    rows = []
    for k, pair in enumerate(zip(got, expected), 1):
        names = trial.names_at(k) if mode == "rev" else trial.out_names
        rows.append(trial.row(mode, k, _JAX, **trial.compare(names, *pair)))
    return rows


def _unavailable(
    trial: Trial,
    mode: str,
    reference: str = _DIFFERENCES,
    note: str = "the function computes in half precision",
) -> list[Row]:
    orders = range(1, trial.order + 1)
    return [trial.row(mode, k, reference, status="unavailable", note=note) for k in orders]


def _first_order_that_raises(trial: Trial) -> int:
    if not attempt(lambda: trial.gradients)[1]:
        return 1
    for k in range(1, trial.order):
        if attempt(partial(trial.reverse_of(trial.f, k), trial.point, trial.direction))[1]:
            return k
    return trial.order


def _slopes(
    trial: Trial, f: Callable[[Values], list[Values]], point: Values, direction: Values
) -> list[tuple[Values, Values]]:
    """For each of the lists that f gives: their slopes along the direction, and error bounds."""
    tree = jax.tree.structure(f(point))
    flat = central(lambda xs: jax.tree.leaves(f(xs)), point, direction, trial.eps)
    return list(zip(*(jax.tree.unflatten(tree, leaves) for leaves in flat)))


def _higher_gradients_by_differences(trial: Trial) -> Iterator[Row]:
    """Order k is the slope of order k - 1 along the direction, as Hessians are symmetric."""
    if trial.order > 1:
        lower = lambda point: trial.reverse(point, trial.direction)[:-1]
        for k, slope in enumerate(_slopes(trial, lower, trial.point, trial.direction), 2):
            fields = trial.compare(trial.names, trial.gradients[k - 1], *slope)
            yield trial.row("rev", k, _DIFFERENCES, **fields)


def _gradient_by_differences(trial: Trial) -> Fields:
    """One projection for each input."""
    scalar, point = trial.compile(derivatives.projected(trial.f, trial.count)), trial.point

    def along(i: int, v: np.ndarray) -> Fields:
        moved = lambda xs: [scalar([*point[:i], xs[0], *point[i + 1 :]])]
        expected, bounds = central(moved, [point[i]], [v], trial.eps)
        got = np.sum(np.asarray(trial.gradients[0][i]) * v).real
        return trial.compare([trial.names[i]], [got], expected, bounds)

    results = [along(i, trial.direction[i]) for i in range(trial.count)]
    for i, result in enumerate(results):
        if result["status"] == "failed":
            return result | _bisected(partial(along, i), trial.direction[i])
    return max(results, key=lambda result: result.get("error", np.inf))


def _bisected(along: Callable[[np.ndarray], Fields], direction: np.ndarray) -> Fields:
    """Halving a direction along which the comparison fails finds an entry to show."""

    def over(entries: np.ndarray, weights: np.ndarray) -> Fields:
        v = np.zeros_like(weights)
        v.flat[entries] = weights.flat[entries]
        return along(v)

    entries = np.arange(direction.size)
    while len(entries) > 1:
        first, second = np.array_split(entries, 2)
        entries = first if over(first, direction)["status"] == "failed" else second
    mismatch = over(entries, np.ones_like(direction)).get("mismatch")
    entry = tuple(map(int, np.unravel_index(entries[0], direction.shape)))
    return {"mismatch": replace(mismatch, entry=entry)} if mismatch else {}
