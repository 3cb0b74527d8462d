"""A negative log joint density and its derivatives in the latent variables, each traced once."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from prim.core.arguments import Point
from prim.core.errors import describe
from prim.graph import jaxprs, tracing
from prim.graph.dataflow import is_inexact
from prim.graph.types import Jaxpr, PyTree
from prim.rewriting.transform import rewritten
from prim.sparse.api import Derivative
from prim.sparse.linear_maps import in_both_modes
from prim.sparse.lowering.foreign import without_sparse_products
from prim.sparse.matrices import LowRank, Structure


def as_floats(x: PyTree) -> PyTree:
    """Integers become floats, so that a start may be written as `0`."""
    widened = lambda leaf: leaf if is_inexact(leaf) else leaf.astype(float)
    return jax.tree.map(lambda leaf: widened(jnp.asarray(leaf)), x)


def require_density(name: str, point: Point, latent: Structure) -> None:
    is_real = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
    if [y.shape for y in point.outs] != [()] or not is_real(point.outs[0]):
        raise TypeError(
            f"{name}: f returned {describe(point.outs)}. Return one real scalar, the negative log "
            "joint density, summed over the data."
        )
    if not latent.size or not all(map(is_real, point.leaves[-len(latent.shapes) :])):
        raise ValueError(f"{name}: u0 has the shape {latent}. Give at least one real number.")


class Joint:
    """f as a function of a flat u and of a list of all its other arrays, the `parameters`.

    The jaxpr takes those, and then u's arrays. It gets the repairs of `prim.rewrite`, so a missing
    value that `jnp.where` discards reaches no derivative.
    """

    def __init__(self, name: str, jaxpr: Jaxpr, latent: Structure) -> None:
        self.latent, count = latent, len(latent.shapes)
        self._dtypes = [aval.dtype for aval in jaxpr.in_avals[-count:]]
        self.dtype, jaxpr = jnp.result_type(*self._dtypes), jaxprs.dce(jaxpr, effects=False)
        jaxpr = in_both_modes(without_sparse_products(jaxpr))
        self._repaired = rewritten(jaxpr)
        plain = lambda u, parameters: jaxprs.evaluate(jaxpr, parameters + jax.tree.leaves(u))[0]
        hessian = Derivative(name, plain, 2, 0, True, False, low_rank=True)
        avals = jax.ShapeDtypeStruct((latent.size,), self.dtype), list(jaxpr.in_avals[:-count])
        stage = partial(tracing.stage, args=avals, kwargs={}, is_traced=lambda _: True)
        try:
            self._hessian, _, self._build = stage(lambda u, rest: hessian(self.shaped(u), rest))
        except TypeError as error:
            if "custom_vjp" not in str(error):
                raise
            raise TypeError(
                f"{name}: f calls a custom_vjp whose gradient JAX cannot differentiate in forward "
                "mode. With diffrax, pass adjoint=diffrax.ForwardMode()."
            ) from error

    @property
    def is_full(self) -> bool:
        """Whether the Hessian stores half of all its entries, or more."""
        stored = sum(aval.size for aval in self._hessian.out_avals if is_inexact(aval))
        return 2 * stored >= self.latent.size**2

    def flat(self, leaves: list[Array]) -> Array:
        return jnp.concatenate([leaf.ravel().astype(self.dtype) for leaf in leaves])

    def shaped(self, u: Array) -> PyTree:
        leaves = jax.tree.leaves(self.latent.shaped(u))
        return jax.tree.unflatten(self.latent.tree, map(jnp.astype, leaves, self._dtypes))

    def value(self, u: Array, parameters: list[Array]) -> Array:
        return jaxprs.evaluate(self._repaired, parameters + jax.tree.leaves(self.shaped(u)))[0]

    def hessian(self, u: Array, parameters: list[Array]) -> LowRank:
        return self._build(jaxprs.evaluate(self._hessian, [u, *parameters]))
