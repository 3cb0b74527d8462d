"""Newton's method for the mode. No test in it depends on the units of u, and it has no settings."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.factorization.factor import Factor, factor_of
from prim.graph.dataflow import is_inexact
from prim.ops.sparse_linalg import at_rows
from prim.solvers.laplace.joint import Joint
from prim.sparse.matrices import LowRank

_MOST_HESSIANS, _MOST_TRIALS, _MOST_KICKS = 500, 60, 4
_CONTRACTION = 0.02  # of the decrement in one step, for which an old Hessian serves another


class Iterate(NamedTuple):
    u: Array
    value: Array
    gradient: Array


class Search(NamedTuple):
    """
    Attributes:
        at: where it stands.
        curvature: the float arrays of the last Hessian. If it has converged, that is the one there.
        decrement: gᵀ H⁻¹ g before the last Newton step: twice what f was expected to fall by.
    """

    at: Iterate
    curvature: list[Array]
    converged: Array
    steps: Array
    hessians: Array
    kicks: Array
    damping: Array
    decrement: Array


# The next length to try or 0, the lengths on each side of it, the lowest iterate, and the trials.
_Bracket = tuple[Array, Array, Array, Iterate, int]
# Whether to go on, the iterate, its step and its decrement, the steps so far, and the last length.
_Chord = tuple[Array, Iterate, Array, Array, Array, Array]


def floats_of(hessian: LowRank) -> list[Array]:
    return [jnp.asarray(x) for x in jax.tree.leaves(hessian) if is_inexact(x)]


class _Model:
    """The quadratic model of f that a Hessian gives, on flat vectors."""

    def __init__(self, hessian: LowRank) -> None:
        self._hessian = hessian
        self._data, self._indices = hessian.sides.entries(hessian.sparse)
        self._rows, self._columns = self._indices[:, 0], self._indices[:, 1]

    def _by_row(self, terms: Array) -> Array:
        zeros = jnp.zeros(self._hessian.sides.rows.size, self._data.dtype)
        return zeros.at[self._rows].add(terms, mode="drop")

    def diagonal(self) -> Array:
        own = self._by_row(jnp.where(self._rows == self._columns, self._data, 0))
        return own + (self._hessian.left * self._hessian.right).sum(1)

    def curvature(self, x: Array) -> Array:
        own = (self._data * at_rows(x, self._rows) * at_rows(x, self._columns)).sum()
        return own + (_dot(self._hessian.left.T, x) * _dot(self._hessian.right.T, x)).sum()

    def units(self) -> Array:
        """A positive size for each entry of the diagonal."""
        diagonal, sums = abs(self.diagonal()), self._by_row(abs(self._data))
        return jnp.where(diagonal > 0, diagonal, jnp.where(sums > 0, sums, 1))

    def factor(self, damping: Array) -> Factor:
        """With so many times the units added to the diagonal."""

        def damped() -> Array:
            is_own = self._rows == self._columns
            shares = self.units() / self._by_row(is_own.astype(self._data.dtype))
            return self._data + jnp.where(is_own, damping * at_rows(shares, self._rows), 0)

        data = lax.cond(damping > 0, damped, lambda: self._data)
        return factor_of(self._hessian, self._hessian.sides, data, self._indices, True)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(-1)


def _line_search(
    at: Callable[[Array], Iterate], start: Iterate, step: Array
) -> tuple[Array, Iterate]:
    """A length t, and the iterate at `u - t * step`. It is 0 if none is lower.

    Where rounding hides the fall in f, its slope decides, as in Hager and Zhang's search.
    """
    slope, eps = _dot(start.gradient, step), jnp.finfo(step.dtype).eps

    def trial(state: _Bracket) -> _Bracket:
        t, low, high, best, count = state
        new = at(start.u - t * step)
        along, is_first = _dot(new.gradient, step), low == 0
        is_level = new.value <= best.value + eps**0.5 * (abs(best.value) + len(step))
        is_lower = new.value < best.value - is_first * 1e-4 * t * slope
        is_lower |= is_level & (along >= is_first * -0.8 * slope)
        is_lower &= jnp.isfinite(new.value) & jnp.isfinite(along)
        low, high = jnp.where(is_lower, t, low), jnp.where(is_lower, high, t)
        best = jax.tree.map(lambda a, b: jnp.where(is_lower, a, b), new, best)
        is_short = along > jnp.select([t < 1, t == 1], [0.9, 0.25], 0) * slope
        is_short &= slope > 1e-2
        shorter = jnp.where(t > 1e-2, t / 4, jnp.maximum(t**1.5, jnp.finfo(t.dtype).tiny))
        t = jnp.select([low == 0, high == np.inf], [shorter, 2 * t], jnp.sqrt(low) * jnp.sqrt(high))
        return (
            jnp.where((is_lower & ~is_short) | (high <= 4 * low), 0, t),
            low,
            high,
            best,
            count + 1,
        )

    one = jnp.ones((), step.dtype)
    state = one, 0 * one, np.inf * one, start, 0
    _, length, _, best, _ = lax.while_loop(
        lambda s: (s[0] > 0) & (s[4] < _MOST_TRIALS), trial, state
    )
    return length, best


def search(joint: Joint, start: Array, parameters: list[Array]) -> Search:
    eps, size = jnp.finfo(start.dtype).eps, len(start)
    tolerance, signs = eps**1.1, np.random.default_rng(0).choice([-1, 1], size).astype(start.dtype)
    model_at = lambda u: _Model(joint.hessian(u, parameters))

    def at(u: Array) -> Iterate:
        value, gradient = jax.value_and_grad(joint.value)(u, parameters)
        return Iterate(u, value.astype(u.dtype), gradient)

    def solve(factor: Factor, b: Array) -> Array:
        return joint.flat(jax.tree.leaves(factor.solve(joint.latent.shaped(b))))

    def is_a_mode(u: Array, step: Array, model: _Model, factor: Factor) -> Array:
        """Whether the Hessian holds over a few Newton steps and a sliver of a standard deviation.

        The decrement also vanishes where f levels off with no minimum, as exp(-u) does, or has a
        flat one. But there the curvature changes within that distance.
        """
        diagonal = model.diagonal()
        x = solve(factor, signs * jnp.sqrt(diagonal))
        x *= jnp.sqrt(size / (x * signs * jnp.sqrt(diagonal)).sum())
        near = model_at(u - 8 * step + eps**0.4 * x)
        holds = lambda new, old: (abs(new / old - 1) < 0.1).all()
        return holds(near.diagonal(), diagonal) & holds(near.curvature(x), model.curvature(x))

    def with_a_new_hessian(state: Search) -> Search:
        hessian = joint.hessian(state.at.u, parameters)
        model, first = _Model(hessian), jnp.where(state.damping > 0, state.damping / 16, 1e-3)
        damping = lax.while_loop(
            lambda damping: ~model.factor(damping).ok & (damping < 1e20),
            lambda damping: jnp.where(damping > 0, 8 * damping, jnp.maximum(first, 1e-9)),
            0 * state.damping,
        )
        factor, gradient = model.factor(damping), state.at.gradient
        decrement = _dot(gradient, step := solve(factor, gradient))
        is_rounding = (2 * decrement > state.decrement) & (decrement < size * eps**0.5)
        is_still = (decrement <= tolerance) | is_rounding
        converged = lax.cond(
            is_still & (damping == 0),
            lambda: is_a_mode(state.at.u, step, model, factor),
            lambda: False,
        )
        # At a saddle, a kink or a plateau, any small move may lead on.
        is_stuck = ~converged & ~(decrement > jnp.where(damping > 0, eps**0.5, tolerance * eps))
        is_stuck |= ~converged & (state.decrement < 0)
        kick = lambda: jnp.nan_to_num(1e-2 * signs / jnp.sqrt(model.units()), nan=1e-2)
        step = lax.cond(is_stuck, kick, lambda: step)
        origin = state.at._replace(value=jnp.where(is_stuck, np.inf, state.at.value))

        def chord(inner: _Chord) -> _Chord:
            """It takes a step, and then finds the next from the same Hessian."""
            _, origin, step, before, steps, _ = inner
            length, new = _line_search(at, origin, step)
            after = _dot(new.gradient, step := solve(factor, new.gradient))
            goes_on = (length == 1) & (after < _CONTRACTION * before) & (after > tolerance)
            return goes_on & (damping == 0), new, step, after, steps + (length > 0), length

        inner = ~converged, origin, step, decrement, state.steps, 0 * damping
        _, new, _, _, steps, length = lax.while_loop(lambda inner: inner[0], chord, inner)
        is_newton = (length == 1) & (damping == 0) & ~is_stuck
        last = jnp.select([steps == state.steps, is_newton], [-1, decrement], np.inf)
        counts = steps, state.hessians + 1, state.kicks + is_stuck
        return Search(new, floats_of(hessian), converged, *counts, damping, last)

    def goes_on(state: Search) -> Array:
        has_time = (state.hessians < _MOST_HESSIANS) & (state.kicks <= _MOST_KICKS)
        return ~state.converged & has_time & jnp.isfinite(state.at.value)

    zero, count = jnp.zeros((), start.dtype), jnp.zeros((), np.int32)
    curvature = list(map(jnp.zeros_like, floats_of(joint.hessian(start, parameters))))
    state = Search(at(start), curvature, jnp.array(False), count, count, count, zero, zero + np.inf)
    return lax.while_loop(goes_on, with_a_new_hessian, state)
