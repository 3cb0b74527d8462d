"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
import numpy as np

import prim


def cases(rng):
    x = (np.eye(32) + rng.normal(size=(128, 32, 32)) / 16).astype("float32")
    y = rng.normal(size=(128, 32, 8)).astype("float32")
    return {
        "det": (prim.det, jnp.linalg.det, (x,)),
        "slogdet": (lambda x: prim.slogdet(x)[1], lambda x: jnp.linalg.slogdet(x)[1], (x,)),
        "solve": (prim.solve, jnp.linalg.solve, (x, y)),
    }
