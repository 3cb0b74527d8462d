"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated.

Plain JAX's derivatives are wrong where values repeat, so these matrices have none that do.
"""

from functools import partial

import jax.numpy as jnp

import prim


def square_root(a):
    w, v = jnp.linalg.eigh(a)
    return v * jnp.sqrt(w)[..., None, :] @ v.mT


def polar(a):
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return u @ vh, vh.mT * s[..., None, :] @ vh


def cases(rng):
    x = rng.normal(size=(64, 32, 16)).astype("float32")
    return {
        "spectral_map": (partial(prim.spectral_map, jnp.sqrt), square_root, (x.mT @ x,)),
        "polar": (prim.polar, polar, (x,)),
    }
