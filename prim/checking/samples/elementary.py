"""Samples for the elementary functions."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "exp": [sample(draw.normal(4))],
    "tanh": [sample(draw.normal(4))],
    "expm1": [sample(draw.normal(4))],
    "log": [sample(draw.uniform(0.4, 3, 4))],
    "log1p": [sample(draw.uniform(0.4, 3, 4))],
    "logit": [sample(draw.uniform(0.2, 0.8, 4))],
    "sin": [sample(draw.normal(4))],
    "cos": [sample(draw.normal(4))],
    "tan": [sample(draw.uniform(-0.8, 0.8, 4))],
    "asin": [sample(draw.uniform(-0.8, 0.8, 4))],
    "acos": [sample(draw.uniform(-0.8, 0.8, 4))],
    "atan": [sample(draw.normal(4))],
    "atan2": [sample(draw.uniform(0.5, 2, 2, 1), draw.uniform(0.5, 2, 3))],
    "sinh": [sample(draw.normal(4))],
    "cosh": [sample(draw.normal(4))],
    "asinh": [sample(draw.normal(4))],
    "acosh": [sample(draw.uniform(1.3, 3, 4))],
    "atanh": [sample(draw.uniform(-0.8, 0.8, 4))],
    "erf": [sample(draw.normal(4))],
    "xlogy": [sample(draw.uniform(0.5, 2, 2, 1), draw.uniform(0.5, 2, 3))],
    "log2": [sample(draw.uniform(0.4, 3, 4))],
    "log10": [sample(draw.uniform(0.4, 3, 4))],
}
