"""Our op for one of JAX's primitives or functions, where the traits table names one."""

import math
from collections.abc import Callable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from prim import ops
from prim.core.op import registry
from prim.graph import library
from prim.graph.bodies import form_of
from prim.graph.calls import call_of
from prim.graph.dataflow import is_complex
from prim.graph.equations import traits_of
from prim.graph.types import Array, Aval, Eqn, Values

Function = Callable[..., Array]


def op_for(eqn: Eqn) -> Function | None:
    """Our function for what the equation computes, up to a constant."""
    op = traits_of(eqn).op
    if op is None or (op != "det" and any(is_complex(atom.aval) for atom in eqn.invars)):
        return None
    match library.function_of(eqn) or eqn.primitive:
        case lax.erfc_p:
            return lambda x: -ops.erf(x)
        case lax.igamma_grad_a_p:
            return _gammainc_slope
        case lax.cumlogsumexp_p:
            return partial(_cumlogsumexp, **eqn.params)
        case "softplus":
            return partial(ops.softplus, threshold=np.inf)
        case "xlog1py":
            return _xlog1py
        case "logaddexp2":
            return _logaddexp2
        case "det":
            return lambda x: ops.det(jnp.transpose(x, library.matrix_order(eqn)))
        case "norm" if norm := library.norm_of(eqn):
            return partial(along_axes, partial(ops.norm, p=norm.order), norm.axes)
    return registry()[op]


def _xlog1py(x: Array, y: Array) -> Array:
    """`1 + y` loses the digits of a small y, and `log1p` lacks xlogy's rule for `0 * log(0)`."""
    return jnp.where(y < -0.5, ops.xlogy(x, 1 + y), x * ops.log1p(y))


def _gammainc_slope(a: Array, x: Array) -> Array:
    """The derivative in the shape, which JAX has as a primitive with no derivative of its own."""
    return jax.jvp(lambda a: ops.gammainc(a, x), [a], [jnp.ones_like(a)])[1]


def _logaddexp2(x: Array, y: Array) -> Array:
    """Up to a constant. The larger is taken off before scaling, which would round away x - y."""
    top = jax.lax.stop_gradient(jnp.maximum(x, y))
    top, ln2 = jnp.where(jnp.isfinite(top), top, 0), math.log(2)
    return ops.logaddexp((x - top) * ln2, (y - top) * ln2) / ln2


def _cumlogsumexp(x: Array, axis: int, reverse: bool) -> Array:
    flip = partial(jnp.flip, axis=axis) if reverse else lambda x: x
    return flip(ops.logcumsumexp(flip(x), axis))


def computes_the_same_bits(eqn: Eqn, function: Function, xs: Values) -> bool:
    """Whether the op for a primitive is, forwards, just that primitive."""
    is_op = function is registry()[traits_of(eqn).op or ""] and form_of(eqn) is None
    return is_op and _is_just(eqn.primitive, function, tuple(map(jax.typeof, xs)))


@lru_cache(maxsize=512)
def _is_just(primitive: Primitive, op: Function, avals: tuple[Aval, ...]) -> bool:
    eqns = jax.make_jaxpr(op)(*avals).eqns
    call = call_of(eqns[0]) if len(eqns) == 1 else None
    return call is not None and [eqn.primitive for eqn in call.flat().eqns] == [primitive]


def along_axes(reduce: Function, axes: tuple[int, ...], x: Array) -> Array:
    """A reduction along one axis, applied to several."""
    if len(axes) == 1:
        return reduce(x, axis=axes[0])
    x = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return reduce(jax.lax.collapse(x, x.ndim - len(axes)), axis=-1)
