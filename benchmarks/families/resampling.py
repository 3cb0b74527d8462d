"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax
from jax.scipy.ndimage import map_coordinates

import prim


def sampled(x, grid):
    def one(image, points):
        rows, columns = ((points[..., 1 - a] + 1) * ((image.shape[a] - 1) / 2) for a in (0, 1))
        return map_coordinates(image, [rows, columns], order=1)

    return jax.vmap(jax.vmap(one, (0, None)))(x, grid)


def cases(rng):
    x = rng.normal(size=(8, 16, 32, 32)).astype("float32")
    grid = rng.uniform(-1.1, 1.1, (8, 32, 32, 2)).astype("float32")

    def resizing(size, mode, antialias=False):
        """JAX's cubic has other weights, and takes the same time."""
        return (
            partial(prim.interpolate, size=size, mode=mode, antialias=antialias),
            lambda x: jax.image.resize(x, (8, 16, size, size), mode, antialias),
            (x,),
        )

    return {
        "interpolate": resizing(64, "bilinear"),
        "interpolate, nearest": resizing(64, "nearest"),
        "interpolate, bicubic": resizing(64, "bicubic"),
        "interpolate, shrinking": resizing(12, "bilinear"),
        "interpolate, antialias": resizing(12, "bilinear", True),
        "interpolate, 4 times": resizing(128, "bilinear"),
        "grid_sample": (prim.grid_sample, sampled, (x, grid)),
    }
