"""Compile an operator's eager call once. That changes its time, and nothing else.

The function is traced at every call. The operator sees all its constants, as it does under `jit`.
"""

import gc
from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
import numpy as np

from prim.graph import compat, fingerprint, jaxprs, walker
from prim.graph.types import Jaxpr, Value, Values

Compute = Callable[[Jaxpr, Values], Value]
Slots = Callable[[Hashable], Values]
slots = lambda size: lru_cache(size)(lambda key: list[Value]())  # a list for each recent key
_LARGE = 2**20  # entries of constants. Few programs with more are kept.
_slot, _large_slot = slots(64), slots(4)
_on_device = lambda x: x if _has_no_bytes(x) else jax.device_put(x, may_alias=False)


def run_compiled(key: Hashable, compute: Compute, jaxpr: Jaxpr, args: Values) -> Value:
    return prepared(key, compute, jaxpr, args)(*args)


def prepared(key: Hashable, compute: Compute, jaxpr: Jaxpr, args: Values) -> Callable[..., Value]:
    """`compute(jaxpr, args)`, for which `key` stands, as a function of such `args`. Its jaxpr takes
    the tracers, references and random keys that this one closes over, first."""
    holds_constants = lambda eqn: walker.is_group(eqn) and bool(walker.bodies_of(eqn)[0].consts)
    body, lifted = jaxprs.lifted(walker.splice(jaxpr, holds_constants), _has_no_bytes)
    args, has_rule = [*lifted, *args], fingerprint.has_users_rule(body)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in args)
    if isinstance(jnp.zeros(1), jax.core.Tracer) or (has_rule and is_traced):
        return lambda *xs: compute(body, [*lifted, *xs])  # for an outer `jit`, or a later rule
    settings, avals = compat.Settings.current(), tuple(map(jax.typeof, args))
    make = partial(compiled, lambda *xs: compute(body, list(xs)), args, is_traced)
    if has_rule:
        return partial(make(), *lifted)
    is_large = sum(var.aval.size for var in body.constvars) > _LARGE
    whole = lambda: (key, settings, avals, is_traced, fingerprint.of_jaxpr(body))
    return partial(kept(_large_slot if is_large else _slot, whole, make), *lifted)


def _has_no_bytes(x: Value) -> bool:
    is_symbolic = isinstance(x, (jax.core.Tracer, jax.Ref))
    return is_symbolic or not isinstance(jax.typeof(x).dtype, np.dtype)


def compiled(f: Callable[..., Value], args: Values, is_traced: bool) -> Callable[..., Value]:
    """Programs that differ only in their constants, such as new weights, share one executable."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    program, constants = jaxprs.lifted(owned(walker.inline(traced)), lambda _: True)
    with jax.core.eval_context():
        constants = [_on_device(x) if isinstance(x, np.ndarray) else x for x in constants]
    make = lambda: jax.jit(lambda *xs: jaxprs.evaluate(program, xs, jaxprs.keeping_sources()))
    run = kept(_slot, lambda: (is_traced, fingerprint.of_jaxpr(program, rules=is_traced)), make)
    return lambda *xs: jax.tree.unflatten(jax.tree.structure(shapes), run(*constants, *xs))


def owned(jaxpr: Jaxpr) -> Jaxpr:
    """With copies of its constants, which their owner may overwrite or delete."""
    copy = lambda x: np.array(x) if isinstance(x, np.ndarray) else _on_device(x)

    def own(atom: Value) -> Value:
        is_shared = isinstance(getattr(atom, "val", None), np.ndarray)
        return type(atom)(atom.val.copy(), atom.aval) if is_shared else atom

    with jax.core.eval_context():
        constants = dict(zip(jaxpr.constvars, map(copy, jaxpr.consts)))
    eqns = [eqn.replace(invars=list(map(own, eqn.invars))) for eqn in jaxpr.eqns]
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, [*map(own, jaxpr.outvars)], eqns)


def kept(slots: Slots, key: Callable[[], Hashable], make: Callable[[], Value]) -> Value:
    try:
        slot = slots(key())
    except TypeError:  # a parameter cannot be hashed, or a body closes over a random key
        slot = []
    slot[:] = slot or [make()]
    return slot[0]


def clear() -> None:
    """Forget what has been compiled, here and by JAX, and the constants that it holds."""
    _slot.cache_clear()
    _large_slot.cache_clear()
    jax.clear_caches()
    gc.collect()  # traces are held in cycles
