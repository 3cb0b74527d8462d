"""Samples for activation functions."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "sigmoid": [sample(3 * draw.normal(6))],
    "silu": [sample(3 * draw.normal(6))],
}
