"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax
import jax.numpy as jnp

import prim


def cases(rng):
    x, y = rng.normal(size=(2, 512, 512)).astype("float32")
    a, b = rng.uniform(0.5, 3, (2, 512, 512)).astype("float32")
    pairs = "add subtract multiply maximum minimum fmax fmin hypot logaddexp heaviside"
    named = lambda names, *args: {
        n: (getattr(prim, n), getattr(jnp, n), args) for n in names.split()
    }
    return {
        **named(pairs, x, y),
        **named("divide pow remainder", a, b),
        **named("reciprocal sqrt", a),
        **named("square abs", x),
        "rsqrt": (prim.rsqrt, jax.lax.rsqrt, (a,)),
        "pow_whole": (lambda x: prim.pow(x, 3), lambda x: x**3, (x,)),
        "pow_scalar": (lambda x: prim.pow(x, 2.5), lambda x: x**2.5, (a,)),
        "clip": (lambda x: prim.clip(x, -1.0, 1.0), lambda x: jnp.clip(x, -1.0, 1.0), (x,)),
        "lerp": (prim.lerp, lambda x, y, w: x + w * (y - x), (x, y, a)),
        "add_n": (lambda *xs: prim.add_n(xs), lambda x, y, z: x + y + z, (x, y, a)),
        "scale": (lambda x: prim.scale(x, 2.0, 0.5), lambda x: 2 * x + 0.5, (x,)),
    }
