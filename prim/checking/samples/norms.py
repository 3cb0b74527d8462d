"""Samples for norms and spreads."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "var": [sample(draw.normal(2, 3), 1)],
    "std": [sample(draw.normal(4, 2), 0, False)],
    "norm": [
        sample(np.array([[0.8, -0.9, 0.5], [3.0, -0.4, 0.1]]), axis=1),
        sample(np.array([0.8, -1.7, 0.5]), 2.5),
    ],
}
