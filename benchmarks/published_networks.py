"""The kinetic energy of FermiNet and Psiformer as their authors spell them, under plain `vmap`.

    python benchmarks/published_networks.py [NETWORK:ELECTRONS ...]

It needs github.com/google-deepmind/ferminet on the path, with attrs and chex. The networks have
that repository's default sizes, and their initial parameters.
"""

import logging
import sys
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from timing import machine, race
from wave_functions import NUCLEI, by_folx, by_prim

WALKERS = {4: 128, 14: 16, 30: 4}  # by electrons

# That module only marks layers for the K-FAC optimiser, which it would import.
sys.modules["ferminet.curvature_tags_and_blocks"] = SimpleNamespace(
    register_qmc=lambda y, *_, **__: y
)


def network(name, spins, charges):
    from ferminet import networks, psiformer

    if name == "ferminet":
        return networks.make_fermi_net(spins, charges, hidden_dims=((256, 32),) * 4)
    sizes = {"num_layers": 4, "num_heads": 4, "heads_dim": 64, "mlp_hidden_dims": (256,)}
    return psiformer.make_fermi_net(
        spins, charges, rescale_inputs=True, use_layer_norm=True, tf32=False, **sizes
    )


def contenders(name, electrons):
    half, charges = electrons // 2, jnp.full(2, electrons / 2)
    model, spins = network(name, (half, half), charges), jnp.repeat(jnp.array([1.0, -1.0]), half)

    def energies(method, params, xs):
        log_psi = lambda x: model.apply(params, x, spins, jnp.asarray(NUCLEI), charges)[1]
        return jax.vmap(partial(method, log_psi))(xs)

    xs = np.float32(np.random.default_rng(0).normal(size=(WALKERS[electrons], 3 * electrons)))
    ways = {"prim": partial(energies, by_prim), "folx": partial(energies, by_folx)}
    return ways, (model.init(jax.random.key(0)), xs)


def require_agreement(ways, params, xs):
    """In float64, since the initial orbitals are too near dependent for float32."""
    with jax.enable_x64():
        args = jax.tree.map(np.float64, (params, xs[:2]))
        np.testing.assert_allclose(*(jax.jit(way)(*args) for way in ways.values()), rtol=1e-6)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # folx logs each of its fallbacks
    print(machine())
    every = [f"{name}:{n}" for name in ("ferminet", "psiformer") for n in WALKERS]
    for case in sys.argv[1:] or every:
        name, electrons = case.split(":")
        ways, args = contenders(name, int(electrons))
        require_agreement(ways, *args)
        race(case, ways, *args, as_vector=lambda energies: 1.0 * jnp.isfinite(energies))
