"""Samples for functions with jumps."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "floor": [sample(draw.normal(4))],
    "ceil": [sample(draw.normal(4))],
    "trunc": [sample(draw.normal(4))],
    "round": [sample(draw.normal(4))],
    "remainder": [sample(draw.uniform(-5, 5, 2, 1), draw.uniform(1, 2, 3))],
    "heaviside": [sample(draw.normal(2, 1), draw.normal(3))],
}
