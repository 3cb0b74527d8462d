"""The values in a jaxpr that are known while tracing."""

from functools import cached_property, reduce

import jax
import numpy as np
from jax import lax

from prim.graph import index_maps
from prim.graph.dataflow import is_inexact
from prim.graph.environment import Environment
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Var


class Constants:
    """Computes, on request, the variables that depend on no input and on no tracer."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._values = Environment(jaxpr, [None] * len(jaxpr.invars))
        self._eqns = jaxpr.eqns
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

    def support(self, atom: Atom) -> np.ndarray:
        """False where a constant factor or mask makes the atom 0. It broadcasts to the atom."""
        return self._support(atom, self._supports)

    def _support(self, atom: Atom, found: dict[Var, np.ndarray]) -> np.ndarray:
        known = self.value(atom)
        return np.asarray(found.get(atom, True) if known is None else known != 0)

    @cached_property
    def _supports(self) -> dict[Var, np.ndarray]:
        found: dict[Var, np.ndarray] = {}
        for eqn in self._eqns:
            if all(is_inexact(var.aval) and var not in self for var in eqn.outvars):
                masks = zip(eqn.outvars, self._passed_on(eqn, found))
                found.update({var: mask for var, mask in masks if not mask.all()})
        return found

    def _passed_on(self, eqn: Eqn, found: dict[Var, np.ndarray]) -> list[np.ndarray]:
        row = primitive_traits(eqn)
        masks = (self._support(atom, found) for atom in eqn.invars[row.data])
        if row.layout is Layout.MOVES and len(eqn.invars) == 1 and eqn.invars[0] in found:
            mask = np.array(next(masks), ndmin=1 + eqn.invars[0].aval.ndim)
            return [moved[0] != 0 for moved in index_maps.moved(eqn, [mask], self.value, 1)]
        if eqn.primitive is lax.select_n_p and eqn.invars[0] in self:
            return [np.choose(np.asarray(self.value(eqn.invars[0])), list(masks))]
        if eqn.primitive in (lax.mul_p, lax.div_p):
            return [next(masks) & next(masks) if eqn.primitive is lax.mul_p else next(masks)]
        is_sum = row.layout is Layout.ENTRYWISE and row.calculus is Calculus.LINEAR
        return [reduce(np.logical_or, masks)] if is_sum else []
