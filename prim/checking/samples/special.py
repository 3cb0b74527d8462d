"""Samples for special functions."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

either_side = np.array([-2.3, -0.6, 0.8, 4.1])
shapes, limits = np.array([[0.8], [2.6]]), np.array([0.7, 2.2, 4.5])

SAMPLES = {
    "sinc": [sample(draw.uniform(0.2, 1.5, 4))],
    "erfinv": [sample(draw.uniform(-0.8, 0.8, 4))],
    "lgamma": [sample(draw.uniform(0.4, 3, 4))],
    "digamma": [sample(draw.uniform(0.4, 3, 4))],
    "log_ndtr": [sample(draw.uniform(-4, 2, 4))],
    "polygamma": [sample(draw.uniform(0.6, 3, 4), 2)],
    "i0": [sample(draw.normal(4))],
    "i1": [sample(draw.normal(4))],
    "i0e": [sample(either_side)],
    "i1e": [sample(either_side)],
    "gammainc": [sample(shapes, limits)],
    "gammaincc": [sample(shapes, limits)],
}
