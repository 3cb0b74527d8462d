"""A large operator under `vmap` takes its examples a tile at a time, so that they stay in cache.

Only the compiled program has that loop. Every transformation sees the plain `vmap`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import unmapped_aval

from prim.core.primitive import BoundCall, memoized
from prim.graph import autodiff, caching, jaxprs, walker
from prim.graph.compat import Settings
from prim.graph.dataflow import among, dependents
from prim.graph.fingerprint import has_users_rule
from prim.graph.traits import primitive_traits
from prim.graph.types import Flat, Jaxpr, Mask, Values
from prim.graph.values import merge, selected
from prim.taylor.contractions import is_on_one_cpu
from prim.taylor.tiling import bytes_per_example, tile_size

_LARGE = 2**20  # bytes for one example


class _Operator(BoundCall):
    name, role = "operator", "region"

    def __init__(self, body: Jaxpr, settings: Settings) -> None:
        self._body, self.settings = body, settings
        self.in_avals, self.out_avals = body.in_avals, body.out_avals

    def body(self) -> Jaxpr:
        return self._body

    def push_forward(self, xs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Values, Values]:
        return autodiff.push_forward(self.evaluate, xs, tangents)

    @memoized
    def batch(self, size: Any, batched: Mask) -> tuple[Flat, Values]:
        return (call := _Tiled(self, size, batched)), call.out_axes


class _Tiled(_Operator):
    def __init__(self, each: _Operator, size: Any, batched: Mask) -> None:
        self.each, self.size, self.batched, self.settings = each, size, batched, each.settings
        wide = among(each.body().outvars, dependents(each.body(), batched))
        self.in_axes, self.out_axes = ([0 if b else None for b in bs] for bs in (batched, wide))
        self.in_avals = list(map(partial(unmapped_aval, size), self.in_axes, each.in_avals))
        self.out_avals = list(map(partial(unmapped_aval, size), self.out_axes, each.out_avals))

    def _mapped(self, f: Flat, *xs: Any) -> Values:
        return list(jax.vmap(lambda *xs: tuple(f(*xs)), self.in_axes, tuple(self.out_axes))(*xs))

    def evaluate(self, *xs: Any) -> Values:
        return self._mapped(self.each.evaluate, *xs)

    @memoized
    def body(self) -> Jaxpr:
        return self.trace(self.evaluate, self.in_avals).jaxpr

    def run(self, *xs: Any) -> Values:
        size, most = self.size, tile_size("auto", self.each.body(), self.size, self.batched)
        if not isinstance(size, int) or most >= size:
            return self._mapped(self.each.run, *xs)
        # Two half tiles fill each other's idle cores. A short loop would not repay their compiling.
        together = 2 if 1 < most <= size // 4 else 1
        width = -(-size // (together * -(-size // most)))
        steps = -(-size // width)
        starts = np.minimum(width * np.arange(steps), size - width)  # the last tile may overlap

        def step(_: None, start: np.ndarray) -> tuple[None, Values]:
            tiles = (lax.dynamic_slice_in_dim(x, start, width) for x in selected(xs, self.batched))
            return None, self._mapped(self.each.run, *merge(tiles, self.batched, xs))

        last = (steps - 1) * width - starts[-1]
        joined = lambda y: jnp.concatenate([lax.collapse(y[:-1], 0, 2), y[-1, last:]])
        pairs = zip(lax.scan(step, None, starts, unroll=together)[1], self.out_axes)
        return [y[0] if axis is None else joined(y) for y, axis in pairs]


def in_tiles(operator: Callable[[], Any], f: Jaxpr, directions: int) -> Any:
    """The result of an operator, which takes f in about so many directions."""
    if not is_on_one_cpu() or bytes_per_example(f) * directions < _LARGE:
        return operator()
    is_collective = any(primitive_traits(eqn).is_collective for eqn in walker.equations(f))
    if is_collective or f.effects or has_users_rule(f):
        return operator()
    jaxpr, shapes = jax.make_jaxpr(operator, return_shape=True)()
    body, operands = jaxprs.lifted(caching.owned(walker.inline(jaxpr)), lambda _: True)
    outs = _Operator(body, Settings.current())(*operands)
    return jax.tree.unflatten(jax.tree.structure(shapes), outs)
