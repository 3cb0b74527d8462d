"""Determinants and linear systems. One LU factorisation serves an op and all its derivatives."""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from prim.core.op import builtin
from prim.ops._arguments import common_shape
from prim.ops._matrices import product
from prim.ops._precision import inexact, summable

__all__ = ["det", "slogdet", "solve"]

Factors = tuple[Array, Array, Array]  # L and U in one matrix, the row swaps, the row order


def _square(name: str, x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(
            f"{name}: x has shape {x.shape}. Give a square matrix, or a batch of shape (..., n, n)."
        )
    return inexact(x)


@builtin(wrt=())
def _factorize(x: Array) -> Factors:
    """An op that takes x with its factors has rules for x that account for both."""
    return tuple(lax.linalg.lu(x))  # type: ignore[return-value]


@builtin(wrt=("x", "y"), attrs="transposed")
def _solve(x: Array, factors: Factors, y: Array, transposed: bool) -> Array:
    """`inv(x) @ y` or `inv(x).mT @ y`, for matrices with the same batch axes."""
    lu, _, order = factors
    if y.size == 0:
        return y
    triangle = partial(lax.linalg.triangular_solve, lu, left_side=True, transpose_a=transposed)
    lower, upper = partial(triangle, lower=True, unit_diagonal=True), partial(triangle, lower=False)
    rows = lambda z, at: jnp.take_along_axis(z, at[..., None], -2, mode="promise_in_bounds")
    return rows(lower(upper(y)), jnp.argsort(order)) if transposed else upper(lower(rows(y, order)))


@builtin(wrt="x")
def _inverse(x: Array, factors: Factors) -> Array:
    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    return _solve(x, factors, identity, False)


@builtin(wrt=("x", "y"), attrs="left", kind="composite")
def solve(x: Array, y: Array, left: bool = True) -> Array:
    """The z for which `x @ z == y`, or `z @ x == y` if not `left`. x has shape `(..., n, n)`.

    y holds vectors if it has one axis or shape `x.shape[:-1]`, and otherwise matrices, whose batch
    axes broadcast with x's. A singular x gives entries that are not finite.

    >>> import prim
    >>> print(prim.solve([[2.0, 0.0], [2.0, 4.0]], [2.0, 10.0]))
    [1. 2.]
    """
    n = _square("solve", x).shape[-1]
    vectors = y.ndim == 1 or y.shape == x.shape[:-1]
    if y.ndim == 0 or y.shape[-2 if left and not vectors else -1] != n:
        raise ValueError(
            f"solve: x has shape {x.shape} and y has shape {y.shape}. Give a y of shape "
            f"({n},), {x.shape[:-1]} or {f'(..., {n}, k)' if left else f'(..., k, {n})'}."
        )
    dtype = inexact(jnp.zeros((), jnp.result_type(x, y))).dtype
    x, y = summable(x.astype(dtype)), summable(y.astype(dtype))
    y = y[..., None] if vectors else y if left else y.mT
    batch = common_shape("solve", x=x[..., :1, :1], y=y[..., :1, :1])[:-2]

    # Batch axes that x lacks become more columns, so that each matrix is used once.
    own = (1,) * (len(batch) + 2 - x.ndim) + x.shape[:-2]
    shared = [a for a, size in enumerate(own) if size != batch[a]]
    last = range(-len(shared), 0)
    y = jnp.moveaxis(jnp.broadcast_to(y, batch + y.shape[-2:]), shared, last)
    columns = y.reshape(*x.shape[:-1], math.prod(y.shape[-len(shared) - 1 :]))
    z = jnp.moveaxis(_solve(x, _factorize(x), columns, not left).reshape(y.shape), last, shared)
    return (z[..., 0] if vectors else z if left else z.mT).astype(dtype)


def _pivots(factors: Factors) -> tuple[Array, Array]:
    """U's diagonal, and the sign of the row swaps."""
    lu, swaps, _ = factors
    moved = swaps != lax.broadcasted_iota(swaps.dtype, swaps.shape, swaps.ndim - 1)
    return jnp.diagonal(lu, 0, -2, -1), (1 - 2 * (jnp.sum(moved, -1) % 2)).astype(lu.dtype)


@builtin(wrt="x")
def _sign_and_log(x: Array, factors: Factors) -> tuple[Array, Array]:
    pivots, parity = _pivots(factors)
    singular, sizes = jnp.any(pivots == 0, -1), jnp.abs(pivots)
    signs = pivots / sizes.astype(x.dtype) if jnp.iscomplexobj(x) else jnp.sign(pivots)
    return (
        jnp.where(singular, 0, parity * jnp.prod(signs, -1)),
        jnp.where(singular, -jnp.inf, jnp.sum(jnp.log(sizes), -1)),
    )


@builtin(kind="composite")
def slogdet(x: Array) -> tuple[Array, Array]:
    """The pair `sign(det(x)), log(abs(det(x)))`, for x of shape `(..., n, n)`.

    A singular matrix gives 0 and `-inf`, and derivatives that are not finite.

    >>> import prim
    >>> print(*prim.slogdet([[0.0, 1.0], [1.0, 0.0]]))
    -1.0 0.0
    """
    x = _square("slogdet", x)
    sign, log = _sign_and_log(summable(x), _factorize(summable(x)))
    return sign.astype(x.dtype), log.astype(x.real.dtype)


def _long_product(terms: Array) -> Array:
    """The product over the last axis, by way of logarithms if it leaves the range on its way."""
    sizes = jnp.abs(terms)
    logs = jnp.log(sizes)
    worst = jnp.sum(jnp.where(sizes == 0, 0, jnp.abs(logs)), -1, keepdims=True)
    direct = worst < -math.log(jnp.finfo(terms.dtype).tiny)
    phases = terms / jnp.where(direct | (sizes == 0), 1, sizes).astype(terms.dtype)
    size = jnp.exp(jnp.sum(jnp.where(direct, 0, logs), -1))
    return jnp.prod(phases, -1) * size.astype(terms.dtype)


@builtin(wrt="x")
def _determinant(x: Array, factors: Factors) -> Array:
    pivots, parity = _pivots(factors)
    return parity * _long_product(pivots)


def _expansion(x: Array) -> Array:
    """By minors. Slices would transpose to a sum of pads, which XLA runs far slower."""
    n = x.shape[-1]
    entries = jnp.unstack(x.reshape(*x.shape[:-2], n * n), axis=-1)

    def minor(columns: tuple[int, ...]) -> Array:
        row = entries[n * (n - len(columns)) :]
        if len(columns) == 1:
            return row[columns[0]]
        terms = [row[c] * minor(tuple(k for k in columns if k != c)) for c in columns]
        return reduce(lambda rest, term: term - rest, reversed(terms))

    return minor(tuple(range(n)))


@builtin(kind="composite")
def det(x: Array) -> Array:
    """The determinant, for x of shape `(..., n, n)`.

    Its derivatives of every order are right at singular matrices too, whatever their rank.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(prim.det)(jnp.diag(jnp.array([0.0, 1.0, 2.0, 4.0])))[0, 0])
    8.0
    """
    x = _square("det", x)
    if x.shape[-1] in (1, 2, 3):  # a short polynomial, far quicker than a factorisation
        return _expansion(summable(x)).astype(x.dtype)
    return _determinant(summable(x), _factorize(summable(x))).astype(x.dtype)


def _adjugate_series(steps: Sequence[Array], identity: Array) -> Array:
    """The derivative of `adjugate(I + sum(t[i] * steps[i]))` in each t[i] once, at 0.

    `(I + M) @ adjugate == det * I` gives it from those for fewer steps (Faddeev and LeVerrier).
    """
    series: dict[tuple[int, ...], Array] = {(): identity}
    for size in range(1, len(steps) + 1):
        for chosen in itertools.combinations(range(len(steps)), size):
            without = lambda i, chosen=chosen: series[tuple(j for j in chosen if j != i)]
            terms = [product(steps[i], without(i)) if size > 1 else steps[i] for i in chosen]
            trace = jnp.sum(terms[0] * identity, (-2, -1), keepdims=True)
            series[chosen] = trace * identity - sum(terms[1:], terms[0])
    return series[tuple(range(len(steps)))]


def _excess(x: Array, axis: int, order: int, is_whole: Array) -> Array:
    """The power of 2 by which each row or column is larger than the `order + 1` smallest, or if it
    `is_whole` than 1."""
    sizes, most = jnp.max(jnp.abs(x), axis), jnp.finfo(x.dtype).maxexp - 2
    level, own = jnp.sort(sizes)[min(order, len(x) - 1)], jnp.frexp(sizes)[1]
    powers = jnp.maximum(jnp.where(sizes > level, own - jnp.frexp(level)[1], 0), 0)
    powers = jnp.clip(jnp.where(is_whole, own, powers), -most, most)
    return jnp.ldexp(jnp.ones_like(sizes), powers).astype(x.dtype)


def _singular_cofactors(x: Array, directions: Sequence[Array]) -> Array:
    """`_cofactors` of one matrix of any rank.

    A huge row or column would drown the other singular values in its rounding errors, so it is
    scaled down. Scaling up a tiny one keeps the digits of small entries and may lose the large
    ones. So if their sizes differ, that is done too, and each entry takes the smaller bound.
    """
    order = len(directions) + 1

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, best, least = state
        rows = _excess(x, 1, order, count > 0)[:, None]
        columns = _excess(x / rows, 0, order, count > 0)
        found, bound = _by_singular_values(x / rows / columns, rows, columns, directions)
        is_better = (count == 0) | ((bound < least) & jnp.isfinite(found))
        return count + 1, jnp.where(is_better, found, best), jnp.where(is_better, bound, least)

    sizes = jnp.stack([jnp.abs(x).max(axis) for axis in (0, 1)])
    is_graded = jnp.any((sizes > 0) & (sizes < sizes.max() / 16))
    start = jnp.int32(0), jnp.zeros_like(x), jnp.zeros_like(x.real)
    return lax.while_loop(lambda state: state[0] <= is_graded.astype(jnp.int32), attempt, start)[1]


def _by_singular_values(
    x: Array, rows: Array, columns: Array, directions: Sequence[Array]
) -> tuple[Array, Array]:
    """`_cofactors` of `x * rows * columns`, and the logarithm of a bound on each error.

    The result is affine in each singular value. So the m smallest, for a derivative of order m, can
    each be replaced by plus or minus the next one up, where dividing loses nothing, and the 2**m
    results interpolated. If that next one is 0 too, so is every minor that the result is made of.
    """
    n, m, identity = len(x), len(directions) + 1, jnp.eye(len(x), dtype=x.dtype)
    directions = [v / rows / columns for v in directions]
    u, values, vh = jnp.linalg.svd(x, full_matrices=False)
    # LU's pivots give the determinants of u and vh, which have size 1.
    phase = jnp.prod(jnp.stack([_sign_and_log(q, _factorize(q))[0] for q in (u, vh)]))
    turned = [product(u.conj().T, v, vh.conj().T) for v in directions]
    level = values[n - m - 1] if m < n else jnp.ones_like(values[0])
    unit = jnp.where(level == 0, 1, level)
    large, small = values[: n - m], values[n - m :] if m < n else jnp.zeros_like(values)
    # Measured in units of the level, the divisors are at least 1.
    spread = jnp.where(level == 0, 1, large / unit)

    def add_corner(total: Array, signs: Array) -> tuple[Array, None]:
        weight = jnp.prod((signs + small / unit) / 2).astype(x.dtype)
        inverse = (1 / jnp.concatenate([spread, signs])).astype(x.dtype)
        series = _adjugate_series([inverse[:, None] * v for v in turned], identity)
        return total + weight * series * inverse, None

    corners = jnp.array(list(itertools.product((1, -1), repeat=m)), values.dtype)
    total, _ = lax.scan(add_corner, jnp.zeros_like(x), corners)
    adjugate = product(vh.conj().T, total, u.conj().T)
    size = _long_product(jnp.concatenate([large.astype(x.dtype), rows[:, 0], columns]))
    log = lambda a: jnp.log(jnp.abs(a))
    factors = [large[:1], large[:-1], rows, columns, *(jnp.abs(v).max() for v in directions)]
    bound = sum(log(a).sum() for a in factors) - log(rows) - log(columns)
    return phase * size * adjugate.T / rows / columns, bound


def _mended(result: Array, unsafe: Array, x: Array, directions: Sequence[Array]) -> Array:
    """The result with the unsafe matrices' part computed again, a few matrices at a time.

    Unlike a `cond`, a loop that does not run costs nothing under `vmap` too.
    """
    n, size = x.shape[-1], unsafe.size
    x, flat, *directions = (a.reshape(size, n, n) for a in (x, result, *directions))
    chunk = size if jax.export.is_symbolic_dim(size) else -(-size // 64)

    def mend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        flat, todo = state
        at = jnp.argsort(~todo)[:chunk]
        chosen = todo[at][:, None, None]
        again = jax.vmap(_singular_cofactors)(
            jnp.where(chosen, x[at], 0), [v[at] for v in directions]
        )
        return flat.at[at].set(jnp.where(chosen, again, flat[at])), todo.at[at].set(False)

    flat, _ = lax.while_loop(lambda state: jnp.any(state[1]), mend, (flat, unsafe.ravel()))
    return flat.reshape(result.shape)


@builtin(wrt=("x", "directions"))
def _cofactors(x: Array, factors: Factors, directions: tuple[Array, ...]) -> Array:
    """The gradient of `det`, differentiated along each of the directions.

    `det(x) * inv(x).mT` loses about `cond(x)` in accuracy to each direction, and everything if x is
    singular. Matrices for which that is too much take the slower way.
    """
    n, info = x.shape[-1], jnp.finfo(x.dtype)
    if x.size == 0 or len(directions) >= n:
        return jnp.zeros_like(x)
    lu, identity = factors[0], jnp.eye(n, dtype=x.dtype)
    value, largest = _determinant(x, factors), lambda a: jnp.max(jnp.abs(a), (-2, -1))
    regular = (jnp.abs(value) >= info.tiny) & jnp.isfinite(value)
    inverse = _inverse(x, (jnp.where(regular[..., None, None], lu, identity), *factors[1:]))
    loss = (largest(x) * largest(inverse)) ** len(directions)
    safe = regular & jnp.isfinite(largest(inverse)) & (loss < float(info.eps) ** -0.375)
    adjugate = jnp.where(safe[..., None, None], inverse, 0)
    if directions:
        steps = [product(adjugate, v) for v in directions]
        adjugate = product(_adjugate_series(steps, identity), adjugate)
    result = value[..., None, None] * adjugate.mT
    return _mended(result, ~safe & jnp.all(jnp.isfinite(x), (-2, -1)), x, directions)
