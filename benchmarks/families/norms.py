"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax.numpy as jnp

import prim


def cases(rng):
    x = rng.normal(size=(1024, 512)).astype("float32")
    plain = {
        "var": partial(jnp.var, ddof=1),
        "std": partial(jnp.std, ddof=1),
        "norm": jnp.linalg.norm,
    }
    return {
        name: (partial(getattr(prim, name), axis=1), partial(f, axis=1), (x,))
        for name, f in plain.items()
    }
