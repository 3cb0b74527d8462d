"""Samples for complex numbers and their parts."""

from prim.checking.samples._draw import Draw, sample

draw = Draw()

SAMPLES = {
    "complex": [sample(draw.normal(2, 1), draw.normal(3))],
    "real": [sample(draw.complex(3))],
    "imag": [sample(draw.complex(3))],
    "conj": [sample(draw.complex(3))],
    "angle": [sample(draw.complex(3))],
}
