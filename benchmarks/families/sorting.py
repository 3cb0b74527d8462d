"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
from jax import lax

import prim


def cases(rng):
    x = rng.normal(size=(512, 256)).astype("float32")
    return {
        "sort": (prim.sort, jnp.sort, (x,)),
        "topk": (lambda x: prim.topk(x, 16)[0], lambda x: lax.top_k(x, 16)[0], (x,)),
        "kthvalue": (lambda x: prim.kthvalue(x, 100)[0], lambda x: jnp.sort(x)[:, 99], (x,)),
    }
