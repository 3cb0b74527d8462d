"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from jax import lax

import prim


def cases(rng):
    x = rng.normal(size=(512, 512)).astype("float32")
    return {
        "cumsum": (lambda x: prim.cumsum(x, 1), lambda x: lax.cumsum(x, 1), (x,)),
        "cumprod": (lambda x: prim.cumprod(x, 1), lambda x: lax.cumprod(x, 1), (1 + x / 64,)),
        "cummax": (lambda x: prim.cummax(x, 1)[0], lambda x: lax.cummax(x, 1), (x,)),
        "cummin": (lambda x: prim.cummin(x, 1)[0], lambda x: lax.cummin(x, 1), (x,)),
        "logcumsumexp": (lambda x: prim.logcumsumexp(x, 1), lambda x: lax.cumlogsumexp(x, 1), (x,)),
    }
