"""Run an equation on constants while tracing.

JAX evaluates it, which costs a compilation. NumPy stands in only for the primitives and operands
listed here, on which `tests/graph/test_constants.py` holds it to JAX bit for bit.

A value may have size 1 along the axes that it does not vary along.
"""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from prim.graph import index_maps, jaxprs
from prim.graph.dataflow import shape_of
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Eqn, Values

# A function, and the kinds of dtype that it is exact for. IEEE 754 fixes every bit of the floats.
IN_NUMPY: dict[Primitive, tuple[Callable[..., np.ndarray], str]] = {
    lax.add_p: (np.add, "iuf"),
    lax.sub_p: (np.subtract, "iuf"),
    lax.mul_p: (np.multiply, "iuf"),
    lax.div_p: (np.divide, "f"),
    lax.neg_p: (np.negative, "if"),
    lax.max_p: (np.maximum, "iu"),
    lax.min_p: (np.minimum, "iu"),
    lax.eq_p: (np.equal, "biuf"),
    lax.ne_p: (np.not_equal, "biuf"),
    lax.lt_p: (np.less, "iuf"),
    lax.le_p: (np.less_equal, "iuf"),
    lax.gt_p: (np.greater, "iuf"),
    lax.ge_p: (np.greater_equal, "iuf"),
    lax.and_p: (np.bitwise_and, "biu"),
    lax.or_p: (np.bitwise_or, "biu"),
    lax.not_p: (np.invert, "biu"),
    lax.stop_gradient_p: (np.asarray, "biuf"),
}


def evaluate(eqn: Eqn, xs: Values) -> Values:
    """The results as NumPy arrays, but for those that NumPy cannot hold, such as random keys."""
    if (found := in_numpy(eqn, xs)) is not None:
        return found
    row = primitive_traits(eqn)
    if row.layout is Layout.ENTRYWISE and row.calculus is Calculus.SMOOTH and len(xs) == 1:
        whole = xs
    else:
        pairs = zip(xs, map(shape_of, eqn.invars))
        whole = [np.broadcast_to(x, s) if isinstance(x, np.ndarray) else x for x, s in pairs]
    with jax.core.eval_context():
        ys = jaxprs.bind(eqn, whole)
    return [np.asarray(y) if has_numpy_dtype(v.aval) else y for y, v in zip(ys, eqn.outvars)]


def has_numpy_dtype(aval: object) -> bool:
    return isinstance(getattr(aval, "dtype", None), np.dtype)


def in_numpy(eqn: Eqn, xs: Values) -> Values | None:
    """None unless the primitive and its operands are among those listed."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not avals or not all(map(has_numpy_dtype, avals)) or not index_maps.has_plain_shapes(eqn):
        return None
    primitive, out = eqn.primitive, avals[-1]
    if primitive_traits(eqn).layout is Layout.MOVES:
        whole = {id(a): np.broadcast_to(x, a.aval.shape) for a, x in zip(eqn.invars, xs)}
        data, fill = [xs[i][None] for i in data_places(eqn)], eqn.params.get("fill_value")
        moved = index_maps.moved(eqn, data, lambda a: whole[id(a)], 0 if fill is None else fill)
        return [np.asarray(y[0]) for y in moved]
    if primitive is lax.iota_p and out.dtype.kind in "iu":
        return [index_maps.grid(out.shape)[eqn.params["dimension"]].astype(out.dtype)]
    if primitive is lax.select_n_p and xs[0].dtype == bool:
        return [np.where(xs[0], xs[-1], xs[1])]
    function, kinds = IN_NUMPY.get(primitive, (None, ""))
    if primitive is lax.convert_element_type_p and out.dtype.kind in "biuf":
        function, kinds = lambda x: x.astype(out.dtype), "biu" + "f" * (out.dtype.kind == "f")
    if function is None or not all(x.dtype.kind in kinds and _is_normal(x) for x in xs):
        return None
    if eqn.params.get("out_dtype") is not None:
        return None
    with np.errstate(all="ignore"):
        y = np.asarray(function(*xs))
    return [y] if _is_normal(y) else None


def _is_normal(x: np.ndarray) -> bool:
    """XLA flushes subnormal floats to 0, and may compute 16 bits in more."""
    if x.dtype.kind != "f":
        return True
    is_normal = np.isfinite(x) & (abs(x) > np.finfo(x.dtype).tiny) if x.itemsize > 2 else False
    return x.itemsize > 2 and bool((is_normal | (x == 0)).all())
