"""Matrix products: their axes, and the form of them that XLA's CPU back end runs best."""

import math
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn

from prim.core import jaxprs
from prim.core.values import Values


class Factor(NamedTuple):
    """The axes of one operand of a `dot_general`. The result's are paired, then each's free."""

    paired: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.paired, *self.free, *self.contracted)


def factors_of(eqn: JaxprEqn) -> list[Factor]:
    factors = []
    for atom, contracted, paired in zip(eqn.invars, *eqn.params["dimension_numbers"]):
        free = tuple(a for a in range(atom.aval.ndim) if a not in (*contracted, *paired))
        factors.append(Factor(tuple(paired), free, tuple(contracted)))
    return factors


def _contracts_leading_axes(eqn: JaxprEqn) -> bool:
    left, right = factors_of(eqn)
    count = len(left.contracted)
    leading = left.contracted == right.contracted and sorted(left.contracted) == list(range(count))
    on_one_device = all(atom.aval.sharding.mesh.empty for atom in eqn.invars)
    return count > 1 and leading and not left.paired and on_one_device


def bind_flattened(eqn: JaxprEqn, xs: Values) -> Values:
    """Run an equation. A product over several leading axes becomes one over a single axis.

    That is how a shared matrix's gradient arrives under nested `vmap`s. Left as it is, XLA would
    first copy one factor into its transpose, which takes about as long as the product.
    """
    if eqn.primitive.name != "dot_general" or not _contracts_leading_axes(eqn):
        return jaxprs.bind(eqn, xs)
    count = len(factors_of(eqn)[0].contracted)
    flat: Any = [x.reshape(math.prod(x.shape[:count]), *x.shape[count:]) for x in xs]
    numbers = (((0,), (0,)), ((), ()))
    return jaxprs.bind(eqn.replace(params={**eqn.params, "dimension_numbers": numbers}), flat)
