"""Derivatives of the modified Bessel functions, with no recurrence to cancel at 0 or far from it.

With c the cosine of a uniformly random angle, i0(x) is the mean of exp(x c). So for x > 0, every
derivative of i0, i1, i0e or i1e is the mean of `c ** m * (c - 1) ** n * exp(x (c - 1))`, times
exp(x) for the first two. That has a power series near 0 and an asymptotic one beyond an edge.
"""

import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import jax.numpy as jnp
from jax import Array, lax

from prim.ops._polynomials import horner, times_power, with_parity
from prim.ops._precision import bounded
from prim.ops.special import OVERFLOWN, unscaled


def _moment(falls: int, rises: int) -> Fraction:
    """The mean of `(1 - c) ** falls * (1 + c) ** rises`, which is a beta integral."""
    odd_product = lambda k: math.prod(range(1, 2 * k, 2))
    return Fraction(odd_product(falls) * odd_product(rises), math.factorial(falls + rises))


def _mean_power(k: int) -> Fraction:
    """The mean of `c ** k`, which is i0's derivative of that order at 0."""
    return Fraction(0 if k % 2 else math.comb(k, k // 2), 2**k)


@cache
def _asymptotic(m: int, n: int, eps: float) -> tuple[float, list[float]]:
    """The least edge at which the series in `edge / x` reaches eps, and its coefficients.

    In u = 1 - c the density is `1 / (pi sqrt(u (2 - u)))`, and Watson's lemma applies.
    """

    @cache
    def term(s: int) -> Fraction:
        weight = sum(
            Fraction((-1) ** k * math.comb(m, k) * math.comb(2 * (s - k), s - k), 8 ** (s - k))
            for k in range(min(m, s) + 1)
        )
        return (-1) ** n * weight * Fraction(math.prod(range(1, 2 * (s + n), 2)), 2 ** (s + n))

    for edge in itertools.count(4 + m // 2):
        terms = [term(s) / edge**s for s in range(2 * edge)]
        for count in range(m + 1, len(terms) - 1):
            if abs(terms[count]) + abs(terms[count + 1]) < eps * abs(terms[0]):
                return edge, [float(t) / math.sqrt(math.tau) for t in terms[:count]]
    raise AssertionError


def _power_series(moment: Callable[[int], Fraction], edge: float, eps: float) -> list[float]:
    """The coefficients of the sum of `moment(k) * x ** k / k!`, in x over `_unit(edge)`."""
    unit, coefficients, total = _unit(edge), [], 0.0
    for k in itertools.count():
        coefficients.append(float(moment(k) * unit**k / math.factorial(k)))
        size = abs(coefficients[-1]) * (edge / unit) ** k
        total += size
        if k > edge and 0 < size < eps * total:
            break
    return coefficients


def _unit(edge: float) -> int:
    """A power of two, which scales x exactly and keeps the coefficients in the float range."""
    return 1 << int(math.log2(edge))


def _far(size: Array, m: int, n: int) -> tuple[float, Array]:
    """The edge, and the mean beyond it."""
    edge, coefficients = _asymptotic(m, n, float(jnp.finfo(size.dtype).eps))
    root = lax.rsqrt(jnp.maximum(size, edge))
    inverse = root * root
    return edge, times_power(horner(coefficients, edge * inverse) * root, inverse, n)


def bessel_derivative(x: Array, order: int) -> Array:
    """A derivative of i0. The terms of its power series all have one sign."""
    edge, far = _far(bounded(jnp.abs(x), OVERFLOWN), order, 0)
    series = _power_series(lambda k: _mean_power(order + k), edge, float(jnp.finfo(x.dtype).eps))
    near = with_parity(series, bounded(x, edge) * (1 / _unit(edge)))
    far = unscaled(jnp.where(x < 0, -far, far) if order % 2 else far, x)
    return jnp.where(jnp.abs(x) < edge, near, far)


def scaled_bessel_derivative(x: Array, order: int, m: int) -> Array:
    """A derivative of i0e (m = 0) or i1e (m = 1). With exp(-2 x) taken out, no terms alternate."""
    size = jnp.abs(x)
    edge, far = _far(size, m, order)
    mean = lambda k: (-1) ** order * (_moment(order, k) - m * _moment(order + 1, k))
    series = _power_series(mean, edge, float(jnp.finfo(x.dtype).eps))
    near = horner(series, jnp.minimum(size, edge) * (1 / _unit(edge))) * jnp.exp(-2 * size)
    value = jnp.where(size < edge, near, far)
    if (order + m) % 2:
        return jnp.sign(x) * value
    return jnp.where(x == 0, float(_mean_power(order + m)), value)
