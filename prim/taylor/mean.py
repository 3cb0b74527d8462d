"""`prim.batch_mean`, and its gradient in the same pass."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from prim.core.errors import describe
from prim.graph import autodiff, compat, jaxprs
from prim.graph.bodies import SHORTCUT
from prim.graph.dataflow import is_inexact
from prim.graph.types import Values
from prim.graph.values import add_all, compact, merge, present, selected
from prim.taylor.tiling import Tiling, require_tile, tile_size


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
    if not callable(f):
        raise TypeError(f"batch_mean: f must be a function, but is {describe(f)}. Give it first.")
    require_tile(tile)
    leaves, tree = jax.tree.flatten(xs)
    size = _batch_size(leaves)
    leaves = list(map(jnp.asarray, leaves))
    example = lambda *xs: jax.tree.map(jnp.asarray, f(jax.tree.unflatten(tree, xs)))
    jaxpr, shapes = jax.make_jaxpr(example, return_shape=True)(*map(compat.example_of, leaves))
    tiling = Tiling(size, tile_size(tile, jaxpr, size))
    body, shared = jaxprs.without_tracers(jaxpr)
    apply = jaxprs.keeping_sources(jaxprs.bind)

    def tile_total(shared: Values, tile: Values, weights: Any) -> Values:
        outs = jax.vmap(lambda *xs: jaxprs.evaluate(body, [*shared, *xs], apply))(*tile)
        outs = [out.astype(_accumulator(out.dtype)) for out in outs]
        if weights is not None:
            outs = [(out.T * weights.astype(out.dtype)).T for out in outs]
        return [out.sum(0) / jnp.asarray(size).astype(out.dtype) for out in outs]

    means = _with_gradient_in_one_pass(tile_total, tiling)(shared, leaves)
    dtypes = [
        jnp.result_type(aval.dtype) if is_inexact(aval) else mean.dtype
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


def _with_gradient_in_one_pass(tile_total: Callable[..., Values], tiling: Tiling) -> Any:
    def mean(shared: Values, xs: Values) -> Values:
        return tiling.add_up(lambda tile, weights: tile_total(shared, tile, weights), xs)

    def jvp(primals: Any, tangents: Any) -> Any:
        (shared, xs), count = primals, len(primals[0])
        moved = [None if type(t) is SymbolicZero else t for t in (*tangents[0], *tangents[1])]
        live = present(moved[:count])

        def with_gradient(tile: Values, weights: Any) -> Any:
            loss = lambda *some: tile_total(merge(some, live, shared), tile, weights)
            outs, pullback = jax.vjp(loss, *selected(shared, live))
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
