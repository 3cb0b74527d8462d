"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax.numpy as jnp

import prim


def cases(rng):
    x = rng.normal(size=(64, 32, 32)).astype("float32")
    return {
        "eigh": (prim.eigh, jnp.linalg.eigh, (x + x.mT,)),
        "eigvalsh": (prim.eigvalsh, jnp.linalg.eigvalsh, (x + x.mT,)),
        "svd": (prim.svd, partial(jnp.linalg.svd, full_matrices=False), (x[..., :24],)),
    }
