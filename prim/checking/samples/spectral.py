"""Samples for eigenvalues and singular values, which are kept apart."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()
APART = np.diag([1.0, 3.0, 5.0])

SAMPLES = {
    "eigh": [sample(APART + draw.uniform(0.3, 0.6, 3, 3))],
    "eigvalsh": [sample(APART + draw.normal(2, 3, 3) / 2, "U")],
    "svd": [sample(APART[:, :2] + draw.uniform(0.3, 0.6, 3, 2))],
}
