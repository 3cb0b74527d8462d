"""Samples for making arrays and changing their shapes."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "full": [sample((2, 3), draw.normal())],
    "reshape": [sample(draw.normal(2, 3, 2), [0, -1])],
    "transpose": [sample(draw.normal(2, 3, 2), [1, -1, 0])],
    "flatten": [sample(draw.normal(2, 3, 2), 1)],
    "squeeze": [sample(draw.normal(1, 3, 1), [0, 1])],
    "unsqueeze": [sample(draw.normal(3), [0, -1])],
    "expand": [sample(draw.normal(3, 1), [2, -1, 2])],
    "tile": [sample(draw.normal(2, 2), [2, 1, 2])],
    "concat": [sample([draw.normal(2, 1), draw.normal(2, 3)], -1)],
    "stack": [sample([draw.normal(3), draw.normal(3)], -1)],
    "split": [sample(draw.normal(2, 4), [1, -1, 2], -1)],
    "unbind": [sample(draw.normal(3, 2), 1)],
    "unstack": [sample(draw.normal(2, 3))],
    "cast": [sample(draw.normal(3), complex)],
}
