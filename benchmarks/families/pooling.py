"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import numpy as np
from jax import lax

import prim


def cases(rng):
    images = (rng.normal(size=(16, 32, 32, 32)).astype("float32"),)
    found = {}
    for kernel, stride, padding, layout in [
        (2, 2, 0, "NCHW"),
        (2, 2, 0, "NHWC"),
        (3, 2, 1, "NCHW"),
        (3, 1, 1, "NHWC"),
        (8, 8, 0, "NCHW"),
    ]:
        spatial = lambda value, other, layout=layout: [
            value if a in "HW" else other for a in layout
        ]
        pool = partial(
            lax.reduce_window,
            window_dimensions=spatial(kernel, 1),
            window_strides=spatial(stride, 1),
            padding=spatial((padding, padding), (0, 0)),
        )
        options = dict(kernel_size=kernel, stride=stride, padding=padding, data_format=layout)
        name = "" if not found else f", {kernel} by {stride}, {layout}"
        found["max_pool2d" + name] = (
            partial(prim.max_pool2d, **options),
            lambda x, pool=pool: pool(x, -np.inf, lax.max),
            images,
        )
        found["avg_pool2d" + name] = (
            partial(prim.avg_pool2d, exclusive=False, **options),
            lambda x, pool=pool, area=kernel**2: pool(x, 0.0, lax.add) / area,
            images,
        )
    return found
