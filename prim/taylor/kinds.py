"""What Taylor mode may assume about an equation. An op says so itself, by its kind."""

from jax.extend.core import ClosedJaxpr, JaxprEqn

from prim.core import jaxprs
from prim.core.dataflow import is_complex, is_inexact
from prim.core.equations import application_of, library_body, name_of, op_of, uses_references
from prim.core.linearity import BILINEAR, JOINTLY_LINEAR
from prim.core.primitive import call_of
from prim.core.values import Mask
from prim.core.walker import CONTROL_FLOW
from prim.rewriting.structure import ELEMENTWISE

_CONSTANT = frozenset(["stop_gradient", "floor", "ceil", "round", "sign"])

# Linear between their kinks, so that one tangent map serves every coefficient.
_PIECEWISE_LINEAR = frozenset(
    (
        "max min clamp rem reduce_max reduce_min cummax cummin sort top_k scatter-max scatter-min "
        "reduce_window_max reduce_window_min select_and_gather_add select_and_scatter_add "
        "reduce_precision psum psum_invariant all_gather ppermute"
    ).split()
)

# These have poles at 0. Their recurrences divide by x once for each order, whereas their
# derivatives by themselves overflow long before the coefficients do.
POLES = frozenset(["div", "log", "sqrt", "rsqrt", "pow", "integer_pow"])
_OPS_WITH_POLES = frozenset(["divide", "reciprocal", "log", "sqrt", "rsqrt"])

# Their JVP rules give recurrences that cost no more than a rule of our own would.
_RECURRENT = ELEMENTWISE | frozenset(
    (
        "custom_jvp_call custom_vjp_call custom_linear_solve triangular_solve lu cholesky "
        "reduce_prod cumprod"
    ).split()
)


def kind_of(eqn: JaxprEqn) -> str:
    """One of constant, linear, bilinear, quotient, log_det, control, reference and general."""
    name = eqn.primitive.name
    if uses_references(eqn):
        return "control" if name in CONTROL_FLOW else "reference"
    if not any(is_inexact(var.aval) for var in eqn.outvars):
        return "constant"
    if op := op_of(eqn):
        factors = sum(eqn.params["call"].differentiable())
        if op.kind == "linear" or (op.kind == "bilinear" and factors == 2):
            return op.kind
        return "general"
    if name in _CONSTANT and not is_complex(eqn.invars[0].aval):
        return "constant"
    if name in JOINTLY_LINEAR or name in _PIECEWISE_LINEAR:
        return "linear"
    if _is_real_slogdet(eqn):
        return "log_det"
    if name in BILINEAR:  # a matrix product's factor may be of integers
        return "bilinear" if all(differentiable(eqn)) else "linear"
    if name in CONTROL_FLOW:
        return "control"
    return "quotient" if name == "div" else "general"


def _is_real_slogdet(eqn: JaxprEqn) -> bool:
    """Whether it is JAX's `slogdet`, of real matrices on the last two axes."""
    body = library_body(eqn) if eqn.primitive.name == "custom_jvp_call" else None
    if body is None or not name_of(eqn).startswith("slogdet"):
        return False
    factorises = any(e.primitive.name == "lu" and e.invars == body.invars for e in body.eqns)
    return factorises and not is_complex(eqn.invars[0].aval)


def differentiable(eqn: JaxprEqn) -> Mask:
    call = call_of(eqn)
    return call.differentiable() if call else tuple(is_inexact(a.aval) for a in eqn.invars)


def is_fallback(eqn: JaxprEqn) -> bool:
    return kind_of(eqn) == "general" and not call_of(eqn) and eqn.primitive.name not in _RECURRENT


def opened(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body to run in an equation's place, where that bypasses no rule that matters.

    A call with no rule has none to bypass. Our own linear and bilinear ops, and our grad rules,
    agree with their bodies, in which the interpreter can see which entries depend on which.
    """
    call = call_of(eqn)
    if call is None:
        return jaxprs.jit_body(eqn)
    if call.holds_floats_constant():
        return None
    inner = application_of(eqn)
    if inner is None or inner.backward is None:
        return call.body()
    op = inner.site.op
    is_plain = inner.role != "op" or op.kind in ("linear", "bilinear") or op.name in _OPS_WITH_POLES
    return call.body() if op.is_ours and is_plain else None
