"""Samples for cross-entropy."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "cross_entropy": [
        sample(2 * draw.normal(3, 3), np.array([2, -100, 0]), draw.uniform(0.2, 0.8, 3)),
        sample(draw.normal(3, 2), draw.uniform(0.2, 0.8, 3, 2), soft_label=True, axis=0),
    ],
}
