"""Lower matrix products in the form that XLA's CPU back end runs best."""

import math
from typing import Any

from jax.extend.core import JaxprEqn

from prim.core import jaxprs
from prim.core.jaxprs import Values


def bind_flattened(eqn: JaxprEqn, xs: Values) -> Values:
    """Run an equation. A product over several leading axes becomes one over a single axis.

    That is how a shared matrix's gradient arrives under nested `vmap`s. Left as it is, XLA would
    first copy one factor into its transpose, which takes about as long as the product.
    """
    if eqn.primitive.name != "dot_general":
        return jaxprs.bind(eqn, xs)
    (left, right), paired = eqn.params["dimension_numbers"]
    count = len(left)
    leading = tuple(left) == tuple(right) and sorted(left) == list(range(count))
    if (
        count < 2
        or not leading
        or paired[0]
        or not all(a.aval.sharding.mesh.empty for a in eqn.invars)
    ):
        return jaxprs.bind(eqn, xs)
    flat: Any = [x.reshape(math.prod(x.shape[:count]), *x.shape[count:]) for x in xs]
    numbers = (((0,), (0,)), ((), ()))
    return jaxprs.bind(eqn.replace(params={**eqn.params, "dimension_numbers": numbers}), flat)
