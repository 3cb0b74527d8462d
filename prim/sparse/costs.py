"""Seconds to analyse, to compile and to run, from counts of equations and of numbers.

The rates are fitted to `benchmarks/methods.py`, on two CPU cores. Only their ratios matter.
"""

import math
from typing import NamedTuple

from jax import lax

from prim.graph.axes import factors_of
from prim.graph.bodies import CONTROL, bodies_of, form_of
from prim.graph.calls import call_of
from prim.graph.dataflow import active_variables, is_inexact
from prim.graph.types import Eqn, Jaxpr, Mask

EXPECTED_CALLS = 300  # of one compiled program

_TO_COMPILE = 5e-3  # an equation of a linear map, with its tracing
_TO_ASSEMBLE = 1.5e-2  # an equation of f outside the regions, on top of that
_TO_ANALYSE = 2e-4, 1e-7  # a pattern: for an equation, and for a number
_TO_MULTIPLY = 5e-10  # a number in a product
_TO_GATHER = 2e-9  # a number in a block, or an entry that is picked out of the products
_TO_STEP = 2e-8  # an equation in a loop
_IN_A_NUMBER = 32  # terms of a matrix product that take as long as one number


class Size(NamedTuple):
    """Of a jaxpr.

    Attributes:
        equations: as written, with those of its loops and branches.
        steps: the equations that one run executes.
        numbers: the floats that one run computes.
    """

    equations: int
    steps: int
    numbers: int

    def times(self, factor: int) -> "Size":
        return Size(*(factor * count for count in self))


def size_of(jaxpr: Jaxpr) -> Size:
    equations = steps = numbers = 0
    for eqn in jaxpr.eqns:
        has_body = form_of(eqn) in CONTROL or getattr(call_of(eqn), "role", None) == "region"
        inner, length = [*map(size_of, bodies_of(eqn) * has_body)], eqn.params.get("length", 1)
        own = sum(var.aval.size for var in eqn.outvars if is_inexact(var.aval))
        own += own * _terms(eqn) // _IN_A_NUMBER
        equations += 1 + sum(size.equations for size in inner)
        steps += 1 + length * sum(size.steps for size in inner)
        numbers += max(own, length * sum(size.numbers for size in inner))
    return Size(equations, steps, numbers)


def active_equations(jaxpr: Jaxpr, active: Mask) -> int:
    """A convolution counts as its slices."""
    varying = active_variables(jaxpr, active)
    return sum(_slices(eqn) for eqn in jaxpr.eqns if not varying.isdisjoint(eqn.outvars))


def _slices(eqn: Eqn) -> int:
    if eqn.primitive is not lax.conv_general_dilated_p:
        return 1
    _, _, *window = eqn.params["dimension_numbers"][1]
    return 3 * math.prod(eqn.invars[1].aval.shape[axis] for axis in window)


def _terms(eqn: Eqn) -> int:
    """How many products each entry of its result adds up."""
    if eqn.primitive is lax.dot_general_p:
        return math.prod(eqn.invars[0].aval.shape[axis] for axis in factors_of(eqn)[0].contracted)
    if eqn.primitive is lax.conv_general_dilated_p:
        kernel, (features, *_) = eqn.invars[1].aval, eqn.params["dimension_numbers"][1]
        return kernel.size // max(1, kernel.shape[features])
    return 0


class Seconds(NamedTuple):
    to_compile: float
    to_run: float

    @property
    def total(self) -> float:
        return self.to_compile + EXPECTED_CALLS * self.to_run


def of_pattern(linear: Size) -> float:
    return _TO_ANALYSE[0] * linear.steps + _TO_ANALYSE[1] * linear.numbers


def of_products(linear: Size, passes: int, gathered: int = 0) -> Seconds:
    run = _TO_MULTIPLY * linear.numbers * (1 + passes) + _TO_STEP * linear.steps
    return Seconds(_TO_COMPILE * linear.equations, run + _TO_GATHER * gathered)


def of_assembly(linear: Size, outside_regions: int, numbers: float) -> Seconds:
    """It takes about one product, and then works on so many `numbers` in blocks."""
    to_compile, to_run = of_products(linear, 0)
    to_compile += _TO_ASSEMBLE * outside_regions + _TO_ANALYSE[0] * linear.steps
    return Seconds(to_compile, to_run + _TO_GATHER * numbers)


def numbers_in(seconds: float) -> float:
    """How many numbers an assembly may make in a run of so many seconds."""
    return seconds / _TO_GATHER
