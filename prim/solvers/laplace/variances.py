"""The variances of a function of the latent variables, under their Gaussian posterior."""

from collections.abc import Callable
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.factorization.factor import Factor
from prim.graph.types import PyTree
from prim.sparse.api import jacobian
from prim.sparse.matrices import Structure, to_scipy

_FEW = 64  # results, for which a solve for each is as quick as one selected inverse
_SHORT = 16  # inputs that a result may depend on, if the selected inverse is to serve it


def variances(
    g: Callable[[Array], Array], u: Array, factor: Factor, latent: Structure
) -> np.ndarray:
    """The diagonal of J H⁻¹ Jᵀ, for the Jacobian J of a g between flat vectors."""
    solve = lambda b: latent.flat("report", "u", factor.solve(latent.shaped(b)))
    count = jax.eval_shape(g, u).size
    with suppress(MemoryError):
        sparse = jacobian(g, sparse=True, low_rank=True)
        if count > _FEW and sparse.plan(u).entries <= _SHORT * count:
            found = sparse(u)
            rows = to_scipy(found.sparse)
            if np.diff(rows.indptr).max() <= _SHORT:
                pairs = np.stack((abs(rows).T @ abs(rows)).tocoo().coords, 1)
                inverse = type(rows)((factor.inverse_at(pairs), tuple(pairs.T)), (len(u),) * 2)
                left, right = np.asarray(found.left), np.asarray(found.right)
                solved = np.asarray(jax.vmap(solve)(right.T)).T
                rest = 2 * (rows @ solved) + left @ (right.T @ solved)
                return (rows @ inverse * rows).sum(1) + (rest * left).sum(1)

    def one(u: Array, factor: PyTree, k: Array) -> Array:
        row = jacobian(lambda u: g(u)[k])(u)
        return (row * latent.flat("report", "u", factor.solve(latent.shaped(row)))).sum()

    every = lambda u, factor: lax.map(
        lambda k: one(u, factor, k), jnp.arange(count), batch_size=_FEW
    )
    return np.asarray(jax.jit(every)(u, factor))
