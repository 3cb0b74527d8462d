"""Entries that are 0 all round the point, and not only at it. Such a factor discards the other.

They come from a mask: a 0 that cannot be differentiated, or the exponential of a masked logit.
"""

from collections.abc import Container

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core.results import broadcasts
from prim.graph.dataflow import is_copy
from prim.graph.dependence import Entries, either, moved_on
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Reader, Value, Var

_MASKED = -1000  # a constant term below this masks a logit

Source = tuple[int, bool]  # an operand's place, and whether its masked logits are meant


def _is_marked(value: Value, as_logit: bool) -> Value:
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
    """Which atoms of a jaxpr may have such entries, from its structure alone."""

    def __init__(self, jaxpr: Jaxpr, active: Container[Var]) -> None:
        self._active, self._around = active, Environment(jaxpr, [None] * len(jaxpr.invars))
        self._made: dict[tuple[Var, bool], tuple[Eqn, list[Source]]] = {}
        for eqn in jaxpr.eqns:
            for as_logit in (False, True) if any(var in active for var in eqn.outvars) else ():
                sources = [s for s in _sources(eqn, as_logit) if self.may(eqn.invars[s[0]], s[1])]
                self._made.update({(v, as_logit): (eqn, sources) for v in eqn.outvars if sources})

    def may(self, atom: Atom, as_logit: bool = False) -> bool:
        if not self._is_fixed(atom):
            return (atom, as_logit) in self._made
        while (eqn := self._around.producer(atom)) and is_copy(eqn):
            atom = eqn.invars[0]
        value = None if eqn else self._around.read(atom)
        return value is None or bool(np.any(_is_marked(np.asarray(value), as_logit)))

    def _is_fixed(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom not in self._active

    def entries(self, atom: Atom, read: Reader, known: dict[tuple[Var, bool], Entries]) -> Entries:
        """Which they are in one run. `known` holds those found so far."""

        def look_up(atom: Atom, as_logit: bool) -> Entries:
            if self._is_fixed(atom):
                return _is_marked(jnp.asarray(read(atom)), as_logit)
            return known[atom, as_logit]

        pending = [] if self._is_fixed(atom) else [(atom, False)]
        while pending:
            if (key := pending.pop()) in known:
                continue
            eqn, sources = self._made[key]
            keys = [(eqn.invars[i], low) for i, low in sources if not self._is_fixed(eqn.invars[i])]
            if missing := [other for other in keys if other not in known]:
                pending += [key, *missing]
                continue
            given = {i: look_up(eqn.invars[i], low) for i, low in sources}
            results = _through(eqn, list(map(given.get, range(len(eqn.invars)))), read)
            known.update({(var, key[1]): found for var, found in zip(eqn.outvars, results)})
        return look_up(atom, False)


def _through(eqn: Eqn, given: list[Entries], read: Reader) -> list[Value]:
    row, shape = traits_of(eqn), eqn.outvars[0].aval.shape
    if row.layout is Layout.MOVES:
        return moved_on(eqn, given, read)
    if eqn.primitive is lax.select_n_p:
        case = jnp.asarray(read(eqn.invars[0])).astype(int)
        given = [
            None if found is None else found & (case == i - 1) for i, found in enumerate(given)
        ]
    found = either(given)
    if row.is_exponential:  # where every logit is masked, softmax takes the mask off again
        found &= read(eqn.outvars[0]) == 0
    return [jnp.broadcast_to(found, shape)]
