"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp

import prim


def cases(rng):
    x = rng.normal(size=(1024, 512)).astype("float32")
    plain = {
        "sum": jnp.sum,
        "mean": jnp.mean,
        "max": jnp.max,
        "min": jnp.min,
        "amax": jnp.max,
        "amin": jnp.min,
    }
    rows = lambda f: lambda x: f(x, axis=1)
    return {name: (rows(getattr(prim, name)), rows(f), (x,)) for name, f in plain.items()} | {
        "prod": (rows(prim.prod), rows(jnp.prod), (1 + x / 64,)),
        "trace": (prim.trace, jnp.trace, (x,)),
    }
