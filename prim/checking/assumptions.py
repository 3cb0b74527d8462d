"""Check what the high-order operators assume of a function, and then what they give."""

from collections.abc import Callable, Iterator

import jax.numpy as jnp
import numpy as np

from prim.checking import derivatives
from prim.checking.report import Row
from prim.checking.trial import Trial, attempt, summary
from prim.graph.types import Array, Values
from prim.taylor.operators import MAX_ORDER, derivatives_up_to, laplacian

Pairs = Iterator[tuple[Values, Values]]  # results that the kind says are equal
Function = Callable[[Values], Values]

_ENTRIES = 8  # of the Laplacian's point: enough for each to carry only its own direction


def kind_rows(trial: Trial) -> list[Row]:
    """The op's values at other points, against what its kind says they must be."""
    kind = (trial.f.op and trial.f.op.kind) or ""
    if kind not in _PAIRS:
        return []

    def rows() -> Iterator[Row]:
        compiled, fields = trial.compile(lambda xs: trial.f(xs)), {"status": "ok"}
        for got, expected in _PAIRS[kind](trial, lambda xs: list(map(np.asarray, compiled(xs)))):
            fields = trial.compare(trial.out_names, got, expected)
            if fields["status"] == "failed":
                fields["note"] = f"it is not {kind}. Declare it with another kind, or with none"
                break
        yield trial.row("kind", 1, kind, **fields)

    return trial.guarded("kind", 1, rows)


def _along(trial: Trial, f: Function, *steps: dict[str, int]) -> list[Values]:
    """f at each of several points, given as how far each input moves along the direction."""
    triples = list(zip(trial.f.owners, trial.inputs, trial.direction))
    return [f([(x + step.get(o, 0) * v).astype(x.dtype) for o, x, v in triples]) for step in steps]


def _linear(trial: Trial, f: Function) -> Pairs:
    left, middle, right = _along(trial, f, *(dict.fromkeys(trial.f.owners, t) for t in (-1, 0, 3)))
    yield middle, [(3 * a + b) / 4 for a, b in zip(left, right)]


def _bilinear(trial: Trial, f: Function) -> Pairs:
    for owner in dict.fromkeys(trial.f.owners):
        left, middle, right = _along(trial, f, *({owner: t} for t in (-1, 0, 3)))
        yield middle, [(3 * a + b) / 4 for a, b in zip(left, right)]
        scaled = [x * -2 if o == owner else x for o, x in zip(trial.f.owners, trial.inputs)]
        yield f(scaled), [-2 * y for y in middle]


def _elementwise(trial: Trial, f: Function) -> Pairs:
    """Any two entries differ in some bit of their places, so each moves while the other stays."""
    before = f(trial.inputs)
    for i, (x, v) in enumerate(zip(trial.inputs, trial.direction)):
        if any(np.broadcast_shapes(x.shape, y.shape) != y.shape for y in before):
            raise ValueError(f"{trial.f.names[i]} does not broadcast to the shape of the result")
        places = np.arange(x.size).reshape(x.shape)
        for bit in range(2 * (x.size - 1).bit_length()):
            moves = (places >> (bit // 2)) % 2 == bit % 2
            moved = (x + moves * v * np.maximum(np.abs(x), 0.1) / 4).astype(x.dtype)
            after = f([*trial.inputs[:i], moved, *trial.inputs[i + 1 :]])
            yield [np.where(moves, a, b) for a, b in zip(before, after)], before


_PAIRS: dict[str, Callable[[Trial, Function], Pairs]] = {
    "linear": _linear,
    "bilinear": _bilinear,
    "elementwise": _elementwise,
}


def operator_rows(trial: Trial) -> list[Row]:
    """Derivatives along the direction, and a Laplacian in a few entries, against reverse mode."""
    if not trial.traceable:
        return []
    scalar, order = derivatives.projected(trial.f, trial.count), min(trial.order, MAX_ORDER)
    sizes = np.cumsum([0, *(x.size for x in trial.inputs)])
    chosen = trial.rng.permutation(sizes[-1])[: _ENTRIES * (order > 1)]
    flat = np.full(sizes[-1], len(chosen))
    flat[chosen] = range(len(chosen))
    slots = [s.reshape(x.shape) for s, x in zip(np.split(flat, sizes[1:-1]), trial.inputs)]

    def operators(point: Values, direction: Values) -> Values:
        def on_a_line(t: Array) -> Array:
            return scalar([x + t.astype(x.dtype) * v for x, v in zip(point, direction)])

        def in_entries(z: Array) -> Array:
            moved = [x + jnp.append(z, 0)[s].astype(x.dtype) for x, s in zip(point, slots)]
            return scalar([*moved, *point[trial.count :]])

        along = derivatives_up_to(on_a_line, order)(0.0)[1:]
        return [*along, *([laplacian(in_entries)(jnp.zeros(len(chosen)))] if len(chosen) else [])]

    def second(entry: int) -> float:
        unit = [(s == entry).astype(x.dtype) for s, x in zip(slots, trial.inputs)]
        unit += map(np.zeros_like, trial.point[trial.count :])
        return _paired(trial.reverse(trial.point, unit)[1], unit)

    got, error = attempt(lambda: trial.compile(operators)(trial.point, trial.direction))
    if error:  # the operators refuse some functions, such as those with a callback in a rule
        return [trial.row("derivative", 1, "rev", status="unavailable", note=summary(error))]
    cases = [
        ("derivative", k, _paired(g, trial.direction)) for k, g in enumerate(trial.gradients, 1)
    ]
    cases = cases[:order] + [("laplacian", 2, sum(map(second, range(len(chosen)))))]
    return [
        trial.row(mode, k, "rev", **trial.compare([" with ".join(trial.f.names)], [a], [b]))
        for a, (mode, k, b) in zip(got, cases)
    ]


def _paired(xs: Values, ys: Values) -> float:
    return sum(np.sum(np.asarray(x, complex) * y).real for x, y in zip(xs, ys))
