"""Samples for arithmetic."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "add": [sample(draw.normal(2, 1), draw.normal(3))],
    "multiply": [sample(draw.normal(2, 1), draw.complex(3))],
    "scale": [sample(draw.normal(3), 2.0, 0.5, False)],
    "increment": [sample(draw.normal(1), 2.5)],
    "sqrt": [sample(draw.uniform(0.2, 3, 4))],
}
