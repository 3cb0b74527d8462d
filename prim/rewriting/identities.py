"""Exact identities between a formula whose derivative JAX gets wrong and one it gets right.

Each takes an equation and the jaxpr around it, and gives an equal expression, or None.
"""

import itertools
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
from prim.rewriting.structure import body_of, mixed_axes, name_of, op_of

_DEEPEST = 8  # equations between a root and its square
_COPIES = "broadcast_in_dim reshape squeeze transpose rev slice gather dynamic_slice".split()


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


def even_power_of_a_root(eqn: JaxprEqn, around: Surroundings) -> Any:
    """norm(x) ** 2 = sum(x ** 2), which has no kink."""
    exponent = _exponent(eqn, around)
    if not (isinstance(exponent, (int, float)) and exponent > 0 and exponent % 2 == 0):
        return None
    base, shape = eqn.invars[0], eqn.outvars[0].aval.shape
    if square := _radicand(base, around):
        return jnp.broadcast_to(square() ** int(exponent // 2), shape)
    if square := _square_of_a_multiple(base, around, _DEEPEST):
        # Squaring each factor by itself can overflow, so that is done only at the kink.
        usual = jaxprs.bind(eqn, list(map(around.value, eqn.invars)))[0]
        return jnp.where(around.value(base) == 0, square() ** int(exponent // 2), usual)
    return None


def root_times_its_multiple(eqn: JaxprEqn, around: Surroundings) -> Any:
    """(c r) r = c r ** 2, which is how Python reads `-0.5 * r * r`."""
    for multiple, root in (eqn.invars, eqn.invars[::-1]) if eqn.primitive.name == "mul" else ():
        inner = around.maker(multiple, "mul", "div", "neg")
        places = [i for i, atom in enumerate(inner.invars) if atom is root] if inner else []
        if not inner or len(places) != 1 or (inner.primitive.name, *places) == ("div", 1):
            continue
        if square := _radicand(root, around):
            xs = [square() if atom is root else around.value(atom) for atom in inner.invars]
            return jaxprs.bind(inner, xs)[0]
    return None


def _radicand(atom: Any, around: Surroundings) -> Callable[[], Any] | None:
    """If the atom is a square root, how to compute what it is the root of."""
    eqn = around.maker(atom)
    if eqn is None or len(eqn.outvars) != 1 or atom.aval.dtype.kind == "c":
        return None
    name, xs = eqn.primitive.name, lambda: list(map(around.value, eqn.invars))
    if name == "sqrt" or (name == "pow" and around.number(eqn.invars[1]) == 0.5):
        # Where the root is NaN, the derivatives stay so.
        validity = lambda root: lax.stop_gradient(jnp.where(jnp.isnan(root), root, 1))
        return lambda: xs()[0] * validity(around.value(atom))
    if (axes := _two_norm_axes(eqn)) is not None:
        return lambda: jnp.sum(xs()[0] ** 2, axes).reshape(atom.aval.shape)
    if name_of(eqn) == "hypot" and (op_of(eqn) is ops.hypot or library.op_for(eqn)):
        return lambda: xs()[0] ** 2 + xs()[1] ** 2
    if name == "abs" and eqn.invars[0].aval.dtype.kind == "c":
        return lambda: xs()[0].real ** 2 + xs()[0].imag ** 2
    return None


def _square_of_a_multiple(atom: Any, around: Surroundings, depth: int) -> Callable[[], Any] | None:
    """If the atom is a root, scaled or moved about, how to square it without the root."""
    eqn = around.maker(atom, "mul", "div", "neg", *_COPIES)
    if eqn is None or depth == 0 or atom.aval.dtype.kind == "c":
        return _radicand(atom, around)
    name, factors = eqn.primitive.name, eqn.invars[: 1 + (eqn.primitive.name == "mul")]
    squares = [_square_of_a_multiple(factor, around, depth - 1) for factor in factors]
    if name == "neg" or not any(squares):
        return squares[0]
    fill = eqn.params.get("fill_value")
    squared = eqn if fill is None else eqn.replace(params={**eqn.params, "fill_value": fill**2})
    other = (lambda x: x) if name in _COPIES else lax.square

    def square() -> Any:
        pairs = itertools.zip_longest(squares, map(around.value, eqn.invars))
        return jaxprs.bind(squared, [s() if s else other(x) for s, x in pairs])[0]

    return square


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
    test = around.maker(around.source(choice.invars[0]), "ne")
    is_of_weight = test and around.source(test.invars[0]) is around.source(eqn.invars[1])
    if not test or not is_of_weight or around.number(test.invars[1]) != 0:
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
    root_times_its_multiple,
    log_of_summed_exponentials,
    exponential_with_a_zero_weight,
    product_over_duplicates,
)
