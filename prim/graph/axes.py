"""The axes that a primitive does not mix. Each function here is an `AxisRule` for the traits table.

An axis of a result and one of an operand are a *batch axis* if each entry of the result depends
only on the operand's entries of the same index there. A pair of unequal sizes is dropped later.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jax import lax

from prim.graph.types import Eqn, Shape

Pairs = Iterable[tuple[int, int]]  # (an axis of the result, an axis of the operand)
AxisRule = Callable[[Eqn, int, Shape, Shape], Pairs]  # with an operand's place and the shapes


def none(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    return ()


def entrywise(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    return zip(reversed(range(len(out))), reversed(range(len(x))))


def _without(count: int, axes: Iterable[int]) -> list[int]:
    return sorted(set(range(count)) - set(axes))


def mixing(which: str | Callable[[Eqn], Iterable[int]]) -> AxisRule:
    """All axes but some, which the result may keep, drop or add. A string names their parameter."""

    def rule(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
        rank = max(len(x), len(out))
        axes = eqn.params.get(which, -1) if isinstance(which, str) else which(eqn)
        others = _without(
            rank, [a % rank for a in (axes if isinstance(axes, Iterable) else [axes])]
        )
        return zip(*(others if len(s) == rank else range(len(s)) for s in (out, x)))

    return rule


def batch(core: int) -> AxisRule:
    """The axes before the last `core` of the first operand."""
    return lambda eqn, *_: [(a, a) for a in range(eqn.invars[0].aval.ndim - core)]


def padded(eqn: Eqn) -> list[int]:
    return [a for a, config in enumerate(eqn.params["padding_config"]) if any(config)]


def transformed(eqn: Eqn) -> range:
    return range(-len(eqn.params["fft_lengths"]), 0)


def windowed(eqn: Eqn) -> list[int]:
    names = "window_dimensions", "window_strides", "base_dilation"
    sizes = zip(eqn.params["padding"], *(eqn.params[name] for name in names if name in eqn.params))
    return [a for a, (padding, *steps) in enumerate(sizes) if any(padding) or set(steps) != {1}]


def broadcast(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    return zip(eqn.params["broadcast_dimensions"], range(len(x)))


def transpose(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    return enumerate(eqn.params["permutation"])


def reshape(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    order = eqn.params["dimensions"] or range(len(x))
    starts = lambda shape: [(math.prod(shape[:a]), n) for a, n in enumerate(shape)]
    old = dict(zip(starts([x[a] for a in order]), order))
    return [(b, old[start]) for b, start in enumerate(starts(out)) if start in old]


class Factor(NamedTuple):
    """The axes of one operand of a `dot_general`. The result's are paired, then each's free."""

    paired: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]


def factors_of(eqn: Eqn) -> list[Factor]:
    return [
        Factor(tuple(paired), tuple(_without(x.aval.ndim, (*summed, *paired))), tuple(summed))
        for x, summed, paired in zip(eqn.invars, *eqn.params["dimension_numbers"])
    ]


def product(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    paired, free, _ = factors_of(eqn)[i]
    return [*enumerate(paired), *enumerate(free, len(out) - len(free) if i else len(paired))]


def convolution(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    """The examples of the input, and the output features of the kernel."""
    *operands, result = eqn.params["dimension_numbers"]
    return [(result[i], operands[i][0])]


def triangular(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    """Each right-hand side is solved by itself."""
    columns = [len(out) - (1 if eqn.params["left_side"] else 2)] if i else []
    return [(a, a) for a in (*range(eqn.invars[0].aval.ndim - 2), *columns)]


class Indexing(NamedTuple):
    """The axes of what a gather reads or a scatter writes, paired with those of its operands."""

    windows: dict[int, int]  # with the array's
    positions: dict[int, int]  # with the indices'
    batches: dict[int, int]  # the array's axes that go with an axis of the indices
    indexed: tuple[int, ...]  # the array's axes that an index gives a start for


def indexing_of(eqn: Eqn) -> Indexing:
    numbers = lax.GatherDimensionNumbers(*eqn.params["dimension_numbers"])  # scatter's are alike
    array, indices = (atom.aval.ndim for atom in eqn.invars[:2])
    sliced = _without(array, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    others = _without(len(sliced) + indices - 1, numbers.offset_dims)
    return Indexing(
        dict(zip(numbers.offset_dims, sliced)),
        {b: a for a, b in enumerate(others)},
        dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)),
        tuple(numbers.start_index_map),
    )


def gather(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    windows, positions, batches, _ = indexing_of(eqn)
    if i:
        return positions.items()
    return [*windows.items(), *((list(positions)[k], a) for a, k in batches.items())]


def scatter(eqn: Eqn, i: int, x: Shape, out: Shape) -> Pairs:
    if i == 0:
        return entrywise(eqn, i, x, out)
    return indexing_of(eqn).batches.items() if i == 1 else [p[::-1] for p in gather(eqn, 0, x, out)]
