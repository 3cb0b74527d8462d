"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp

import prim


def cases(rng):
    draw = lambda *shapes: tuple(rng.normal(size=s).astype("float32") / 4 for s in shapes)
    batches = (32, 64, 64), (32, 64, 64)
    plus_product = lambda c, x, y: c + x @ y
    chain = lambda einsum: lambda *xs: einsum("bij,jk,bkl->bil", *xs)
    return {
        "matmul": (prim.matmul, jnp.matmul, draw((16, 64, 256), (256, 128))),
        "bmm": (prim.bmm, jnp.matmul, draw(*batches)),
        "dot": (prim.dot, jnp.vecdot, draw((1024, 256), (1024, 256))),
        "cross": (prim.cross, jnp.cross, draw((65536, 3), (65536, 3))),
        "kron": (prim.kron, jnp.kron, draw((32, 16), (16, 32))),
        "addmm": (prim.addmm, plus_product, draw((256,), (512, 256), (256, 256))),
        "baddbmm": (prim.baddbmm, plus_product, draw(batches[0], *batches)),
        "linear": (prim.linear, lambda x, w, b: x @ w + b, draw((512, 256), (256, 256), (256,))),
        "einsum": (chain(prim.einsum), chain(jnp.einsum), draw(batches[0], (64, 64), batches[1])),
    }
