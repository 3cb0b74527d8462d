"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
from jax.nn import log_sigmoid
from jax.scipy.special import xlog1py, xlogy

import prim


def huber(x, y):
    d = jnp.abs(x - y)
    return jnp.where(d <= 1, 0.5 * d * d, d - 0.5).mean()


def cases(rng):
    x, y = rng.normal(size=(2, 1024, 256)).astype("float32")
    p, q = rng.uniform(0.01, 0.99, (2, 1024, 256)).astype("float32")
    return {
        "mse_loss": (prim.mse_loss, lambda x, y: ((x - y) ** 2).mean(), (x, y)),
        "smooth_l1_loss": (prim.smooth_l1_loss, huber, (x, y)),
        "log_loss": (
            prim.log_loss,
            lambda p, q: -q * jnp.log(p + 1e-4) - (1 - q) * jnp.log(1 - p + 1e-4),
            (p, q),
        ),
        "binary_cross_entropy": (
            prim.binary_cross_entropy,
            lambda p, q: -(xlogy(q, p) + xlog1py(1 - q, -p)).mean(),
            (p, q),
        ),
        "binary_cross_entropy_with_logits": (
            prim.binary_cross_entropy_with_logits,
            lambda x, q: -(q * log_sigmoid(x) + (1 - q) * log_sigmoid(-x)).mean(),
            (x, q),
        ),
        "kl_div": (prim.kl_div, lambda x, q: (xlogy(q, q) - q * x).mean(), (x, q)),
    }
