"""What an equation stands for: one of our ops, one of JAX's functions or a primitive."""

import re
from contextlib import AbstractContextManager
from dataclasses import replace

import jax
from jax import lax
from jax.extend.core import jaxprs_in_params

from prim.graph import autodiff, bodies, compat, library, traits
from prim.graph.calls import Call, call_of
from prim.graph.dataflow import is_complex, is_inexact, shape_of
from prim.graph.traits import Calculus, Form, Layout, Singular, Traits, primitive_traits
from prim.graph.types import Eqn, Literal

_UNDECLARED = Traits(Calculus.SMOOTH, Layout.BODY)


def traits_of(eqn: Eqn) -> Traits:
    """The table's row, as it holds for this one equation. Ask `bodies.form_of` for its form."""
    if call := call_of(eqn):
        return _of_a_call(eqn, call)
    row = primitive_traits(eqn)
    if row.form in (Form.GROUP, Form.CUSTOM) and (name := library.function_of(eqn)):
        row = traits.FUNCTIONS[name]
    if eqn.primitive in (lax.abs_p, lax.sign_p) and is_complex(eqn.invars[0].aval):
        return replace(row, calculus=Calculus.SMOOTH, singular=Singular.ORIGIN)
    if row.calculus is Calculus.LOG_DET and not _factorises_its_operand(eqn):
        return replace(row, calculus=Calculus.SMOOTH)
    if eqn.primitive is lax.integer_pow_p and eqn.params["y"] >= 0:
        return replace(row, singular=Singular.NOWHERE)
    return row


def _of_a_call(eqn: Eqn, call: Call) -> Traits:
    """An op says what it is by its kind. One of ours is also what it stands for."""
    row = traits.OPS.get(our_op(eqn) or "", _UNDECLARED)
    calculus = Calculus.SMOOTH
    if call.kind == "linear" or row is traits.FUNCTIONS["_with_value"]:
        calculus = Calculus.LINEAR
    elif call.kind == "bilinear" and sum(call.differentiable()) == 2:
        calculus = Calculus.BILINEAR
    # Under vmap the examples lead, so operands of other ranks do not line up from the right.
    ranks = {len(shape_of(atom)) for atom in (*eqn.invars, *eqn.outvars)} - {0}
    is_lined_up = call is call.unmapped() or (
        len(ranks) <= 1 and all(shape_of(var) for var in eqn.outvars)
    )
    if call.kind == "elementwise" and is_lined_up:
        selects = row.selects if row.selects is traits.Selects.POSITIVE else None
        return replace(row, calculus=calculus, layout=Layout.ENTRYWISE, selects=selects, op=None)
    return replace(
        _UNDECLARED, calculus=calculus, singular=row.singular, is_exponential=row.is_exponential
    )


def _factorises_its_operand(eqn: Eqn) -> bool:
    """Whether a `slogdet` is of real matrices on the last two axes."""
    (body,) = bodies.bodies_of(eqn)
    is_real = not is_complex(eqn.invars[0].aval)
    return is_real and any(
        e.primitive is lax.linalg.lu_p and e.invars == body.invars for e in body.eqns
    )


def our_op(eqn: Eqn) -> str | None:
    """The name of the op that an equation calls, if that is one of ours."""
    call = call_of(eqn)
    return call.name if call and call.is_ours and call.role == "op" else None


def calculus_of(eqn: Eqn) -> Calculus:
    """How its float results vary with its float operands."""
    if not any(is_inexact(var.aval) for var in eqn.outvars):
        return Calculus.CONSTANT
    calculus = traits_of(eqn).calculus
    if calculus is Calculus.BILINEAR and sum(autodiff.differentiable(eqn)) < 2:
        return Calculus.LINEAR  # a matrix product's factor may be of integers
    return calculus


def has_constant_slopes(eqn: Eqn) -> bool:
    """Whether its derivatives are finite even where its operands are not."""
    row = traits_of(eqn)
    if eqn.primitive in (lax.mul_p, lax.div_p):
        return any(isinstance(x, Literal) for x in eqn.invars[eqn.primitive is lax.div_p :])
    if row.calculus is Calculus.PIECEWISE:  # the others share a tie's slope out by a count
        return row.singular is Singular.NOWHERE and row.layout in (Layout.ENTRYWISE, Layout.ROWS)
    return row.calculus in (Calculus.LINEAR, Calculus.CONSTANT)


def is_regular(eqn: Eqn) -> bool:
    """Whether its derivatives are finite wherever its operands are."""
    return traits_of(eqn).singular is Singular.NOWHERE or has_constant_slopes(eqn)


def reaches_outside(eqn: Eqn) -> bool:
    """Whether it has a side effect or a collective. What one device discards, another may keep."""
    if eqn.effects or primitive_traits(eqn).is_collective:
        return True
    if (call := call_of(eqn)) and call.is_ours:
        return False
    inner = bodies.bodies_of(eqn) or jaxprs_in_params(eqn.params)
    return any(reaches_outside(step) for body in inner for step in body.eqns)


def is_random(eqn: Eqn) -> bool:
    return bool(_generators(eqn)) or eqn.primitive.name.startswith(("rng_", "threefry2x32"))


def is_threefry(eqn: Eqn) -> bool:
    """Under `vmap`, only this generator gives each key the bits that it gives alone."""
    return _generators(eqn) == {"key<fry>"} or eqn.primitive.name == "threefry2x32"


def _generators(eqn: Eqn) -> set[str]:
    dtypes = (str(getattr(atom.aval, "dtype", "")) for atom in (*eqn.invars, *eqn.outvars))
    return {dtype for dtype in dtypes if dtype.startswith("key<")}


def name_of(eqn: Eqn) -> str:
    """What to call it in a listing or a message."""
    if call := call_of(eqn):
        return call.name
    source = bodies.source_of(eqn)
    return source.func_name.lstrip("_") if source else compat.primitive_of(eqn).name


def scope_for_derivatives(eqn: Eqn) -> AbstractContextManager[None]:
    """A context that marks new equations as this one's derivatives, for `explain` and profiles."""
    return jax.named_scope(f"taylor[{name_of(eqn)}]")


def differentiated_by(eqn: Eqn) -> str | None:
    """The name of the equation whose derivatives this one helps to compute, if it is so marked."""
    return next(iter(re.findall(r"taylor\[(.*?)\]", str(eqn.source_info.name_stack))[::-1]), None)
