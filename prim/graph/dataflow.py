"""Which variables of a jaxpr come from which."""

from collections.abc import Callable, Container, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph.traits import Calculus, Layout, primitive_traits
from prim.graph.types import Array, Atom, Aval, Eqn, Jaxpr, Literal, Mask, Var
from prim.graph.values import selected


def is_inexact(aval: Aval | Array) -> bool:
    return hasattr(aval, "dtype") and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_complex(aval: Aval) -> bool:
    return is_inexact(aval) and aval.dtype.kind == "c"


def shape_of(atom: Atom) -> tuple[int, ...]:
    """That of a token is ()."""
    return getattr(atom.aval, "shape", ())


def uses_references(eqn: Eqn) -> bool:
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in (*eqn.invars, *eqn.outvars))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def among(atoms: Iterable[Atom], chosen: Container[Var]) -> Mask:
    """Which of the atoms are chosen variables."""
    return tuple(not isinstance(atom, Literal) and atom in chosen for atom in atoms)


def dependents(jaxpr: Jaxpr, inputs: Mask) -> set[Var]:
    """The variables computed from the chosen inputs."""
    reached = set(selected(jaxpr.invars, inputs))
    for eqn in jaxpr.eqns:
        if any(among(eqn.invars, reached)):
            reached.update(eqn.outvars)
    return reached


def active_variables(jaxpr: Jaxpr, inputs: Mask) -> set[Var]:
    """The variables that may be differentiated: the floats that come from the chosen inputs."""
    reached = {var for var in selected(jaxpr.invars, inputs) if is_inexact(var.aval)}
    for eqn in jaxpr.eqns:
        if any(among(eqn.invars, reached)) and not is_constant(eqn):
            reached.update(var for var in eqn.outvars if is_inexact(var.aval))
    return reached


def is_constant(eqn: Eqn) -> bool:
    """Whether a primitive's derivative is zero. The sign of a complex number does move."""
    is_phase = eqn.primitive is jax.lax.sign_p and is_complex(eqn.invars[0].aval)
    return primitive_traits(eqn).calculus is Calculus.CONSTANT and not is_phase


def is_copy(eqn: Eqn) -> bool:
    """Whether each entry of its results is an entry of its one operand, in whichever dtype."""
    traits = primitive_traits(eqn)
    if len(eqn.invars) != 1 or traits.calculus is not Calculus.LINEAR:
        return False
    changes = (jax.lax.neg_p, jax.lax.conj_p, jax.lax.real_p, jax.lax.imag_p)
    return traits.layout in (Layout.MOVES, Layout.ENTRYWISE) and eqn.primitive not in changes


def zero_test(jaxpr: Jaxpr) -> Callable[[Atom], bool]:
    """A test of whether an atom of the jaxpr is a constant zero."""
    zeros: set[Var] = set()

    def is_zero(atom: Atom) -> bool:
        if isinstance(atom, Literal):
            return is_inexact(atom.aval) and not np.any(np.asarray(atom.val))
        return atom in zeros

    for eqn in jaxpr.eqns:
        if len(eqn.invars) == 1 and is_zero(eqn.invars[0]) and is_copy(eqn):
            zeros.update(eqn.outvars)
    return is_zero
