"""`prim.rewrite`: trace a function once for each signature, and run its rewritten jaxpr."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from prim.core import templates
from prim.core.float64 import keeps_its_digits
from prim.graph import caching, jaxprs, tracing
from prim.graph.compat import Settings
from prim.graph.tracing import is_array
from prim.graph.types import Values
from prim.rewriting.transform import rewritten

_CACHED = 256  # signatures for each rewritten function

IsTraced = Callable[[object], bool]


def _is_data(leaf: object) -> bool:
    return type(leaf) is float or is_array(leaf)


def _is_jax_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array)


def _any_tracer(values: Values) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


class _Staged:
    """A call `f(*args, **kwargs)`, traced. f may be a pytree too, such as a Flax NNX module."""

    def __init__(self, call: tuple[Any, Any, Any], is_traced: IsTraced) -> None:
        def run(f: Any, args: Any, kwargs: Any) -> Any:
            before, tree = jax.tree.flatten((f, args, kwargs))
            result = f(*args, **kwargs)
            after, same = jax.tree.flatten((f, args, kwargs))
            self.mutates = [tree] == [same] and any(a is not b for a, b in zip(before, after))
            return result

        jaxpr, _, self.build = tracing.stage(run, call, {}, is_traced)
        self.jaxpr = caching.owned(jaxpr)
        self.closes_over_tracers = _any_tracer(self.jaxpr.consts)

    @functools.cached_property
    def _better(self) -> Callable[..., Values]:
        better = rewritten(self.jaxpr)
        return jax.jit(lambda *xs: jaxprs.evaluate(better, xs, jaxprs.keeping_sources()))

    def __call__(self, xs: Values, original: Callable[[], Any]) -> Any:
        if not self.closes_over_tracers and not _any_tracer(xs):  # no derivative is being taken
            return original() if self.mutates else self.build(jaxprs.evaluate(self.jaxpr, xs))
        if self.mutates:
            raise TypeError(
                "rewrite: f changes its arguments in place, as a Flax NNX module does with its "
                "statistics or random keys, and those changes would be lost. Make f return its "
                "new state, with nnx.split and nnx.merge."
            )
        return self.build(self._better(*xs))


def _signature(call: Any, is_traced: IsTraced) -> Any:
    """A key for the trace of a call, or None if a later call with the same key might differ."""
    leaves, tree = jax.tree.flatten(call)
    is_mutable = lambda x: type(x).__eq__ is object.__eq__ and hasattr(x, "__dict__")
    if any(is_mutable(x) and not callable(x) and not is_traced(x) for x in leaves):
        return None
    try:
        kinds = tuple(jax.typeof(x) if is_traced(x) else templates.static(x) for x in leaves)
        key = tree, kinds, Settings.current()
        hash(key)
    except (templates.NotStatic, TypeError):
        return None
    return key


def rewrite(f: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with derivatives that are finite and accurate in more places.

    f is traced once for each signature, as by `jax.jit`. Arguments that are not arrays or floats
    are static. The function's own custom rules are kept.

    >>> import jax, jax.numpy as jnp, prim
    >>> f = lambda t: jnp.where(t > 0, jnp.sqrt(t), 3 * t)
    >>> print(jax.grad(f)(-2.0), jax.grad(prim.rewrite(f))(-2.0))
    nan 3.0
    """
    if not callable(f):
        raise TypeError(f"rewrite: f must be a function, but is {f!r}.")
    cache: dict[Any, _Staged | None] = {}
    has_weights = any(map(is_array, jax.tree.leaves(f)))
    function = f if has_weights else lambda *args, **kwargs: f(*args, **kwargs)

    def staged(call: Any, is_traced: IsTraced, may_fail: bool) -> _Staged | None:
        key = _signature(call, is_traced)
        if key in cache:
            return cache[key]
        try:
            new = _Staged(call, is_traced)
        except (TypeError, IndexError):
            if not may_fail:
                raise
            new = None
        if key is not None and not (new and new.closes_over_tracers):
            if len(cache) >= _CACHED:
                cache.clear()
            cache[key] = new
        return new

    @functools.wraps(f, updated=())
    def rewritten_f(*args: Any, **kwargs: Any) -> Any:
        call = function, args, kwargs
        leaves = jax.tree.leaves(call)
        # A float or a NumPy array is usually data. It is static if f needs its value, as it does
        # a dropout rate's or a mask's, or needs it in float64.
        choices = {tuple(map(t, leaves)): t for t in (_is_data, is_array, _is_jax_array)}
        for i, is_traced in enumerate(choices.values(), 1):
            found = staged(call, is_traced, may_fail=i < len(choices))
            xs = list(filter(is_traced, leaves))
            if found and (i == len(choices) or keeps_its_digits(found.jaxpr, xs)):
                return found(xs, lambda: f(*args, **kwargs))

    return rewritten_f
