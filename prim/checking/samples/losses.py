"""Samples for the losses."""

import numpy as np

from prim.checking.samples._draw import Draw, sample

draw = Draw()


def probabilities(*shape: int) -> np.ndarray:
    return draw.uniform(0.2, 0.8, *shape)


SAMPLES = {
    "mse_loss": [sample(draw.normal(2, 3), draw.normal(3))],
    "smooth_l1_loss": [sample(np.array([-3.0, 0.1, 1.2, 4.0]), probabilities(4), delta=1.5)],
    "log_loss": [sample(np.array([[0.3], [0.7]]), probabilities(2, 1))],
    "binary_cross_entropy": [sample(probabilities(2, 3), probabilities(2, 3), probabilities(3))],
    "binary_cross_entropy_with_logits": [
        sample(draw.normal(2, 3), probabilities(2, 3), pos_weight=probabilities(3))
    ],
    "kl_div": [sample(draw.normal(2, 3), probabilities(2, 3), "batchmean")],
}
