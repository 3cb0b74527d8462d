"""Do a large job a tile at a time, with the tiles shared out among the devices of the mesh."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from prim.graph.types import Array, PyTree
from prim.graph.values import merge, selected


def _mesh_axes() -> tuple[str, ...]:
    mesh = jax.sharding.get_abstract_mesh()
    return () if mesh.manual_axes or mesh.explicit_axes else mesh.auto_axes


def with_automatic_axes(f: Callable[..., PyTree], /, *args: PyTree, **kwargs: PyTree) -> PyTree:
    """A call of f in which its tiles can be shared out, if f itself names no explicit axis."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = [isinstance(x, jax.core.Tracer) for x in leaves]

    def run(*tracers: Array) -> PyTree:
        args, kwargs = jax.tree.unflatten(tree, merge(tracers, traced, leaves))
        return f(*args, **kwargs)

    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes and mesh.size > 1 and not mesh.manual_axes:
        with suppress(Exception):  # an error of f's own comes again below
            return jax.sharding.auto_axes(run, out_sharding=PartitionSpec())(
                *selected(leaves, traced)
            )
    return f(*args, **kwargs)


def devices() -> int:
    return int(np.prod([jax.sharding.get_abstract_mesh().shape[name] for name in _mesh_axes()]))


def _on_each_device(f: Callable[[Array], Array]) -> Array:
    """f of each device's number, stacked, on all of them."""
    if devices() == 1:
        return f(jnp.zeros((), np.int32))[None]
    split = lambda x: lax.with_sharding_constraint(x, PartitionSpec(_mesh_axes()))
    found = split(jax.vmap(f)(split(jnp.arange(devices(), dtype=np.int32))))
    return lax.with_sharding_constraint(found, PartitionSpec())


def stacked(f: Callable[[Array], Array], count: int, most: int) -> Array:
    """f at each number below `count`, for at most so many at once on a device."""
    share = -(-count // devices())
    steps = -(-share // most)
    numbers = np.arange(steps * -(-share // steps), dtype=np.int32).reshape(steps, -1)
    batch = jax.vmap(f) if numbers.shape[1] > 1 else lambda k: f(k[0])[None]

    def run(device: Array) -> Array:
        own = device * numbers.size + numbers
        return batch(own[0]) if steps == 1 else lax.collapse(lax.map(batch, own), 0, 2)

    return lax.collapse(_on_each_device(run), 0, 2)[:count]


def accumulated(add: Callable[[Array, Array], Array], start: Array, count: int) -> Array:
    """The total after `add(total, k)` for each k below `count`, a multiple of the devices."""
    share, step = count // devices(), lambda first, y, k: (add(y, first + k), None)
    run = lambda y, first: lax.scan(partial(step, first), y, np.arange(share, dtype=np.int32))[0]
    if devices() == 1:
        return run(start, 0)
    return start + _on_each_device(lambda device: run(jnp.zeros_like(start), device * share)).sum(0)
