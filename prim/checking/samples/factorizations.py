"""Samples for determinants and linear systems."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "det": [sample(np.eye(4)[::-1] + draw.normal(4, 4) / 4)],
    "slogdet": [sample(2 * np.eye(3)[::-1] + draw.normal(2, 3, 3) / 2)],
    "solve": [sample(2 * np.eye(3)[::-1] + draw.normal(3, 3) / 2, draw.normal(2, 3, 1))],
}
