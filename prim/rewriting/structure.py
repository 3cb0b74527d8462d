"""Which entries of an equation's operands each entry of its result depends on."""

from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from prim.core.binding import Application
from prim.core.equations import (
    application_of,
    attributes_of,
    is_our_op,
    library_body,
    name_of,
    op_of,
)
from prim.core.primitive import call_of

ELEMENTWISE = frozenset(
    (
        "add add_any sub neg mul div max min abs clamp rem select_n convert_element_type copy name "
        "square pow integer_pow sqrt rsqrt cbrt one_minus_square polynomial fma fmuladd "
        "exp exp2 expm1 log log1p log2 logistic sin cos tan asin acos atan atan2 "
        "sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma polygamma "
        "igamma igammac zeta bessel_i0e bessel_i1e real imag conj complex"
    ).split()
)

# Each entry of the result is a copy of one entry of an operand.
MOVES = frozenset(
    (
        "broadcast_in_dim reshape squeeze transpose rev slice concatenate split stack unstack "
        "tile pad gather dynamic_slice dynamic_update_slice"
    ).split()
)

_REDUCTIONS = frozenset(["reduce_sum", "reduce_max", "reduce_min", "reduce_prod"])
_RUNNING = frozenset(["cumsum", "cumprod", "cummax", "cummin"])

# JAX's own elementwise functions that have custom JVP rules.
_JAX_ELEMENTWISE = frozenset(
    "relu relu6 logaddexp logaddexp2 xlogy xlog1py xlogx ndtr ndtri log1mexp hypot".split()
)

# Ops that mix entries only along their `axis`.
_ALONG_AN_AXIS = "norm logsumexp softmax log_softmax var std prod max min amax amin".split()


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether it works entry by entry on operands that broadcast as in NumPy."""
    if eqn.primitive.name in ELEMENTWISE:
        return True
    # Under vmap the examples lead, so operands of other ranks do not line up from the right.
    ranks = {atom.aval.ndim for atom in (*eqn.invars, *eqn.outvars) if hasattr(atom.aval, "ndim")}
    lined_up = len(ranks - {0}) <= 1
    if op := op_of(eqn):
        return op.kind == "elementwise" and (lined_up or isinstance(call_of(eqn), Application))
    if eqn.primitive.name == "custom_jvp_call" and (body := library_body(eqn)):
        moves = any(inner.primitive.name == "transpose" for inner in body.eqns)
        return lined_up and not moves and name_of(eqn) in _JAX_ELEMENTWISE
    return False


def reaches_outside(eqn: JaxprEqn) -> bool:
    """Whether it has a side effect or a collective. What one device discards, another may keep."""
    if eqn.effects or eqn.primitive.name == "pvary" or "axis_name" in eqn.params:
        return True
    call, op = call_of(eqn), op_of(eqn)
    bodies = [call.body()] if call and not (op and op.is_ours) else jaxprs_in_params(eqn.params)
    return any(reaches_outside(inner) for body in bodies for inner in body.eqns)


def mixed_axes(eqn: JaxprEqn) -> Sequence[int] | None:
    """The only axes along which an equation of one operand mixes entries, if that is known."""
    if eqn.primitive.name in _REDUCTIONS:
        return sorted(eqn.params["axes"])
    if eqn.primitive.name in _RUNNING:
        return [eqn.params["axis"]]
    inner = application_of(eqn)
    if inner is None or not is_our_op(eqn, *_ALONG_AN_AXIS) or len(eqn.invars) > 1:
        return None
    ndim, axis = inner.in_avals[0].ndim, attributes_of(eqn)["axis"]
    examples = eqn.invars[0].aval.ndim - ndim
    if ndim == 0 or eqn.outvars[0].aval.ndim - inner.out_avals[0].ndim != examples:
        return None
    axes = range(ndim) if axis is None or np.size(axis) == 0 else np.ravel(axis) % ndim
    return sorted(int(axis) + examples for axis in axes)
