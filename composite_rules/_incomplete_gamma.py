"""Partial derivatives of the regularised incomplete gamma function P(a, y), of any order.

Those in a come from running the usual formulas on a truncated power series in a. All are multiples
of `y ** a * exp(-y) / gamma(a + 1)`, which has no pole at a = 0.
"""

import math
from functools import reduce

import jax.numpy as jnp
from jax import Array, lax

from prim.ops._polynomials import horner
from prim.ops._precision import bounded
from prim.ops.special import BERNOULLI, positive_polygamma

_Series = list[Array]  # Taylor coefficients in a, the value first

# Near y = a the sums take about 9 sqrt(a) terms. One that has not converged by then is NaN.
_MOST_TERMS = 2**17


def _product(f: _Series, g: _Series) -> _Series:
    return [reduce(jnp.add, (f[k] * g[n - k] for k in range(n + 1))) for n in range(len(f))]


def _times_line(f: _Series, value: Array, slope: Array | float = 1.0) -> _Series:
    return [value * f[0], *(value * c + slope * lower for c, lower in zip(f[1:], f))]


def _reciprocal(f: _Series) -> _Series:
    out = [1 / f[0]]
    for n in range(1, len(f)):
        out.append(-out[0] * reduce(jnp.add, (f[k] * out[n - k] for k in range(1, n + 1))))
    return out


def _growth(a: Array, log_y: Array, order: int) -> _Series:
    """`y ** a / gamma(a + 1)` over its value: the exponential of a series of polygammas."""
    slope = [log_y - lax.digamma(a + 1)] if order else []  # the series of its log's derivative
    slope += [(-1) ** k * positive_polygamma(a + 1, k) / math.gamma(k + 1) for k in range(1, order)]
    out = [jnp.ones_like(a)]
    for n in range(1, order + 1):
        out.append(_product(out, slope)[-1] / n)
    return out


def _weight(a: Array, y: Array, lower: int, shift: Array | float = 0.0) -> Array:
    """`y ** (a - lower) * exp(shift - y) / gamma(a + 1)`.

    For a large a the logs of these factors cancel, which Stirling's series does on paper.
    """
    log_y, is_large = jnp.log(y), (a > 10) & (y > 0.5 * a)
    plain = jnp.where(a == lower, 0, (a - lower) * log_y) - y - lax.lgamma(a + 1)
    inverse, count = 1 / a, 8 if a.dtype == jnp.float64 else 2
    series = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI[:count], 1)]
    stirling = a * jnp.log1p((y - a) * inverse) - (y - a) - inverse * horner(series, inverse**2)
    value = jnp.exp(jnp.where(is_large, stirling - lower * log_y, plain) + shift)
    return jnp.where(is_large, value * lax.rsqrt(math.tau * a), value)


def _tail(a: Array, y: Array, is_upper: Array, order: int) -> _Series:
    """P over the weight, by its power series. Where `is_upper`, 1 - P over a times the weight.

    That is Legendre's continued fraction, which Steed's method turns into a sum as well. In both,
    a term is the last one times `numerator / denominator`.
    """
    eps, zero = float(jnp.finfo(a.dtype).eps), jnp.zeros_like(a)
    line = lambda value, slope: [value, slope, *[zero] * (order - 1)]
    slope = jnp.where(is_upper, -1, 1).astype(a.dtype)

    def is_open(term: _Series, total: _Series) -> Array:
        return reduce(jnp.logical_or, (abs(t) > eps * abs(s) for t, s in zip(term, total)))

    def step(
        state: tuple[Array, _Series, _Series, _Series],
    ) -> tuple[Array, _Series, _Series, _Series]:
        count, last, term, total = state
        n = count.astype(a.dtype)
        carried = [jnp.where(is_upper, c, 0) for c in _times_line(last, n * (n - a), -n)]
        base = line(jnp.where(is_upper, y - a + (2 * n + 1), a + n), slope)
        last = _reciprocal([b - c for b, c in zip(base, carried)])
        numerator = [jnp.where(is_upper, carried[0], y), *carried[1:]]
        term = _product(term, _product(numerator, last))
        return count + 1, last, term, [s + t for s, t in zip(total, term)]

    first = _reciprocal(line(jnp.where(is_upper, y - a + 1, 1), jnp.where(is_upper, slope, 0)))
    goes_on = lambda state: (state[0] < _MOST_TERMS) & jnp.any(is_open(*state[2:]))
    count, _, term, total = lax.while_loop(goes_on, step, (jnp.int32(1), first, first, first))
    has_failed = (count == _MOST_TERMS) & is_open(term, total)
    return [_nan_where(has_failed, s) for s in total]


def _nan_where(mask: Array, x: Array) -> Array:
    """The NaN is computed, since a constant one would trip jax_debug_nans on valid inputs too."""
    return x + jnp.sqrt(-mask.astype(x.dtype))


def _in_shape(a: Array, y: Array, order: int) -> Array:
    weight = _weight(a, y, 0)
    a, y = (jnp.where(weight > 0, v, 1) for v in (a, y))  # the rest need no terms
    is_upper = y > a + 1
    series = _product(_growth(a, jnp.log(y), order), _tail(a, y, is_upper, order))
    return weight * jnp.where(is_upper, -_times_line(series, a)[-1], series[-1])


def _by_powers(a: Array, y: Array, start: _Series, order: int, unit: Array | float) -> Array:
    """A derivative in y of the density, by Leibniz's rule on `y ** (a - 1) * exp(-y)`.

    For a whole a the most singular terms are exactly 0. Of those that are not, the last prevails.
    """
    value, series = jnp.zeros_like(y), start
    shift = order * jnp.log(unit) if order else 0.0
    for k in range(order + 1):
        power = _weight(a, y, k + 1, shift)
        if len(start) > 1:  # y ** 0 does not hold log(y) back
            power = jnp.where((y == 0) & (a == k + 1), jnp.inf, power)
        factor = (-1) ** (order - k) * float(math.comb(order, k)) * series[-1]
        term = factor * jnp.where(factor == 0, 0, power)
        value = jnp.where(jnp.isinf(term), 0, value) + term
        series = _times_line(series, a - (k + 1))
    return value


def _by_recurrence(a: Array, y: Array, start: _Series, order: int) -> Array:
    """The same for y >= 1, from `y p' = (a - 1 - y) p`. Leibniz's terms cancel near y = a."""
    before, series, weight, y = start, start, _weight(a, y, 1), jnp.maximum(y, 1)
    for n in range(order):
        moved = _times_line(series, (a - y) - (n + 1))
        before, series = series, [(m - n * b) / y for m, b in zip(moved, before)]
    return weight * jnp.where(weight == 0, 0, series[-1])


def gammainc_length(a: Array, y: Array) -> Array:
    """Near 0 the j-th derivative goes as `y ** (a - j)`, unless a is whole and there is no pole.

    In units of y each is as large as the first, so that serves only while the first is in range.
    """
    most = jnp.where(y > float(jnp.finfo(y.dtype).tiny) ** 0.45, 3, 2).astype(a.dtype)
    return jnp.where((a < most) & (a != jnp.floor(a)), jnp.minimum(y, 1), 1)


def gammainc_partial(a: Array, y: Array, i: int, j: int, unit: Array | float = 1.0) -> Array:
    """P differentiated i times in a and j times in y, times `unit ** (j - 1)`."""
    a, y = jnp.broadcast_arrays(a, bounded(y))
    if j == 0:
        value = _in_shape(a, y, i)
    else:
        log_y = jnp.where(y == 0, -1e3, jnp.log(y))  # at 0 only the sign of a limit depends on it
        density = _times_line(_growth(a, log_y, i), a)
        value = _by_powers(a, y, density, j - 1, unit)
        if j > 1:
            value = jnp.where(y < 1, value, _by_recurrence(a, y, density, j - 1))
    return _nan_where((a < 0) | (y < 0), math.gamma(i + 1) * value)
