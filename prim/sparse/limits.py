"""When sparsity is no help: how large an array may be, and the errors that say so."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jax.extend import source_info_util

from prim.core.errors import RuleError
from prim.graph.equations import name_of
from prim.graph.types import Eqn

LARGEST = 2**30  # numbers in one array, each index counted as one
LARGEST_DENSE = 2**35

# What one block of a pattern takes to sort and to look up, in numbers.
_BLOCK = 12


@dataclass
class _Budget:
    each: float = LARGEST
    total: float = math.inf


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


class NotSparse(Exception):
    """The tensor cannot be had at the cost of its nonzeros.

    Attributes:
        at: the equation that was being differentiated.
        after: the sum that made the entries there depend on many inputs.
    """

    at: Eqn | None = None
    after: Eqn | None = None


class TooFull(NotSparse):
    def __init__(self, entries: int) -> None:
        self.entries = entries


class NoFanIn(NotSparse):
    """The entries that go into each sum are not known while tracing."""


@contextmanager
def at_most(each: float, total: float) -> Iterator[None]:
    """A smaller budget, for a caller that has another way."""
    token = _budget.set(_Budget(min(each, LARGEST), total))
    try:
        yield
    finally:
        _budget.reset(token)


def spend(blocks: int, width: int, is_new: bool = True) -> None:
    """Ask for an array of blocks of `width` numbers. New ones have no pattern yet."""
    budget, cost = _budget.get() or _Budget(), int(blocks) * (width + _BLOCK * is_new)
    budget.total -= cost
    if cost > budget.each or budget.total < 0:
        raise TooFull(int(blocks) * width)


@contextmanager
def blaming(at: Eqn | None, after: Eqn | None = None) -> Iterator[None]:
    try:
        yield
    except NotSparse as error:
        error.at, error.after = error.at or at, error.after or after
        raise


def described(eqn: Eqn) -> str:
    return f"{name_of(eqn)} at {source_info_util.summarize(eqn.source_info)}"


@contextmanager
def needing_forward_mode(eqn: Eqn) -> Iterator[None]:
    """JAX cannot transpose or batch every rule, such as one with a loop or a callback."""
    try:
        yield
    except (ValueError, TypeError, NotImplementedError, RuleError) as error:
        with blaming(eqn):
            raise NotSparse from error


_opaque: ContextVar[list[Eqn] | None] = ContextVar("opaque", default=None)


@contextmanager
def noting_opaque() -> Iterator[list[Eqn]]:
    """Collects the equations that had to be taken as dense because they could not be opened."""
    token = _opaque.set(found := list[Eqn]())
    try:
        yield found
    finally:
        _opaque.reset(token)


@contextmanager
def tentatively() -> Iterator[list[Eqn]]:
    """What is noted counts only if no error ends the attempt."""
    with noting_opaque() as found:
        yield found
    for eqn in found:
        note_opaque(eqn)


def note_opaque(eqn: Eqn) -> None:
    if (found := _opaque.get()) is not None:
        found.append(eqn)
