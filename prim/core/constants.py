"""The values in a jaxpr that are known while tracing."""

from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from prim.core import jaxprs
from prim.core.dataflow import leading_to


class Constants:
    """Computes, on request, the variables that depend on no input and on no tracer."""

    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self._values = {
            var: value
            for var, value in zip(jaxpr.constvars, jaxpr.consts)
            if not isinstance(value, jax.core.Tracer)
        }
        self._makers: dict[Any, tuple[int, Any]] = {}
        for place, eqn in enumerate(jaxpr.eqns):
            is_local = eqn.primitive.name not in ("axis_index", "platform_index", "pvary")
            if is_local and not eqn.effects and all(map(self.__contains__, eqn.invars)):
                self._makers.update(dict.fromkeys(eqn.outvars, (place, eqn)))

    def __contains__(self, atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in self._values or atom in self._makers

    def value(self, atom: Any) -> np.ndarray | None:
        if atom not in self:
            return None
        read = lambda atom: atom.val if isinstance(atom, Literal) else self._values[atom]
        with jax.ensure_compile_time_eval():
            for eqn in leading_to(atom, self._makers, self._values):
                self._values.update(zip(eqn.outvars, jaxprs.bind(eqn, list(map(read, eqn.invars)))))
        return np.asarray(read(atom))
