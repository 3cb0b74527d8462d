"""`prim.rewrite`: trace a function at every call, and run its rewritten jaxpr."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax

from prim.core.float64 import keeps_its_digits
from prim.graph import caching, fingerprint, jaxprs, tracing
from prim.graph.compat import Settings
from prim.graph.tracing import is_array
from prim.graph.types import Jaxpr, Values
from prim.rewriting.transform import run_rewritten

# The leaves to trace, in the order in which that is tried. A float or a NumPy array is usually
# data. It is static if f needs its value, as it does a dropout rate's, or needs it in float64.
_TRACED: list[Callable[[object], bool]] = [
    lambda leaf: type(leaf) is float or is_array(leaf),
    is_array,
    lambda leaf: isinstance(leaf, jax.Array),
]


def _staged(call: tuple[Any, Any, Any]) -> tuple[Jaxpr, Values, tracing.Builder, bool]:
    """`f(*args, **kwargs)` traced, and whether it changes them. f may be a pytree too."""
    changes = []

    def run(f: Any, args: Any, kwargs: Any) -> Any:
        before, tree = jax.tree.flatten((f, args, kwargs))
        result = f(*args, **kwargs)
        after, same = jax.tree.flatten((f, args, kwargs))
        changes.append([tree] == [same] and any(a is not b for a, b in zip(before, after)))
        return result

    *tries, last = {tuple(map(t, jax.tree.leaves(call))): t for t in _TRACED}.values()
    for is_traced in tries:
        with suppress(TypeError, IndexError):
            jaxpr, xs, build = tracing.stage(run, call, {}, is_traced)
            if keeps_its_digits(jaxpr, xs):
                return jaxpr, xs, build, changes[-1]
    return *tracing.stage(run, call, {}, last), changes[-1]


def rewrite(f: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with derivatives that are finite and accurate in more places.

    f is traced at every call, so it may close over values that change. Arguments that are not
    arrays or floats are static. The function's own custom rules are kept.

    >>> import jax, jax.numpy as jnp, prim
    >>> f = lambda t: jnp.where(t > 0, jnp.sqrt(t), 3 * t)
    >>> print(jax.grad(f)(-2.0), jax.grad(prim.rewrite(f))(-2.0))
    nan 3.0
    """
    if not callable(f):
        raise TypeError(f"rewrite: f must be a function, but is {f!r}.")
    function = f if any(map(is_array, jax.tree.leaves(f))) else functools.partial(f)
    slots = caching.slots(4)  # its own, since equal jaxprs may point at different source lines

    def run(jaxpr: Jaxpr, xs: Values) -> Values:
        if fingerprint.has_users_rule(jaxpr):
            return run_rewritten(jaxpr, xs)
        key = lambda: (Settings.current(), fingerprint.of_jaxpr(jaxpr))
        make = lambda: jax.jit(functools.partial(run_rewritten, caching.owned(jaxpr)))
        return caching.kept(slots, key, make)(xs)

    @functools.wraps(f, updated=())
    def rewritten_f(*args: Any, **kwargs: Any) -> Any:
        jaxpr, xs, build, mutates = _staged((function, args, kwargs))
        if not any(isinstance(x, jax.core.Tracer) for x in (*xs, *jaxpr.consts)):  # no derivative
            return f(*args, **kwargs) if mutates else build(jaxprs.evaluate(jaxpr, xs))
        if mutates:
            raise TypeError(
                "rewrite: f changes its arguments in place, as a Flax NNX module does with its "
                "statistics or random keys, and those changes would be lost. Make f return its "
                "new state, with nnx.split and nnx.merge."
            )
        return build(caching.run_compiled("rewrite", run, jaxpr, xs))

    return rewritten_f
