"""Samples for sorting and ranking."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "sort": [sample(draw.normal(3, 2), 0, True)],
    "argsort": [sample(draw.normal(2, 3))],
    "topk": [sample(draw.normal(4, 2), 2, 0, False)],
    "kthvalue": [sample(draw.normal(2, 3), 2)],
}
