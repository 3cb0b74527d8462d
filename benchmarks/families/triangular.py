"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

import prim


def cases(rng):
    x = (np.eye(32) + rng.normal(size=(128, 32, 32)) / 32).astype("float32")
    y = rng.normal(size=(128, 32, 16)).astype("float32")
    return {
        "cholesky": (prim.cholesky, jnp.linalg.cholesky, (x @ x.mT,)),
        "triangular_solve": (prim.triangular_solve, solve_triangular, (x, y)),
        "qr": (prim.qr, jnp.linalg.qr, (y,)),
    }
