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
    "var": [sample(draw.normal(2, 3), 1)],
    "std": [sample(draw.normal(4, 2), 0, False)],
    "logsumexp": [sample(np.array([[0.3, -0.2, 0.5], [3.0, -0.4, 0.1]]), -1)],
    "norm": [
        sample(np.array([[0.8, -0.9, 0.5], [3.0, -0.4, 0.1]]), axis=1),
        sample(np.array([0.8, -1.7, 0.5]), 2.5),
    ],
    "trace": [sample(draw.normal(3, 2, 3), 1, -1, 0)],
}
