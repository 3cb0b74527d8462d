"""Changing shapes, joining, cutting and padding."""

import jax.numpy as jnp

import prim


def cases(rng):
    x, y = rng.normal(size=(2, 4, 256, 256)).astype("float32")
    row, column = rng.normal(size=(2, 512)).astype("float32")

    def pad(mode, jax_mode):
        return (
            lambda x: prim.pad(x, [2, 3, 1, 4], mode),
            lambda x: jnp.pad(x, [(0, 0), (1, 4), (2, 3)], jax_mode),
            (x,),
        )

    return {
        "reshape": (lambda x: prim.reshape(x, [-1, 64]), lambda x: x.reshape(-1, 64), (x,)),
        "transpose": (lambda x: prim.transpose(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1), (x,)),
        "flatten": (prim.flatten, jnp.ravel, (x,)),
        "squeeze": (prim.squeeze, jnp.squeeze, (x[None],)),
        "unsqueeze": (lambda x: prim.unsqueeze(x, 1), lambda x: x[:, None], (x,)),
        "expand": (
            lambda x: prim.expand(x, y.shape),
            lambda x: jnp.broadcast_to(x, y.shape),
            (x[0],),
        ),
        "tile": (lambda x: prim.tile(x, [2, 2]), lambda x: jnp.tile(x, [2, 2]), (x[0],)),
        "concat": (lambda *x: prim.concat(x, 1), lambda *x: jnp.concatenate(x, 1), (x, y)),
        "stack": (lambda *x: prim.stack(x, 1), lambda *x: jnp.stack(x, 1), (x, y)),
        "split": (lambda x: prim.split(x, 4, 1), lambda x: jnp.split(x, 4, 1), (x,)),
        "unbind": (prim.unbind, jnp.unstack, (x,)),
        "unstack": (prim.unstack, jnp.unstack, (x,)),
        "roll": (lambda x: prim.roll(x, 5, 1), lambda x: jnp.roll(x, 5, 1), (x,)),
        "flip": (lambda x: prim.flip(x, 1), lambda x: jnp.flip(x, 1), (x,)),
        "pad": pad("constant", "constant"),
        "pad_reflect": pad("reflect", "reflect"),
        "pad_replicate": pad("replicate", "edge"),
        "pad_circular": pad("circular", "wrap"),
        "meshgrid": (prim.meshgrid, lambda *x: jnp.meshgrid(*x, indexing="ij"), (row, column)),
        "cast": (
            lambda x: prim.cast(x, "float32"),
            lambda x: x.astype("float32"),
            (x.astype("float16"),),
        ),
        "reduce_as": (lambda x: prim.reduce_as(x, y[0]), lambda x: x.sum(0), (x,)),
    }
