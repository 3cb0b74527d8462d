"""Exact identities between a formula whose derivative JAX gets wrong and one it gets right.

Each takes an equation and the jaxpr around it, and gives an equal expression, or None.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from prim import ops
from prim.core import jaxprs
from prim.core.batching import unmapped
from prim.rewriting import library
from prim.rewriting.structure import MOVES, body_of, mixed_axes, name_of, op_of

_DEEPEST = 8  # equations between a root and its square


class Surroundings:
    """Which equation made each variable of a jaxpr, and the values computed so far."""

    def __init__(self, jaxpr: ClosedJaxpr, args: Any) -> None:
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *args]))

    def value(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self.values[atom]

    def maker(self, atom: Any, *names: str) -> JaxprEqn | None:
        """The equation that made the atom, if it is one of those named, or if none is named."""
        eqn = None if isinstance(atom, Literal) else self._makers.get(atom)
        return eqn if eqn and (not names or eqn.primitive.name in names) else None

    def source(self, atom: Any) -> Any:
        """The atom, before any broadcast or cast."""
        while eqn := self.maker(atom, "broadcast_in_dim", "convert_element_type"):
            atom = eqn.invars[0]
        return atom

    def number(self, atom: Any) -> Any:
        """The atom's value, if it is one number written in the code."""
        atom = self.source(atom)
        return (
            np.asarray(atom.val).item()
            if isinstance(atom, Literal) and not atom.aval.ndim
            else None
        )


def _exponent(eqn: JaxprEqn, around: Surroundings) -> Any:
    name = eqn.primitive.name
    if name == "square" or (name == "mul" and eqn.invars[0] is eqn.invars[1]):
        return 2
    return (
        eqn.params["y"]
        if name == "integer_pow"
        else around.number(eqn.invars[1])
        if name == "pow"
        else None
    )


def _is_even(exponent: Any) -> bool:
    return isinstance(exponent, (int, float)) and exponent > 0 and exponent % 2 == 0


def even_power_of_a_root(eqn: JaxprEqn, around: Surroundings) -> Any:
    """norm(x) ** 2 = sum(x ** 2), which has no kink."""
    exponent = _exponent(eqn, around)
    square = _square_of(eqn.invars[0], around, _DEEPEST) if _is_even(exponent) else None
    return square and jnp.broadcast_to(square() ** int(exponent // 2), eqn.outvars[0].aval.shape)


def _square_of(atom: Any, around: Surroundings, depth: int) -> Callable[[], Any] | None:
    """How to square a root of a sum of squares, or a multiple of one, without the root."""
    eqn = around.maker(atom)
    if eqn is None or depth == 0 or len(eqn.outvars) != 1 or atom.aval.dtype.kind == "c":
        return None
    name, xs = eqn.primitive.name, lambda: list(map(around.value, eqn.invars))
    if name == "sqrt" or (name == "pow" and around.number(eqn.invars[1]) == 0.5):
        return (lambda: xs()[0]) if _is_nonnegative(eqn.invars[0], around, depth) else None
    if (axes := _two_norm_axes(eqn)) is not None:
        return lambda: jnp.sum(xs()[0] ** 2, axes).reshape(atom.aval.shape)
    if name_of(eqn) == "hypot" and (op_of(eqn) is ops.hypot or library.op_for(eqn)):
        return lambda: xs()[0] ** 2 + xs()[1] ** 2
    if name == "abs" and eqn.invars[0].aval.dtype.kind != "c":
        return lambda: xs()[0] ** 2
    if name == "abs":
        return lambda: xs()[0].real ** 2 + xs()[0].imag ** 2
    if name not in (
        "mul",
        "div",
        "neg",
        *(MOVES - {"pad", "concatenate", "stack", "dynamic_update_slice"}),
    ):
        return None
    squares = [
        _square_of(operand, around, depth - 1) for operand in eqn.invars[: 1 + (name == "mul")]
    ]
    if not any(squares):
        return None
    if name == "neg":
        return squares[0]
    if name in MOVES:
        return lambda: jaxprs.bind(eqn, [squares[0](), *xs()[1:]])[0]  # type: ignore[misc]
    return lambda: jaxprs.bind(
        eqn, [s() if s else lax.square(x) for s, x in zip([*squares, None], xs())]
    )[0]


def _two_norm_axes(eqn: JaxprEqn) -> tuple[int, ...] | None:
    if eqn.invars and getattr(eqn.invars[0].aval, "dtype", None) in (np.complex64, np.complex128):
        return None
    if op_of(eqn) is ops.norm:
        inner: Any = unmapped(eqn.params["call"])
        axes, is_euclidean = mixed_axes(eqn), inner.site.arguments([None])["p"] in (2, None, "fro")
        return tuple(axes) if axes is not None and is_euclidean else None
    if name_of(eqn) == "norm" and library.op_for(eqn):
        eqns = {inner.primitive.name: inner for inner in jaxprs.inline(body_of(eqn)).eqns}
        return eqns["reduce_sum"].params["axes"] if "sqrt" in eqns else None
    return None


def _is_nonnegative(atom: Any, around: Surroundings, depth: int) -> bool:
    """Whether it is a sum of squares. The root of anything else may be NaN, and must stay so."""
    eqn, number = around.maker(atom), around.number(atom)
    if eqn is None or depth == 0 or number is not None:
        return isinstance(number, (int, float)) and number >= 0
    if eqn.primitive.name == "dot_general":
        contracted, paired = eqn.params["dimension_numbers"]
        is_own_dot = eqn.invars[0] is eqn.invars[1] and contracted[0] == contracted[1]
        return is_own_dot and paired[0] == paired[1] and atom.aval.ndim == len(paired[0])
    if eqn.primitive.name in (
        "add",
        "mul",
        "div",
        "reduce_sum",
        "broadcast_in_dim",
        "reshape",
    ) and all(_is_nonnegative(operand, around, depth - 1) for operand in eqn.invars):
        return True
    return _is_even(_exponent(eqn, around))


def log_of_summed_exponentials(eqn: JaxprEqn, around: Surroundings) -> Any:
    """log(sum(exp(z))) = logsumexp(z). JAX's own logsumexp arrives as this formula."""
    if eqn.primitive.name != "log" or eqn.invars[0].aval.dtype.kind == "c":
        return None
    atom = eqn.invars[0]
    while step := around.maker(atom, "abs", "broadcast_in_dim"):
        atom = step.invars[0]
    total = around.maker(atom, "reduce_sum")
    exponential = total and around.maker(total.invars[0], "exp")
    if (
        not total
        or not exponential
        or not total.params["axes"]
        or atom.aval.size != eqn.outvars[0].aval.size
    ):
        return None
    if exponential.invars[0].aval.dtype.kind == "c":
        return None
    return library.along_axes(
        ops.logsumexp, total.params["axes"], around.value(exponential.invars[0])
    )


def exponential_with_a_zero_weight(eqn: JaxprEqn, around: Surroundings) -> Any:
    """b exp(where(b != 0, a, -inf) - m) = b exp(a - m). The `where` hides the derivative in b."""
    exponential = around.maker(eqn.invars[0], "exp") if eqn.primitive.name == "mul" else None
    shifted = exponential and around.maker(exponential.invars[0], "sub")
    choice = shifted and around.maker(shifted.invars[0], "select_n")
    if (
        not shifted
        or not choice
        or len(choice.invars) != 3
        or around.number(choice.invars[1]) != -np.inf
    ):
        return None
    test = around.maker(choice.invars[0], "ne")
    if not test or test.invars[0] is not eqn.invars[1] or around.number(test.invars[1]) != 0:
        return None
    weight, z = (
        around.value(eqn.invars[1]),
        around.value(choice.invars[2]) - around.value(shifted.invars[1]),
    )
    return weight * jnp.exp(jnp.where((weight != 0) | jnp.isfinite(jnp.exp(z)), z, -np.inf))


def product_over_duplicates(eqn: JaxprEqn, around: Surroundings) -> Any:
    """`x.at[indices].multiply(updates)`, which JAX will not differentiate, as `put_along_axis`."""
    if eqn.primitive.name != "scatter-mul" or eqn.params["unique_indices"]:
        return None
    x, indices, updates = map(around.value, eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    collapsed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (jnp.shape(updates)[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in collapsed else next(windows) for axis in range(jnp.ndim(x))]
    entries = jnp.arange(jnp.size(x)).reshape(jnp.shape(x))
    reading = lax.GatherDimensionNumbers(*numbers)  # the same geometry, the other way
    mode = "clip" if eqn.params["mode"] == lax.GatherScatterMode.CLIP else "fill"
    targets = lax.gather(entries, indices, reading, sizes, mode=mode, fill_value=jnp.size(x))
    return ops.put_along_axis(
        jnp.ravel(x), targets.ravel(), jnp.ravel(updates), 0, "mul", drop=True
    )


ALL = (
    even_power_of_a_root,
    log_of_summed_exponentials,
    exponential_with_a_zero_weight,
    product_over_duplicates,
)
