"""Samples for special functions."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "sinc": [sample(draw.uniform(0.2, 1.5, 4))],
    "erfinv": [sample(draw.uniform(-0.8, 0.8, 4))],
    "lgamma": [sample(draw.uniform(0.4, 3, 4))],
    "digamma": [sample(draw.uniform(0.4, 3, 4))],
    "log_ndtr": [sample(draw.uniform(-4, 2, 4))],
}
