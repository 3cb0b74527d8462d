"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax
import jax.numpy as jnp

import prim

SAME_NAME = "relu relu6 leaky_relu elu celu selu sigmoid log_sigmoid silu swish mish softplus"


def cases(rng):
    x, y = 2 * rng.normal(size=(2, 1024, 256)).astype("float32")
    key = jax.random.key(0)
    plain = {name: getattr(jax.nn, name) for name in SAME_NAME.split()} | {
        "gelu": partial(jax.nn.gelu, approximate=False),
        "softsign": jax.nn.soft_sign,
        "hardsigmoid": jax.nn.hard_sigmoid,
        "hardswish": jax.nn.hard_swish,
    }
    return {name: (getattr(prim, name), theirs, (x,)) for name, theirs in plain.items()} | {
        "gelu_tanh": (partial(prim.gelu, approximate=True), jax.nn.gelu, (x,)),
        "prelu": (prim.prelu, lambda x, w: jnp.where(x > 0, x, w * x), (x, y[0])),
        "swiglu": (prim.swiglu, lambda x, y: jax.nn.silu(x) * y, (x, y)),
        "dropout": (
            lambda x, data: prim.dropout(x, key=jax.random.wrap_key_data(data)),
            lambda x, data: jnp.where(
                jax.random.bernoulli(jax.random.wrap_key_data(data), 0.5, x.shape), 2 * x, 0
            ),
            (x, jax.random.key_data(key)),
        ),
    }
