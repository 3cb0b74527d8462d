"""The places in a program where calls may stand. Each makes a function from vector to vector.

A program holds a few calls side by side, since most of its time would go on what is around one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from public_api import Call, traces

from prim.graph.values import merge, selected

N = 24  # entries of the point
ROWS = 3  # steps of a loop, or examples of a batch
NARROW = [bool, np.uint8, np.int8, np.uint32, np.int16, np.float16]


class Program(NamedTuple):
    f: Callable
    x: np.ndarray
    bits: int = 64  # of the narrowest float that it computes in


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.inexact)


def _vector(outs, dtype=float, size=N):
    """So many of the numbers in a pytree, as floats."""
    parts = []
    for y in map(jnp.asarray, jax.tree.leaves(outs)):
        y = jax.random.key_data(y) if jnp.issubdtype(y.dtype, jax.dtypes.prng_key) else y
        y = y % 11 if y.dtype.kind in "iu" and y.itemsize > 2 else y
        parts += [y.real, y.imag] if y.dtype.kind == "c" else [y]
    whole = jnp.concatenate([part.astype(dtype).ravel() for part in parts])
    return _taken(whole[:: -(-len(whole) // size)], size) if len(whole) else jnp.ones(size, dtype)


def _taken(x, size, start=0):
    """Round and round."""
    start, turns = start % len(x), -(-(start % len(x) + size) // len(x))
    return lax.slice(lax.concatenate([x] * turns, 0), [start], [start + size])


def _moved(arrays, x):
    """Each float moves a little with an entry of x."""
    found, start, x = [], 0, x * 0.06
    for array in arrays:
        if _is_float(array) and array.size:
            steps = _taken(x, array.size, start).reshape(array.shape)
            steps = steps * (1 + 0.5j) if array.dtype.kind == "c" else steps
            array, start = array + steps.astype(array.dtype), start + array.size
        found.append(array)
    return found


def _point(rng):
    return rng.uniform(0.1, 0.9, N)


def _bits(calls):
    shapes = lambda call: jax.eval_shape(lambda *arrays: call.function(*arrays), *call.arrays)
    arrays = jax.tree.leaves([(call.arrays, shapes(call)) for call in calls])
    return min((jnp.finfo(x.dtype).bits for x in arrays if _is_float(x)), default=64)


def _narrowed(call, rng, first=0):
    """With its floats from `first` on in a narrow dtype, if it takes one."""
    for dtype in (NARROW[i] for i in rng.permutation(len(NARROW))):
        scale = {bool: 2, np.float16: 1}.get(dtype, 120)
        cast = lambda x, dtype=dtype, scale=scale: np.asarray(
            x if dtype is np.float16 else np.floor(abs(x) * scale % (scale + 5)), dtype
        )
        arrays = [
            cast(x) if i >= first and x.dtype == float else x for i, x in enumerate(call.arrays)
        ]
        if traces(call.function, arrays):
            return Call(call.function, arrays)
    return call


def with_constants(call):
    """It closes over its floats after the first, as a lookup does over its table."""
    floats = [i for i, x in enumerate(call.arrays) if _is_float(x)]
    is_given = [i not in floats[1:] for i in range(len(call.arrays))]
    function = lambda *some: call.function(*merge(some, is_given, map(jnp.asarray, call.arrays)))
    return Call(function, selected(call.arrays, is_given))


def _side_by_side(calls, x, arrays=None, moves=True):
    """A vector like x, in which each call has a part, and is moved by that part of x."""
    arrays, found = arrays or [call.arrays for call in calls], []
    for call, own, part in zip(calls, arrays, jnp.array_split(x, len(calls))):
        outs = call.function(*(_moved(own, part) if moves else map(jnp.asarray, own)))
        found.append(_vector(outs, x.dtype, len(part)))
    return jnp.concatenate(found)


def _for_each_row(calls):
    """Their arguments, with other keys, and other integers in each entry, for each row."""

    def rows(x):
        if isinstance(x, jax.Array):
            return jax.vmap(jax.random.fold_in, (None, 0))(x, np.arange(ROWS))
        return np.stack(
            [x if _is_float(x) or not x.ndim else np.roll(x, k, 0) for k in range(ROWS)]
        )

    return [list(map(rows, call.arrays)) for call in calls]


def on_the_point(calls, rng):
    return Program(lambda x: _side_by_side(calls, x) * x, _point(rng), _bits(calls))


def on_constants(calls, rng):
    """Their zeros are zeros of the pattern."""
    calls = [_narrowed(call, rng) if rng.random() < 0.7 else call for call in calls]

    def f(x):
        factors = _side_by_side(calls, x, moves=False)
        chosen = jnp.where(factors > 0.47, x[::-1], jnp.roll(x, 1))
        return chosen * x + jnp.tanh(factors) * x[0] ** 2

    return Program(f, _point(rng), _bits(calls))


def as_an_index(calls, rng):
    calls = [_narrowed(call, rng) if rng.random() < 0.5 else call for call in calls]
    dtype, is_traced = [np.int32, np.uint8, np.int8][rng.integers(3)], rng.random() < 0.25

    def f(x):
        outs = _side_by_side(calls, x, moves=is_traced)
        sizes = jnp.minimum(abs(outs), 1e4)  # or rounding would choose the index
        at = (jnp.nan_to_num(sizes * 7.3 + 0.123) % (N + 2)).astype(dtype)
        return x.at[at].get(mode="clip") * x + jnp.zeros(N).at[at].add(jnp.sin(x), mode="drop")

    return Program(f, _point(rng))


def in_a_scan(calls, rng):
    """It carries a counter and a total, to which each step adds a narrow number too."""
    rows, dtype = _for_each_row(calls), NARROW[rng.integers(len(NARROW))]
    counts, is_recurrent = np.array([1, 100, 120]).astype(dtype), rng.random() < 0.25

    def f(x):
        def step(carry, items):
            (k, total), (row, count, arrays) = carry, items
            y = (
                _side_by_side(calls, row + jnp.sin(total) / 9 if is_recurrent else row, arrays)
                * row
            )
            return (k + 1, total + y + x[0] ** 2 / 50 * count + x[k] * x[-1] + 2 * k), y

        start = 0, jnp.zeros(N // ROWS)
        (_, total), ys = lax.scan(step, start, (x.reshape(ROWS, -1), counts, rows))
        return jnp.concatenate([total, ys[1:].ravel()])

    return Program(f, _point(rng), _bits(calls))


def in_a_branch(calls, rng):
    """One row takes the other branch. In this one, its arguments would be far from the domain."""
    rows, signs = _for_each_row(calls), np.array([1, -99, 1])

    def f(x):
        def step(items):
            row, sign, arrays = items
            first = lambda: _side_by_side(calls, row * sign, arrays) * row
            return lax.cond(row[0] * sign > 0, first, lambda: jnp.cos(row[::-1]))

        return lax.map(step, (x.reshape(ROWS, -1), signs, rows)).ravel()

    return Program(f, _point(rng), _bits(calls))


def under_vmap(calls, rng):
    rows, one = (
        _for_each_row(calls),
        lambda x, arrays: _side_by_side(calls, x, arrays) * jnp.roll(x, 0),
    )
    f = lambda x: jax.vmap(one, (1, 0))(x.reshape(-1, ROWS), rows).ravel()
    return Program(f, _point(rng), _bits(calls))


def beside_narrow_types(calls, rng):
    """A call's other operands are narrow, or if it has none, its one operand is."""
    second = lambda call: [*(i for i, x in enumerate(call.arrays) if _is_float(x)), 0, 0][1]
    return on_the_point([_narrowed(call, rng, second(call)) for call in calls], rng)


def in_a_custom_rule(calls, rng):
    """The rule is not the function's derivative, and it may call the function or its body."""
    f, x, bits = on_the_point(calls, rng)
    is_forward, calls_itself = rng.random(2) < 0.5
    g = (jax.custom_jvp if is_forward else jax.custom_vjp)(f)
    primal = g if calls_itself else f
    if is_forward:
        g.defjvp(lambda xs, ts: (primal(*xs), ts[0] * xs[0][::-1]))
    else:
        g.defvjp(lambda x: (primal(x), x), lambda x, y: (y * x[::-1],))
    return Program(lambda x: jnp.sin(g(x) / 4), x, bits)


def in_other_units(calls, rng):
    """In float32, on the norms of lengths of about 1e9 or 1e-9."""
    unit, singles = np.float32(rng.choice([1e-9, 1e9])), {"f": np.float32, "c": np.complex64}

    def single(call):
        wide = lambda x: x.dtype in (float, complex)
        arrays = [x.astype(singles[x.dtype.kind]) if wide(x) else x for x in call.arrays]
        return Call(call.function, arrays) if traces(call.function, arrays) else call

    def f(x):
        squares = (jnp.hypot(x, x[::-1]) / unit) ** 2 / 2
        return _side_by_side(calls, squares) * jnp.exp(-squares)

    calls = list(map(single, calls))
    return Program(f, np.float32(_point(rng)) * unit, min(_bits(calls), 32))


CONTEXTS = [
    on_the_point,
    on_constants,
    as_an_index,
    in_a_scan,
    in_a_branch,
    under_vmap,
    beside_narrow_types,
    in_a_custom_rule,
    in_other_units,
]
