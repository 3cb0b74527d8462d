"""Samples for softmax and its kin."""

import numpy as np

from prim.checking.samples._draw import sample

# One logit dominates in the first row, and none does in the second.
logits = np.array([[0.3, 3.0, -0.4], [0.2, -0.5, 0.6]])

SAMPLES = {
    "softmax": [sample(logits)],
    "log_softmax": [sample(logits.T, 0)],
    "logsumexp": [sample(logits, -1)],
}
