"""Flat lists, with None for an item that is absent or known to be zero."""

from collections.abc import Iterable
from typing import TypeVar

from prim.graph.types import Mask, Value, Values

Item = TypeVar("Item")


def present(values: Iterable[object]) -> Mask:
    return tuple(value is not None for value in values)


def compact(values: Iterable[Item | None]) -> list[Item]:
    return [value for value in values if value is not None]


def masked(values: Iterable[Value], mask: Iterable[bool]) -> Values:
    """The values, with None wherever the mask is false."""
    return [value if keep else None for value, keep in zip(values, mask, strict=True)]


def selected(values: Iterable[Item], mask: Iterable[bool]) -> list[Item]:
    """Only the values where the mask is true."""
    return [value for value, keep in zip(values, mask, strict=True) if keep]


def spread(some: Iterable[Value], mask: Iterable[bool]) -> Values:
    """The inverse of `selected`, with None wherever the mask is false."""
    remaining = iter(some)
    return [next(remaining) if keep else None for keep in mask]


def merge(some: Iterable[Value], mask: Iterable[bool], others: Iterable[Value]) -> Values:
    """`others`, with `some` in the places where the mask is true."""
    remaining = iter(some)
    return [next(remaining) if keep else other for keep, other in zip(mask, others)]


def narrowed(mask: Mask, choice: Iterable[bool]) -> Mask:
    """The mask, less those of its true places for which `choice` is false."""
    return tuple(map(bool, spread(choice, mask)))


def add_all(terms: Iterable[Value]) -> Value:
    """The sum of the terms that are present, or None."""
    terms = compact(terms)
    return sum(terms[1:], terms[0]) if terms else None
