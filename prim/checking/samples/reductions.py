"""Samples for reductions."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "sum": [sample(draw.normal(2, 3, 2), [0, -1])],
}
