"""A Jacobian whose rows are examples that share the inputs, as `vmap` of `grad` gives it.

One backward pass serves all the examples, up to the sums over them. Those sums are left out.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from prim.graph import compat, jaxprs
from prim.graph.axes import factors_of
from prim.graph.batch_axes import batch_axes_of, common_axes
from prim.graph.dataflow import active_variables, among, dependents, is_inexact
from prim.graph.types import Array, Arrays, Eqn, Jaxpr, Mask, Var
from prim.graph.values import selected
from prim.sparse import costs, limits, linear_maps

_SEPARATE = -1  # in the place of an axis: the value is shared, and each example has its own share
_WIDER, _HELD = 8, 2**24  # how many times the result one such value may take, or how many numbers


def _before_ravel(jaxpr: Jaxpr) -> Jaxpr:
    """Without a last reshape of its one result, which may merge the examples with their entries."""
    last = jaxpr.eqns[-1] if jaxpr.eqns else None
    if last is None or last.primitive is not lax.reshape_p or last.outvars != jaxpr.outvars:
        return jaxpr
    is_plain = last.params["dimensions"] is None
    return (
        compat.build_jaxpr(jaxpr, outvars=last.invars, eqns=jaxpr.eqns[:-1]) if is_plain else jaxpr
    )


def share_their_inputs(jaxpr: Jaxpr, active: Mask) -> bool:
    """Whether the first axis of its one result runs back through the code, but into no input."""
    jaxpr = _before_ravel(jaxpr)
    varying = active_variables(jaxpr, active)
    if among(jaxpr.outvars, varying) != (True,) or not jaxpr.out_avals[0].ndim:
        return False
    axes: dict[Var, int] = {jaxpr.outvars[0]: 0}
    for eqn in (eqn for eqn in reversed(jaxpr.eqns) if any(among(eqn.outvars, axes))):
        for var, sources in zip(eqn.outvars, batch_axes_of(eqn)):
            pairs = [(eqn.invars[i], b, a) for i, some in sources.items() for b, a in some]
            axes.update(
                (x, a) for x, b, a in pairs if b == axes.get(var) and any(among([x], varying))
            )
    return len(axes) > 1 and not any(among(jaxpr.invars, axes))


@dataclass(frozen=True)
class Gradients:
    """
    Attributes:
        vjp: from the function's inputs and its result's cotangent.
        axes: that of the examples, in each value that depends on the cotangent.
    """

    vjp: Jaxpr
    axes: dict[Var, int]

    @property
    def passes(self) -> int:
        return math.prod(self.vjp.in_avals[-1].shape[1:])

    @property
    def size(self) -> costs.Size:
        """Of one pass."""
        size, count = costs.size_of(self.vjp), self.vjp.in_avals[-1].shape[0]
        shares = sum(var.aval.size for var, axis in self.axes.items() if axis == _SEPARATE)
        return size._replace(numbers=size.numbers + count * shares)

    def __call__(self, args: Arrays) -> Array:
        """The Jacobian, with the results and the inputs flat."""
        out = self.vjp.in_avals[-1]

        def one(seed: Array) -> Array:
            cotangent = jnp.broadcast_to(seed.reshape(out.shape[1:]), out.shape)
            ys = jaxprs.evaluate(self.vjp, [*args, cotangent], jaxprs.keeping_sources(self._apply))
            ys = [
                y if is_reached else jnp.zeros((out.shape[0], *jnp.shape(y)), out.dtype)
                for y, is_reached in zip(ys, among(self.vjp.outvars, self.axes))
            ]
            return jnp.concatenate([y.reshape(out.shape[0], -1) for y in ys], 1)

        seeds = jnp.eye(self.passes, dtype=out.dtype)
        return one(seeds[0]) if self.passes == 1 else lax.collapse(jax.vmap(one, 0, 1)(seeds), 0, 2)

    def _apply(self, eqn: Eqn, xs: Arrays) -> Arrays:
        live = among(eqn.invars, self.axes)
        if _SEPARATE not in map(self.axes.get, eqn.outvars):
            return jaxprs.bind(eqn, xs)
        if (axis := self.axes[selected(eqn.invars, live)[0]]) == _SEPARATE:
            in_axes = [0 if is_live else None for is_live in live]
            return jax.vmap(lambda xs: jaxprs.bind(eqn, xs), (in_axes,))(xs)
        if eqn.primitive is lax.reduce_sum_p:
            others = [a + (a < axis) for a in eqn.params["axes"] if a != axis]
            return [lax.reduce_sum(jnp.moveaxis(xs[0], axis, 0), others)]
        factors = factors_of(eqn)
        k = factors[live.index(True)].contracted.index(axis)
        summed = tuple(f.contracted[:k] + f.contracted[k + 1 :] for f in factors)
        paired = tuple((f.contracted[k], *f.paired) for f in factors)
        return jaxprs.bind(
            eqn.replace(params=eqn.params | {"dimension_numbers": (summed, paired)}), xs
        )


def gradients(jaxpr: Jaxpr, active: Mask, like_jax: bool) -> Gradients | None:
    """None unless the examples meet only in sums and in matrix products, and their shares fit."""
    try:
        vjp = linear_maps.reverse(_before_ravel(jaxpr), active, like_jax)
    except limits.Inapplicable:
        return None
    varying = dependents(vjp, (False,) * len(active) + (True,))
    axes = {vjp.invars[-1]: 0}
    for eqn in (eqn for eqn in vjp.eqns if not varying.isdisjoint(eqn.outvars)):
        live = among(eqn.invars, varying)
        given = [axes[var] for var in selected(eqn.invars, live)]
        if eqn.effects or not all(is_inexact(var.aval) for var in eqn.outvars):
            return None
        if set(given) == {_SEPARATE} or _sums_over(eqn, live, given):
            axes.update(dict.fromkeys(eqn.outvars, _SEPARATE))
        elif outs := next((outs for ins, outs in common_axes(eqn, live) if ins == given), None):
            axes.update(zip(eqn.outvars, outs))
        else:
            return None
    if any(axes[var] != _SEPARATE for var in selected(vjp.outvars, among(vjp.outvars, axes))):
        return None
    widest = max((var.aval.size for var, axis in axes.items() if axis == _SEPARATE), default=0)
    inputs, count = sum(aval.size for aval in vjp.out_avals), vjp.in_avals[-1].shape[0]
    return Gradients(vjp, axes) if widest <= _WIDER * inputs or count * widest <= _HELD else None


def _sums_over(eqn: Eqn, live: Mask, axes: list[int]) -> bool:
    if eqn.primitive is lax.dot_general_p and len(axes) == 1:
        return axes[0] in factors_of(eqn)[live.index(True)].contracted
    return eqn.primitive is lax.reduce_sum_p and axes[0] in eqn.params["axes"]
