"""The terms of a Jacobian or a Hessian by assembly, as a program of their own."""

import math
from dataclasses import replace

import numpy as np

from prim.graph import jaxprs
from prim.graph.index_maps import unraveled
from prim.graph.types import Arrays, Aval, Jaxpr, Mask
from prim.graph.values import selected
from prim.sparse import linear_maps
from prim.sparse.assembly import hessians, preparation
from prim.sparse.assembly.jacobians import Jacobian, Linear
from prim.sparse.blocks import WIDEST, Blocks, Input, Terms, by_entries, grouped, joined, seed


def _seeds(avals: list[Aval]) -> list[Blocks]:
    """A short last axis, such as an atom's coordinates, is a group."""
    has_groups = lambda shape: len(shape) > 1 and 0 < shape[-1] <= WIDEST < math.prod(shape[:-1])
    widths = (aval.shape[-1] if has_groups(aval.shape) else 1 for aval in avals)
    return [
        seed(Input(place, aval.size // width, width), aval.shape, aval.dtype)
        for place, (aval, width) in enumerate(zip(avals, widths))
    ]


def jacobian(jaxpr: Jaxpr, args: Arrays, active: Mask) -> Terms:
    """By propagating sparse tangents."""
    linear = preparation.linearized(jaxpr, active)
    seeds = _seeds(selected(jaxpr.in_avals, active))
    return list(
        map(Linear(linear, [*args, *(Jacobian([s]) for s in seeds)]).jacobian, linear.outvars)
    )


def rows(jaxpr: Jaxpr, args: Arrays, active: Mask) -> Terms:
    """A Jacobian of few rows, by propagating sparse cotangents."""
    linear = preparation.simplified(linear_maps.reverse(jaxpr, active, False), len(args))
    run = Linear(linear, [*args, *(Jacobian([term]) for term in _seeds(jaxpr.out_avals))])
    found: Terms = [[] for _ in jaxpr.outvars]
    for place, atom in enumerate(linear.outvars):
        for term in map(by_entries, map(joined, grouped(run.jacobian(atom), by_axes=False))):
            k, x = term.inputs[0].place, Input(place, atom.aval.size, 1)
            shape = jaxpr.out_avals[k].shape
            at = {a: c for a, c in enumerate(unraveled(term.columns[0], shape)) if shape[a] != 1}
            ones = (1,) * (1 + len(shape) - len(at))
            data, support = term.data.reshape(-1, *ones), np.ones(ones, bool)
            found[k].append(Blocks(shape, at, (x,), (term.rows(),), data, support))
    return found


def hessian(jaxpr: Jaxpr, args: Arrays, active: Mask) -> Terms:
    """Of each result, which has one entry."""
    count, found = len(jaxpr.outvars), []
    for k, aval in enumerate(jaxpr.out_avals):
        alone = jaxprs.dce(jaxpr, tuple(i == k for i in range(count)))
        lifted = lambda x, shape=aval.shape: x.reshape(*x.shape, *shape)
        terms = hessians.hessian(alone, args, active, _seeds(selected(jaxpr.in_avals, active)))
        found.append(
            [
                replace(
                    term, shape=aval.shape, data=lifted(term.data), support=lifted(term.support)
                )
                for term in terms
            ]
        )
    return found
