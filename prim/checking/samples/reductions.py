"""Samples for reductions."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "sum": [sample(draw.normal(2, 3, 2), [0, -1])],
    "mean": [sample(draw.normal(2, 3), -1, True)],
    "prod": [sample(np.array([[[1.5], [0.0], [-0.7]], [[0.0], [0.0], [2.0]]]), [2, 1])],
    "max": [sample(draw.normal(2, 3), 1)],
    "min": [sample(draw.normal(2, 3))],
    "amax": [sample(draw.normal(2, 3), 0, True)],
    "amin": [sample(draw.normal(2, 3, 2), [0, -1])],
    "any": [sample(draw.normal(2, 3) > 0, 1)],
    "trace": [sample(draw.normal(3, 2, 3), 1, -1, 0)],
}
