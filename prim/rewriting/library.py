"""JAX's primitives and library functions that one of our ops differentiates better."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from prim import ops
from prim.core import jaxprs, walker
from prim.core.compat import Aval, Settings
from prim.core.dataflow import is_complex
from prim.core.equations import library_body, name_of
from prim.core.op import registry
from prim.core.primitive import call_of

Function = Callable[..., Any]

# Primitive -> op. The others (exp, sin, log, ...) lose nothing under JAX's rules.
_SAME_NAME = "tanh expm1 log1p tan asin acos atan atan2 asinh acosh atanh erf lgamma digamma"
_PRIMITIVES = {"logistic": "sigmoid", "erf_inv": "erfinv"} | {
    name: name for name in (*_SAME_NAME.split(), "sqrt", "rsqrt", "pow")
}


@cache
def _functions() -> dict[str, tuple[Function, Function]]:
    """Name -> (JAX's function, ours)."""
    from jax.scipy import special  # slow to import

    return {
        "softplus": (jax.nn.softplus, partial(ops.softplus, threshold=np.inf)),
        "log_sigmoid": (jax.nn.log_sigmoid, ops.log_sigmoid),
        "silu": (jax.nn.silu, ops.silu),
        "mish": (jax.nn.mish, ops.mish),
        "soft_sign": (jax.nn.soft_sign, ops.softsign),
        "logaddexp": (jnp.logaddexp, ops.logaddexp),
        "logaddexp2": (jnp.logaddexp2, _logaddexp2),
        "hypot": (jnp.hypot, ops.hypot),
        "sinc": (jnp.sinc, ops.sinc),
        "logit": (special.logit, ops.logit),
        "log_ndtr": (special.log_ndtr, ops.log_ndtr),
        "xlogy": (special.xlogy, ops.xlogy),
        "xlog1py": (special.xlog1py, _xlog1py),
        "det": (jnp.linalg.det, ops.det),
    }


def op_for(eqn: JaxprEqn) -> Function | None:
    """Our function for what the equation computes, if we have a better one."""
    name = name_of(eqn)
    if name != "det" and any(is_complex(atom.aval) for atom in eqn.invars):
        return None
    if eqn.primitive.name in _PRIMITIVES:
        return registry()[_PRIMITIVES[name]]
    if eqn.primitive.name == "erfc":
        return lambda x: -ops.erf(x)  # it differs by a constant
    if eqn.primitive.name == "cumlogsumexp":
        return partial(_cumlogsumexp, **eqn.params)
    if norm := norm_of(eqn):
        return partial(along_axes, partial(ops.norm, p=norm.order), norm.axes)
    body = library_body(eqn)
    if body is None or len(eqn.outvars) != 1 or name not in _functions():
        return None
    avals, shape = tuple(atom.aval for atom in eqn.invars), eqn.outvars[0].aval.shape
    if name == "det":
        return _determinant(body, avals[0], shape) if len(avals) == 1 else None
    fits = all(aval.ndim in (0, len(shape)) for aval in avals)
    return _functions()[name][1] if fits and _is_own(name, walker.equations(body), avals) else None


def _determinant(body: ClosedJaxpr, x: Aval, shape: tuple[int, ...]) -> Function | None:
    """Under `vmap`, the body starts by moving the examples' axes to the front."""
    eqns, order = list(walker.equations(body)), list(range(x.ndim))
    for eqn in list(itertools.takewhile(lambda eqn: eqn.primitive.name != "lu", eqns)):
        if eqn.primitive.name == "transpose" and eqn.invars[0].aval.ndim == x.ndim:
            order = [order[axis] for axis in eqn.params["permutation"]]
            x = eqn.outvars[0].aval
            eqns.remove(eqn)
    if x.shape[:-2] != shape or not _is_own("det", eqns, (x,)):
        return None
    return lambda x: ops.det(jnp.transpose(x, order))


def _is_own(name: str, eqns: Iterable[JaxprEqn], avals: tuple[Aval, ...]) -> bool:
    """JAX's derivative of a function keeps its name, so the body has to be checked too."""
    return _fingerprint(eqns) in _fingerprints(name, avals, Settings.current())


def _xlog1py(x: Any, y: Any) -> Any:
    """`1 + y` loses the digits of a small y, and `log1p` lacks xlogy's rule for `0 * log(0)`."""
    return jnp.where(y < -0.5, ops.xlogy(x, 1 + y), x * ops.log1p(y))


def _logaddexp2(x: Any, y: Any) -> Any:
    """Up to a constant. The larger is taken off before scaling, which would round away x - y."""
    top = jax.lax.stop_gradient(jnp.maximum(x, y))
    top, ln2 = jnp.where(jnp.isfinite(top), top, 0), math.log(2)
    return ops.logaddexp((x - top) * ln2, (y - top) * ln2) / ln2


def _cumlogsumexp(x: Any, axis: int, reverse: bool) -> Any:
    flip = partial(jnp.flip, axis=axis) if reverse else lambda x: x
    return flip(ops.logcumsumexp(flip(x), axis))


@lru_cache(maxsize=512)
def computes_the_same_bits(name: str, avals: tuple[Aval, ...]) -> bool:
    """Whether the op for a primitive is, forwards, just that primitive."""
    if name not in _PRIMITIVES:
        return False
    eqns = jax.make_jaxpr(registry()[_PRIMITIVES[name]])(*avals).eqns
    call = call_of(eqns[0]) if len(eqns) == 1 else None
    return call is not None and [eqn.primitive.name for eqn in call.flat().eqns] == [name]


def _fingerprint(eqns: Iterable[JaxprEqn]) -> tuple[Any, ...]:
    """The arithmetic of a body, which `vmap` of an elementwise function leaves as it is."""
    ignored = ("broadcast_in_dim", "convert_element_type", "jit", "custom_jvp_call", "pvary")
    return tuple(
        (e.primitive.name, e.params.get("start_indices"))
        for e in eqns
        if e.primitive.name not in ignored
    )


@lru_cache(maxsize=512)
def _fingerprints(name: str, avals: tuple[Aval, ...], settings: Settings) -> set[tuple[Any, ...]]:
    function, found = _functions()[name][0], set()
    for _ in range(avals[0].ndim - 1 if name == "det" else 1):  # det's leading axes may be vmap's
        try:
            found.add(_fingerprint(walker.equations(jax.make_jaxpr(function)(*avals))))
        except (TypeError, ValueError):
            break
        function = jax.vmap(function)
    return found


class Norm(NamedTuple):
    order: float
    axes: tuple[int, ...]


def norm_of(eqn: JaxprEqn) -> Norm | None:
    """Whether it is a smooth `jnp.linalg.norm`, which keeps its order and axes in its body."""
    body = library_body(eqn) if name_of(eqn) == "norm" else None
    if body is None or len(body.invars) != 1 or len(body.outvars) != 1:
        return None
    body = jaxprs.inline(body)
    eqns = [eqn for eqn in body.eqns if eqn.primitive.name not in ("broadcast_in_dim", "reshape")]
    names = [eqn.primitive.name for eqn in eqns]
    if names in (["mul", "reduce_sum", "sqrt"], ["square", "reduce_sum", "sqrt"]):
        order = 2.0
    elif names == ["abs", "pow", "reduce_sum", "pow"] and isinstance(eqns[1].invars[1], Literal):
        order = float(eqns[1].invars[1].val)
    else:
        return None
    if order < 2 or not order.is_integer():  # these have kinks wherever one entry is 0
        return None
    (x,), total = body.invars, eqns[names.index("reduce_sum")]
    is_of_x = eqns[0].invars[0] is x and total.invars[0].aval.shape == x.aval.shape
    return Norm(order, total.params["axes"]) if is_of_x and total.params["axes"] else None


def along_axes(reduce: Function, axes: tuple[int, ...], x: Any) -> Any:
    """A reduction along one axis, applied to several."""
    if len(axes) == 1:
        return reduce(x, axis=axes[0])
    x = jnp.moveaxis(x, axes, range(-len(axes), 0))
    return reduce(jax.lax.collapse(x, x.ndim - len(axes)), axis=-1)
