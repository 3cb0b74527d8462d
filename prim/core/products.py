"""The form of a matrix product that XLA's CPU back end runs best."""

import math

from jax import lax

from prim.graph import jaxprs
from prim.graph.axes import factors_of
from prim.graph.types import Eqn, Values


def _contracts_leading_axes(eqn: Eqn) -> bool:
    left, right = factors_of(eqn)
    count = len(left.contracted)
    leading = left.contracted == right.contracted and sorted(left.contracted) == list(range(count))
    on_one_device = all(atom.aval.sharding.mesh.empty for atom in eqn.invars)
    return count > 1 and leading and not left.paired and on_one_device


def bind_flattened(eqn: Eqn, xs: Values) -> Values:
    """Run an equation. A product over several leading axes becomes one over a single axis.

    That is how a shared matrix's gradient arrives under nested `vmap`s. Left as it is, XLA would
    first copy one factor into its transpose, which takes about as long as the product.
    """
    if eqn.primitive is not lax.dot_general_p or not _contracts_leading_axes(eqn):
        return jaxprs.bind(eqn, xs)
    count = len(factors_of(eqn)[0].contracted)
    flat = [x.reshape(math.prod(x.shape[:count]), *x.shape[count:]) for x in xs]
    numbers = (((0,), (0,)), ((), ()))
    return jaxprs.bind(eqn.replace(params={**eqn.params, "dimension_numbers": numbers}), flat)
