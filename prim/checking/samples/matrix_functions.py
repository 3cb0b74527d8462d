"""Samples for functions of a matrix."""

import numpy as np

from prim.checking.samples._draw import sample

SAMPLES = {"polar": [sample(2 * np.eye(2)[::-1])]}  # its singular values repeat
