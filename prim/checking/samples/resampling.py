"""Samples for resampling."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "interpolate": [
        sample(draw.normal(1, 2, 3, 4), (5, 3), mode="bilinear"),
        sample(draw.normal(1, 3, 2, 2), None, 1.5, "bicubic", True, data_format="NHWC"),
    ],
    "grid_sample": [
        sample(draw.normal(2, 2, 3, 4), draw.uniform(-1.3, 1.3, 2, 1, 3, 2)),
        sample(draw.normal(1, 2, 3, 2), draw.uniform(-3, 3, 1, 2, 2, 2), "nearest", "reflection"),
    ],
}
