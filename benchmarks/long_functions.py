"""Sparse Hessians of long functions beside dense columns, and a crystal's rows beside products.

python benchmarks/long_functions.py [WORKLOAD ...]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from sparse_hessians import applied, by_columns
from sparse_workloads import WORKLOADS as CRYSTALS
from sparse_workloads import Workload
from timing import machine, race

import prim

ATOMS = np.arange(2)


def shooting(steps: int, unroll: bool, intervals: int = 100) -> Workload:
    """The Lagrangian of a cart-pole's optimal control, with Runge-Kutta steps in each interval."""
    rng, h = np.random.default_rng(0), 2 / (intervals * steps)
    multipliers = np.float32(rng.normal(size=(intervals, 4)))

    def rate(state: jax.Array, force: jax.Array) -> jax.Array:
        _, angle, speed, spin = state
        s, c = jnp.sin(angle), jnp.cos(angle)
        acceleration = (force + s * (0.15 * spin**2 + 2.943 * c)) / (1 + 0.3 * s * s)
        return jnp.array([speed, spin, acceleration, -2 * (acceleration * c + 9.81 * s)])

    def step(state: jax.Array, force: jax.Array) -> jax.Array:
        slopes = [rate(state, force)]
        for share in 0.5, 0.5, 1:
            slopes.append(rate(state + share * h * slopes[-1], force))
        return state + h / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])

    def end(row: jax.Array) -> jax.Array:
        state = row[:4]
        for _ in range(steps if unroll else 0):
            state = step(state, row[4])
        return state if unroll else lax.fori_loop(0, steps, lambda _, s: step(s, row[4]), state)

    f = lambda x: x[:, 4] @ x[:, 4] + jnp.vdot(multipliers, jax.vmap(end)(x[:-1]) - x[1:, :4])
    return f, jnp.float32(rng.normal(size=(intervals + 1, 5)))


def exponentials() -> Workload:
    x = jnp.float32(np.random.default_rng(0).normal(scale=0.3, size=(200, 2, 2)))
    return lambda x: jnp.sin(jax.vmap(jax.scipy.linalg.expm)(x)).sum(), x


def whole(name: str, workload: Workload) -> None:
    f, x = workload
    v = np.float32(np.random.default_rng(1).normal(size=x.shape))
    ways = {"dense columns": partial(by_columns, f), "prim": prim.hessian(f, sparse=True)}
    race(name, ways, x, as_vector=partial(applied, v=v))


def rows(name: str, cells: int) -> None:
    f, x = CRYSTALS[name][0](cells)

    def products(batch: int, x: jax.Array) -> jax.Array:
        times = jax.linearize(jax.grad(f), x)[1]
        unit = lambda k: jax.nn.one_hot(k, x.size).reshape(x.shape)
        return lax.map(lambda k: times(unit(k)), jnp.arange(3 * len(ATOMS)), batch_size=batch)

    ways = {f"products, {batch} at once": partial(products, batch) for batch in (1, 6)}
    dense = lambda y: np.ravel(y if isinstance(y, jax.Array) else y.todense())
    race(name, ways | {"prim": prim.hessian(f, sparse=True, rows=ATOMS)}, x, as_vector=dense)


WORKLOADS = {
    "shooting_unrolled": lambda name: whole(name, shooting(4, True)),
    "shooting_loop": lambda name: whole(name, shooting(20, False)),
    "exponentials": lambda name: whole(name, exponentials()),
    "embedded_atom": partial(rows, cells=10),
    "message_passing": partial(rows, cells=8),
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(WORKLOADS):
        sys.exit(f"{__doc__}\nChoose from {', '.join(WORKLOADS)}.")
    print(machine())
    for name in sys.argv[1:] or WORKLOADS:
        WORKLOADS[name](name)
