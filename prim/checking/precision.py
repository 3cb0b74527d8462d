"""The precision that a check runs in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from prim.checking.subject import NEEDS_VALUES, Flat, Subject
from prim.core.errors import RuleError
from prim.graph import caching, walker
from prim.graph.compat import Settings
from prim.graph.dataflow import dependents, is_inexact
from prim.graph.types import Jaxpr, Values


def widened(x: np.ndarray) -> np.ndarray:
    return x.astype(complex if np.iscomplexobj(x) else float)


def canonical(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))


def coarsest_step(f: Flat, inputs: Sequence[Any]) -> float:
    """The machine epsilon of the least precise float that f computes from its inputs."""
    jaxpr = walker.splice(jax.make_jaxpr(f)(inputs))
    avals = [var.aval for var in dependents(jaxpr, (True,) * len(inputs))]
    return max(float(jnp.finfo(aval.dtype).eps) for aval in avals if is_inexact(aval))


@contextlib.contextmanager
def widest(f: Subject) -> Iterator[bool]:
    """Turns float64 on if f runs in it, and tells whether it does."""
    was_on, widen = Settings.current().x64, _runs_in_float64(f)
    is_remembered = not was_on and _closes_over_numpy(f)
    with contextlib.ExitStack() as stack:
        if widen:
            stack.enter_context(jax.enable_x64(True))
        if is_remembered and widen:  # or the caller's float32 code would meet float64 constants
            stack.callback(caching.clear)
        elif is_remembered:
            caching.clear()
        yield widen


def _closes_over_numpy(f: Subject) -> bool:
    """Whether two traces of f in float64 hold the same NumPy array."""
    try:
        with jax.enable_x64(True):
            first, second = (walker.splice(_wide_trace(f)).consts for _ in range(2))
    except Exception as error:
        return not isinstance(error, NEEDS_VALUES)
    return any(isinstance(a, np.ndarray) and a is b for a, b in zip(first, second))


def _wide_trace(f: Subject) -> Jaxpr:
    """JAX never frees the constants of a trace that an error ends, so the error waits."""
    errors: list[Exception] = []

    def caught(inputs: Sequence[Any]) -> Values:
        try:
            return f(inputs)
        except Exception as error:
            errors.append(error)
            return []

    jaxpr = jax.make_jaxpr(caught)(list(map(widened, f.inputs)))
    if errors:
        raise errors.pop()
    return jaxpr


def _runs_in_float64(f: Subject) -> bool:
    """A float32 carry in a `scan`, or a callback that declares float32, does not."""

    def run() -> Any:
        inputs = [jnp.asarray(widened(x)) for x in f.inputs]
        try:
            return jax.jit(jaxpr_as_fun(_wide_trace(f)))(*inputs)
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
