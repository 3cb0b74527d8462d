"""Samples for arithmetic."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "add": [sample(draw.normal(2, 1), draw.normal(3))],
    "multiply": [sample(draw.normal(2, 1), draw.complex(3))],
    "scale": [sample(draw.normal(3), 2.0, 0.5, False)],
    "increment": [sample(draw.normal(1), 2.5)],
    "sqrt": [sample(draw.uniform(0.4, 3, 4))],
    "subtract": [sample(draw.normal(2, 1), draw.normal(3), alpha=2.0)],
    "add_n": [sample([draw.normal(3), draw.normal(3), draw.normal(3)])],
    "divide": [sample(draw.uniform(0.5, 2, 2, 1), draw.uniform(0.5, 2, 3))],
    "pow": [sample(draw.uniform(0.5, 2, 2, 1), draw.uniform(0.5, 2, 3)), sample(draw.normal(4), 3)],
    "reciprocal": [sample(draw.uniform(0.4, 3, 4))],
    "square": [sample(draw.normal(4))],
    "rsqrt": [sample(draw.uniform(0.4, 3, 4))],
    "abs": [sample(draw.normal(4)), sample(draw.complex(3))],
    "sign": [sample(draw.normal(4))],
    "maximum": [sample(draw.normal(2, 1), draw.normal(3))],
    "minimum": [sample(draw.normal(2, 1), draw.normal(3))],
    "fmax": [sample(draw.normal(2, 1), draw.normal(3))],
    "fmin": [sample(draw.normal(2, 1), draw.normal(3))],
    "clip": [sample(draw.normal(8), -0.5, draw.uniform(0.2, 0.6, 8))],
    "lerp": [sample(draw.normal(2, 1), draw.normal(3), draw.normal())],
    "hypot": [sample(draw.uniform(0.5, 2, 2, 1), draw.uniform(0.5, 2, 3))],
    "logaddexp": [sample(draw.normal(2, 1), draw.normal(3))],
}
