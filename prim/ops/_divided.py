"""Divided differences f[w_i, ..., w_j] that keep their digits, however close the points are.

Each is computed twice. The quotient of two lower differences is right for points far apart. For
close points, f's k-th derivative is interpolated between the outer two, and the polynomial's
differences need no division. Both carry a bound on their error, and the better one is kept, so no
threshold says what is close: that depends on f.

A difference is symmetric, so a table holds one for each ascending tuple of indices.
"""

import math
from functools import lru_cache, partial

import jax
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
_LONGEST_CONSTANT = 2**15


def _at(x: Value, places: Value) -> Value:
    if isinstance(x, np.ndarray) and isinstance(places, np.ndarray):
        return x[places]
    return jnp.asarray(x).at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _starts(n: int, order: int) -> np.ndarray:
    """Where the tuples that end in each index start, in the table of this order, and its length."""
    return np.array([math.comb(last + order, order + 1) for last in range(n + 1)], np.int32)


def _rank(n: int, indices: list[Value]) -> Value:
    """An ascending tuple's place in its table."""
    return sum((_at(_starts(n, m), index) for m, index in enumerate(indices) if m), indices[0])


def _tuples(n: int, order: int) -> list[Value]:
    """The ascending tuples of `order + 1` indices below n, as an array for each place.

    Rules are traced for orders that never run, so long arrays are left for run time.
    """
    if order == 0:
        return [np.arange(n, dtype=np.int32)]
    starts = _starts(n, order)
    if starts[-1] <= _LONGEST_CONSTANT:
        places = np.arange(starts[-1], dtype=np.int32)
        last: Value = np.repeat(places[:n], np.diff(starts))
    else:
        places = lax.iota(np.int32, starts[-1])  # type: ignore[assignment]
        steps = jnp.zeros_like(places).at[lax.optimization_barrier(starts[1:-1])].set(1)
        last = lax.cumsum(steps)
    heads = places - _at(starts, last)
    return [*(_at(index, heads) for index in _tuples(n, order - 1)), last]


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
    series = product(samples - samples[:, :1], jnp.asarray(to_series, samples.dtype))
    powers, sizes = product(series, jnp.asarray(to_powers, samples.dtype)), jnp.abs(series)
    rounding = jnp.maximum(*(_at(noise, index) for index in _tuples(len(w), 1))) + sizes.sum(1)
    error = float(jnp.finfo(w.dtype).eps) * rounding + sizes[:, -2:].sum(1)

    first, *inner, last = _tuples(len(w), order)
    found = powers, samples[:, 0], error, *_spans(w)
    powers, level, error, start, radius = (
        _at(x, _rank(len(w), [first, last])) if inner else x for x in found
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
    left, right = _rank(len(w), indices[:-1]), _rank(len(w), indices[1:])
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


def _refuse(n: int, order: int) -> None:
    raise ValueError(
        f"spectral_map: a derivative of order {order} sums {n} ** {order + 1} terms, which are too "
        "many. Use a lower order or a smaller matrix."
    )


@builtin(wrt=(), attrs=("f", "order"))
def _differences(
    f: Scalar, parameters: Parameters, w: Array, lower: Table | None, order: int
) -> Table:
    """The table of this order at the ascending points w, from the table before it."""
    slope, info = derivative(f, order), jnp.finfo(w.dtype)
    noise = slope.noise(w, parameters)
    if lower is None:
        return f(w, parameters), float(info.eps) * noise + float(info.tiny)
    if math.comb(len(w) + order, order + 1) >= 2**31:  # an error only if it is needed
        refuse = partial(_refuse, len(w), order)
        return jax.pure_callback(refuse, (lower[0][:1], lower[1][:1]), vmap_method="sequential")
    (start, radius), nodes = _spans(w), _interpolation(_node_count(w), order)[0]
    samples = slope(start[:, None] + radius[:, None] * (1 + nodes).astype(w.dtype), parameters)
    return _next_table(w, lower, samples, noise, order)


def table_of(
    f: Scalar, parameters: Parameters, w: Array, order: int, lower: Table | None = None
) -> Table:
    """The differences of this order. `lower`, if known, holds those of the order before."""
    if lower is None and order:
        lower = table_of(f, parameters, w, order - 1)
    return _differences(f, parameters, w, lower, order)


def expanded(table: Table, n: int, order: int) -> Array:
    """The differences as a symmetric array with `order + 1` axes."""
    if len(table[0]) == 1:
        return jnp.broadcast_to(table[0][0], (n,) * (order + 1))
    line = lax.optimization_barrier(jnp.arange(n, dtype=np.int32))  # too large to fold, once spread
    indices = [lax.broadcast_in_dim(line, (n,) * (order + 1), [a]) for a in range(order + 1)]
    for end in range(order, 0, -1):
        for i in range(end):
            pair = indices[i : i + 2]
            indices[i : i + 2] = jnp.minimum(*pair), jnp.maximum(*pair)
    return _at(table[0], _rank(n, indices))
