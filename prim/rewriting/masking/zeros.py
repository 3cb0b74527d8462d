"""Entries that are 0 all round the point, and not only at it. Such a factor discards the other.

They come from a mask: a 0 that cannot be differentiated, or the exponential of a masked logit.
"""

from collections.abc import Container

import numpy as np
from jax import lax

from prim.core.results import broadcasts
from prim.graph.constants import Constants
from prim.graph.dataflow import is_copy
from prim.graph.dependence import Entries, either, is_case, moved_on, with_rank
from prim.graph.equations import traits_of
from prim.graph.index_maps import narrowest
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Reader, Value, Var

_MASKED = -1000  # a constant term below this masks a logit

Source = tuple[int, bool]  # an operand's place, and whether its masked logits are meant


def _is_marked(value: Value, as_logit: bool) -> Value:
    value = narrowest(value) if isinstance(value, np.ndarray) else value
    return value.real < _MASKED if as_logit else value == 0


def _sources(eqn: Eqn, as_logit: bool) -> list[Source]:
    """The operands that can make an entry of the result 0, or else a masked logit."""
    row, primitive = traits_of(eqn), eqn.primitive
    places: range | list[int] = []
    if row.layout is Layout.MOVES or primitive is lax.select_n_p or is_copy(eqn):
        places = data_places(eqn)
    elif primitive is lax.mul_p or (as_logit and primitive is lax.add_p):
        places = [0, 1]
    elif primitive in (lax.div_p, lax.sub_p if as_logit else lax.neg_p):
        places = [0]
    elif row.is_exponential and not as_logit:  # JAX's softmax may take its mask as an operand
        shape = eqn.outvars[0].aval.shape
        fits = [(i, x) for i, x in enumerate(eqn.invars) if broadcasts(x.aval.shape, shape)]
        return [(i, x.aval.dtype != bool) for i, x in fits]
    return [(i, as_logit) for i in places]


class Zeros:
    """Which atoms of a jaxpr may have such entries, from its structure and its constants."""

    def __init__(self, jaxpr: Jaxpr, active: Container[Var], constants: Constants) -> None:
        self._active, self._constants = active, constants
        self._producers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._sources: dict[tuple[Var, bool], list[Source]] = {}
        for eqn in jaxpr.eqns:
            for as_logit in (False, True) if any(var in active for var in eqn.outvars) else ():
                sources = [s for s in _sources(eqn, as_logit) if self.may(eqn.invars[s[0]], s[1])]
                self._sources.update({(var, as_logit): sources for var in eqn.outvars if sources})

    def may(self, atom: Atom, as_logit: bool = False) -> bool:
        if not self._is_fixed(atom):
            return (atom, as_logit) in self._sources
        value = self._constants.narrow(atom, if_cheap=True)
        return value is None or bool(np.any(_is_marked(value, as_logit)))

    def _is_fixed(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom not in self._active

    def entries(self, atom: Atom, read: Reader, known: dict[tuple[Var, bool], Entries]) -> Entries:
        """Which they are in one run. `known` holds those found so far."""

        def look_up(atom: Atom, as_logit: bool) -> Entries:
            if self._is_fixed(atom):
                return _is_marked(read(atom), as_logit)
            return known[atom, as_logit]

        pending = [] if self._is_fixed(atom) else [(atom, False)]
        while pending:
            if (key := pending.pop()) in known:
                continue
            eqn, sources = self._producers[key[0]], self._sources[key]
            keys = [(eqn.invars[i], low) for i, low in sources if not self._is_fixed(eqn.invars[i])]
            if missing := [other for other in keys if other not in known]:
                pending += [key, *missing]
                continue
            given = {i: look_up(eqn.invars[i], low) for i, low in sources}
            results = _through(eqn, list(map(given.get, range(len(eqn.invars)))), read)
            known.update({(var, key[1]): found for var, found in zip(eqn.outvars, results)})
        return look_up(atom, False)


def _through(eqn: Eqn, given: list[Entries], read: Reader) -> list[Entries]:
    row = traits_of(eqn)
    if row.layout is Layout.MOVES:
        return moved_on(eqn, given, read)
    if eqn.primitive is lax.select_n_p:
        case = read(eqn.invars[0])
        given = [x if x is None else x & is_case(case, i - 1) for i, x in enumerate(given)]
    found = either(given)
    if row.is_exponential:  # where every logit is masked, softmax takes the mask off again
        found = found & (read(eqn.outvars[0]) == 0)
    return [with_rank(found, eqn.outvars[0].aval.ndim)]
