"""A jaxpr as a short listing, one op to a line."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from prim.core.batching import Mapped
from prim.core.binding import Application
from prim.core.signature import function_name
from prim.graph.bodies import CONTROL, bodies_of, form_of
from prim.graph.calls import call_of
from prim.graph.equations import name_of
from prim.graph.traits import Form
from prim.graph.types import Aval, Eqn, Jaxpr, Literal

_LONGEST = 200  # lines; of a longer listing only the ends are shown
_SHOWN_PARAMS = ("axes", "axis", "dimension", "permutation", "y", "length", "start_indices")


_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "complex": "c", "uint": "u", "int": "i"}


def type_of(aval: Aval) -> str:
    name = str(getattr(aval, "dtype", aval))
    for long, short in _SHORT_DTYPES.items():
        name = name.replace(long, short)
    return f"{name}[{','.join(map(str, getattr(aval, 'shape', ())))}]"


def constant(value: Any, aval: Aval) -> str:
    """A small constant by its entries, and any other by its type."""
    try:
        array = np.asarray(value) if aval.size <= 4 else None
    except TypeError:  # a tracer or a random key
        array = None
    if array is None:
        return f"const {type_of(aval)}"
    number = lambda x: f"{x:.6g}" if isinstance(x, (float, complex)) else str(x)
    entries = ", ".join(map(number, array.ravel().tolist()))
    return f"[{entries}]" if array.ndim else entries


def _attributes(eqn: Eqn) -> list[str]:
    """Those that say what an op does: an op's own, unless they are the defaults."""
    call = call_of(eqn)
    if call is None:
        return [f"{name}={eqn.params[name]}" for name in _SHOWN_PARAMS if name in eqn.params]
    shown = []
    if isinstance(inner := call.unmapped(), Application) and call.role == "op":
        for name, value in call.attributes().items():
            if _brief(value) != _brief(inner.site.op.signature.python.parameters[name].default):
                shown.append(f"{name}={_brief(value)}")
    return [*shown, "vmap"] if isinstance(call, Mapped) else shown


def _brief(value: Any) -> str:
    text = str(value) if isinstance(value, np.dtype) else function_name(value)
    return text if len(text) <= 40 else text[:37] + "..."


class _Bare(str):
    def __repr__(self) -> str:
        return str(self)


def listed(
    name: str, jaxpr: Jaxpr, inputs: Sequence[str], result: Callable[[list[Any]], Any]
) -> str:
    """`result` puts the names of the outputs in the form that the function returns."""
    fresh = (name for i in itertools.count(1) if (name := f"v{i}") not in inputs)
    lines = list(_lines(name, jaxpr, inputs, result, fresh))
    if len(lines) > _LONGEST:
        half = _LONGEST // 2
        lines[half:-half] = [f"  ... {len(lines) - _LONGEST} more lines ..."]
    return "\n".join(lines)


def _lines(
    name: str, jaxpr: Jaxpr, inputs: Sequence[str], result: Any, fresh: Iterator[str]
) -> Iterator[str]:
    names = dict(zip(jaxpr.invars, inputs))
    consts = jaxpr.consts or [None] * len(jaxpr.constvars)
    for var, value in zip(jaxpr.constvars, consts):
        names[var] = f"const {type_of(var.aval)}" if value is None else constant(value, var.aval)
    show = lambda atom: constant(atom.val, atom.aval) if isinstance(atom, Literal) else names[atom]
    declare = lambda variables: ", ".join(f"{names[v]}: {type_of(v.aval)}" for v in variables)
    yield f"{name}({declare(jaxpr.invars)}):"
    for eqn in jaxpr.eqns:
        names.update({var: next(fresh) for var in eqn.outvars})
        call = f"{name_of(eqn)}({', '.join([*map(show, eqn.invars), *_attributes(eqn)])})"
        yield f"  {declare(eqn.outvars)} = {call}" if eqn.outvars else f"  {call}"
        if form_of(eqn) in CONTROL:
            for body in bodies_of(eqn)[:: -1 if form_of(eqn) is Form.WHILE else 1]:
                inner = _lines("body", body, [next(fresh) for _ in body.invars], tuple, fresh)
                yield from (f"    {line}" for line in inner)
    yield f"  return {result([_Bare(show(atom)) for atom in jaxpr.outvars])!r}"
