"""Polynomials with constant coefficients, which special functions and closed forms share."""

from collections.abc import Collection
from functools import cache
from typing import Any

from jax import Array
from numpy.polynomial import Polynomial


def horner(coefficients: Collection[Any], x: Array) -> Any:
    """The polynomial with these coefficients, the constant first."""
    value: Any
    *lower, value = map(float, coefficients)
    for coefficient in reversed(lower):
        value = value * x + coefficient if coefficient else value * x
    return value


def with_parity(coefficients: Collection[Any], x: Array) -> Any:
    """`horner` for an even or an odd polynomial, in half the steps."""
    odd = len(coefficients) % 2 == 0
    value = horner(list(coefficients)[odd::2], x * x)
    return value * x if odd else value


def times_power(value: Any, factor: Array, count: int, unit: Any = None) -> Any:
    """`value * factor ** count`, a factor at a time: the power alone may leave the float range.

    Each factor after the first is multiplied by the `unit`.
    """
    later = factor if unit is None or count < 2 else factor * unit
    for k in range(count):
        value = value * (later if k else factor)
    return value


@cache
def tan_polynomial(order: int) -> tuple[float, ...]:
    """A derivative of tan, as a polynomial in tan itself. No coefficient is negative."""
    if order == 0:
        return (0.0, 1.0)
    return tuple((Polynomial(tan_polynomial(order - 1)).deriv() * Polynomial([1, 0, 1])).coef)
