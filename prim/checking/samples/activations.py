"""Samples for activation functions."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

# A point on each piece of every activation, and none near a kink.
points = np.array([-4.2, -1.3, -0.1, 0.7, 2.2, 6.5])

SAMPLES = {
    "relu": [sample(points)],
    "relu6": [sample(points)],
    "leaky_relu": [sample(points, 0.25)],
    "elu": [sample(points, 0.5)],
    "celu": [sample(points, 1.5)],
    "selu": [sample(points)],
    "prelu": [sample(points[[0, 3, 1, 4, 2, 5]].reshape(1, 2, 3), np.array([0.25, -0.5]))],
    "gelu": [sample(points), sample(points, approximate=True)],
    "sigmoid": [sample(points)],
    "log_sigmoid": [sample(points)],
    "silu": [sample(points)],
    "swish": [sample(points)],
    "mish": [sample(points)],
    "softplus": [sample(points, 2.0, 10.0)],
    "softsign": [sample(points)],
    "hardsigmoid": [sample(points)],
    "hardswish": [sample(points)],
    "swiglu": [sample(draw.normal(2, 4))],
    "dropout": [sample(draw.normal(2, 4), 0.4, key=np.array([0, 7], np.uint32))],
}
