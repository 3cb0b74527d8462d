"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax
import jax.numpy as jnp

import prim


def cases(rng):
    x, label = rng.normal(size=(1024, 256)).astype("float32"), rng.integers(0, 256, 1024)
    plain = lambda x, i: -jnp.take_along_axis(jax.nn.log_softmax(x), i[:, None], 1).mean()
    return {"cross_entropy": (prim.cross_entropy, plain, (x, label))}
