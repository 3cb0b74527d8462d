"""A mean over a batch, taken in tiles that stay in cache."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr

from prim.core import autodiff, compat, jaxprs, walker
from prim.core.jaxprs import Values, compact, masked
from prim.core.op import describe
from prim.core.primitive import call_of
from prim.core.recompute import SHORTCUT, Recomputed
from prim.taylor.series import add_all

# The bytes that a tile's values may take. On a CPU they should stay in cache. Elsewhere they should
# fill the device; that figure is a guess, which no measurement backs.
_BUDGET = {"cpu": 24 * 2**20}
_ACCELERATOR_BUDGET = 2**31


def batch_mean(f: Callable[[Any], Any], xs: Any, tile: int | str = "auto") -> Any:
    """`mean(vmap(f)(xs))` over the first axis, leaf by leaf, taken a tile at a time.

    Its memory, and that of its derivatives, does not grow with the batch. If f gives one scalar,
    the gradient in what f closes over is added up in the same pass, with nothing recomputed.

    Args:
        xs: a pytree of arrays, which share their first axis.
        tile: how many examples to take at once. "auto" chooses by the device and by f's size.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.batch_mean(lambda x: x**2, jnp.arange(5.0), tile=2))
    6.0
    """
    leaves, tree = jax.tree.flatten(xs)
    size = _batch_size(leaves)
    leaves = list(map(jnp.asarray, leaves))
    example = lambda *xs: jax.tree.map(jnp.asarray, f(jax.tree.unflatten(tree, xs)))
    jaxpr, shapes = jax.make_jaxpr(example, return_shape=True)(*map(compat.example_of, leaves))
    tiling = _Tiling(size, _tile_size(tile, jaxpr, size))
    body, shared = jaxprs.without_tracers(jaxpr)

    def tile_total(shared: Values, tile: Values, counts: Any) -> Values:
        outs = jax.vmap(lambda *xs: jaxprs.evaluate(body, [*shared, *xs]))(*tile)
        outs = [out.astype(_accumulator(out.dtype)) for out in outs]
        if counts is not None:
            outs = [jnp.where(counts.reshape(-1, *[1] * (out.ndim - 1)), out, 0) for out in outs]
        return [out.sum(0) / jnp.asarray(size).astype(out.dtype) for out in outs]

    means = _with_gradient_in_one_pass(tile_total, tiling)(shared, leaves)
    dtypes = [
        jnp.result_type(aval.dtype) if jaxprs.is_inexact(aval) else mean.dtype
        for aval, mean in zip(jaxpr.out_avals, means)
    ]
    return jax.tree.unflatten(jax.tree.structure(shapes), list(map(jnp.astype, means, dtypes)))


def _accumulator(dtype: Any) -> Any:
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return np.promote_types(dtype, np.float32) if is_inexact else jnp.result_type(float)


def _batch_size(leaves: Sequence[Any]) -> int:
    sizes = {np.shape(leaf)[0] if np.ndim(leaf) else None for leaf in leaves}
    if len(sizes) != 1 or None in sizes:
        raise ValueError(
            f"batch_mean: the leaves of xs are {describe(leaves)}. "
            "Give arrays whose first axes have one size, and let f close over the rest."
        )
    if 0 in sizes:
        raise ValueError("batch_mean: xs is empty, so it has no mean. Give at least one example.")
    return sizes.pop()  # type: ignore[return-value]


def _tile_size(tile: Any, jaxpr: ClosedJaxpr, size: int) -> int:
    if not (isinstance(tile, str) and tile == "auto"):
        if isinstance(tile, bool) or not hasattr(tile, "__index__") or operator.index(tile) < 1:
            raise ValueError(
                f"batch_mean: tile is {tile!r}. Give 'auto' or a whole number, 1 or more."
            )
        return operator.index(tile)
    if not isinstance(size, int):
        return size
    each = _bytes_per_example(jaxpr)
    shared = sum(_bytes(var.aval) for var in jaxpr.constvars)
    # Each tile reads what is shared and writes its gradient, so it should do more work than that.
    budget = max(_BUDGET.get(jax.default_backend(), _ACCELERATOR_BUDGET), 16 * shared)
    return 2 ** max(0, round(math.log2(budget / max(each, 1))))


def _bytes(aval: Any) -> int:
    return math.prod(getattr(aval, "shape", ())) * getattr(
        getattr(aval, "dtype", None), "itemsize", 0
    )


def _bytes_per_example(jaxpr: ClosedJaxpr) -> int:
    varying, total = jaxprs.dependents(jaxpr, (True,) * len(jaxpr.invars)), 0
    for eqn in jaxpr.eqns:
        if any(jaxprs.among(eqn.invars, varying)):
            total += sum(_bytes(var.aval) for var in eqn.outvars)
            if eqn.primitive.name in ("scan", "while", "cond", "jit", "remat2") and not call_of(
                eqn
            ):
                inner = walker.equations(compat.build_jaxpr(jaxpr, {}, [], [], [eqn]))
                steps = eqn.params.get("length", 1)
                total += steps * sum(_bytes(var.aval) for eqn in inner for var in eqn.outvars)
    return total


class _Tiling:
    """Tiles of equal size. The last may overlap the one before, and then skips what that counted.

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
        """The sum of `total(tile, which of its examples count)` over the tiles."""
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
            is_new = start + jnp.arange(self.width, dtype=start.dtype) >= step * self.width
            return total(tile, None if is_exact else jnp.tile(is_new, self.rows))

        first = [compat.example_of(x) for x in sequences]
        jaxpr, shapes = jax.make_jaxpr(one, return_shape=True)(np.int32(0), first)
        body, closed_over = jaxprs.without_tracers(jaxpr)
        call = Recomputed(body, compat.Settings.current())

        def add(carry: tuple[Any, Values], tile: Values) -> tuple[Any, None]:
            step, sums = carry
            return (step + 1, list(map(lax.add, sums, call(*closed_over, step, *tile)))), None

        start = np.int32(0), list(map(autodiff.zeros, jaxpr.out_avals))
        (_, sums), _ = lax.scan(add, start, sequences, length=self.steps)
        return jax.tree.unflatten(jax.tree.structure(shapes), sums)


def _with_gradient_in_one_pass(tile_total: Callable[..., Values], tiling: _Tiling) -> Any:
    def mean(shared: Values, xs: Values) -> Values:
        return tiling.add_up(lambda tile, counts: tile_total(shared, tile, counts), xs)

    def jvp(primals: Any, tangents: Any) -> Any:
        (shared, xs), count = primals, len(primals[0])
        moved = [None if type(t) is SymbolicZero else t for t in (*tangents[0], *tangents[1])]
        live = jaxprs.present(moved[:count])

        def with_gradient(tile: Values, counts: Any) -> Any:
            loss = lambda *some: tile_total(walker.merge(some, live, shared), tile, counts)
            outs, pullback = jax.vjp(loss, *compact(masked(shared, live)))
            if [(out.size, out.dtype.kind) for out in outs] != [(1, "f")]:
                raise ValueError("it takes one real number to seed a gradient")
            grads = pullback([jnp.ones_like(outs[0])])
            return outs, [grad.astype(_accumulator(grad.dtype)) for grad in grads]

        # In shard_map a gradient is summed over the devices, so it is not each device's tangent.
        is_local = len({compat.varying_axes(jax.typeof(x)) for x in (*xs, *compact(moved))}) == 1
        if is_local and not compact(moved[count:]):
            try:
                (out,), grads = tiling.add_up(with_gradient, xs)
            except ValueError:  # or f has a while_loop, which has only forward mode
                pass
            else:
                terms = [
                    (grad * t.astype(grad.dtype)).real.sum()
                    for grad, t in zip(grads, compact(moved))
                ]
                return [out], [add_all(term.astype(out.dtype) for term in terms).reshape(out.shape)]
        return autodiff.push_forward(
            lambda *all: mean(list(all[:count]), list(all[count:])), [*shared, *xs], moved
        )

    if tiling.steps == 1:
        return mean
    mean.__name__ = mean.__qualname__ = SHORTCUT
    function = jax.custom_jvp(mean)
    function.defjvp(jvp, symbolic_zeros=True)
    return function
