"""Samples for reading by index arrays and by masks."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "where": [sample(np.array([True, False, True]), draw.normal(2, 1), draw.normal(3))],
    "masked_fill": [sample(draw.normal(2, 3), np.array([True, False, True]), draw.normal())],
    "masked_select": [sample(draw.normal(3), np.array([[True, False, True], [True, True, False]]))],
    "gather": [sample(draw.normal(2, 3), np.array([2, -1, 0]), 1)],
    "gather_nd": [sample(draw.normal(2, 3, 2), np.array([[1, -1], [0, 0], [1, 2]]))],
    "take_along_axis": [sample(draw.normal(2, 3, 2), draw.integers(-3, 3, 2, 4, 1), 1)],
    "index_sample": [sample(draw.normal(2, 3), np.array([[2, -1], [0, 1]]))],
    "embedding": [sample(np.array([[0, 2], [1, -1]]), draw.normal(3, 2), padding_idx=1)],
}
