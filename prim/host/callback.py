"""The primitive that calls a pure NumPy function from a compiled program."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from prim.graph.types import Shape

Function = Callable[..., np.ndarray | float]

host_p = Primitive("prim_host")


def on_host(f: Function, shape: Shape, dtype: np.dtype, *xs: Array, vector: int = -1) -> Array:
    """f(*xs), which has this shape.

    f takes the operand at the place `vector` with one more axis, the last, and keeps that in its
    result. So under `vmap`, the examples that share all other operands take one call.
    """
    return host_p.bind(*xs, callback=f, shape=tuple(shape), dtype=dtype, vector=vector, batch=0)


def _fill(out: np.ndarray, xs: Sequence[np.ndarray], f: Function, vector: int, batch: int) -> None:
    """Each array has `batch` leading axes, of size 1 where the examples share it."""
    if not batch:
        args = [x[..., None] if i == vector else x for i, x in enumerate(xs)]
        out[...] = np.reshape(f(*args), out.shape)
        return
    others = [x for i, x in enumerate(xs) if i != vector]
    looped = np.broadcast_shapes(*(x.shape[:batch] for x in others))
    for example in np.ndindex(looped):
        own = lambda x, at=example: tuple(k if n > 1 else 0 for k, n in zip(at, x.shape))
        args = [x[own(x)] for x in xs]
        if vector < 0:
            out[(*example, ...)] = f(*args)
            continue
        at, to = (
            tuple(k if n > 1 else slice(None) for k, n in zip(place, looped))
            for place in (own(xs[vector]), example)
        )
        args[vector] = np.moveaxis(xs[vector][at].reshape(-1, *xs[vector].shape[batch:]), 0, -1)
        out[to] = np.moveaxis(np.asarray(f(*args)), -1, 0).reshape(out[to].shape)


def _call(
    in_place: bool,
    *xs: Array,
    callback: Function,
    shape: Shape,
    dtype: np.dtype,
    vector: int,
    batch: int,
) -> Array:
    from jax.experimental.buffer_callback import buffer_callback

    def run(out: np.ndarray, *xs: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            _fill(out := np.asarray(out), list(map(np.asarray, xs)), callback, vector, batch)
        return out

    def write(_: object, *buffers: np.ndarray) -> None:
        run(*buffers)

    result = jax.ShapeDtypeStruct(shape, dtype)
    if not result.size:
        return jnp.zeros(shape, dtype)
    if in_place:
        return buffer_callback(write, result)(*xs)
    return jax.pure_callback(lambda *xs: run(np.empty(shape, dtype), *xs), result, *xs)


def _batch(xs: Sequence[Array], axes: Sequence[int | None], **params: object) -> tuple[Array, int]:
    xs = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(xs, axes)]
    size = next(len(x) for x, axis in zip(xs, axes) if axis is not None)
    wider = dict(shape=(size, *params["shape"]), batch=params["batch"] + 1)  # type: ignore[misc, operator]
    return host_p.bind(*xs, **params | wider), 0


def _no_derivative(*_: object, **params: object) -> None:
    raise NotImplementedError("a sparse factorisation has derivatives only by the rules of its ops")


host_p.def_abstract_eval(lambda *_, shape, dtype, **params: jax.core.ShapedArray(shape, dtype))
host_p.def_impl(lambda *xs, **params: jax.jit(partial(host_p.bind, **params))(*xs))
# On a CPU the function reads XLA's own buffers, and a call takes microseconds.
mlir.register_lowering(host_p, mlir.lower_fun(partial(_call, True), False), platform="cpu")
mlir.register_lowering(host_p, mlir.lower_fun(partial(_call, False), False))
batching.primitive_batchers[host_p] = _batch
ad.primitive_jvps[host_p] = _no_derivative
