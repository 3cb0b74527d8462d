"""Samples for making arrays and changing their shapes."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "full": [sample((2, 3), draw.normal())],
    "reshape": [sample(draw.normal(2, 3, 2), [0, -1])],
}
