"""Keys that are equal only for atoms, equations or jaxprs that compute alike."""

import hashlib
from collections.abc import Hashable

import numpy as np
from jax import lax
from jax.extend import core

from prim.graph import bodies, compat, jaxprs, library
from prim.graph.calls import call_of
from prim.graph.dataflow import is_inexact
from prim.graph.traits import Form
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Value


def of_array(value: Value) -> Hashable:
    x = np.asarray(value)
    return x.shape, x.dtype, hashlib.sha1(x.tobytes(), usedforsecurity=False).digest()


def of_atom(atom: Atom) -> Hashable:
    return (atom.aval, np.asarray(atom.val).tobytes()) if isinstance(atom, Literal) else atom


def of_jaxpr(jaxpr: Jaxpr, rules: bool = True) -> Hashable:
    """With `rules`, equal jaxprs also differentiate alike. A user's rule is Python code that may
    do anything at its next order, so it equals only itself."""
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)]
    numbers: dict[Hashable, int] = {var: i for i, var in enumerate(variables)}
    name = lambda atom: numbers.get(key := of_atom(atom), key)
    steps = [(e.primitive, e.ctx, _parameters(e, rules), *map(name, e.invars)) for e in jaxpr.eqns]
    avals = (var.aval for var in variables)
    return *avals, *map(of_array, jaxpr.consts), *steps, *map(name, jaxpr.outvars)


def has_users_rule(jaxpr: Jaxpr) -> bool:
    """Whether it has a custom rule that is not known to be JAX's own."""
    return any(
        _has_rule(eqn) or any(map(has_users_rule, _inner(eqn)))
        for eqn in jaxpr.eqns
        if not library.function_of(eqn)
    )


def _is_custom(eqn: Eqn) -> bool:
    return bodies.form_of(eqn) is Form.CUSTOM and eqn.primitive is not lax.linear_solve_p


def _has_rule(eqn: Eqn) -> bool:  # integers, as `jnp.nonzero` gives, have no derivative to change
    return _is_custom(eqn) and any(is_inexact(var.aval) for var in eqn.outvars)


def _inner(eqn: Eqn) -> list[Jaxpr]:
    if call := call_of(eqn):
        return [call.body()] if call.unmapped().role == "region" else []
    if eqn.primitive is lax.linear_solve_p:
        return [jaxpr for jaxpr in eqn.params["jaxprs"] if jaxpr]
    return bodies.bodies_of(eqn)


def _parameters(eqn: Eqn, rules: bool) -> Hashable:
    name = library.function_of(eqn)
    inner = tuple(of_jaxpr(body, rules and not name) for body in _inner(eqn))
    if call := call_of(eqn):
        return inner or call
    if _is_custom(eqn):
        return inner, jaxprs.Same(eqn.params) if rules and not name and _has_rule(eqn) else name
    if bodies.form_of(eqn) is Form.CHECKPOINT:
        return inner, compat.checkpoint_params(eqn)["policy"]

    def key(param: object) -> object:
        if isinstance(param, (core.Jaxpr, core.ClosedJaxpr)):
            return None if inner else of_jaxpr(compat.closed(param), rules)
        return tuple(map(key, param)) if isinstance(param, tuple) else param

    return inner, tuple((name, key(param)) for name, param in eqn.params.items())
