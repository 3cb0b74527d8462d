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

_LARGE = 2**20  # entries of constants. Few programs with more are kept.


def run_compiled(
    key: Hashable, compute: Callable[[Jaxpr, Values], Value], jaxpr: Jaxpr, args: Values
) -> Value:
    """`compute(jaxpr, args)`, for which `key` stands.

    Its jaxpr takes the tracers and the random keys that this one closes over as its first inputs.
    """
    body, lifted = jaxprs.lifted(walker.splice(jaxpr, _holds_constants), _has_no_bytes)
    args, has_rule = [*lifted, *args], fingerprint.has_users_rule(body)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in args)
    if isinstance(jnp.zeros(1), jax.core.Tracer) or (has_rule and is_traced):
        return compute(body, args)  # an outer `jit` compiles it, or a rule may yet be asked for
    settings, avals = compat.Settings.current(), tuple(map(jax.typeof, args))
    make = partial(_compiled, lambda *xs: compute(body, list(xs)), args, is_traced)
    if has_rule:
        return make()(*args)
    slots = _large_slot if sum(var.aval.size for var in body.constvars) > _LARGE else _slot
    whole = lambda: (key, settings, avals, is_traced, fingerprint.of_jaxpr(body))
    return _kept(slots, whole, make)(*args)


def _holds_constants(eqn: Value) -> bool:
    return walker.is_group(eqn) and bool(walker.bodies_of(eqn)[0].consts)


def _has_no_bytes(x: Value) -> bool:
    return isinstance(x, jax.core.Tracer) or not isinstance(jax.typeof(x).dtype, np.dtype)


def _compiled(f: Callable[..., Value], args: Values, is_traced: bool) -> Callable[..., Value]:
    """Programs that differ only in their constants, such as new weights, share one executable."""
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    program, constants = jaxprs.lifted(owned(walker.inline(traced)), lambda _: True)
    with jax.core.eval_context():  # their owner may also delete them
        constants, tree = jax.device_put(constants, may_alias=False), jax.tree.structure(shapes)
    make = lambda: jax.jit(lambda *xs: jaxprs.evaluate(program, xs, jaxprs.keeping_sources()))
    run = _kept(_slot, lambda: (is_traced, fingerprint.of_jaxpr(program, rules=is_traced)), make)
    return lambda *xs: jax.tree.unflatten(tree, run(*constants, *xs))


def owned(jaxpr: Jaxpr) -> Jaxpr:
    """With copies of its NumPy constants, which their owner may overwrite."""
    copy = lambda x: np.array(x) if isinstance(x, np.ndarray) else x

    def own(atom: Value) -> Value:
        is_shared = isinstance(getattr(atom, "val", None), np.ndarray)
        return type(atom)(atom.val.copy(), atom.aval) if is_shared else atom

    constants = dict(zip(jaxpr.constvars, map(copy, jaxpr.consts)))
    eqns = [eqn.replace(invars=list(map(own, eqn.invars))) for eqn in jaxpr.eqns]
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, [*map(own, jaxpr.outvars)], eqns)


def _kept(
    slots: Callable[[Hashable], Values], key: Callable[[], Hashable], make: Callable[[], Value]
) -> Value:
    try:
        slot = slots(key())
    except TypeError:  # a parameter cannot be hashed, or a body closes over a random key
        slot = []
    slot[:] = slot or [make()]
    return slot[0]


_slot, _large_slot = (lru_cache(size)(lambda key: list[Value]()) for size in (64, 4))


def clear() -> None:
    """Forget what has been compiled, here and by JAX, and the constants that it holds."""
    _slot.cache_clear()
    _large_slot.cache_clear()
    jax.clear_caches()
    gc.collect()  # traces are held in cycles
