"""Where constant factors and masks make a value 0, whatever the inputs are."""

from collections.abc import Iterable
from functools import cached_property, reduce

import numpy as np
from jax import lax

from prim.graph import index_maps
from prim.graph.bodies import bodies_of
from prim.graph.calls import is_region
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact, shape_of
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Var

_KEEP_INFINITIES = (lax.add_p, lax.sub_p, lax.select_n_p, lax.broadcast_in_dim_p)


class Zeros:
    """Found on request."""

    def __init__(self, jaxpr: Jaxpr, constants: Constants) -> None:
        self._jaxpr, self._constants = jaxpr, constants
        self._inputs = {*jaxpr.invars, *jaxpr.constvars}
        self._supports: dict[Var, np.ndarray] = {}
        self._pending = iter(jaxpr.eqns)  # whose supports are not yet found

    def support(self, atom: Atom) -> np.ndarray:
        """False where a constant factor or mask makes the atom 0. It broadcasts to the atom."""
        if atom in self._constants:
            value = self._constants.narrow(atom, True)
            return np.array(value is None or value != 0, ndmin=len(shape_of(atom)))
        while atom not in self._supports and atom not in self._inputs:
            eqn = next(self._pending)
            is_float = all(
                is_inexact(var.aval) and var not in self._constants for var in eqn.outvars
            )
            masks = self._passed_on(eqn) if is_float else None
            self._supports.update(zip(eqn.outvars, masks or [np.array(True)] * len(eqn.outvars)))
        return np.array(self._supports.get(atom, True), copy=None, ndmin=len(shape_of(atom)))

    @cached_property
    def _minus_infinities(self) -> dict[Var, np.ndarray]:
        """Where a constant makes a variable -inf or NaN, whatever is added to it."""
        found: dict[Var, np.ndarray] = {}

        def mask(atom: Atom) -> np.ndarray:
            known = self._constants.narrow(atom, True)
            own = found.get(atom, False) if known is None else known == -np.inf
            return np.array(own, ndmin=len(shape_of(atom)))

        for eqn in (eqn for eqn in self._jaxpr.eqns if eqn.primitive in _KEEP_INFINITIES):
            cases, out = eqn.invars[: data_places(eqn).start], eqn.outvars[0]
            if (
                out in self._constants
                or not is_inexact(out.aval)
                or not all(x in self._constants for x in cases)
            ):
                continue
            masks = list(
                map(mask, eqn.invars[len(cases) : 1 if eqn.primitive is lax.sub_p else None])
            )
            if not any(mask.any() for mask in masks):
                continue
            if eqn.primitive is lax.broadcast_in_dim_p:
                masks = [*index_maps.moved(eqn, [masks[0][None]], self._constants.value, False)[0]]
            elif cases:
                masks = [
                    mask & (self._constants.narrow(cases[0]) == k) for k, mask in enumerate(masks)
                ]
            found[out] = np.asarray(reduce(np.logical_or, masks))
        return found

    def underflows(self, eqn: Eqn) -> np.ndarray:
        """Where a constant mask of -inf makes an exponential 0. It broadcasts to the result."""
        return self._minus_infinities.get(
            eqn.invars[0], np.zeros([1] * eqn.outvars[0].aval.ndim, bool)
        )

    def _passed_on(self, eqn: Eqn) -> list[np.ndarray] | None:
        row = primitive_traits(eqn)
        masks: Iterable[np.ndarray] = map(self.support, eqn.invars[row.data])
        if eqn.primitive is lax.select_n_p and eqn.invars[0] in self._constants:
            cases, masks = self._constants.narrow(eqn.invars[0]), list(masks)
            cases = np.clip(cases.astype(np.int64), 0, len(masks) - 1)
            return [reduce(np.logical_or, (m & (cases == k) for k, m in enumerate(masks)))]
        if eqn.primitive is lax.exp_p:
            return [~self.underflows(eqn)]
        if eqn.primitive in (lax.mul_p, lax.div_p):
            first, second = masks
            return [first & second if eqn.primitive is lax.mul_p else first]
        if row.layout is Layout.ENTRYWISE and row.calculus is Calculus.LINEAR:
            return [reduce(np.logical_or, masks)]
        if is_region(eqn):
            return list(
                map(Zeros(body := bodies_of(eqn)[0], Constants(body)).support, body.outvars)
            )
        indices = eqn.invars[len(data_places(eqn)) :]
        if row.layout is Layout.MOVES and all(index in self._constants for index in indices):
            masks = [mask[None] for mask in masks]
            if not all(mask.all() for mask in masks):
                return [
                    moved[0] for moved in index_maps.moved(eqn, masks, self._constants.value, True)
                ]
        return None
