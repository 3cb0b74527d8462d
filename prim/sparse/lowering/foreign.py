"""Another library's primitive, in JAX's own."""

import jax

from prim.graph import bodies, compat, walker
from prim.graph.traits import PRIMITIVES
from prim.graph.types import Eqn, Jaxpr


def implementation_of(eqn: Eqn) -> Jaxpr | None:
    """What it computes, as a product with a `BCOO` does, if that can be traced."""
    if bodies.form_of(eqn) or eqn.effects or eqn.primitive.name in PRIMITIVES:
        return None
    run = lambda *xs: compat.implementation(eqn.primitive)(*xs, **eqn.params)
    try:
        body = jax.make_jaxpr(run)(*(atom.aval for atom in eqn.invars))
    except Exception:  # it needs values
        return None
    is_itself = any(step.primitive is eqn.primitive for step in walker.equations(body))
    return None if is_itself or len(body.outvars) != len(eqn.outvars) else body
