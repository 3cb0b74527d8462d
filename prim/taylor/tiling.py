"""How a batch is cut into tiles that stay in cache, and a sum over them."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.core.errors import describe
from prim.core.fusion import is_product
from prim.core.recompute import Recomputed
from prim.graph import autodiff, compat, jaxprs, walker
from prim.graph.bodies import CONTROL, bodies_of, form_of
from prim.graph.calls import call_of
from prim.graph.dataflow import among, dependents
from prim.graph.equations import is_random, is_threefry
from prim.graph.types import Eqn, Jaxpr, Mask, Values, Var
from prim.taylor.contractions import in_chunks

# The most bytes that a tile's step should take. On a CPU, larger steps leave the cache. Elsewhere a
# step should fill the device; that figure is a guess, which no measurement backs.
_BUDGET = {"cpu": 18 * 2**20}
_ACCELERATOR_BUDGET = 2**30
_PARALLEL = 6e6  # on a CPU, a product of so many multiplications keeps the cores busy


def require_tile(tile: Any) -> None:
    if np.ndim(tile):
        raise ValueError(
            f"batch_mean: tile is {describe(tile)}. "
            "To map over several arrays, give xs as one tuple, which f then gets as one argument."
        )
    is_whole = isinstance(tile, (int, np.integer)) and not isinstance(tile, bool)
    if tile < 1 if is_whole else tile != "auto":
        raise ValueError(f"batch_mean: tile is {tile!r}. Give 'auto' or a whole number, 1 or more.")


def tile_size(tile: int | str, jaxpr: Jaxpr, size: int, batched: Mask | None = None) -> int:
    """The examples in a tile of `batch_mean`, or of a `vmap` over the `batched` inputs."""
    if any(is_random(eqn) and not is_threefry(eqn) for eqn in walker.equations(jaxpr)):
        return size  # its bits depend on the batch that they are drawn in
    if tile != "auto":
        return int(tile)
    if not isinstance(size, int):
        return size
    varying = _varying(jaxpr, batched)
    each = max(sum(map(_stored, varying)), 1)
    shared = _bytes([*jaxpr.constvars, *(v for v, b in zip(jaxpr.invars, batched or ()) if not b)])
    examples = _BUDGET.get(jax.default_backend(), _ACCELERATOR_BUDGET) / each
    if batched:  # no backward pass takes these tiles, so they hold no cotangents
        examples *= 2
    if jax.default_backend() == "cpu":  # more than the cores need only takes memory
        parallel = _PARALLEL / max([1, *map(_largest_product, varying)])
        examples = min(examples, max(parallel, examples / 4))
    # Each tile reads what is shared and writes its gradient, so it should do more work than that.
    return round(max(1, examples, 16 * shared / each))


def _bytes(variables: Iterable[Var]) -> int:
    arrays = (var.aval for var in variables if hasattr(var.aval, "dtype"))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in arrays)


def _varying(jaxpr: Jaxpr, batched: Mask | None) -> list[Eqn]:
    varying = dependents(jaxpr, batched or (True,) * len(jaxpr.invars))
    return [eqn for eqn in jaxpr.eqns if any(among(eqn.invars, varying))]


def bytes_per_example(jaxpr: Jaxpr) -> float:
    return sum(map(_stored, _varying(jaxpr, None)))


def _largest_product(eqn: Eqn) -> float:
    """Its multiplications, which for matrices are the root of the product of the three sizes."""
    inner = (e for body in bodies_of(eqn) for e in walker.equations(body))
    sizes = lambda e: math.prod(atom.aval.size for atom in (*e.invars, *e.outvars))
    return math.sqrt(max((sizes(e) for e in (eqn, *inner) if is_product(e)), default=0))


def _stored(eqn: Eqn) -> float:
    """A product's result is stored, and so is its cotangent. Most other results are fused away."""
    form, call = form_of(eqn), call_of(eqn)
    if form in CONTROL or (call and call.kind != "elementwise"):
        steps = eqn.params.get("length", 1)
        return steps * sum(_stored(inner) for body in bodies_of(eqn) for inner in body.eqns)
    return _bytes(eqn.outvars) * (2 if is_product(eqn) else 1 / 8)


class Tiling:
    """Tiles of equal size. The last may overlap the one before, and then each counts half of what
    they share. A weight of 0 would turn an infinite gradient into NaN.

    A tracer does not show its shards, so the batch is seen as one row for each device, and a tile
    takes a part of every row. No tile then needs another device's examples.
    """

    def __init__(self, size: int, tile: int) -> None:
        self.rows, self.length, self.steps, self.width = 1, size, 1, size
        if isinstance(size, int) and tile < size:
            self.rows = math.gcd(size, jax.device_count())
            self.length = size // self.rows
            self.steps = -(-self.length // max(1, tile // self.rows))
            self.width = -(-self.length // self.steps)

    def add_up(self, total: Callable[[Values, Any], Any], xs: Values) -> Any:
        """The sum of `total(tile, its examples' weights)` over the tiles."""
        if self.steps == 1:
            return total(xs, None)
        is_exact = self.steps * self.width == self.length
        sequences: Values = []
        if is_exact and self.rows == 1:  # scan's own slicing has the cheaper transpose
            sequences = [x.reshape(self.steps, self.width, *x.shape[1:]) for x in xs]

        def one(step: Any, tile: Values) -> Any:
            if tile:
                return total(tile, None)
            start = jnp.minimum(step * self.width, self.length - self.width)
            for x in xs:
                rows = x.reshape(self.rows, self.length, *x.shape[1:])
                part = lax.dynamic_slice_in_dim(rows, start, self.width, axis=1)
                tile = [*tile, part.reshape(self.rows * self.width, *x.shape[1:])]
            at = start + jnp.arange(self.width, dtype=start.dtype)
            is_shared = (at >= self.length - self.width) & (at < (self.steps - 1) * self.width)
            return total(
                tile, None if is_exact else jnp.tile(jnp.where(is_shared, 0.5, 1.0), self.rows)
            )

        first = [compat.example_of(x) for x in sequences]
        jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(np.int32(0), first)
        body, closed_over = jaxprs.without_tracers(jaxpr)
        call = Recomputed(in_chunks(body), compat.Settings.current())

        def add(carry: tuple[Any, Values], tile: Values) -> tuple[Any, None]:
            step, sums = carry
            return (step + 1, list(map(lax.add, sums, call(*closed_over, step, *tile)))), None

        start = np.int32(0), list(map(autodiff.zeros, jaxpr.out_avals))
        (_, sums), _ = lax.scan(add, start, sequences, length=self.steps)
        return jax.tree.unflatten(jax.tree.structure(shapes), sums)
