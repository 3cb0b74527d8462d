"""Training steps with singular points under prim.rewrite, beside versions guarded by hand.

    python benchmarks/singular_points.py

The hand-guarded versions have the usual double `where`. Their gradients agree with ours here, but
their second derivatives in the positions are 0 at the guarded points, and ours are the true ones.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from timing import interleaved, machine

import prim

Length = Callable[[jax.Array], jax.Array]
POINTS, ATOMS, NEIGHBOURS, BASIS, WIDTH, CUTOFF = 512, 256, 32, 8, 64, 5.0


def plain(d: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.sum(d**2, -1))


def guarded(d: jax.Array) -> jax.Array:
    squares = jnp.sum(d**2, -1)
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def likelihood(length: Length, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    """Of a Gaussian process with a Matérn 5/2 kernel, and a length scale for each dimension."""
    z = x / jnp.exp(params["scales"])
    r = 5**0.5 * length(z[:, None] - z[None])
    gram = jnp.exp(params["variance"]) * (1 + r + r**2 / 3) * jnp.exp(-r)
    factor = jnp.linalg.cholesky(gram + jnp.exp(params["noise"]) * jnp.eye(len(x)))
    whitened = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
    return whitened @ whitened / 2 + jnp.log(jnp.diag(factor)).sum()


def energy(length: Length, params: Any, positions: jax.Array, neighbours: jax.Array) -> jax.Array:
    """Of a network on a Bessel basis. An atom pads its list of neighbours with itself."""
    r = length(positions[neighbours] - positions[:, None])[..., None]
    k = np.arange(1, BASIS + 1, dtype=np.float32) * np.pi / CUTOFF
    divisor = r if length is plain else jnp.where(r == 0, 1, r)
    basis = jnp.where(r == 0, k, jnp.sin(k * r) / divisor)
    envelope = jnp.where(r < CUTOFF, (1 + jnp.cos(np.pi * r / CUTOFF)) / 2, 0)
    messages = jax.nn.silu(basis @ params[0]) @ params[1] * envelope
    return (jax.nn.silu(messages.mean(1)) @ params[2]).sum()


def steps() -> dict[str, tuple[dict[str, Callable[..., Any]], Any]]:
    """For each workload: its two versions, and their arguments."""
    rng = np.random.default_rng(0)
    normal = lambda *shape: np.float32(rng.normal(size=shape))

    def force_loss(model: Callable[..., jax.Array], params: Any, *atoms: Any) -> jax.Array:
        return jnp.mean((jax.grad(model, 1)(params, *atoms) - 1) ** 2)

    def versions(f: Callable[..., jax.Array], loss: Callable[..., Any]) -> Any:
        models = {"prim": prim.rewrite(partial(f, plain)), "by hand": partial(f, guarded)}
        return {name: jax.grad(partial(loss, model)) for name, model in models.items()}

    hyper = {"scales": normal(4) / 4, "variance": normal(), "noise": np.float32(-2)}
    weights = [normal(BASIS, WIDTH) / 3, normal(WIDTH, WIDTH) / 8, normal(WIDTH)]
    neighbours = rng.integers(0, ATOMS, (ATOMS, NEIGHBOURS), np.int32)
    neighbours[:, -4:] = np.arange(ATOMS)[:, None]
    return {
        "Gaussian process": (
            versions(likelihood, lambda model, *args: model(*args)),
            (hyper, normal(POINTS, 4), normal(POINTS)),
        ),
        "force field": (versions(energy, force_loss), (weights, 2 * normal(ATOMS, 3), neighbours)),
    }


def main() -> None:
    print(machine())
    for name, (versions, args) in steps().items():
        args = jax.device_put(args)
        runs = {version: partial(jax.jit(step), *args) for version, step in versions.items()}
        for ours, theirs in zip(*(jax.tree.leaves(run()) for run in runs.values())):
            np.testing.assert_allclose(ours, theirs, 0, 1e-3 * abs(theirs).max(), equal_nan=False)
        times = interleaved(runs, 31, 0.05)
        ratio = times["prim"] / times["by hand"]
        print(f"{name}: {1e3 * times['prim']:.1f} ms a step, {ratio:.2f}x the hand-guarded one")


if __name__ == "__main__":
    main()
