"""Samples for the elementary functions."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "exp": [sample(draw.normal(4))],
    "tanh": [sample(draw.normal(4))],
}
