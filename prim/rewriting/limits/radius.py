"""How far from its point a series holds.

Each step of a formula leaves limits: series whose lowest term must outweigh the others, by a margin
that grows with their power. Within them every comparison keeps its outcome, every function's
argument stays near its centre, and what each step's series leaves out is below that step's
rounding. So a feature that the formula's own coefficients do not show, such as a narrow peak far
from the point, still ends the radius.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from prim.rewriting.limits.series import Laurent, Monomial, is_sign, product

Radii = dict[Monomial, float]  # h times each monomial must be smaller than its number


class Limit(NamedTuple):
    series: Laurent
    is_signed: bool = False  # whether its lowest term must also be positive


def of_a_result(x: Laurent, operands: Iterable[Laurent] = ()) -> Limit:
    """Derivatives do not see the constant term. A sum's `operands` may have terms past its end."""
    cut = {key: c for y in operands for key, c in y.terms.items() if key[0] >= x.end}
    varying = {key: c for key, c in x.terms.items() if key[0]}
    return Limit(replace(x, terms=(varying or x.terms) | cut))


def of_an_argument(x: Laurent) -> Limit:
    """A function of it is expanded round its constant term, which may be so far out that the
    function's coefficients underflow. Elementary functions vary on a scale of 1 or more."""
    return Limit(x.term(2.0) + x.split()[1])


def radii(limits: Iterable[Limit], terms: float, dtype: np.dtype) -> Radii:
    """Within them, the first term left out is lost in a sixth derivative's rounding, or in float32
    a fourth's."""
    info, found = jnp.finfo(dtype), Radii()
    eps = min(float(info.eps), 2**-23)
    decay = math.log(eps / terms ** (6 if info.bits > 32 else 4)) / terms
    for series, is_signed in limits:
        lead = series.coefficient(series.lowest) if series.terms else series
        lead = lead.applied("positive") if is_signed and len(lead.terms) > 1 else lead
        for (_, first), size in sorted(lead.terms.items(), key=lambda term: len(term[0][1]))[:1]:
            for (k, monomial), c in series.terms.items():
                if gap := k - series.lowest:
                    ratio = product((monomial, 1 / gap), (first, -1 / gap))
                    key = frozenset((s, round(e, 9)) for s, e in ratio if not is_sign(s))
                    reach = math.log(abs(size) / 2) - math.log(abs(c)) + decay * (gap - 1)
                    found[key] = min(found.get(key, math.inf), math.exp(min(reach / gap, 200)))
    return found
