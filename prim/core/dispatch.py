"""Call an op: as one equation, which for prim's own ops outside a trace is in a cached `jit`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax

from prim.core import templates
from prim.core.binding import Site
from prim.core.definition import Definition
from prim.core.templates import Template
from prim.graph import caching, compat
from prim.graph.compat import Settings
from prim.graph.types import Aval

SiteKey = tuple[Definition, tuple[Template, ...], tuple[Aval, ...], Settings]

_site = lru_cache(maxsize=8192)(Site)
_users_slot = caching.slots(1024)
# While a user's op is traced again: its site, and those of the users' ops that this has called.
_reached: ContextVar[list[SiteKey] | None] = ContextVar("reached", default=None)


def forget_traces() -> None:
    """For when an op gets a rule: any op's body or rules may have called it."""
    _site.cache_clear()
    _users_slot.cache_clear()


def _users_site(*key: Any) -> Site:
    """What a user's op and its rules close over may have changed, so they are traced again.

    Ops may call each other in a cycle. So each that is reached is checked once, with the others
    taken as they were, and if one has changed then all are dropped.
    """
    if (reached := _reached.get()) is not None:
        reached += [key] * (key not in reached)
    elif _users_slot(key):
        token = _reached.set(reached := [key])
        try:
            is_current = all(old.agrees_with(Site(*k)) for k in reached for old in _users_slot(k))
        except Exception:  # a rule may raise anything, and will again if it is asked for
            is_current = False
        finally:
            _reached.reset(token)
        for stale in () if is_current else reached:
            _users_slot(stale).clear()
    return caching.kept(_users_slot, lambda: key, lambda: Site(*key))


def call(op: Definition, arguments: Sequence[Any]) -> Any:
    """The op on a value for each of its parameters, as a user gives them."""
    for name, value in zip(op.signature.names, arguments) if op.is_ours else ():
        if hasattr(type(value), "todense"):
            raise TypeError(
                f"{op.name}: {name} is a sparse {type(value).__name__}, but the op takes dense "
                "arrays. Use prim.factorize for its solves and its determinant, or call .todense()."
            )
    return op.front(partial(run, op), *arguments) if op.front else run(op, *arguments)


def run(op: Definition, *arguments: Any) -> Any:
    """The op on arguments that have been through its front."""
    arrays: list[Any] = []
    given = []
    try:
        for value, is_attr in zip(arguments, op.signature.is_attr):
            given.append(templates.static(value) if is_attr else templates.split(value, arrays))
    except templates.NotStatic as error:
        raise TypeError(
            f"{op.name}: {op.signature.names[len(given)]} must be known while tracing, "
            f"but holds {error}. Pass plain Python values, or mark it static in jax.jit."
        ) from None
    if not op.is_ours:
        return _bind(op, tuple(given), arrays)
    for array in arrays:
        if isinstance(array, jax.core.Tracer):
            return _bind(op, tuple(given), arrays)
    out = _eager(op, tuple(given))(*arrays)
    return templates.fill(out.template, out.arrays) if type(out) is _Packed else out


def run_once(op: Definition, *arguments: Any) -> Any:
    """For an op with no attributes that was made for this call, so that no trace of it is kept."""
    arrays: list[Any] = []
    return _bind(op, tuple(templates.split(value, arrays) for value in arguments), arrays, Site)


def _bind(
    op: Definition,
    given: tuple[Template, ...],
    arrays: Sequence[Any],
    site_of: Callable[..., Site] | None = None,
) -> Any:
    avals = tuple(map(jax.typeof, arrays))
    if varying := frozenset().union(*map(compat.varying_axes, avals)):
        # In shard_map all operands vary alike, so that all cotangents do.
        arrays = [compat.vary(x, varying) for x in arrays]
        avals = tuple(map(jax.typeof, arrays))
    site_of = site_of or (_site if op.is_ours else _users_site)
    site = site_of(op, given, avals, Settings.current())
    return templates.fill(site.templates["out"], site.forward(*arrays))


@jax.tree_util.register_dataclass
@dataclass
class _Packed:
    """A result with static leaves, in a form that `jit` can return."""

    arrays: list[Any]
    template: Template = field(metadata={"static": True})


@lru_cache(maxsize=2048)
def _eager(op: Definition, given: tuple[Template, ...]) -> Callable[..., Any]:
    """The op under `jit`, whose dispatch on concrete arrays is far quicker than Python's."""

    def function(*arrays: Any) -> Any:
        out, outs = _bind(op, given, arrays), list[Any]()
        template = templates.split(out, outs)
        return _Packed(outs, template) if any(template[1]) else out

    function.__name__ = op.short_name
    return jax.jit(function, inline=compat.INLINE_EARLY)
