"""Whether floats that Python or NumPy would work on in float64 may be traced in fewer bits."""

import jax
import numpy as np

from prim.graph import folding
from prim.graph.bodies import form_of
from prim.graph.dataflow import is_copy, is_inexact, shape_of
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Eqn, Jaxpr, Literal, Values, Var


def keeps_its_digits(jaxpr: Jaxpr, args: Values) -> bool:
    """Whether tracing its arguments changes no more than the last digits of what it computes.

    Python and NumPy do their own arithmetic in float64, and `hbar**2 / mass` is 0 in float32.
    """
    pairs = [(v, np.asarray(x)) for v, x in zip(jaxpr.invars, args) if not isinstance(x, jax.Array)]
    wide = {v: x for v, x in pairs if is_inexact(v.aval) and x.dtype != v.aval.dtype}
    with np.errstate(all="ignore"):
        narrow = {var: x.astype(var.aval.dtype) for var, x in wide.items()}
    fixed = {v: c for v, c in zip(jaxpr.constvars, jaxpr.consts) if isinstance(c, np.ndarray)}

    def operands(eqn: Eqn, known: dict[Var, np.ndarray]) -> Values:
        xs = (a.val if isinstance(a, Literal) else known.get(a, fixed.get(a)) for a in eqn.invars)
        return [
            None if x is None else np.array(x, a.aval.dtype if known is narrow else None, ndmin=n)
            for x, a, n in zip(xs, eqn.invars, (len(shape_of(a)) for a in eqn.invars))
        ]

    for eqn in jaxpr.eqns if wide else ():
        is_reached = any(not isinstance(a, Literal) and a in wide for a in eqn.invars)
        if not is_reached or form_of(eqn) or primitive_traits(eqn).calculus is Calculus.UNKNOWN:
            continue
        if any(x is None for x in operands(eqn, wide)):
            continue
        narrow.update(zip(eqn.outvars, folding.evaluate(eqn, operands(eqn, narrow))))
        wide.update(zip(eqn.outvars, _in_float64(eqn, operands(eqn, wide))))
        if not all(np.allclose(narrow[v], wide[v], 2e-6, 0, True) for v in eqn.outvars):
            return False
    return True


def _in_float64(eqn: Eqn, xs: Values) -> Values:
    widest = lambda dtype: np.dtype(complex if dtype.kind == "c" else float)
    xs = [
        x.astype(widest(a.aval.dtype) if is_inexact(a.aval) else a.aval.dtype)
        for x, a in zip(xs, eqn.invars)
    ]
    out = eqn.outvars[0].aval
    is_cast = is_copy(eqn) and primitive_traits(eqn).layout is Layout.ENTRYWISE
    if is_cast and is_inexact(out):
        return [(xs[0] if out.dtype.kind == "c" else xs[0].real).astype(widest(out.dtype))]
    dtypes = dict.fromkeys({"preferred_element_type"} & set(eqn.params))
    with jax.enable_x64():
        return folding.evaluate(eqn.replace(params=eqn.params | dtypes), xs)
