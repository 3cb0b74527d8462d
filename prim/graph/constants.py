"""The values in a jaxpr that are known while tracing."""

import jax
import numpy as np

from prim.graph.surroundings import Surroundings
from prim.graph.traits import primitive_traits
from prim.graph.types import Atom, Jaxpr, Literal


class Constants:
    """Computes, on request, the variables that depend on no input and on no tracer."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._values = Surroundings(jaxpr, [None] * len(jaxpr.invars))
        pairs = zip(jaxpr.constvars, jaxpr.consts)
        self._known = {var for var, value in pairs if not isinstance(value, jax.core.Tracer)}
        for eqn in jaxpr.eqns:
            if all(map(self.__contains__, eqn.invars)) and not eqn.effects:
                is_placed = "platforms" in eqn.params  # it is known only when it is lowered
                if not is_placed and not primitive_traits(eqn).is_collective:
                    self._known.update(eqn.outvars)

    def __contains__(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom in self._known

    def value(self, atom: Atom) -> np.ndarray | None:
        if atom not in self:
            return None
        with jax.ensure_compile_time_eval():
            return np.asarray(self._values.compute(atom))
