"""Samples for sparse matrices, with a repeated entry and one out of range."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

_INDICES = np.array([[0, 1], [1, 0], [2, 2], [0, 0], [1, 2], [2, 0], [0, 1], [3, 3]])
_matrix = lambda: (np.array([2, 3, -2, 0, 0, 0, 0, 0]) + draw.normal(8) / 3, _INDICES)

SAMPLES = {
    "sparse_solve": [
        sample(*_matrix(), draw.normal(3)),
        sample(*_matrix(), draw.normal(3, 2), transpose=True),
    ],
    "sparse_logdet": [sample(*_matrix(), 3)],
    "sparse_inverse": [sample(*_matrix(), 3), sample(*_matrix(), 3, transpose=True)],
}
