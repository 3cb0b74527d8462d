"""Samples for the normalisations."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

statistics = draw.normal(2), draw.uniform(0.5, 2, 2)
affine = {"weight": draw.normal(2), "bias": draw.normal(2)}

SAMPLES = {
    "layer_norm": [sample(draw.normal(2, 2, 2), [2, 2], draw.normal(4), draw.normal(4))],
    "rms_norm": [sample(draw.normal(2, 3), [3], draw.normal(3))],
    "group_norm": [sample(draw.normal(1, 4, 2), 2, weight=draw.normal(4), bias=draw.normal(4))],
    "instance_norm": [sample(draw.normal(2, 4, 2), **affine, data_format="NLC")],
    "batch_norm": [
        sample(draw.normal(2, 2, 2), *statistics, **affine, training=True, return_stats=True),
        sample(draw.normal(3, 2), *statistics, **affine),
    ],
}
