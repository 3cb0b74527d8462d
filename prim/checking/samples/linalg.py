"""Samples for products of vectors, matrices and tensors."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "matmul": [
        sample(draw.normal(2, 3, 2), draw.normal(4, 3), True, True),
        sample(draw.normal(3), draw.normal(2, 3, 2)),
    ],
    "bmm": [sample(draw.normal(2, 1, 3), draw.normal(2, 3, 2))],
    "dot": [sample(draw.normal(2, 3), draw.normal(2, 3))],
    "kron": [sample(draw.normal(2, 2), draw.normal(3))],
    "addmm": [sample(draw.normal(2), draw.normal(2, 3), draw.normal(3, 2), 0.5, -2.0)],
    "baddbmm": [sample(draw.normal(2, 1, 1), draw.normal(2, 1, 3), draw.normal(2, 3, 2), 2.0)],
    "linear": [sample(draw.normal(2, 2, 3), draw.normal(3, 2), draw.normal(2))],
    "einsum": [
        sample("...ij,jkk,j->...ki", draw.normal(2, 2, 3), draw.normal(3, 2, 2), draw.normal(3))
    ],
    "cross": [sample(draw.normal(2, 3, 2), draw.normal(2, 3, 2))],
}
