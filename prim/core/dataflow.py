"""Which variables of a jaxpr come from which."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core.compat import Aval
from prim.core.values import Mask, selected

_KEEPS_ZERO = {"broadcast_in_dim", "convert_element_type", "reshape", "pvary", "copy", "reshard"}


def is_inexact(aval: Aval) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_complex(aval: Aval) -> bool:
    return is_inexact(aval) and aval.dtype.kind == "c"


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def among(atoms: Iterable[Any], chosen: Any) -> Mask:
    """Which of the atoms are variables in the set or mapping `chosen`."""
    return tuple(not isinstance(atom, Literal) and atom in chosen for atom in atoms)


def dependents(jaxpr: ClosedJaxpr, inputs: Mask) -> set[Var]:
    """The variables computed from the chosen inputs."""
    reached = set(selected(jaxpr.invars, inputs))
    for eqn in jaxpr.eqns:
        if any(among(eqn.invars, reached)):
            reached.update(eqn.outvars)
    return reached


def leading_to(atom: Any, makers: dict[Var, tuple[int, JaxprEqn]], known: Any) -> list[JaxprEqn]:
    """The equations that compute an atom from the known variables. `makers` has their places."""
    pending, steps = variables([atom]), {}
    while pending:
        var = pending.pop()
        if var not in known and makers[var][0] not in steps:
            place, eqn = makers[var]
            steps[place] = eqn
            pending += variables(eqn.invars)
    return [steps[place] for place in sorted(steps)]


def zero_test(jaxpr: ClosedJaxpr) -> Callable[[Any], bool]:
    """A test of whether an atom of the jaxpr is a constant zero."""
    zeros: set[Var] = set()

    def is_zero(atom: Any) -> bool:
        if isinstance(atom, Literal):
            return is_inexact(atom.aval) and not np.any(np.asarray(atom.val))
        return atom in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _KEEPS_ZERO and is_zero(eqn.invars[0]):
            zeros.update(eqn.outvars)
    return is_zero


def smooth_variables(jaxpr: ClosedJaxpr, inputs: Mask) -> set[Var]:
    """The variables that may be differentiated: the floats that come from the chosen inputs."""
    reached = {var for var in selected(jaxpr.invars, inputs) if is_inexact(var.aval)}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name != "stop_gradient" and any(among(eqn.invars, reached)):
            reached.update(var for var in eqn.outvars if is_inexact(var.aval))
    return reached
