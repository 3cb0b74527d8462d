"""The precision that a check runs in."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.checking.subject import NEEDS_VALUES, Flat, Subject
from prim.core.errors import RuleError
from prim.graph import caching, walker
from prim.graph.dataflow import dependents, is_inexact


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


def canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))


def coarsest_step(f: Flat, inputs: Sequence[Any]) -> float:
    """The machine epsilon of the least precise float that f computes from its inputs."""
    jaxpr = walker.inline(jax.make_jaxpr(f)(inputs))
    avals = [var.aval for var in dependents(jaxpr, (True,) * len(inputs))]
    return max(float(jnp.finfo(aval.dtype).eps) for aval in avals if is_inexact(aval))


def runs_in_float64(f: Subject) -> bool:
    """A float32 carry in a `scan`, or a callback that declares float32, does not."""

    def run() -> Any:
        inputs = [jnp.asarray(widened(x)) for x in f.inputs]
        try:
            return jax.jit(lambda inputs: f(inputs))(inputs)
        except NEEDS_VALUES:
            return f(inputs)

    with jax.enable_x64(True):
        try:
            retried(run)
        except RuleError:
            raise
        except Exception:
            return False
    return True


def retried(f: Callable[[], Any]) -> Any:
    """f(), where the float64 setting has just changed.

    While a trace of it is cached, JAX keeps the dtype it gave a NumPy array under the old setting.
    """
    with contextlib.suppress(Exception):
        return jax.block_until_ready(f())
    caching.clear()
    return jax.block_until_ready(f())
