"""Samples for triangular factorisations and systems."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "cholesky": [sample(3 * np.eye(3) + draw.normal(2, 3, 3) / 2)],
    "triangular_solve": [sample(2 * np.eye(3) + draw.normal(3, 3) / 2, draw.normal(2, 3, 1))],
    "qr": [sample(2 * np.eye(3, 2) + draw.normal(3, 2) / 2)],
}
