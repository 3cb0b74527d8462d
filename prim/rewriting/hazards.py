"""Which equations can make a NaN or an infinity, in a value or in a derivative."""

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core import jaxprs
from prim.core.dataflow import among, is_inexact
from prim.core.equations import name_of
from prim.core.linearity import JOINTLY_LINEAR
from prim.rewriting import regions

_TAME = frozenset(
    (
        "mul square one_minus_square dot_general conv_general_dilated reduce_prod sin cos atan "
        "erf tanh sigmoid logistic softplus silu mish log_sigmoid relu relu6 iota stop_gradient"
    ).split()
)
_PIECEWISE_LINEAR = frozenset("max min abs clamp reduce_max reduce_min _with_value".split())


def has_constant_slopes(eqn: JaxprEqn) -> bool:
    """Whether its derivatives are finite even where its operands are not."""
    name = name_of(eqn)
    factors = {"mul": eqn.invars, "div": eqn.invars[1:]}.get(name, ())
    is_scaling = any(isinstance(factor, Literal) for factor in factors)
    return is_scaling or name in JOINTLY_LINEAR or name in _PIECEWISE_LINEAR


def is_tame(eqn: JaxprEqn) -> bool:
    """Whether its derivatives are finite wherever its operands are."""
    name = name_of(eqn)
    is_power = name == "integer_pow" and eqn.params["y"] >= 0
    return is_power or name in _TAME or has_constant_slopes(eqn)


def exposed(jaxpr: ClosedJaxpr) -> set[Var]:
    """The floats that an equation which is not tame takes part in."""
    reached: set[Var] = set()
    for eqn in jaxpr.eqns:
        floats = [var for var in eqn.outvars if is_inexact(var.aval)]
        if floats and (any(among(eqn.invars, reached)) or _is_hazard(eqn)):
            reached.update(floats)
    return reached


def _is_hazard(eqn: JaxprEqn) -> bool:
    if regions.is_region(eqn):
        return any(exposed(jaxprs.inline(body)) for body in regions.bodies(eqn))
    return not is_tame(eqn)
