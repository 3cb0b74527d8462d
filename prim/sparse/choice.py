"""Estimate each method's seconds, and choose the least. The choice changes no number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from prim.graph import bodies
from prim.graph.types import Arrays, Eqn, Jaxpr, Mask
from prim.graph.values import selected
from prim.sparse import costs, limits
from prim.sparse.blocks import Terms
from prim.sparse.compressed import LinearMap, Sparsity
from prim.sparse.costs import Seconds
from prim.sparse.indices import is_static
from prim.sparse.pattern.propagation import Pattern

Method = Literal["products", "coloring", "assembly"]
Finish = Callable[[Terms], Terms]
METHODS: tuple[Method, ...] = ("products", "coloring", "assembly")

_QUICK = 4  # seconds. An assembly that takes no more is analysed before the pattern.
_MARGIN = 1.5  # how many times quicker an assembly must be able to be, to be worth its analysis
_SLACK = 1.5  # how many times more entries a quicker method may store, if it lacks their pattern


@dataclass(frozen=True)
class Request:
    """One order of the derivative of a jaxpr in its active inputs.

    Attributes:
        is_sparse: whether the result should store its pattern's entries alone.
        is_inner: whether this order will be differentiated again.
        is_fixed: whether the pattern may not follow a traced index.
    """

    jaxpr: Jaxpr
    args: Arrays
    active: Mask
    order: int
    method: Method | Literal["auto"]
    is_sparse: bool
    is_inner: bool = False
    is_fixed: bool = False

    @property
    def inputs(self) -> int:
        return sum(aval.size for aval in selected(self.jaxpr.in_avals, self.active))

    @property
    def results(self) -> int:
        return sum(aval.size for aval in self.jaxpr.out_avals)


@dataclass(frozen=True)
class Estimate:
    """
    Attributes:
        seconds: None if the method does not apply.
        entries: None if it was not analysed. Its seconds are then the least that it might take.
        note: how it would work, or why it does not apply.
    """

    method: Method
    seconds: Seconds | None
    entries: int | None = None
    note: str = ""

    def __str__(self) -> str:
        if self.seconds is None:
            return f"{self.method:9}does not apply: {self.note}"
        times = f"{self.seconds.to_compile:.2g} s to compile, {self.seconds.to_run:.2g} s to run"
        if self.entries is None:
            return f"{self.method:9}at least {times}; not analysed further"
        return f"{self.method:9}{times}; {self.entries:,} entries{self.note and ', ' + self.note}"


@dataclass(frozen=True)
class Candidate:
    """A method after its analysis.

    Attributes:
        terms: traces its program. None if it does not apply, or was not analysed.
        opaque: the equations that it takes as dense, because it cannot follow single entries.
        is_loose: whether those or traced indices may have put many zeros in its pattern.
        widest: the equation that fills in the most.
    """

    estimate: Estimate
    terms: Callable[[], Terms] | None = None
    opaque: Sequence[Eqn] = ()
    is_loose: bool = False
    widest: Eqn | None = None
    error: limits.Inapplicable | None = None

    @property
    def total(self) -> float:
        return self.estimate.seconds.total if self.estimate.seconds else np.inf


class Choice(NamedTuple):
    order: int
    chosen: Candidate
    estimates: list[Estimate]


class NoMethod(Exception):
    """The forced method does not apply, or none does."""

    def __init__(self, candidates: list[Candidate]) -> None:
        self.candidates = candidates


@dataclass(frozen=True)
class Ways:
    """How the methods reach one order.

    Attributes:
        prepare: the function that assembly works on.
        assemble: its terms, from that function.
        linearize: the linear map that products run, and this order's terms from its Jacobian's.
        equations: the active ones of the function that assembly works on.
        linear: about that of the linear map.
        passes: about how many plain products it takes.
        follows_assembly: whether the order before was assembled, and so is sparse.
    """

    prepare: Callable[[], Jaxpr]
    assemble: Callable[[Jaxpr], Terms]
    linearize: Callable[[], tuple[LinearMap, Finish]]
    equations: int
    linear: costs.Size
    passes: int
    follows_assembly: bool = False


def choose(request: Request, ways: Ways) -> Choice:
    """A method is analysed only as far as it may still be the quickest."""
    if request.method == "assembly":
        found = [_assembly(request, ways, np.inf)]
    elif request.method != "auto":
        both, _ = _compressed(request, *ways.linearize())
        found = [candidate for candidate in both if candidate.estimate.method == request.method]
    else:
        found = _all_methods(request, ways)
    if not (usable := [candidate for candidate in found if candidate.terms]):
        raise NoMethod(found)
    if request.is_sparse or request.is_inner:
        fewest = min(candidate.estimate.entries or 0 for candidate in usable)
        usable = [c for c in usable if not c.is_loose or c.estimate.entries <= _SLACK * fewest]  # type: ignore[operator]
    return Choice(request.order, min(usable, key=lambda c: c.total), [c.estimate for c in found])


def _all_methods(request: Request, ways: Ways) -> list[Candidate]:
    linear = ways.linear
    plain, assembly = costs.of_products(linear, ways.passes), None
    least = costs.of_assembly(ways.linear, ways.equations, 0)
    is_quick = least.to_compile < max(_QUICK, costs.of_pattern(linear)) or ways.follows_assembly
    if is_quick and least.total < plain.total:
        assembly = _assembly(request, ways, plain.total)
        passes = (assembly.estimate.entries or 0) // max(1, ways.passes)
        colored = costs.of_products(
            linear, min(passes, ways.passes), assembly.estimate.entries or 0
        )
        rival = min(plain.total, colored.total + costs.of_pattern(linear))
        if assembly.terms and assembly.total < rival and not assembly.is_loose:
            bounds = Estimate("products", plain), Estimate("coloring", colored)
            return [*map(Candidate, bounds), assembly]
    linear_map, finish = ways.linearize()
    found, sparsity = _compressed(request, linear_map, finish)
    ways = replace(ways, linear=linear_map.size)
    is_open = assembly is None or not (assembly.terms or assembly.error)
    if is_open or not any(c and c.terms for c in (*found, assembly)):
        best = min(candidate.total for candidate in found)
        if any(candidate.is_loose for candidate in found) and (
            request.is_sparse or request.is_inner
        ):
            assembly = _assembly(request, ways, best, must_be_quicker=False)
        elif sparsity:
            assembly = _assembly(request, ways, best, sparsity.pattern.nonzeros)
    return [*found, assembly or Candidate(Estimate("assembly", least))]


def _refused(method: Method, error: limits.Inapplicable) -> Candidate:
    return Candidate(Estimate(method, None, note=error.reason), error=error)


def _compressed(
    request: Request, linear: LinearMap, finish: Finish
) -> tuple[list[Candidate], Sparsity | None]:
    """Plain and coloured products. A dense result gets a pattern only if that may save its time."""
    examples = linear.by_examples
    size, passes = (examples.size, examples.passes) if examples else (linear.size, linear.columns)
    entries, args = linear.rows * linear.columns, request.args
    plain = costs.of_products(size, passes)
    colored = costs.of_products(linear.size, 1)
    is_worth_it = (plain.total - colored.total) / 2 > costs.of_pattern(
        linear.size
    )  # it may be full
    is_wanted = request.is_sparse or request.method == "coloring" or entries > limits.LARGEST
    dense = Estimate("products", plain, entries, f"{passes:,} passes")
    whole = Candidate(dense, lambda: finish(linear.products(args, None)))
    if not is_wanted and (not is_worth_it or request.method == "products"):
        return [whole, Candidate(Estimate("coloring", colored))], None
    pattern = Pattern(linear.columns)
    try:
        sparsity = linear.sparsity(pattern, 0.95 if request.is_sparse else 0.5)
    except limits.TooFull as error:
        error.after = error.after or pattern.widest
        is_held = not request.is_sparse and not request.is_inner
        refusals = [_refused(method, error) for method in METHODS[:2]]
        refusals = [Candidate(c.estimate, is_loose=pattern.is_loose, error=error) for c in refusals]
        return [whole if is_held else refusals[0], refusals[1]], None
    stored = entries if sparsity.entries is None else len(sparsity.entries[0])
    facts = list(map(linear.origin_of, pattern.opaque)), pattern.is_loose, pattern.widest
    colored = costs.of_products(linear.size, sparsity.passes, stored * (stored < entries))
    estimate = Estimate("coloring", colored, stored, f"about {sparsity.passes:,} passes")
    coloring = Candidate(estimate, lambda: finish(linear.colored(args, sparsity)), *facts)
    if request.is_sparse and entries > limits.LARGEST:
        whole = _refused("products", limits.TooFull(entries))
    elif request.is_sparse or request.is_inner:
        plain = costs.of_products(size, passes, stored * (stored < entries))
        estimate = Estimate("products", plain, stored, dense.note)
        whole = Candidate(estimate, lambda: finish(linear.products(args, sparsity)), *facts)
    return [whole, coloring], sparsity


def _assembly(
    request: Request, ways: Ways, rival: float, numbers: float = 0, must_be_quicker: bool = True
) -> Candidate:
    """Its analysis is to find its blocks, within the work of a `rival` that takes so many seconds.

    It will make at least so many `numbers`.
    """
    least = costs.of_assembly(ways.linear, 0, numbers)
    if must_be_quicker and _MARGIN * least.total >= rival:
        return Candidate(Estimate("assembly", least))
    dense = request.results * request.inputs**request.order
    is_held = not request.is_sparse and not request.is_inner and rival < np.inf
    largest = max(2**23, 2 * dense) if is_held else np.inf  # products take little more than that
    budget = costs.numbers_in(rival / costs.EXPECTED_CALLS) + 2**20
    try:
        with limits.analysing(largest, budget) as analysis:
            jaxpr = ways.prepare()
            equations = costs.active_equations(jaxpr, request.active)
            least = costs.of_assembly(ways.linear, equations, numbers)
            if must_be_quicker and _MARGIN * least.total >= rival:
                return Candidate(Estimate("assembly", least))
            terms = ways.assemble(jaxpr)
    except limits.Inapplicable as error:
        return _refused("assembly", error)
    blocks = [term for some in terms for term in some]
    if request.is_fixed and not all(is_static(*term.indices) for term in blocks):
        return _refused("assembly", limits.Inapplicable("its pattern would follow traced indices"))
    entries = min(dense, sum(term.data.size for term in blocks))
    estimate = Estimate(
        "assembly", costs.of_assembly(ways.linear, equations, analysis.spent), entries
    )
    widest = next((term.summed_at for term in blocks if term.summed_at), None)
    is_loose = analysis.is_loose or any(map(bodies.form_of, analysis.opaque))
    return Candidate(estimate, lambda: terms, analysis.opaque, is_loose, widest)
