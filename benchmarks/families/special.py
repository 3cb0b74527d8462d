"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from jax.scipy import special

import prim


def cases(rng):
    x = 5 * rng.normal(size=(512, 512)).astype("float32")
    positive = rng.uniform(0.2, 6, (512, 512)).astype("float32")
    shapes = rng.integers(1, 12, (512, 512))

    def in_the_limit(f):  # JAX has no second derivative in the shape
        return lambda halves, y: f(0.5 * halves, y)

    def both(name, wrap, *args):
        return wrap(getattr(prim, name)), wrap(getattr(special, name)), args

    return {
        **{name: both(name, lambda f: f, x) for name in ("i0", "i0e", "i1", "i1e")},
        **{name: both(name, in_the_limit, shapes, positive) for name in ("gammainc", "gammaincc")},
        "polygamma": (
            lambda x: prim.polygamma(x, 1),
            lambda x: special.polygamma(1, x),
            (positive,),
        ),
    }
