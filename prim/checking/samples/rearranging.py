"""Samples for rolling, flipping and padding."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "roll": [sample(draw.normal(2, 3), [1, -4], [0, 1])],
    "flip": [sample(draw.normal(2, 3), [-1])],
    "pad": [
        sample(draw.normal(2, 3), [1, 0, -1, 2], value=draw.normal()),
        sample(draw.normal(1, 1, 2, 3), [2, 1, 0, 1], "reflect"),
    ],
}
