"""Samples for copies, fills and grids."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "assign": [sample(draw.normal(3))],
    "full_like": [sample(draw.normal(2, 3), draw.normal())],
    "reduce_as": [sample(draw.normal(2, 3, 2), draw.normal(3, 1))],
    "meshgrid": [sample(draw.normal(2), draw.normal(3), indexing="xy")],
    "eye": [sample(2, 3)],
    "numel": [sample(draw.normal(2, 3))],
}
