"""A plan: the traced program of a derivative, and what its analysis found."""

import itertools
import math
import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import numpy as np

from prim.graph import jaxprs
from prim.graph.types import Array, Arrays, Jaxpr, Shape
from prim.graph.values import selected
from prim.sparse import limits, orders, results
from prim.sparse.assembly.tiles import in_tiles
from prim.sparse.choice import Estimate, Method, NoMethod, Request
from prim.sparse.indices import is_static
from prim.sparse.rows import of_rows

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO
    from scipy.sparse import sparray


@dataclass(frozen=True)
class _Stored:
    """The entries of one array of the result. It lies at `starts` among all results and inputs."""

    sizes: Shape
    starts: Shape
    shape: Shape
    count: int
    indices: np.ndarray | None  # None is for all of them, or for traced ones


@dataclass(frozen=True, repr=False)
class Plan:
    """How a derivative is computed. Print it to see each method's estimate.

    Attributes:
        method: the one chosen: "products", "coloring" or "assembly".
        entries: how many are stored.
        estimates: for each order on the way, those of the methods.
    """

    method: Method
    entries: int
    estimates: dict[int, list[Estimate]]
    _methods: dict[int, Method]
    _fills_in: str | None
    _opaque: list[str]
    _stored: list[_Stored] | None
    _program: Jaxpr
    _structure: object = field(compare=False)

    @cached_property
    def pattern(self) -> "sparray | None":
        """The entries that are computed, as a boolean SciPy array of (results, inputs).

        Both are flat, in the order of `jax.tree.leaves`. At a higher order, the results are the
        entries of the order before. It is None if indices are traced.
        """
        from scipy.sparse import coo_array  # slow to import

        if self._stored is None:
            return None
        axes = []
        sizes = [
            max(p.starts[k] + p.sizes[k] for p in self._stored)
            for k in range(len(self._stored[0].sizes))
        ]
        for part in self._stored:
            flat = np.arange(part.count)
            if part.indices is not None and part.shape:
                flat = np.ravel_multi_index(tuple(part.indices.T), part.shape)
            axes.append(np.add(np.unravel_index(flat, part.sizes), np.c_[[*part.starts]]))
        *others, columns = np.concatenate(axes, 1)
        rows, shape = np.ravel_multi_index(others, sizes[:-1]), (math.prod(sizes[:-1]), sizes[-1])
        matrix = coo_array((np.ones(len(rows), bool), (rows, columns)), shape)
        return matrix.tocsr() if shape[0] <= limits.LARGEST // 8 else matrix

    def __repr__(self) -> str:
        lines = [f"Plan: {self.method}, {self.entries:,} entries"]
        for order, estimates in self.estimates.items():
            lines += [f"Order {order}"] * (len(self.estimates) > 1)
            lines += [f"{' *'[e.method == self._methods[order]]} {e}" for e in estimates]
        lines += [f"Fills in the most at {self._fills_in}"] * bool(self._fills_in)
        return "\n".join(lines + [f"Taken as dense: {where}" for where in self._opaque])


def analysed(name: str, request: Request, rows: np.ndarray | None) -> Plan:
    """It is traced by itself, so that no analysis leaves anything in the caller's trace."""
    found: list[results.Entries] = []
    choices = []
    jaxpr = request.jaxpr
    order = request.order
    xs = selected(request.jaxpr.in_avals, request.active)
    if rows is not None:
        jaxpr, order = of_rows(jaxpr, request.active, order, rows)

    def run(*args: Array) -> "list[Array | BCOO]":
        if order:
            terms, made = orders.derivative(
                replace(request, jaxpr=jaxpr, args=list(args), order=order)
            )
            found.extend(results.entries_of(terms, jaxpr.out_avals, xs, order))
            choices.extend(made)
        else:  # some rows of a gradient
            (y,) = jaxprs.evaluate(jaxpr, args)
            found.append(results.Entries(y.shape, y.ravel(), None))
        return [entries.sparse() if request.is_sparse else entries.dense() for entries in found]

    try:
        traced, shapes = jax.make_jaxpr(run, return_shape=True)(*jaxpr.in_avals)
    except (NoMethod, limits.TooFull) as error:
        raise _refusal(name, request, error) from None
    chosen = [choice.chosen for choice in choices]
    widest = next((candidate.widest for candidate in reversed(chosen) if candidate.widest), None)
    opaque = (limits.described(eqn) for candidate in chosen for eqn in candidate.opaque)
    return Plan(
        chosen[-1].estimate.method if chosen else "products",
        sum(e.data.size if request.is_sparse else math.prod(e.shape) for e in found),
        {choice.order: choice.estimates for choice in choices},
        {choice.order: choice.chosen.estimate.method for choice in choices},
        widest and limits.described(widest),
        list(dict.fromkeys(opaque)) if request.is_sparse else [],
        _layout(found, [[a.size for a in jaxpr.out_avals], *[[x.size for x in xs]] * order]),
        in_tiles(jaxprs.dce(traced)),
        jax.tree.structure(shapes),
    )


def _layout(found: list[results.Entries], sizes: list[list[int]]) -> list[_Stored] | None:
    if not all(is_static(entries.indices) for entries in found):
        return None
    sizes = sizes if len(sizes) > 1 else [[1], *sizes]
    spans = itertools.product(*(zip(some, itertools.accumulate(some, initial=0)) for some in sizes))
    return [
        _Stored(
            tuple(n for n, _ in span), tuple(k for _, k in span), e.shape, e.data.size, e.indices
        )
        for span, e in zip(spans, found)
    ]


def execute(name: str, plan: Plan, args: Arrays) -> Arrays:
    for where in plan._opaque:
        warnings.warn(
            f"{name}: prim cannot follow single entries through {where}, so it takes each of its "
            "results to depend on all the operands that it may. The values are right, and the "
            "pattern may hold zeros.",
            stacklevel=2,
        )
    outs = jaxprs.evaluate(plan._program, args, jaxprs.keeping_sources())
    return jax.tree.unflatten(plan._structure, outs)  # type: ignore[arg-type]


def _refusal(name: str, request: Request, error: NoMethod | limits.TooFull) -> Exception:
    errors = (
        [c.error for c in error.candidates if c.error] if isinstance(error, NoMethod) else [error]
    )
    if request.method != "auto" and isinstance(error, NoMethod):
        return ValueError(
            f'{name}: method is "{request.method}", which does not apply, because '
            f'{errors[0].reason}. Use another method, or "auto".'
        )
    others = "".join(
        f" Assembly does not apply, because {e.reason}."
        for e in errors[2:]
        if not isinstance(e, limits.TooFull)
    )
    return MemoryError(
        f"{name}: the result is not sparse enough to fit: {errors[0].reason}, and the limit is "
        f"{limits.LARGEST:,} numbers with their indices.{others} Ask for some of its rows with "
        "rows=, or keep sums over all the inputs apart with low_rank=True."
    )
