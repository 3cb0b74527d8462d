"""Divided differences f[w_i, ..., w_j] that keep their digits, however close the points are.

Each is computed twice. The quotient of two lower differences is right for points far apart. For
close points, f's k-th derivative is interpolated between the outer two, and the polynomial's
differences need no division. Both carry a bound on their error, and the better one is kept, so no
threshold says what is close: that depends on f.

A difference is symmetric, so a table holds one for each ascending tuple of indices.
"""

import math
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import chebyshev, polynomial

from prim.core.op import builtin
from prim.graph.types import Array, Value
from prim.ops._matrices import product
from prim.ops._scalar import Parameters, Scalar, derivative

Table = tuple[Array, Array]  # the differences of one order, and bounds on their errors

# A polynomial that misses the quotient by this many bounds has stepped over a kink or a spike.
_DOUBT = 256


def _rank(indices: list[Value]) -> Value:
    """An ascending tuple's place in its table: the sum of C(i_m + m, m + 1)."""
    place = 0
    for m, index in enumerate(indices):
        count = index
        for j in range(1, m + 1):
            count = count * (index + j) // (j + 1)
        place = place + count
    return place


@lru_cache(maxsize=16)
def _tuples(n: int, order: int) -> list[np.ndarray]:
    """The ascending tuples of `order + 1` indices below n, as an array for each place."""
    if order == 0:
        return [np.arange(n)]
    counts = [math.comb(last + order, order) for last in range(n)]
    heads = np.concatenate([np.arange(count) for count in counts])
    return [*(index[heads] for index in _tuples(n, order - 1)), np.repeat(np.arange(n), counts)]


def _at(x: Array, places: Value) -> Array:
    return x.at[places.astype(np.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)


@lru_cache(maxsize=32)
def _interpolation(count: int, order: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes in [-1, 1], the map from a derivative's values there to its Chebyshev series, and the
    map from that to the powers of u in p[-1, 1, u], where p has that derivative of this order.

    In one step, the two maps would cancel away the digits.
    """
    nodes = chebyshev.chebpts1(count)
    to_powers = np.zeros((count, count + order + 2))
    for row, series in zip(to_powers, np.eye(count)):
        p = polynomial.polyint(chebyshev.cheb2poly(series), order)
        quotient = polynomial.polydiv(p, [-1, 0, 1])[0] if order > 1 else p[1::2].sum(keepdims=True)
        row[: len(quotient)] = quotient
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, count - 1)).T
    return nodes, to_series, to_powers[:, order - 2 :][:, :count] if order > 1 else to_powers[:, :1]


def _node_count(w: Array) -> int:
    """Enough for the polynomial to be exact until the quotient is."""
    return 10 if w.dtype.itemsize < 8 else 16


def _spans(w: Array) -> tuple[Array, Array]:
    """The start and the radius of the interval between each pair of points."""
    low, high = (_at(w, index) for index in _tuples(len(w), 1))
    return low, (high - low) / 2


def _interpolated(w: Array, samples: Array, noise: Array, order: int) -> Table:
    _, to_series, to_powers = _interpolation(_node_count(w), order)
    # Taking one sample off first makes the result exact where the points coincide.
    series = product(samples - samples[:, :1], to_series.astype(samples.dtype))
    powers, sizes = product(series, to_powers.astype(samples.dtype)), jnp.abs(series)
    rounding = jnp.maximum(*(_at(noise, index) for index in _tuples(len(w), 1))) + sizes.sum(1)
    error = float(jnp.finfo(w.dtype).eps) * rounding + sizes[:, -2:].sum(1)

    first, *inner, last = _tuples(len(w), order)
    found = powers, samples[:, 0], error, *_spans(w)
    powers, level, error, start, radius = (
        _at(x, _rank([first, last])) if inner else x for x in found
    )
    us = [(_at(w, i) - start) / jnp.where(radius == 0, 1, radius) - 1 for i in inner]
    sums = [powers[:, -1]] * order  # Horner's rule, for each inner point in turn
    for power in reversed(range(powers.shape[1] - 1)):
        sums[0] = powers[:, power]
        for i, u in enumerate(us, 1):
            sums[i] = sums[i] * u.astype(powers.dtype) + sums[i - 1]
    return sums[-1] + level / math.factorial(order), error / math.factorial(order)


@builtin(wrt=(), attrs="order")
def _next_table(w: Array, lower: Table, samples: Array, noise: Array, order: int) -> Table:
    """From samples of f's derivative of this order. It is traced once, whatever f is."""
    (values, errors), indices = lower, _tuples(len(w), order)
    left, right = _rank(indices[:-1]), _rank(indices[1:])
    gap = _at(w, indices[-1]) - _at(w, indices[0])
    divisor = jnp.where(gap == 0, 1, gap)
    quotient = (_at(values, right) - _at(values, left)) / divisor.astype(values.dtype)
    bound = (_at(errors, right) + _at(errors, left)) / divisor.astype(errors.dtype)
    near, error = _interpolated(w, samples, noise, order)
    is_near = (gap == 0) | ((error < bound) & ~(jnp.abs(near - quotient) > _DOUBT * bound))
    is_near &= ~jnp.isnan(_at(values, left) + _at(values, right))  # outside f's domain
    far = jnp.where(gap == 0, jnp.nan, quotient)
    error = jnp.where(is_near, error, bound) + float(jnp.finfo(w.dtype).tiny)
    # Else XLA computes each entry again wherever it is looked up.
    return lax.optimization_barrier((jnp.where(is_near, near, far), error))


@builtin(wrt=(), attrs=("f", "order"))
def _differences(
    f: Scalar, parameters: Parameters, w: Array, lower: Table | None, order: int
) -> Table:
    """The table of this order at the ascending points w, from the table before it."""
    slope, info = derivative(f, order), jnp.finfo(w.dtype)
    noise = slope.noise(w, parameters)
    if lower is None:
        return f(w, parameters), float(info.eps) * noise + float(info.tiny)
    (start, radius), nodes = _spans(w), _interpolation(_node_count(w), order)[0]
    samples = slope(start[:, None] + radius[:, None] * (1 + nodes).astype(w.dtype), parameters)
    return _next_table(w, lower, samples, noise, order)


def table_of(
    f: Scalar, parameters: Parameters, w: Array, order: int, lower: Table | None = None
) -> Table:
    """The differences of this order. `lower`, if known, holds those of the order before."""
    if len(w) ** (order + 1) >= 2**31:
        raise ValueError(
            f"spectral_map: a derivative sums {len(w)} ** {order + 1} terms, which are too many. "
            "Use a lower order or a smaller matrix."
        )
    if lower is None and order:
        lower = table_of(f, parameters, w, order - 1)
    return _differences(f, parameters, w, lower, order)


def expanded(table: Table, n: int, order: int) -> Array:
    """The differences as a symmetric array with `order + 1` axes."""
    indices = [lax.broadcasted_iota(np.int32, (n,) * (order + 1), a) for a in range(order + 1)]
    for end in range(order, 0, -1):
        for i in range(end):
            pair = indices[i : i + 2]
            indices[i : i + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    counts = [_rank([0] * m + [np.arange(n)]).astype(np.int32) for m in range(order + 1)]
    terms = [_at(jnp.asarray(count), index) for count, index in zip(counts[1:], indices[1:])]
    return _at(table[0], sum(terms, indices[0]))
