"""Another library's primitive, in JAX's own."""

import jax

from prim.graph import bodies, compat, jaxprs, tracing, walker
from prim.graph.traits import PRIMITIVES
from prim.graph.types import Arrays, Eqn, Jaxpr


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


def without_sparse_products(jaxpr: Jaxpr) -> Jaxpr:
    """With each product of a `BCOO` in JAX's primitives. Its own transpose fails under `vmap`."""
    from jax.experimental.sparse import bcoo_dot_general_p  # slow to import

    is_product = lambda eqn: eqn.primitive is bcoo_dot_general_p
    if not any(map(is_product, walker.equations(jaxpr))):
        return jaxpr

    def handler(eqn: Eqn, xs: Arrays) -> Arrays | None:
        body = implementation_of(eqn) if is_product(eqn) else None
        return body and jaxprs.evaluate(body, xs)

    return tracing.retraced(jaxpr, handler)
