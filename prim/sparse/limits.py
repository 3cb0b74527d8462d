"""How large an array may be, and the errors that say where a derivative stopped being sparse."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from jax.extend import source_info_util

from prim.graph.equations import name_of
from prim.graph.types import Eqn

LARGEST = 2**30  # numbers in one array, each index counted as one
LARGEST_DENSE = 2**35

_BLOCK = 12  # what one block of a pattern takes to sort and to look up, in numbers


class Inapplicable(Exception):
    """Analysis has found that a method cannot give this derivative.

    Attributes:
        at: the equation that was being differentiated.
        after: the sum that made the entries there depend on many inputs.
    """

    at: Eqn | None = None
    after: Eqn | None = None

    @property
    def where(self) -> str:
        lines = dict.fromkeys(described(eqn) for eqn in (self.at, self.after) if eqn)
        return f" in {', after '.join(lines)}" if lines else ""

    @property
    def reason(self) -> str:
        return f"{self}{self.where}"


class TooFull(Inapplicable):
    def __init__(self, entries: int) -> None:
        super().__init__(f"it fills in to {entries:,} entries")
        self.entries = entries


@dataclass
class Analysis:
    """One method's analysis: the numbers that it may make and has made, and what was opaque."""

    each: float = LARGEST
    total: float = math.inf
    spent: int = 0
    is_loose: bool = False  # whether it took as dense what the whole pattern may know more of
    opaque: list[Eqn] = field(default_factory=list)


_current: ContextVar[Analysis | None] = ContextVar("analysis", default=None)


def current() -> Analysis:
    return _current.get() or Analysis()


@contextmanager
def analysing(each: float = LARGEST, total: float = math.inf) -> Iterator[Analysis]:
    token = _current.set(analysis := Analysis(min(each, LARGEST), total))
    try:
        yield analysis
    finally:
        _current.reset(token)


def spend(blocks: int, width: int, is_new: bool = True) -> None:
    """Ask for an array of blocks of `width` numbers. New ones have no pattern yet."""
    analysis, cost = current(), int(blocks) * (width + _BLOCK * is_new)
    analysis.spent += int(blocks) * (width + is_new)
    if cost > analysis.each or analysis.spent > analysis.total:
        raise TooFull(int(blocks) * width)


@contextmanager
def blaming(at: Eqn | None, after: Eqn | None = None) -> Iterator[None]:
    try:
        yield
    except Inapplicable as error:
        error.at, error.after = error.at or at, error.after or after
        raise


def described(eqn: Eqn) -> str:
    return f"{name_of(eqn)} at {source_info_util.summarize(eqn.source_info)}"


@contextmanager
def differentiating(eqn: Eqn | None = None) -> Iterator[None]:
    """Round one of JAX's transformations. Only by tracing does JAX say that a rule lacks a mode."""
    try:
        yield
    except (Inapplicable, MemoryError):
        raise
    except Exception as error:  # each of its rules raises what it likes
        said = next(iter(str(error).splitlines()), type(error).__name__)
        with blaming(eqn):
            raise Inapplicable(f"JAX lacks a mode that it needs ({said})") from error
