"""Make one variable of those that a jaxpr computes alike, so that it shows which are the same."""

from collections.abc import Hashable

import numpy as np

from prim.graph import compat, jaxprs, library
from prim.graph.bodies import form_of
from prim.graph.equations import our_op, traits_of
from prim.graph.traits import Calculus
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Var


def cse(jaxpr: Jaxpr) -> Jaxpr:
    names: dict[Var, Var] = {}
    seen: dict[Hashable, Eqn] = {}
    rename = lambda atoms: [a if isinstance(a, Literal) else names.get(a, a) for a in atoms]
    constants, firsts = dict(zip(jaxpr.constvars, jaxpr.consts)), dict[int, Var]()
    for var, value in constants.items():
        names[var] = firsts.setdefault(id(value), var)
    eqns = []
    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=rename(eqn.invars))
        key = jaxprs.identity(eqn), *map(_spelling, eqn.invars)
        first = seen.setdefault(key, eqn) if _is_pure(eqn) else eqn
        names.update(zip(eqn.outvars, first.outvars))
        eqns += [eqn] * (first is eqn)
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, rename(jaxpr.outvars), eqns)


def _is_pure(eqn: Eqn) -> bool:
    if form_of(eqn) is None:
        return not eqn.effects and traits_of(eqn).calculus is not Calculus.UNKNOWN
    return bool(our_op(eqn) or library.function_of(eqn))


def _spelling(atom: Atom) -> Hashable:
    return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom
