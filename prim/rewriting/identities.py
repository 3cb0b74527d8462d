"""Exact identities between a formula whose derivative JAX gets wrong and one it gets right.

Each takes an equation and the jaxpr around it, and gives an equal expression, or None.
"""

import math
from collections.abc import Callable
from itertools import zip_longest

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim import ops
from prim.graph import index_maps, jaxprs, library
from prim.graph.batch_axes import batch_axes_of
from prim.graph.dataflow import is_complex
from prim.graph.environment import Environment
from prim.graph.equations import our_op, traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Value
from prim.graph.values import add_all
from prim.rewriting import equivalents

_DEEPEST = 8  # equations between a root and its square
_HIGHEST_POLYGAMMA = 20  # our formula grows with the order

# Gives two factors of a square. Derivatives in an area leave the range long before those in a
# length, so if it is asked to, and JAX's own rule forms no area, the factors are two lengths.
Square = Callable[[bool], tuple[Value, Value]]


def _exponent(eqn: Eqn, around: Environment) -> Value:
    primitive = eqn.primitive
    if primitive is lax.square_p or (primitive is lax.mul_p and eqn.invars[0] is eqn.invars[1]):
        return 2
    if primitive is lax.integer_pow_p:
        return eqn.params["y"]
    return around.number(eqn.invars[1]) if primitive is lax.pow_p else None


def _is_even_power(eqn: Eqn, around: Environment) -> bool:
    exponent = _exponent(eqn, around)
    return isinstance(exponent, (int, float)) and exponent > 0 and exponent % 2 == 0


def even_power_of_a_root(eqn: Eqn, around: Environment) -> Value:
    """norm(x) ** 2 = sum(x ** 2), which has no kink."""
    if not _is_even_power(eqn, around):
        return None
    base, half = eqn.invars[0], int(_exponent(eqn, around) // 2)
    if square := radicand(base, around):
        return jnp.broadcast_to(square(False)[0] ** half, eqn.outvars[0].aval.shape)
    if square := _square_of_a_multiple(base, around, _DEEPEST):
        # The root's square may be out of range, so the formula serves where they disagree.
        size, (part, unit) = around.read(base), square(True)
        squared = part * jnp.where(jnp.isfinite(unit), unit, 0)  # or XLA merges their factors
        size, again = lax.stop_gradient((size, squared / size))
        agree = (size == 0) | (abs(again - size) < 1e-3 * abs(size))
        return jnp.where(agree, squared**half, jaxprs.bind(eqn, around.operands(eqn))[0])
    return None


def _root_and_its_multiple(eqn: Eqn, around: Environment) -> tuple[Atom, Eqn] | None:
    for multiple, root in (eqn.invars, eqn.invars[::-1]) if eqn.primitive is lax.mul_p else ():
        inner = around.producer(multiple, lax.mul_p, lax.div_p, lax.neg_p)
        if inner is None or sum(atom is root for atom in inner.invars) != 1:
            continue
        is_divisor = inner.primitive is lax.div_p and inner.invars[1] is root
        if not is_divisor and radicand(root, around):
            return root, inner
    return None


def root_times_its_multiple(eqn: Eqn, around: Environment) -> Value:
    """(c r) r = c r ** 2, which is how Python reads `-0.5 * r * r`."""
    if not (found := _root_and_its_multiple(eqn, around)):
        return None
    root, inner = found
    part, unit = radicand(root, around)(True)  # type: ignore[misc]
    (multiple,) = jaxprs.bind(inner, [part if x is root else around.read(x) for x in inner.invars])
    return multiple * unit


def squares_a_root(eqn: Eqn, around: Environment) -> bool:
    """Whether one of those two identities takes the root out of the equation."""
    if _is_even_power(eqn, around) and _square_of_a_multiple(eqn.invars[0], around, _DEEPEST):
        return True
    return _root_and_its_multiple(eqn, around) is not None


def is_root(eqn: Eqn) -> bool:
    """Whether it is a square root, or the length of a vector."""
    if eqn.primitive is lax.abs_p:
        return is_complex(eqn.invars[0].aval)
    name = our_op(eqn) or library.function_of(eqn)
    if name == "norm":
        return _two_norm_axes(eqn) is not None
    return eqn.primitive is lax.sqrt_p or name in ("sqrt", "hypot")


def radicand(atom: Atom, around: Environment) -> Square | None:
    """If the atom is a square root, how to compute what it is the root of."""
    eqn = around.producer(atom)
    if eqn is None or len(eqn.outvars) != 1 or is_complex(atom.aval):
        return None
    is_power = eqn.primitive is lax.pow_p and around.number(eqn.invars[1]) == 0.5

    def square(in_lengths: bool) -> tuple[Value, Value]:
        xs, root = around.operands(eqn), lax.stop_gradient(around.read(atom))
        unit: Value = np.ones((), root.dtype)
        if is_power or eqn.primitive is lax.sqrt_p or our_op(eqn) == "sqrt":
            return xs[0] * jnp.where(jnp.isnan(root), root, 1), unit  # NaN stays in derivatives
        xs = [xs[0].real, xs[0].imag] if eqn.primitive is lax.abs_p else xs
        axes, times = (len(xs) == 1 and _two_norm_axes(eqn)) or (), lambda x: x**2
        if in_lengths and library.function_of(eqn) != "norm":
            least = float(jnp.finfo(root.dtype).tiny) ** 0.5
            unit = jnp.where((root > 0) & (root < jnp.inf), jnp.maximum(root, least), 1)
            shape = [1 if a in axes else n for a, n in enumerate(jnp.shape(xs[0]))]
            times = lambda x: x * (x / (unit.reshape(shape) if axes else unit))
        return jnp.sum(add_all(map(times, xs)), axes).reshape(root.shape), unit

    return square if is_power or is_root(eqn) else None


def _square_of_a_multiple(atom: Atom, around: Environment, depth: int) -> Square | None:
    """If the atom is a root, scaled or moved about, how to square it without the root."""
    eqn = around.producer(atom)
    if eqn is None:
        return None
    is_single = len(data_places(eqn)) == len(eqn.outvars) == 1
    moves = is_single and traits_of(eqn).layout is Layout.MOVES
    scales = eqn.primitive in (lax.mul_p, lax.div_p, lax.neg_p)
    if not (moves or scales) or depth == 0 or is_complex(atom.aval):
        return radicand(atom, around)
    factors = eqn.invars[: 1 + (eqn.primitive is lax.mul_p)]
    squares = [_square_of_a_multiple(factor, around, depth - 1) for factor in factors]

    def square(in_lengths: bool) -> tuple[Value, Value]:
        xs = around.operands(eqn)
        pairs = [s(in_lengths) if s else (x, x) for x, s in zip_longest(xs, squares)]
        if moves:
            pairs[0] = pairs[0][0], jnp.broadcast_to(pairs[0][1], jnp.shape(xs[0]))
        (part,), (unit,) = (jaxprs.bind(eqn, operands) for operands in zip(*pairs))
        for x in () if moves else (x for x, s in zip_longest(xs, squares) if not s):
            size = lax.square(x := lax.stop_gradient(x))  # which XLA may form, from both factors
            unit *= jnp.isfinite(size) & ((size != 0) | (x == 0))
        return part, unit

    return square if any(squares) else None


def _two_norm_axes(eqn: Eqn) -> tuple[int, ...] | None:
    if any(is_complex(atom.aval) for atom in eqn.invars):
        return None
    if our_op(eqn) == "norm":
        is_euclidean = eqn.params["call"].attributes()["p"] in (2, None, "fro")
        kept = sorted(batch_axes_of(eqn)[0][0])
        others = [a for _, a in kept]
        axes = tuple(a for a in range(eqn.invars[0].aval.ndim) if a not in others)
        out = eqn.outvars[0].aval
        is_whole = math.prod(out.shape[b] for b, _ in kept) == out.size
        return axes if is_euclidean and is_whole and others == sorted(others) else None
    norm = library.norm_of(eqn) if library.function_of(eqn) == "norm" else None
    return norm.axes if norm and norm.order == 2 else None


def log_of_summed_exponentials(eqn: Eqn, around: Environment) -> Value:
    """log(sum(exp(z))) = logsumexp(z). JAX's own logsumexp arrives as this formula."""
    if eqn.primitive is not lax.log_p:
        return None
    atom = around.before(eqn.invars[0], lax.abs_p, lax.broadcast_in_dim_p)
    total = around.producer(atom, lax.reduce_sum_p)
    exponential = around.chain(atom, lax.reduce_sum_p, lax.exp_p)
    if not total or not exponential or is_complex(atom.aval):
        return None
    if not total.params["axes"] or atom.aval.size != eqn.outvars[0].aval.size:
        return None
    return equivalents.along_axes(
        ops.logsumexp, total.params["axes"], *around.operands(exponential)
    )


def log_of_an_empty_sum(eqn: Eqn, around: Environment) -> Value:
    """A logsumexp with weights or a mask is constant where all its terms are left out."""
    if eqn.primitive is not lax.log_p or is_complex(eqn.invars[0].aval):
        return None
    total = around.producer(
        around.before(eqn.invars[0], lax.abs_p, lax.broadcast_in_dim_p), lax.reduce_sum_p
    )
    (x,) = around.operands(eqn)
    if not total or total.outvars[0].aval.size != jnp.size(x):
        return None
    if (left_out := _left_out(total.invars[0], around)) is None:
        return None
    return jnp.log(jnp.where(left_out.all(total.params["axes"]).reshape(jnp.shape(x)), 1, x))


def _left_out(atom: Atom, around: Environment) -> Value:
    """Where exponentials, weighted or masked, are 0 however their operands move. Else None."""
    eqn = around.producer(atom, lax.exp_p, lax.mul_p, lax.select_n_p)
    if eqn is None:
        return None
    xs = around.operands(eqn)
    if eqn.primitive is lax.exp_p:
        return jnp.isneginf(xs[0])
    if eqn.primitive is lax.mul_p:  # a weight of 0 is itself what makes the logit -inf
        inner = around.producer(eqn.invars[0], lax.exp_p)
        return inner and _left_out(eqn.invars[0], around) & (xs[1] != 0)
    if len(xs) != 3 or around.number(eqn.invars[1]) != 0:
        return None
    inner = _left_out(eqn.invars[2], around)
    return None if inner is None else inner | (xs[0] == 0)


def exponential_with_a_zero_weight(eqn: Eqn, around: Environment) -> Value:
    """b exp(where(b != 0, a, -inf) - m) = b exp(a - m). The `where` hides the derivative in b."""
    if eqn.primitive is not lax.mul_p:
        return None
    exponential, b = eqn.invars
    shifted = around.chain(exponential, lax.exp_p, lax.sub_p)
    choice = around.chain(exponential, lax.exp_p, lax.sub_p, lax.select_n_p)
    if not shifted or not choice or len(choice.invars) != 3:
        return None
    predicate, hidden, a = choice.invars
    test = around.producer(around.source(predicate), lax.ne_p)
    if not test or around.source(test.invars[0]) is not around.source(b):
        return None
    if around.number(test.invars[1]) != 0 or around.number(hidden) != -np.inf:
        return None
    weight, z = around.read(b), around.read(a) - around.read(shifted.invars[1])
    return weight * jnp.exp(jnp.where((weight != 0) | jnp.isfinite(jnp.exp(z)), z, -np.inf))


def product_over_duplicates(eqn: Eqn, around: Environment) -> Value:
    """`x.at[indices].multiply(updates)`, which JAX will not differentiate, as `put_along_axis`."""
    if eqn.primitive is not lax.scatter_mul_p or eqn.params["unique_indices"]:
        return None
    x, indices, updates = around.operands(eqn)
    coordinates, valid = index_maps.targets(eqn, lambda _: jnp.asarray(indices))
    targets = jnp.where(valid, index_maps.raveled(coordinates, jnp.shape(x)), jnp.size(x))
    targets = jnp.broadcast_to(targets, jnp.shape(updates))
    return ops.put_along_axis(
        jnp.ravel(x), targets.ravel(), jnp.ravel(updates), 0, "mul", drop=True
    )


def unscaled_bessel_function(eqn: Eqn, around: Environment) -> Value:
    """exp(abs(x)) i0e(x) = i0(x), which has no kink. So for i1. JAX 0.10 spells them this way."""
    if eqn.primitive is not lax.mul_p:
        return None
    for growth, factor in (eqn.invars, eqn.invars[::-1]):
        size = around.chain(growth, lax.exp_p, lax.abs_p)
        scaled = around.producer(factor, lax.bessel_i0e_p, lax.bessel_i1e_p)
        if size and scaled and size.invars[0] is scaled.invars[0]:
            op = ops.i0 if scaled.primitive is lax.bessel_i0e_p else ops.i1
            return op(*around.operands(scaled))
    return None


def polygamma_of_a_known_order(eqn: Eqn, around: Environment) -> Value:
    """JAX's order is an operand, and ours an attribute."""
    n = around.number(eqn.invars[0]) if eqn.primitive is lax.polygamma_p else None
    if n is None or n not in range(_HIGHEST_POLYGAMMA + 1):
        return None
    x = jnp.broadcast_to(around.read(eqn.invars[1]), eqn.outvars[0].aval.shape)
    return ops.polygamma(x, int(n.real))


ALL = (
    unscaled_bessel_function,
    polygamma_of_a_known_order,
    even_power_of_a_root,
    root_times_its_multiple,
    log_of_summed_exponentials,
    log_of_an_empty_sum,
    exponential_with_a_zero_weight,
    product_over_duplicates,
)
