"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax

import prim


def cases(rng):
    x = 2 * rng.normal(size=(1024, 256)).astype("float32")
    rows = lambda module, name: partial(getattr(module, name), axis=1)
    return {
        name: (rows(prim, name), rows(jax.nn, name), (x,))
        for name in ("softmax", "log_softmax", "logsumexp")
    }
