"""The high-order workloads: what is differentiated, and how each peer takes the derivative."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import prim

Function = Callable[..., Any]

ACTIVATIONS = {"tanh": jnp.tanh, "sin": jnp.sin, "silu": jax.nn.silu, "gelu": jax.nn.gelu}


class Workload(NamedTuple):
    order: int
    size: int  # of the input; 0 for a scalar
    width: int
    batch: int
    tile: int  # the peers'; prim chooses its own
    activation: str = "tanh"
    depth: int = 4
    residual: bool = False


WORKLOADS = {
    "laplacian_3d": Workload(2, 3, 128, 2048, 512),
    "laplacian_50d": Workload(2, 50, 128, 256, 32),
    "biharmonic_2d": Workload(4, 2, 64, 1024, 256),
    "order_4": Workload(4, 0, 64, 4096, 1024),
    "order_6": Workload(6, 0, 64, 1024, 512),
    "residual_10d": Workload(2, 10, 96, 1024, 128, "silu", residual=True),
}


def dense(rng: np.random.Generator, m: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    return np.float32(rng.normal(size=(m, n)) / m**0.5), np.float32(rng.normal(size=n) / 10)


def perceptron(w: Workload, rng: np.random.Generator) -> tuple[Any, Function]:
    widths = [w.size or 1, *[w.width] * w.depth, 1]

    def network(layers: Any, x: Any) -> Any:
        h = x.reshape(-1)
        for i, (weight, bias) in enumerate(layers[:-1]):
            new = ACTIVATIONS[w.activation](h @ weight + bias)
            h = h + new if w.residual and i else new
        return (h @ layers[-1][0] + layers[-1][1])[0]

    return [dense(rng, m, n) for m, n in zip(widths, widths[1:])], network


def _nest(transform: Function, f: Function, times: int) -> Function:
    return reduce(lambda f, _: transform(f), range(times), f)


def _over_directions(w: Workload, along: Function) -> Function:
    """The operator, from the derivative of its order along one direction."""
    if not w.size:
        return lambda x: along(x, jnp.ones_like(x))
    turns = np.arange(3) * np.pi / 3
    vs, factor = (
        (np.eye(w.size), 1) if w.order == 2 else (np.c_[np.cos(turns), np.sin(turns)], 8 / 9)
    )
    return lambda x: factor * jax.vmap(along, (None, 0))(x, np.float32(vs)).sum()


def by_grad(w: Workload, u: Function) -> Function:
    if not w.size:
        return _nest(jax.grad, u, w.order)
    return _nest(lambda f: lambda x: jnp.trace(jax.hessian(f)(x)), u, w.order // 2)


def by_jvp(w: Workload, u: Function) -> Function:
    slope = lambda v: lambda f: lambda x: jax.jvp(f, (x,), (v,))[1]
    return _over_directions(w, lambda x, v: _nest(slope(v), u, w.order)(x))


def by_jet(w: Workload, u: Function) -> Function:
    from jax.experimental.jet import jet

    line = lambda v: [v, *[jnp.zeros_like(v)] * (w.order - 1)]
    return _over_directions(w, lambda x, v: jet(u, (x,), (line(v),))[1][-1])


def by_folx(w: Workload, u: Function) -> Function:
    from folx import forward_laplacian

    once = lambda f: lambda x: forward_laplacian(f)(x).laplacian
    return lambda x: _nest(once, u, w.order // 2)(x.reshape(-1))


def by_prim(w: Workload, u: Function) -> Function:
    if not w.size:
        return prim.derivative(u, w.order)
    return prim.laplacian(u) if w.order == 2 else prim.biharmonic(u)


PEERS = {"nested grad": by_grad, "nested jvp": by_jvp, "jet": by_jet, "folx": by_folx}
