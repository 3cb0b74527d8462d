"""Which equations are linear maps, and of which operands."""

from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.lax import GatherScatterMode

from prim.core.dataflow import among, dependents, is_inexact, zero_test
from prim.core.primitive import call_of
from prim.core.values import Mask, selected

# Linear in these operands taken together. The others are indices or predicates.
JOINTLY_LINEAR: dict[str, slice] = {
    **dict.fromkeys(
        (
            "add add_any sub neg real imag conj complex copy convert_element_type "
            "reshape squeeze transpose rev broadcast_in_dim slice pad concatenate split stack "
            "unstack tile reduce_sum cumsum reduce_window_sum fft "
            "pvary reshard sharding_constraint device_put name optimization_barrier"
        ).split(),
        slice(None),
    ),
    "select_n": slice(1, None),
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
    "scatter-sub": slice(0, 3, 2),
    "scatter": slice(0, 3, 2),
}

# Linear in each operand while the other is held fixed.
BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})


def data_places(eqn: JaxprEqn) -> range:
    """The places of the operands that are not indices or predicates."""
    return range(len(eqn.invars))[JOINTLY_LINEAR.get(eqn.primitive.name, slice(None))]


def is_linear(eqn: JaxprEqn, moving: Mask, zero: Mask) -> bool:
    """Whether the results are a linear map of the moving operands, given which others are 0."""
    name = eqn.primitive.name
    if not all(is_inexact(var.aval) for var in eqn.outvars):
        return False
    if call := call_of(eqn):
        return _is_linear_jaxpr(call.flat(), moving)
    if name in BILINEAR:
        return sum(moving) == 1
    if name == "div":
        return not moving[1]
    if name not in JOINTLY_LINEAR or _fills_with_nonzero(eqn):
        return False
    data = data_places(eqn)
    return all(moving[i] or zero[i] if i in data else not moving[i] for i in range(len(moving)))


def _is_linear_jaxpr(jaxpr: ClosedJaxpr, moving: Mask) -> bool:
    linear = set(selected(jaxpr.invars, moving))
    reached, is_zero = dependents(jaxpr, moving), zero_test(jaxpr)
    for eqn in jaxpr.eqns:
        depends, zero = among(eqn.invars, reached), tuple(map(is_zero, eqn.invars))
        if any(depends) and depends == among(eqn.invars, linear) and is_linear(eqn, depends, zero):
            linear.update(eqn.outvars)
    return all(among(jaxpr.outvars, linear))


def _fills_with_nonzero(eqn: JaxprEqn) -> bool:
    """Whether a gather gives a constant other than 0 for an index out of range."""
    return (
        eqn.primitive.name == "gather"
        and eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
        and eqn.params["fill_value"] != 0
    )
