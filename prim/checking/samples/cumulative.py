"""Samples for running reductions."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "cumsum": [sample(draw.normal(2, 3))],
    "cumprod": [sample(np.array([[1.5, 0.0, -0.7], [0.0, 0.0, 2.0]]), -1)],
    "cummax": [sample(draw.normal(2, 3), 1)],
    "cummin": [sample(draw.normal(3))],
    "logcumsumexp": [sample(draw.normal(3, 2), 0)],
}
