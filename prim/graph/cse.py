"""Common subexpression elimination, which also shows which values are the same."""

from collections.abc import Hashable

import numpy as np

from prim.graph import compat, fingerprint, jaxprs
from prim.graph.types import Eqn, Jaxpr, Literal, Var

_SMALL = 1024  # entries. Larger constants are the same only if they are one object.


def cse(jaxpr: Jaxpr) -> Jaxpr:
    """With each repeated constant or equation replaced by the first of its kind."""
    names: dict[Var, Var] = {}
    firsts: dict[Hashable, Var] = {}
    seen: dict[Hashable, Eqn] = {}
    rename = lambda atoms: [a if isinstance(a, Literal) else names.get(a, a) for a in atoms]
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    for var, value in constants.items():
        is_small = isinstance(value, np.ndarray) and value.size <= _SMALL
        key = var.aval, fingerprint.of_array(value) if is_small else id(value)
        names[var] = firsts.setdefault(key, var)
    eqns = []
    for eqn in jaxpr.eqns:
        eqn = eqn if (new := rename(eqn.invars)) == eqn.invars else eqn.replace(invars=new)
        step = jaxprs.identity(eqn), *map(fingerprint.of_atom, eqn.invars)
        first = eqn if jaxprs.may_differ(eqn) else seen.setdefault(step, eqn)
        names.update(zip(eqn.outvars, first.outvars))
        eqns += [eqn] * (first is eqn)
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, rename(jaxpr.outvars), eqns)
