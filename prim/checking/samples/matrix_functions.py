"""Samples for functions of a matrix."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "polar": [
        sample(2 * np.eye(3)[::-1]),
        sample(2 * np.eye(2, 3) + draw.complex(2, 2, 3) / 2),
    ],
}
