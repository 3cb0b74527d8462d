"""Fit what a rule returns to the operands it is for, so that no rule has to."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from prim.core import templates
from prim.core.errors import RuleError, listing
from prim.core.templates import Template
from prim.graph import compat
from prim.graph.types import Aval, Shape


def broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(a == 1 or a == b for a, b in zip(shape[::-1], to[::-1]))


def is_broadcast_of(shape: Shape, shapes: Sequence[Shape]) -> bool:
    """Whether `shape` is what some of the shapes broadcast to."""
    parts = [part for part in shapes if broadcasts(part, shape)]
    return bool(parts) and jnp.broadcast_shapes(*parts) == shape


def unbroadcast(x: Any, shape: Shape) -> Any:
    """Sum x over the axes that broadcasting an array of `shape` added or stretched."""
    if jnp.shape(x) == tuple(shape):
        return x
    padded = ((1,) * x.ndim + tuple(shape))[len(shape) :]
    axes = tuple(i for i, size in enumerate(padded) if size == 1 and x.shape[i] != 1)
    return (jnp.sum(x, axes) if axes else x).reshape(shape)


def one_for_each(rule_name: str, returned: Any, slots: dict[str, Template]) -> dict[str, list[Any]]:
    """For each slot, the cotangents of its arrays."""
    several = isinstance(returned, (tuple, list))
    if returned is None:
        returned = [None] * len(slots)
    elif len(slots) == 1 and not (several and next(iter(slots.values())) is templates.ARRAY):
        returned = [returned]
    elif not several or len(returned) != len(slots):
        raise RuleError(
            f"{rule_name} returned {len(returned) if several else 1} result(s), but must return "
            f"{len(slots)}: one for each of {listing(slots)}. Return None for a zero."
        )
    return {
        name: _leaves(rule_name, name, result, template)
        for (name, template), result in zip(slots.items(), returned)
    }


def _leaves(rule_name: str, name: str, result: Any, template: Template) -> list[Any]:
    count = templates.count(template)
    if result is None or count == 0:
        return [None] * count
    places = templates.fill(template, range(count), keep_static=False)
    found: list[Any] = [None] * count

    def place(leaf: Any, where: Any) -> None:
        if leaf is not None and where is not None:
            if not isinstance(where, int):
                raise ValueError
            found[where] = leaf

    if type(result) in (list, tuple) and type(places) in (list, tuple):
        result = type(places)(result)
    try:
        jax.tree.map(place, result, places, is_leaf=lambda leaf: leaf is None)
    except ValueError:
        raise RuleError(
            f"{rule_name} returned a {jax.tree.structure(result)} for {name}, which is a "
            f"{jax.tree.structure(places)}. A cotangent must mirror its input."
        ) from None
    return found


def conform(
    rule_name: str,
    name: str,
    cotangent: Any,
    aval: Aval,
    out_shapes: Sequence[Shape],
    may_stretch: bool,
) -> Any:
    """The cotangent with its operand's shape and dtype.

    Broadcasting is undone only where the op can have done it, so a wrong shape is still an error.
    """
    if not templates.is_dynamic(cotangent):
        raise RuleError(
            f"{rule_name} returned a {type(cotangent).__name__} for {name}. "
            "Return an array, or None for a zero."
        )
    cotangent = jnp.asarray(cotangent)
    shape = cotangent.shape
    if shape != aval.shape:
        if broadcasts(aval.shape, shape) and any(broadcasts(shape, to) for to in out_shapes):
            cotangent = unbroadcast(cotangent, aval.shape)
        elif may_stretch and broadcasts(shape, aval.shape):
            cotangent = jnp.broadcast_to(cotangent, aval.shape)
        else:
            raise RuleError(
                f"{rule_name} returned shape {shape} for {name}, which has shape {aval.shape}. "
                f"Return a cotangent of the shape of {name}."
            )
    if jnp.iscomplexobj(cotangent) and not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        cotangent = cotangent.real
    if cotangent.dtype != aval.dtype:
        cotangent = cotangent.astype(aval.dtype)
    return compat.vary(cotangent, compat.varying_axes(aval))
