"""Replace ops and rules by what they are made of."""

from collections.abc import Iterable
from typing import Any

from jax import lax

from prim.core.errors import listing
from prim.core.op import registry
from prim.graph import compat, jaxprs, tracing, walker
from prim.graph.bodies import bodies_of, is_group, with_bodies
from prim.graph.calls import call_of
from prim.graph.cse import cse
from prim.graph.dataflow import is_inexact
from prim.graph.equations import name_of
from prim.graph.library import has_jax_rule
from prim.graph.types import Eqn, Jaxpr, Values
from prim.graph.values import merge, selected
from prim.program.program import Program, frame_of

# The ops that stay unless a whitelist names them. Each is one JAX primitive with the index or dtype
# handling around it, and reads better whole. All else decomposes into these and JAX's primitives.
BASE_OPS = frozenset({"full", "scale", "index_add", "index_select"})

# The JAX primitives that every op and rule of ours comes down to, at any order.
BASE_PRIMITIVES = frozenset(
    (
        # arithmetic, comparisons and logic
        "add add_any sub neg mul div rem square integer_pow abs sign floor ceil round max min "
        "eq ne lt le gt ge is_finite and or not select_n complex real imag conj "
        # each elementary function, for its own op
        "exp expm1 log log1p logistic pow sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh "
        "tanh asinh acosh atanh erf erfc erf_inv lgamma digamma "
        "log2 polygamma igamma igammac bessel_i0e bessel_i1e "
        # moving entries
        "broadcast_in_dim reshape squeeze transpose rev slice split concatenate stack pad iota "
        "convert_element_type stop_gradient gather scatter scatter-add scatter-mul scatter-max "
        "scatter-min dynamic_update_slice "
        # reducing and ordering
        "dot_general reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or cumsum "
        "cumprod cummax cummin sort top_k "
        # windows
        "conv_general_dilated reduce_window_sum reduce_window_max optimization_barrier "
        # factorizations and solves
        "lu cholesky triangular_solve eigh svd qr geqrf householder_product prim_host "
        "cond scan while platform_index "
        # dropout's random bits, and how JAX wraps its own functions
        "random_wrap random_bits shift_right_logical shift_right_arithmetic bitcast_convert_type "
        "jit custom_jvp_call "
        "call_hi_primitive clamp shift_left"
    ).split()
)


def decompose(p: Program, blacklist: Iterable[str] = (), whitelist: Iterable[str] = ()) -> Program:
    """The same Program in simpler ops, with no repeated subexpression and no dead code.

    What is left is JAX's primitives, and `full`, `scale`, `index_add` and `index_select`.

    Args:
        blacklist: the ops and rules to keep whole. It wins over the whitelist.
        whitelist: if given, the only ones to decompose. It may name the four above.

    >>> import prim
    >>> p = prim.gradients(prim.make_program(prim.increment, 1.0), ["x"])
    >>> p.op_names, prim.decompose(p).op_names
    (['increment_grad'], ['scale'])
    """
    frame = frame_of("decompose", p)
    kept, only = _names(p, "blacklist", blacklist), _names(p, "whitelist", whitelist)

    def open_up(eqn: Eqn, xs: Values) -> Values | None:
        call, name = call_of(eqn), name_of(eqn)
        is_chosen = name in only if only else name not in BASE_OPS
        if is_group(eqn) or name in kept or not is_chosen:
            return None
        if call is None:  # a user's custom rule stays with their function
            return walker.walk(bodies_of(eqn)[0], xs, open_up) if has_jax_rule(eqn) else None
        if call.role == "op":  # its body would pass on derivatives that the op ignores
            held = [is_inexact(a) and not d for a, d in zip(call.in_avals, call.differentiable())]
            xs = merge(map(lax.stop_gradient, selected(xs, held)), held, xs)
        return walker.walk(call.body(), xs, open_up)

    with frame.settings.entered():
        jaxpr = tracing.retraced(p.jaxpr, open_up)
    return Program(p.name, _simplified(jaxpr), frame)


def _names(p: Program, argument: str, given: Any) -> set[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    ops = {op + role for op in registry() for role in ("", "_grad", "_double_grad")}
    if unknown := [name for name in names if name not in ops]:
        inside = dict.fromkeys(map(name_of, walker.equations(p.jaxpr, walker.ALL)))
        for name in unknown:
            if name not in inside:
                raise ValueError(
                    f"decompose: {argument} names {name!r}, which is not an op or a rule. "
                    "Choose from prim.registry(), or from this program's: "
                    f"{listing(dict.fromkeys(p.op_names))}."
                )
    return set(names)


def _simplified(jaxpr: Jaxpr) -> Jaxpr:
    """With no repeated equation and no dead code, in its control flow too."""
    eqns = [with_bodies(eqn, _simplified) for eqn in jaxpr.eqns]
    return jaxprs.dce(cse(compat.build_jaxpr(jaxpr, eqns=eqns)))
