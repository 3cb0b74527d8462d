"""Samples for pooling."""

from prim.checking.samples._draw import Draw, sample

normal = Draw().normal

SAMPLES = {
    "max_pool2d": [
        sample(normal(1, 2, 4, 5), (3, 2), 2, (1, 0), ceil_mode=True),
        sample(normal(1, 4, 3, 2), 2, return_mask=True, data_format="NHWC"),
    ],
    "avg_pool2d": [sample(normal(1, 2, 4, 5), (3, 2), 2, (1, 0), ceil_mode=True)],
}
