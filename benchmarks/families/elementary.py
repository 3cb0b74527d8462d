"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
from jax.scipy import special

import prim


def cases(rng):
    x, y = rng.normal(size=(2, 512, 512)).astype("float32")
    unit = rng.uniform(0.05, 0.95, (512, 512)).astype("float32")
    large = rng.uniform(1.1, 6, (512, 512)).astype("float32")

    def named(module, names, *args):
        return {name: (getattr(prim, name), getattr(module, name), args) for name in names.split()}

    return {
        **named(jnp, "exp expm1 sin cos tan atan sinh cosh tanh asinh sinc", x),
        **named(jnp, "asin acos atanh", unit),
        **named(jnp, "log log1p log2 log10 acosh", large),
        **named(jnp, "atan2", x, y),
        **named(special, "erf log_ndtr", x),
        **named(special, "logit erfinv", unit),
        **named(special, "digamma", large),
        **named(special, "xlogy", x, large),
        "lgamma": (prim.lgamma, special.gammaln, (large,)),
    }
