"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
from jax import lax

import prim


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def cases(rng):
    rows = rng.normal(size=(1024, 256)).astype("float32")
    images = rng.normal(size=(16, 64, 16, 16)).astype("float32")
    features = tuple(rng.normal(size=(2, 256)).astype("float32"))
    channels = tuple(rng.normal(size=(2, 64)).astype("float32"))
    affine = lambda y, w, b: y * w[:, None, None] + b[:, None, None]
    return {
        "layer_norm": (
            lambda x, w, b: prim.layer_norm(x, 256, w, b),
            lambda x, w, b: standardized(x, -1) * w + b,
            (rows, *features),
        ),
        "rms_norm": (
            lambda x, w: prim.rms_norm(x, 256, w),
            lambda x, w: x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * w,
            (rows, features[0]),
        ),
        "batch_norm": (
            lambda x, w, b: prim.batch_norm(x, None, None, w, b, training=True),
            lambda x, w, b: affine(standardized(x, (0, 2, 3)), w, b),
            (images, *channels),
        ),
        "instance_norm": (
            lambda x, w, b: prim.instance_norm(x, weight=w, bias=b),
            lambda x, w, b: affine(standardized(x, (2, 3)), w, b),
            (images, *channels),
        ),
        "group_norm": (
            lambda x, w, b: prim.group_norm(x, 8, weight=w, bias=b),
            lambda x, w, b: affine(standardized(x.reshape(16, 8, -1), 2).reshape(x.shape), w, b),
            (images, *channels),
        ),
    }
