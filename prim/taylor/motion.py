"""Which entries of the input, and of what is made from it entry by entry, each direction moves.

A direction that leaves t alone must give `sqrt(t)` zero coefficients, even where its slope is
infinite. That is known while tracing, so no zero that was computed wins over an infinity.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from prim.core.linearity import data_places
from prim.rewriting.structure import MOVES, is_elementwise
from prim.taylor.alignment import moved_entries
from prim.taylor.jet import Jet, Space

Motion = np.ndarray | None  # of shape (directions, *shape). None: any entry may move.


def if_partial(motion: np.ndarray) -> Motion:
    return None if motion.all() else motion


def of(space: Space, slots: np.ndarray | None, motion: Motion) -> Motion:
    """A jet's motion. With slots it is those in use, if some entry has none of any weight."""
    if slots is None:
        return motion
    counts = np.ones(space.count or 1, bool)
    if isinstance(space.weights, np.ndarray):
        counts = space.weights != 0
    return None if np.append(counts, False)[slots].any(0).all() else slots < len(counts)


def through(eqn: JaxprEqn, xs: list[Any], known: Callable[[Any], Any]) -> list[Motion]:
    """That of each result. `known` gives an operand's value if it is a constant."""
    motions: list[Any] = [x.motion for x in xs if isinstance(x, Jet)]
    unknown: list[Motion] = [None] * len(eqn.outvars)
    if any(motion is None for motion in motions):
        return unknown
    spread = lambda motion, shape: np.broadcast_to(motion, (len(motion), *shape))
    if is_elementwise(eqn):
        either = np.moveaxis(reduce(np.logical_or, (np.moveaxis(m, 0, -1) for m in motions)), -1, 0)
        padded = lambda ndim: np.expand_dims(either, tuple(range(1, ndim + 2 - either.ndim)))
        return [if_partial(spread(padded(v.aval.ndim), v.aval.shape)) for v in eqn.outvars]
    if eqn.primitive.name == "reduce_sum":
        return [if_partial(motions[0].any(tuple(axis + 1 for axis in eqn.params["axes"])))]
    if eqn.primitive.name not in MOVES:
        return unknown
    data, count = data_places(eqn), len(motions[0])
    still = lambda atom: np.zeros((count, *atom.aval.shape), np.bool_)
    operands = [
        known(atom) if i not in data else x.motion if isinstance(x, Jet) else still(atom)
        for i, (x, atom) in enumerate(zip(xs, eqn.invars))
    ]
    if any(operand is None for operand in operands):
        return unknown
    outs = moved_entries(eqn, operands, data, False)
    return [if_partial(spread(out, var.aval.shape)) for out, var in zip(outs, eqn.outvars)]


def where_moved(space: Space, motion: np.ndarray, coefficient: Any) -> Any:
    """The coefficient, with zeros where its direction moves nothing."""
    if coefficient is None:
        return None
    return space.from_rows(jnp.where(motion, space.rows(coefficient), 0))
