"""Optimal control problems with equality constraints, each in JAX and in CasADi.

A builder takes a size and gives a `Problem`. The formulas take `jax.numpy` or `casadi` as m.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import casadi
import jax
import jax.numpy as jnp
import numpy as np

DURATION, UPRIGHT = 2.0, np.array([1, np.pi, 0, 0])


class Problem(NamedTuple):
    objective: Callable[[jax.Array], jax.Array]
    constraints: Callable[[jax.Array], jax.Array]
    symbolic: Callable[[casadi.MX], tuple[casadi.MX, casadi.MX]]
    guess: np.ndarray
    low: np.ndarray
    high: np.ndarray


def vector(m: Any, entries: list[Any]) -> Any:
    return casadi.vertcat(*entries) if m is casadi else jnp.array(entries)


def rate(m: Any, state: Any, force: Any) -> Any:
    """Of a pole on a cart."""
    s, c = m.sin(state[1]), m.cos(state[1])
    acceleration = (force + s * (0.15 * state[3] ** 2 + 2.943 * c)) / (1 + 0.3 * s * s)
    return vector(m, [state[2], state[3], acceleration, -2 * (acceleration * c + 9.81 * s)])


def swing_up(intervals: int, gap: Callable[[Any, Any, Any, float], Any]) -> Problem:
    """The least effort that rights the pole. `gap` is 0 for two knots, of a state and a force."""
    h, guess = DURATION / intervals, np.linspace(np.zeros(5), [*UPRIGHT, 0], intervals + 1)
    high = np.tile([2, np.inf, np.inf, np.inf, 20], (intervals + 1, 1))
    low = -high
    low[[0, -1], :4] = high[[0, -1], :4] = guess[[0, -1], :4]

    def gaps(x: jax.Array) -> jax.Array:
        knots = x.reshape(-1, 5)
        return jax.vmap(lambda a, b: gap(jnp, a, b, h))(knots[:-1], knots[1:]).ravel()

    def symbolic(x: casadi.MX) -> tuple[casadi.MX, casadi.MX]:
        a, b, knots = casadi.SX.sym("a", 5), casadi.SX.sym("b", 5), x.reshape((5, -1))
        each = casadi.Function("gap", [a, b], [gap(casadi, a, b, h)]).map(intervals)
        return h * casadi.sumsqr(knots[4, :]), casadi.vec(each(knots[:, :-1], knots[:, 1:]))

    effort = lambda x: h * (x.reshape(-1, 5)[:, 4] ** 2).sum()
    return Problem(effort, gaps, symbolic, guess.ravel(), low.ravel(), high.ravel())


def shooting(intervals: int, steps: int = 4) -> Problem:
    def gap(m: Any, a: Any, b: Any, h: float) -> Any:
        def step(_: Any, state: Any) -> Any:
            slopes = [rate(m, state, a[4])]
            for share in 0.5, 0.5, 1:
                slopes.append(rate(m, state + share * h / steps * slopes[-1], a[4]))
            return state + h / steps / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])

        state = a[:4]
        for k in range(steps if m is casadi else 0):
            state = step(k, state)
        return (state if m is casadi else jax.lax.fori_loop(0, steps, step, state)) - b[:4]

    return swing_up(intervals, gap)


def collocation(intervals: int) -> Problem:
    """By the rule of Hermite and Simpson."""

    def gap(m: Any, a: Any, b: Any, h: float) -> Any:
        first, last = rate(m, a[:4], a[4]), rate(m, b[:4], b[4])
        middle = rate(m, (a[:4] + b[:4]) / 2 + h / 8 * (first - last), (a[4] + b[4]) / 2)
        return a[:4] + h / 6 * (first + 4 * middle + last) - b[:4]

    return swing_up(intervals, gap)


def heating(side: int) -> Problem:
    """A bounded source q steers u to a target, where `-div((1 + u**2) grad u) + sinh(u) = q`."""
    h, wave = 1 / (side + 1), np.sin(np.pi * np.linspace(0, 1, side + 2))
    target, count = 2 * np.outer(wave, wave), (side + 2) ** 2
    edge = np.pad(np.full((side, side), np.inf), 1).ravel()

    def both(m: Any, total: Any, u: Any, q: Any) -> tuple[Any, Any]:
        flux = lambda a, b: (1 + ((a + b) / 2) ** 2) * (b - a)
        down, along = flux(u[:-1, 1:-1], u[1:, 1:-1]), flux(u[1:-1, :-1], u[1:-1, 1:])
        gain = down[1:, :] - down[:-1, :] + along[:, 1:] - along[:, :-1]
        cost = h * h * (total((u - target) ** 2) + 1e-4 * total(q**2))
        return cost, h * h * (m.sinh(u[1:-1, 1:-1]) - q) - gain

    def fields(x: Any) -> tuple[Any, Any]:
        return x[:count].reshape((side + 2, side + 2)), x[count:].reshape((side, side))

    def symbolic(x: casadi.MX) -> tuple[casadi.MX, casadi.MX]:
        cost, residual = both(casadi, lambda y: casadi.sum1(casadi.vec(y)), *fields(x))
        return cost, casadi.vec(residual)

    high = np.r_[edge, np.full(side**2, 60.0)]
    objective = lambda x: both(jnp, jnp.sum, *fields(x))[0]
    constraints = lambda x: both(jnp, jnp.sum, *fields(x))[1].ravel()
    return Problem(objective, constraints, symbolic, np.zeros(len(high)), -high, high)


# name -> (its builder, two sizes with ten times the variables between them)
WORKLOADS = {
    "shooting": (shooting, 100, 1000),
    "collocation": (collocation, 200, 2000),
    "heating": (heating, 31, 100),
}
