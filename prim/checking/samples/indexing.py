"""Samples for reading and writing by index."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "index_select": [
        sample(draw.normal(2, 2, 2, 2), np.array([-2, 1, 0]), 2),
        sample(draw.normal(3), np.array([5, 0, -4]), fill_value=2.0),
    ],
    "index_add": [
        sample(draw.normal(4, 3, 2), draw.integers(-3, 3, 16), 1, draw.normal(4, 16, 2)),
        sample(np.array([0.3, -1.2]), np.array([1, -1]), 0, np.array([0.7, 2.1]), alpha=-1.5),
    ],
    "index_put": [
        sample(draw.normal(4, 2, 3), (np.array([0, 3, -1]),), draw.normal(3, 1, 3)),
        sample(draw.normal(3, 4), (np.array([True, False, True]), [3, 0]), draw.normal(2), True),
    ],
    "getitem": [
        sample(draw.normal(3, 5), (-1, None, slice(None, 0, -2))),
        sample(draw.normal(3, 2, 4), (np.array([2, -1]), ..., np.array([[1], [1]]))),
    ],
    "setitem": [
        sample(draw.normal(3, 4, 5), (1, np.array([2, 0, -2])), draw.normal(3, 1)),
        sample(draw.normal(3, 2), draw.normal(3, 2) > 0, draw.normal()),
    ],
}
