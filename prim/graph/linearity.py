"""Which equations are linear maps, and of which operands."""

import jax.numpy as jnp
from jax import lax

from prim.graph.calls import call_of
from prim.graph.dataflow import among, dependents, is_inexact, zero_test
from prim.graph.traits import Calculus, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Mask
from prim.graph.values import selected


def data_places(eqn: Eqn) -> range:
    """The places of the operands that are not indices or predicates."""
    return range(len(eqn.invars))[primitive_traits(eqn).data]


def is_linear(eqn: Eqn, active: Mask, zero: Mask) -> bool:
    """Whether the results are a linear map of the active operands, given which others are 0."""
    operands = selected(eqn.invars, active)
    if not all(is_inexact(atom.aval) for atom in (*operands, *eqn.outvars)):
        return False  # True + True is True, and integers wrap round
    if min(map(_bits, operands), default=64) < max(map(_bits, eqn.outvars), default=0):
        return False  # the operands' own sum might overflow
    if call := call_of(eqn):
        return _is_linear_jaxpr(call.flat(), active)
    calculus = primitive_traits(eqn).calculus
    if calculus is Calculus.BILINEAR:
        return sum(active) == 1
    if calculus is Calculus.QUOTIENT:
        return not active[1]
    if calculus is not Calculus.LINEAR or _fills_with_nonzero(eqn):
        return False
    data = data_places(eqn)
    return all(active[i] or zero[i] if i in data else not active[i] for i in range(len(active)))


def _bits(atom: Atom) -> int:
    return jnp.finfo(atom.aval.dtype).bits


def _is_linear_jaxpr(jaxpr: Jaxpr, active: Mask) -> bool:
    linear = set(selected(jaxpr.invars, active))
    reached, is_zero = dependents(jaxpr, active), zero_test(jaxpr)
    for eqn in jaxpr.eqns:
        depends, zero = among(eqn.invars, reached), tuple(map(is_zero, eqn.invars))
        if any(depends) and depends == among(eqn.invars, linear) and is_linear(eqn, depends, zero):
            linear.update(eqn.outvars)
    return all(among(jaxpr.outvars, linear))


def _fills_with_nonzero(eqn: Eqn) -> bool:
    """Whether a gather gives a constant other than 0 for an index out of range."""
    fills = eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    return eqn.primitive is lax.gather_p and fills and eqn.params["fill_value"] != 0
