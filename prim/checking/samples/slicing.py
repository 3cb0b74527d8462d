"""Samples for slices, diagonals, triangles and repeats."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "slice": [sample(draw.normal(3, 4), [-1, 0], [1, -2], [100, 3])],
    "strided_slice": [sample(draw.normal(3, 5), [0, 1], [0, -1], [3, 0], [2, -2])],
    "repeat_interleave": [
        sample(draw.normal(2, 3), 2, 0),
        sample(draw.normal(3), np.array([2, 0, 1])),
    ],
    "diag": [sample(draw.normal(2), 1, draw.normal())],
    "diagonal": [sample(draw.normal(3, 2, 3), -1, 2, 0)],
    "tril": [sample(draw.normal(2, 3))],
    "triu": [sample(draw.normal(3, 2), -1)],
}
