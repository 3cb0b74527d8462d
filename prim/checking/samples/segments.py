"""Samples for reductions over segments and graphs."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()

# Segment 1 is empty, and node 3 receives nothing.
ids, src, dst = np.array([0, 0, 2, 2, 2]), np.array([0, 1, 2, 0, 3]), np.array([1, 2, 1, 0, 1])

SAMPLES = {
    "segment_sum": [sample(draw.normal(5, 2), ids, 3)],
    "segment_mean": [sample(draw.normal(5, 2), ids, 3)],
    "segment_max": [sample(draw.normal(5, 2), ids, 3)],
    "segment_min": [sample(draw.normal(5), ids, 4)],
    "send_u_recv": [
        sample(draw.normal(4, 2), src, dst, "mean"),
        sample(draw.normal(4, 2), src, dst, "max", 3),
    ],
}
