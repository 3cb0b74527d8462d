"""Compile what is computed from a jaxpr once, however often the same jaxpr is traced again.

The function is traced at every call, so a change to what it closes over is always seen.
"""

import gc
import hashlib
from collections.abc import Callable, Hashable
from functools import lru_cache

import jax
import numpy as np
from jax import lax
from jax.extend import core

from prim.graph import autodiff, bodies, compat, library, walker
from prim.graph.calls import call_of
from prim.graph.constants import Constants
from prim.graph.dataflow import is_inexact, variables
from prim.graph.equations import name_of, traits_of
from prim.graph.traits import Form, Singular
from prim.graph.types import Eqn, Jaxpr, Literal, Value, Values, Var

_RULES = 3  # how deep to read rules within rules. A rule may call its own function.
_COEFFICIENTS = 64  # a larger array is taken to hold weights


def run_compiled(
    key: Hashable, compute: Callable[[Jaxpr, Values], Value], jaxpr: Jaxpr, args: Values
) -> Value:
    """`compute(jaxpr, args)` under `jit`. `key` stands for `compute`.

    Its jaxpr takes the tracers and the weights that this one closes over as its first inputs.
    """
    fixed = _structural(jaxpr)
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    lifted = {var: constants.pop(var) for var in jaxpr.constvars if var not in fixed}
    body = compat.build_jaxpr(jaxpr, constants, [*lifted, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
    function = jax.jit(lambda *xs: compute(body, list(xs)))
    try:
        slot = _slot((key, compat.Settings.current(), _spelling(body, _RULES)))
    except Exception:  # a parameter cannot be hashed, or a user's rule raises or holds a tracer
        slot = []
    slot[:] = slot or [function]
    return slot[0](*lifted.values(), *args)


@lru_cache(maxsize=32)
def _slot(key: Hashable) -> list[Callable[..., Value]]:
    return []


def clear() -> None:
    """Forget what has been compiled, here and by JAX, and the constants that it holds."""
    _slot.cache_clear()
    jax.clear_caches()
    gc.collect()  # traces are held in cycles


def _structural(jaxpr: Jaxpr) -> set[Var]:
    """The constants whose values shape the program: those that indices or masks come from,
    infinities, and the coefficients of a formula whose singularity they may remove."""
    known, found = Constants(jaxpr), set[Var]()
    for eqn in reversed(jaxpr.eqns):
        if any(var in known and (var in found or not is_inexact(var.aval)) for var in eqn.outvars):
            found.update(variables(eqn.invars))
    few = _COEFFICIENTS * any(map(_may_be_removable, walker.equations(jaxpr)))

    def is_structural(var: Var, value: np.ndarray) -> bool:
        is_mask = not is_inexact(var.aval) or not value.all() or np.isinf(value).any()
        return var in found or bool(is_mask) or value.size <= few

    pairs = zip(jaxpr.constvars, jaxpr.consts)
    return {v for v, c in pairs if v in known and _is_array(v) and is_structural(v, np.asarray(c))}


def _may_be_removable(eqn: Eqn) -> bool:
    """Whether it is a root or the test of a guard."""
    is_test = eqn.primitive in (lax.eq_p, lax.ne_p) and is_inexact(eqn.invars[0].aval)
    return is_test or traits_of(eqn).singular in (Singular.ROOT, Singular.ORIGIN)


def _is_array(var: Var) -> bool:
    return isinstance(getattr(var.aval, "dtype", None), np.dtype)


def digest(value: Value) -> Hashable:
    return hashlib.sha1(np.asarray(value).tobytes(), usedforsecurity=False).digest()


def _spelling(jaxpr: Jaxpr, rules: int) -> Hashable:
    """A key that is equal only for jaxprs that compute and differentiate alike."""
    variables_ = [*jaxpr.constvars, *jaxpr.invars, *(v for e in jaxpr.eqns for v in e.outvars)]
    numbers = {var: i for i, var in enumerate(variables_)}
    name = lambda a: (a.aval, digest(a.val)) if isinstance(a, Literal) else numbers[a]
    steps = [(e.primitive, _parameters(e, rules), *map(name, e.invars)) for e in jaxpr.eqns]
    avals = (var.aval for var in variables_)
    return *avals, *map(digest, jaxpr.consts), *steps, *map(name, jaxpr.outvars)


def _parameters(eqn: Eqn, rules: int) -> Hashable:
    form, call = bodies.form_of(eqn), call_of(eqn)
    if call and call.unmapped().role != "region":
        return call
    inner = tuple(_spelling(body, rules) for body in bodies.bodies_of(eqn))
    if call or form is Form.CUSTOM:
        is_read = not call and rules and not library.has_jax_rule(eqn)
        return inner, _spelling(autodiff.rule_of(eqn), rules - 1) if is_read else name_of(eqn)
    if form is Form.CHECKPOINT:
        return inner, compat.checkpoint_params(eqn)["policy"]

    def spelt(param: object) -> object:
        if isinstance(param, (core.Jaxpr, core.ClosedJaxpr)):
            return None if inner else _spelling(compat.closed(param), rules)
        return tuple(map(spelt, param)) if type(param) is tuple else param

    return inner, tuple((name, spelt(param)) for name, param in eqn.params.items())
