"""Chosen rows of a derivative: they are the derivative of those rows of f, or of its gradient."""

from collections.abc import Sequence

import jax
import numpy as np

from prim.core.errors import describe
from prim.graph import jaxprs, tracing
from prim.graph.types import Array, Arrays, Aval, Jaxpr, Mask
from prim.sparse import orders
from prim.sparse.indices import take

Rows = Sequence[int] | np.ndarray | Array


def as_rows(name: str, rows: Rows) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(rows)):
        raise TypeError(
            f"{name}: rows is traced, but it decides the result's pattern. Give integers that are "
            "known while tracing, such as a NumPy array or a static argument."
        )
    found = np.array(rows)
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        remedy = "np.flatnonzero(mask)" if found.dtype == bool else "[0, 1]"
        raise TypeError(
            f"{name}: rows is {describe(rows)}. Give a sequence of integers, such as {remedy}."
        )
    return found


def in_range(name: str, rows: np.ndarray, outs: list[Aval], xs: list[Array]) -> np.ndarray:
    """The rows, counted from the start."""
    if len(outs) != 1 or len(xs) != 1:
        raise ValueError(
            f"{name}: rows needs a result that is one array, but f has {len(xs)} arrays to "
            f"differentiate in and returns {len(outs)}. Take one of each."
        )
    if not (shape := outs[0].shape + xs[0].shape):
        raise ValueError(f"{name}: rows is given, but the result is a scalar. Leave it out.")
    if len(outside := rows[(rows < -shape[0]) | (rows >= shape[0])]):
        raise IndexError(
            f"{name}: rows holds {outside[0]}, but the result's first axis has size {shape[0]}. "
            f"Give rows from 0 to {shape[0] - 1}."
        )
    return (rows.astype(np.int64) % max(1, shape[0])).astype(np.int32)


def of_rows(jaxpr: Jaxpr, active: Mask, order: int, rows: np.ndarray) -> tuple[Jaxpr, int]:
    """The function and the order whose derivative is those rows of this one."""
    is_scalar = not jaxpr.out_avals[0].ndim

    def chosen(*args: Array) -> Arrays:
        if is_scalar:
            return [take(orders.gradient(jaxpr, list(args), active), rows)]
        return [take(jaxprs.evaluate(jaxpr, args, jaxprs.keeping_sources())[0], rows)]

    return tracing.trace(chosen, jaxpr.in_avals).jaxpr, order - is_scalar
