"""Which equations are linear maps, and of which operands."""

from jax.extend.core import JaxprEqn
from jax.lax import GatherScatterMode

from prim.core import jaxprs
from prim.core.jaxprs import Mask
from prim.core.primitive import call_of

# Linear in these operands taken together. The others are indices or predicates.
JOINTLY_LINEAR: dict[str, slice] = {
    **dict.fromkeys(
        [
            "add",
            "add_any",
            "sub",
            "neg",
            "real",
            "imag",
            "conj",
            "complex",
            "copy",
            "convert_element_type",
            "reshape",
            "squeeze",
            "transpose",
            "rev",
            "broadcast_in_dim",
            "slice",
            "pad",
            "concatenate",
            "split",
            "stack",
            "unstack",
            "tile",
            "reduce_sum",
            "cumsum",
            "reduce_window_sum",
            "fft",
            "pvary",
            "reshard",
            "sharding_constraint",
            "device_put",
            "name",
            "optimization_barrier",
        ],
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


def is_linear(eqn: JaxprEqn, moving: Mask, zero: Mask) -> bool:
    """Whether the results are a linear map of the moving operands, given which others are 0."""
    name = eqn.primitive.name
    if not all(jaxprs.is_inexact(var.aval) for var in eqn.outvars):
        return False
    if call := call_of(eqn):
        body = call.flat()
        linear = set(jaxprs.compact(jaxprs.masked(body.invars, moving)))
        reached, is_zero = jaxprs.dependents(body, moving), jaxprs.zero_test(body)
        for inner in body.eqns:
            depends = jaxprs.among(inner.invars, reached)
            known = depends == jaxprs.among(inner.invars, linear)
            zeros = tuple(map(is_zero, inner.invars))
            if any(depends) and known and is_linear(inner, depends, zeros):
                linear.update(inner.outvars)
        return all(jaxprs.among(body.outvars, linear))
    if name in BILINEAR:
        return sum(moving) == 1
    if name == "div":
        return not moving[1]
    if name not in JOINTLY_LINEAR or fills_with_nonzero(eqn):
        return False
    data = range(len(moving))[JOINTLY_LINEAR[name]]
    return all(moving[i] or zero[i] if i in data else not moving[i] for i in range(len(moving)))


def fills_with_nonzero(eqn: JaxprEqn) -> bool:
    """Whether a gather gives a constant other than 0 for an index out of range."""
    return (
        eqn.primitive.name == "gather"
        and eqn.params["mode"] == GatherScatterMode.FILL_OR_DROP
        and eqn.params["fill_value"] != 0
    )
