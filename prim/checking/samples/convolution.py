"""Samples for convolutions."""

from prim.checking.samples._draw import Draw, sample

normal = Draw().normal

SAMPLES = {
    "conv1d": [sample(normal(2, 6, 2), normal(3, 2, 2), None, 2, [2, 0], 2, 1, "NLC")],
    "conv2d": [sample(normal(1, 4, 4, 3), normal(2, 2, 2, 2), normal(2), (2, 1), 1, (1, 2), 2)],
    "conv3d": [sample(normal(1, 2, 2, 3, 2), normal(1, 2, 2, 2, 1), None, 2, "SAME")],
    "conv2d_transpose": [
        sample(normal(1, 2, 2, 3), normal(2, 2, 3, 2), normal(4), (2, 1), (1, 0), (1, 0), groups=2)
    ],
}
