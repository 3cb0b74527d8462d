"""Run equations on constants in NumPy, so that tracing compiles nothing.

A value may have size 1 along the axes that it does not vary along.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from prim.graph import index_maps
from prim.graph.dataflow import is_copy, is_inexact, shape_of
from prim.graph.linearity import data_places
from prim.graph.traits import OPAQUE, Layout, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Literal, Value, Values


def _quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(y == 0, -1, (x - np.fmod(x, y)) // y) if x.dtype.kind in "iu" else x / y


_SAME_NAME = "abs sign floor ceil sqrt square exp expm1 log log1p sin cos tan sinh cosh tanh asin"
_ENTRYWISE: dict[str, Callable[..., Value]] = {
    **{name: getattr(np, name) for name in f"{_SAME_NAME} acos atan pow add real imag".split()},
    **dict(add_any=np.add, sub=np.subtract, mul=np.multiply, div=_quotient, neg=np.negative),
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, le=np.less_equal, gt=np.greater),
    **dict(ge=np.greater_equal, max=np.maximum, min=np.minimum, is_finite=np.isfinite),
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    "rem": lambda x, y: np.where((y == 0) & (x.dtype.kind in "iu"), x, np.fmod(x, y)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": lambda case, *xs: np.select([case == i for i in range(len(xs))], xs, xs[-1]),
    "stop_gradient": np.asarray,
}
_ALONG_AXES = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_ALONG_AXES |= {"and": np.bitwise_and, "or": np.bitwise_or, "add": np.add, "mul": np.multiply}


def fold(eqn: Eqn, xs: Sequence[np.ndarray]) -> Values | None:
    """The results, in the operands' precision. None if NumPy has no such function."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    is_plain = lambda aval: isinstance(getattr(aval, "dtype", None), np.dtype)
    if not all(is_plain(a) and all(isinstance(n, int) for n in a.shape) for a in avals):
        return None
    if primitive_traits(eqn).layout is Layout.MOVES:
        return _moved(eqn, xs)
    with np.errstate(all="ignore"):
        found = None if primitive_traits(eqn) is OPAQUE else _folded(eqn, xs)
    return found if found is None or isinstance(found, list) else [found]


def _moved(eqn: Eqn, xs: Sequence[np.ndarray]) -> Values | None:
    whole = {id(a): np.broadcast_to(x, a.aval.shape) for a, x in zip(eqn.invars, xs)}
    data = [xs[i][None] for i in data_places(eqn)]
    if (fill := eqn.params.get("fill_value", 0)) is None:  # a gather that never fills
        fill = 0
    return [y[0] for y in index_maps.moved(eqn, data, lambda atom: whole[id(atom)], fill)]


def _folded(eqn: Eqn, xs: Sequence[np.ndarray]) -> Value:
    name, params, out = eqn.primitive.name, eqn.params, eqn.outvars[0].aval
    if name in _ENTRYWISE:
        return _ENTRYWISE[name](*xs)
    if eqn.primitive is lax.device_put_p:
        return list(xs)
    if is_copy(eqn):
        is_rounded = is_inexact(eqn.invars[0].aval) and out.dtype.kind in "iu"
        return None if is_rounded and not (abs(xs[0]) < np.iinfo(out.dtype).max).all() else xs[0]
    xs = [np.broadcast_to(x, atom.aval.shape) for x, atom in zip(xs, eqn.invars)]
    combine = _ALONG_AXES.get(name.removeprefix("cum").replace("-", "_").split("_")[-1])
    match eqn.primitive:
        case lax.iota_p:
            return index_maps.grid(out.shape)[params["dimension"]]
        case lax.integer_pow_p:
            return xs[0] ** params["y"]
        case lax.lt_to_p | lax.le_to_p | lax.eq_to_p if not is_inexact(eqn.invars[0].aval):
            return _ENTRYWISE[name[:2]](*xs)
        case lax.sort_p:
            order = np.lexsort(xs[: params["num_keys"]][::-1], params["dimension"])
            return [np.take_along_axis(x, order, params["dimension"]) for x in xs]
        case lax.dot_general_p:
            (left, right), (first, second) = params["dimension_numbers"]
            own, other = list(range(xs[0].ndim)), [xs[0].ndim + a for a in range(xs[1].ndim)]
            for a, b in zip((*left, *first), (*right, *second)):
                other[b] = a
            free = [a for a in own + other if (a in own) != (a in other)]
            return np.einsum(xs[0], own, xs[1], other, [*first, *free], optimize=True)
    if primitive_traits(eqn).layout is Layout.WRITES and out.size:
        coordinates, valid = index_maps.targets(eqn, lambda _: xs[1])
        *at, valid, updates = np.broadcast_arrays(*coordinates, valid, xs[2])
        result, at = xs[0].copy(), [c[valid] for c in at]
        if combine is None or not at:
            return None if params["update_jaxpr"] or not at else _set(result, at, updates[valid])
        combine.at(result, tuple(at), updates[valid])
        return result
    if combine is None or not xs[0].size:
        return None
    if primitive_traits(eqn).layout is Layout.RUNNING:
        turn = functools.partial(np.flip, axis=params["axis"]) if params["reverse"] else np.asarray
        return turn(combine.accumulate(turn(xs[0]), params["axis"]))
    return combine.reduce(xs[0], tuple(params["axes"])) if "axes" in params else None


def _set(x: np.ndarray, at: Values, updates: np.ndarray) -> np.ndarray:
    x[*at] = updates
    return x


def as_results(eqn: Eqn, ys: Values) -> Values:
    """What `fold` gave, in the results' own dtypes and ranks."""
    with np.errstate(all="ignore"):
        pairs = zip(map(np.asarray, ys), eqn.outvars)
        real = [(y if v.aval.dtype.kind in "cb" else y.real, v.aval) for y, v in pairs]
        return [np.array(y, aval.dtype, copy=None, ndmin=aval.ndim) for y, aval in real]


def keeps_its_digits(jaxpr: Jaxpr, args: Values) -> bool:
    """Whether tracing its arguments changes no more than the last digits of what it computes.

    Python and NumPy do their own arithmetic in float64, and `hbar**2 / mass` is 0 in float32.
    """
    pairs = [(v, np.asarray(x)) for v, x in zip(jaxpr.invars, args) if not isinstance(x, jax.Array)]
    wide = {v: x for v, x in pairs if is_inexact(v.aval) and x.dtype != v.aval.dtype}
    with np.errstate(all="ignore"):
        narrow = {var: x.astype(var.aval.dtype) for var, x in wide.items()}
    fixed = {v: c for v, c in zip(jaxpr.constvars, jaxpr.consts) if isinstance(c, np.ndarray)}
    for eqn in jaxpr.eqns if wide else ():
        given = [a.val if isinstance(a, Literal) else fixed.get(a) for a in eqn.invars]
        sources = [a for a, x in zip(eqn.invars, given) if x is None]
        if not sources or not all(a in wide for a in sources):
            continue
        read = lambda known, eqn=eqn, given=given: [
            np.array(known[a] if x is None else x, copy=None, ndmin=len(shape_of(a)))
            for a, x in zip(eqn.invars, given)
        ]
        if (exact := fold(eqn, read(wide))) is not None:
            wide.update(zip(eqn.outvars, exact))
            narrow.update(zip(eqn.outvars, as_results(eqn, fold(eqn, read(narrow)) or exact)))
            if not all(np.allclose(narrow[v], wide[v], 2e-6, 0, True) for v in eqn.outvars):
                return False
    return True
