"""A convolution or a pooling as one slice for each offset in its window."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph.dataflow import is_inexact
from prim.graph.traits import Layout, primitive_traits
from prim.graph.types import Array, Arrays, Eqn, Jaxpr, Values
from prim.graph.values import add_all

_POOLINGS = {
    lax.reduce_window_sum_p: (0, lax.add),
    lax.reduce_window_max_p: (-np.inf, lambda a, b: jnp.where((a >= b) | (a != a), a, b)),
    lax.reduce_window_min_p: (np.inf, lambda a, b: jnp.where((a <= b) | (a != a), a, b)),
}
_POOLING_GEOMETRY = "window_strides padding base_dilation window_dilation"


class Window(NamedTuple):
    result_axis: int
    size: int
    stride: int
    padding: tuple[int, int]
    spacing: int  # of the operand's entries
    dilation: int


SMALL = 64  # entries of a window that is worth a slice for each


def is_small_pooling(eqn: Eqn) -> bool:
    return eqn.primitive in _POOLINGS and math.prod(eqn.params["window_dimensions"]) <= SMALL


def geometry_of(eqn: Eqn) -> dict[int, Window]:
    """The window along each axis of the first operand that has one."""
    params, shape = eqn.params, eqn.invars[0].aval.shape
    if eqn.primitive is lax.conv_general_dilated_p:
        image, taps, result = (spec[2:] for spec in params["dimension_numbers"])
        sizes = [eqn.invars[1].aval.shape[axis] for axis in taps]
        names = "window_strides padding lhs_dilation rhs_dilation"
    else:
        image = result = range(len(shape))
        sizes, names = params["window_dimensions"], _POOLING_GEOMETRY
    return dict(zip(image, map(Window, result, sizes, *map(params.get, names.split()))))


def as_slices(eqn: Eqn) -> Jaxpr | None:
    """With a reducer of the user's own, it only depends on the same entries as the equation."""
    if primitive_traits(eqn).layout is not Layout.WINDOW or not eqn.outvars[0].aval.size:
        return None
    is_convolution = eqn.primitive is lax.conv_general_dilated_p
    is_unfilled = eqn.primitive in _POOLINGS and not is_inexact(eqn.outvars[0].aval)
    if is_unfilled or (is_convolution and eqn.params["batch_group_count"] != 1):
        return None
    run = partial(_convolved if is_convolution else _pooled, eqn)
    return jax.make_jaxpr(run)(*(atom.aval for atom in eqn.invars))


def _pooled(eqn: Eqn, *xs: Array) -> Arrays:
    (fill, combine), params = _POOLINGS.get(eqn.primitive, (1, jnp.maximum)), eqn.params
    geometry = [params[name] for name in _POOLING_GEOMETRY.split()]
    window, out = params["window_dimensions"], eqn.outvars[0].aval.shape
    slices = lambda x: (y for _, y in _shifted(x, fill, window, geometry, out)) if x.ndim else [x]
    terms: list[Array] = [y for x in xs for y in slices(x)]
    return [reduce(combine, terms)] * len(eqn.outvars)


def _shifted(
    x: Array, fill: float, window: Sequence[int], geometry: Sequence[Values], out: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each offset in a window: that offset, and the entry there for each window."""
    strides, padding, spacing, dilation = geometry
    x = lax.pad(x, np.array(fill, x.dtype), [(*p, s - 1) for p, s in zip(padding, spacing)])
    for offset in itertools.product(*map(range, window)):
        starts = [k * d for k, d in zip(offset, dilation)]
        yield (
            offset,
            lax.slice(
                x, starts, [k + (n - 1) * s + 1 for k, n, s in zip(starts, out, strides)], strides
            ),
        )


def _convolved(eqn: Eqn, x: Array, kernel: Array) -> Arrays:
    params, aval = eqn.params, eqn.outvars[0].aval
    (image, taps, result), groups = params["dimension_numbers"], params["feature_group_count"]
    x, kernel, out = x.transpose(image), kernel.transpose(taps), [aval.shape[a] for a in result]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    geometry = [[rest, rest, *params[name]] for name, rest in zip(names, (1, (0, 0), 1, 1))]
    terms = []
    for offset, y in _shifted(x, 0, (1, 1, *kernel.shape[2:]), geometry, (*x.shape[:2], *out[2:])):
        weights = kernel[:, :, *offset[2:]].reshape(groups, -1, kernel.shape[1])
        y = y.reshape(len(y), groups, -1, *y.shape[2:])
        terms.append(jnp.einsum("ngi...,goi->ngo...", y, weights, precision=params["precision"]))
    return [add_all(terms).reshape(out).transpose(np.argsort(result).tolist()).astype(aval.dtype)]
