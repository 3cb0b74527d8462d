"""Samples for writing by index arrays."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()
indices = np.array([[0, -3, 2], [1, 1, 1]])

SAMPLES = {
    "index_fill": [sample(draw.normal(2, 3), np.array([2, -1, 0]), 1, draw.normal())],
    "scatter": [sample(draw.normal(3, 2), np.array([2, 0, -1]), draw.normal(3, 2))],
    "scatter_nd": [sample(np.array([[2], [0], [-1]]), draw.normal(3, 2), [3, 2])],
    "scatter_nd_add": [sample(draw.normal(2, 3), np.array([[1, 2], [1, -1]]), draw.normal(2))],
    "put_along_axis": [
        sample(draw.normal(2, 3), indices, draw.normal(2, 3), 1),
        sample(draw.normal(2, 3), indices, draw.normal(2, 3), 1, "mean", False),
        sample(draw.normal(2, 3), indices, draw.normal(2, 3), 1, "amax"),
        sample(draw.normal(2), np.array([1, 1]), np.array([0.0, 0.7]), 0, "mul"),
    ],
    "one_hot": [sample(np.array([2, 0]), 3)],
}
