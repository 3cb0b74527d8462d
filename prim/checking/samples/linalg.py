"""Samples for matrix products and linear algebra."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "matmul": [
        sample(draw.normal(2, 3, 2), draw.normal(4, 3), True, True),
        sample(draw.normal(3), draw.normal(2, 3, 2)),
    ],
}
