"""Exact identities between a formula whose derivative JAX gets wrong and one it gets right.

Each takes an equation and the jaxpr around it, and gives an equal expression, or None.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from prim import ops
from prim.core import jaxprs
from prim.core.dataflow import is_complex
from prim.core.equations import attributes_of, is_our_op, name_of
from prim.rewriting import library
from prim.rewriting.structure import mixed_axes
from prim.rewriting.surroundings import Surroundings

_DEEPEST = 8  # equations between a root and its square
_COPIES = "broadcast_in_dim reshape squeeze transpose rev slice gather dynamic_slice".split()


def _exponent(eqn: JaxprEqn, around: Surroundings) -> Any:
    name = eqn.primitive.name
    if name == "square" or (name == "mul" and eqn.invars[0] is eqn.invars[1]):
        return 2
    if name == "integer_pow":
        return eqn.params["y"]
    return around.number(eqn.invars[1]) if name == "pow" else None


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
        usual = jaxprs.bind(eqn, around.operands(eqn))[0]
        return jnp.where(around.read(base) == 0, square() ** int(exponent // 2), usual)
    return None


def root_times_its_multiple(eqn: JaxprEqn, around: Surroundings) -> Any:
    """(c r) r = c r ** 2, which is how Python reads `-0.5 * r * r`."""
    if eqn.primitive.name != "mul":
        return None
    for multiple, root in (eqn.invars, eqn.invars[::-1]):
        inner = around.maker(multiple, "mul", "div", "neg")
        if inner is None or sum(atom is root for atom in inner.invars) != 1:
            continue
        is_divisor = inner.primitive.name == "div" and inner.invars[1] is root
        if not is_divisor and (square := _radicand(root, around)):
            xs = [square() if atom is root else around.read(atom) for atom in inner.invars]
            return jaxprs.bind(inner, xs)[0]
    return None


def _radicand(atom: Any, around: Surroundings) -> Callable[[], Any] | None:
    """If the atom is a square root, how to compute what it is the root of."""
    eqn = around.maker(atom)
    if eqn is None or len(eqn.outvars) != 1 or is_complex(atom.aval):
        return None
    name, xs = eqn.primitive.name, around.operands(eqn)
    if name == "sqrt" or (name == "pow" and around.number(eqn.invars[1]) == 0.5):
        root = around.read(atom)  # where it is NaN, the derivatives stay so
        return lambda: xs[0] * lax.stop_gradient(jnp.where(jnp.isnan(root), root, 1))
    if (axes := _two_norm_axes(eqn)) is not None:
        return lambda: jnp.sum(xs[0] ** 2, axes).reshape(atom.aval.shape)
    if is_our_op(eqn, "hypot") or (name_of(eqn) == "hypot" and library.op_for(eqn)):
        return lambda: xs[0] ** 2 + xs[1] ** 2
    if name == "abs" and is_complex(eqn.invars[0].aval):
        return lambda: xs[0].real ** 2 + xs[0].imag ** 2
    return None


def _square_of_a_multiple(atom: Any, around: Surroundings, depth: int) -> Callable[[], Any] | None:
    """If the atom is a root, scaled or moved about, how to square it without the root."""
    eqn = around.maker(atom, "mul", "div", "neg", *_COPIES)
    if eqn is None or depth == 0 or is_complex(atom.aval):
        return _radicand(atom, around)
    name, factors = eqn.primitive.name, eqn.invars[: 1 + (eqn.primitive.name == "mul")]
    squares = [_square_of_a_multiple(factor, around, depth - 1) for factor in factors]
    if name == "neg" or not any(squares):
        return squares[0]
    fill = eqn.params.get("fill_value")
    squared = eqn if fill is None else eqn.replace(params={**eqn.params, "fill_value": fill**2})
    other = (lambda x: x) if name in _COPIES else lax.square

    def square() -> Any:
        pairs = itertools.zip_longest(squares, around.operands(eqn))
        return jaxprs.bind(squared, [s() if s else other(x) for s, x in pairs])[0]

    return square


def _two_norm_axes(eqn: JaxprEqn) -> tuple[int, ...] | None:
    if any(is_complex(atom.aval) for atom in eqn.invars):
        return None
    if is_our_op(eqn, "norm"):
        axes, is_euclidean = mixed_axes(eqn), attributes_of(eqn)["p"] in (2, None, "fro")
        return tuple(axes) if axes is not None and is_euclidean else None
    norm = library.norm_of(eqn)
    return norm.axes if norm and norm.order == 2 else None


def log_of_summed_exponentials(eqn: JaxprEqn, around: Surroundings) -> Any:
    """log(sum(exp(z))) = logsumexp(z). JAX's own logsumexp arrives as this formula."""
    if eqn.primitive.name != "log":
        return None
    atom = around.before(eqn.invars[0], "abs", "broadcast_in_dim")
    total, exponential = around.maker(atom, "reduce_sum"), around.chain(atom, "reduce_sum", "exp")
    if not total or not exponential or is_complex(atom.aval):
        return None
    if not total.params["axes"] or atom.aval.size != eqn.outvars[0].aval.size:
        return None
    return library.along_axes(ops.logsumexp, total.params["axes"], *around.operands(exponential))


def log_of_an_empty_sum(eqn: JaxprEqn, around: Surroundings) -> Any:
    """A logsumexp with weights or a mask is constant where all its terms are left out."""
    if eqn.primitive.name != "log" or is_complex(eqn.invars[0].aval):
        return None
    total = around.maker(around.before(eqn.invars[0], "abs", "broadcast_in_dim"), "reduce_sum")
    (x,) = around.operands(eqn)
    if not total or total.outvars[0].aval.size != jnp.size(x):
        return None
    if (left_out := _left_out(total.invars[0], around)) is None:
        return None
    return jnp.log(jnp.where(left_out.all(total.params["axes"]).reshape(jnp.shape(x)), 1, x))


def _left_out(atom: Any, around: Surroundings) -> Any:
    """Where exponentials, weighted or masked, are 0 however their operands move. Else None."""
    eqn = around.maker(atom, "exp", "mul", "select_n")
    if eqn is None:
        return None
    xs = around.operands(eqn)
    if eqn.primitive.name == "exp":
        return jnp.isneginf(xs[0])
    if eqn.primitive.name == "mul":  # a weight of 0 is itself what makes the logit -inf
        inner = around.maker(eqn.invars[0], "exp")
        return inner and _left_out(eqn.invars[0], around) & (xs[1] != 0)
    if len(xs) != 3 or around.number(eqn.invars[1]) != 0:
        return None
    inner = _left_out(eqn.invars[2], around)
    return None if inner is None else inner | (xs[0] == 0)


def exponential_with_a_zero_weight(eqn: JaxprEqn, around: Surroundings) -> Any:
    """b exp(where(b != 0, a, -inf) - m) = b exp(a - m). The `where` hides the derivative in b."""
    if eqn.primitive.name != "mul":
        return None
    exponential, b = eqn.invars
    shifted = around.chain(exponential, "exp", "sub")
    choice = around.chain(exponential, "exp", "sub", "select_n")
    if not shifted or not choice or len(choice.invars) != 3:
        return None
    predicate, hidden, a = choice.invars
    test = around.maker(around.source(predicate), "ne")
    if not test or around.source(test.invars[0]) is not around.source(b):
        return None
    if around.number(test.invars[1]) != 0 or around.number(hidden) != -np.inf:
        return None
    weight, z = around.read(b), around.read(a) - around.read(shifted.invars[1])
    return weight * jnp.exp(jnp.where((weight != 0) | jnp.isfinite(jnp.exp(z)), z, -np.inf))


def product_over_duplicates(eqn: JaxprEqn, around: Surroundings) -> Any:
    """`x.at[indices].multiply(updates)`, which JAX will not differentiate, as `put_along_axis`."""
    if eqn.primitive.name != "scatter-mul" or eqn.params["unique_indices"]:
        return None
    x, indices, updates = around.operands(eqn)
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
    log_of_an_empty_sum,
    exponential_with_a_zero_weight,
    product_over_duplicates,
)
