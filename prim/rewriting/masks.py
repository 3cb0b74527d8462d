"""Which entries of a value reach the result. Each mask is computed when first asked for."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

from prim.core import autodiff, jaxprs
from prim.core.dataflow import leading_to
from prim.core.linearity import data_places
from prim.core.products import factors_of
from prim.core.results import unbroadcast
from prim.core.values import Values, compact
from prim.rewriting import regions
from prim.rewriting.discards import EXTREMES, WRITES, Discard, Discards, is_partial, is_relu
from prim.rewriting.structure import MOVES, is_elementwise, mixed_axes

Reader = Callable[[Any], Any]  # an atom -> its value


class Masks:
    """For one run of a plan's jaxpr, given the masks of those outputs that are partly discarded."""

    def __init__(self, plan: Discards, args: Sequence[Any], outs: Sequence[Any]) -> None:
        self.plan, self.values = plan, jaxprs.Environment(plan.jaxpr, args)
        self._given = [(a, m) for a, m in zip(plan.jaxpr.outvars, outs) if m is not None]
        self._makers = {v: (i, eqn) for i, eqn in enumerate(plan.jaxpr.eqns) for v in eqn.outvars}
        self._masks: dict[Var, Any] = {}
        self._regions: dict[JaxprEqn, tuple[Values, Values]] = {}

    def _value(self, atom: Any) -> Any:
        """A predicate may come after what it discards, or from it. Then it is computed early."""
        frozen = lambda atom: lax.stop_gradient(self.values.read(atom))
        for eqn in leading_to(atom, self._makers, self.values):
            self.values.update(zip(eqn.outvars, jaxprs.bind(eqn, list(map(frozen, eqn.invars)))))
        return frozen(atom)

    def kept(self, var: Var) -> Any:
        """Which of a variable's entries reach the result."""
        plan, pending = self.plan, [var]
        while pending:
            top = pending.pop()
            if top in self._masks:
                continue
            if not is_partial(level := plan.level_of(top)):
                self._masks[top] = jnp.full(top.aval.shape, level == Discard.NONE)
                continue
            outs = (out for eqn, _ in plan.uses[top] for out in plan.outputs(eqn))
            if later := [out for out in outs if out not in self._masks]:
                pending += [top, *later]
                continue
            masks = [self.kept_by(eqn, i) for eqn, i in plan.uses[top]]
            self._masks[top] = reduce(operator.or_, masks + [m for a, m in self._given if a is top])
        return self._masks[var]

    def kept_by(self, eqn: JaxprEqn, i: int) -> Any:
        """Which entries of an equation's i-th operand reach the result through it."""
        if eqn in self.plan.inner:
            return self._through(eqn)[0][i]
        name, outs = eqn.primitive.name, list(map(self.kept, eqn.outvars))
        if is_elementwise(eqn):
            return self._entry_by_entry(eqn, i, reduce(operator.or_, outs))
        if name in MOVES or name in WRITES:
            return _transposed(eqn, i, outs, self._value)
        if name == "dot_general":
            return _contracted(eqn, i, outs[0])
        if (axes := mixed_axes(eqn)) is not None:
            return _row_by_row(eqn, axes, outs[0], self._value)
        anything = jnp.stack([out.any() for out in outs]).any()
        return jnp.broadcast_to(anything, eqn.invars[i].aval.shape)

    def inside(self, eqn: JaxprEqn) -> Values:
        """The masks that a region's bodies take for their results."""
        outs, carried = self._of_results(eqn), regions.carried(eqn)
        return self._through(eqn)[1] if compact(outs[:carried]) else outs

    def _of_results(self, eqn: JaxprEqn) -> Values:
        pairs = zip(eqn.outvars, self.plan.inner[eqn].bodies[0].out_levels)
        return [self.kept(var) if is_partial(level) else None for var, level in pairs]

    def _through(self, eqn: JaxprEqn) -> tuple[Values, Values]:
        if eqn not in self._regions:
            (plans, levels), outs = self.plan.inner[eqn], self._of_results(eqn)
            nothing = [
                jnp.zeros(atom.aval.shape, bool) if is_partial(level) else None
                for atom, level in zip(eqn.invars, levels)
            ]
            functions = [partial(_of_operands, plan) for plan in plans]
            xs = list(map(self._value, eqn.invars))
            self._regions[eqn] = regions.backwards(eqn, functions, xs, outs, nothing)
        return self._regions[eqn]

    def _entry_by_entry(self, eqn: JaxprEqn, i: int, kept: Any) -> Any:
        name, value = eqn.primitive.name, self._value
        if name == "select_n":
            kept &= jnp.asarray(value(eqn.invars[0])).astype(int) == i - 1
        elif name in EXTREMES:
            kept &= ~EXTREMES[name](value(eqn.invars[1 - i]), value(eqn.invars[i]))
        elif name == "clamp":
            low, x, high = map(value, eqn.invars)
            loses = (x > low) | (low > high), (x < low) | (x > high), (x < high) & (low < high)
            kept &= ~jnp.asarray(loses[i])
        elif is_relu(eqn):
            kept &= ~(value(eqn.invars[0]) < 0)
        elif name == "mul" and self.plan.may_be_zero(eqn.invars[1 - i]):
            kept &= value(eqn.invars[1 - i]) != 0
        return unbroadcast(kept, eqn.invars[i].aval.shape).astype(bool)


def _of_operands(plan: Discards, args: Values, outs: Values) -> Values:
    return list(map(Masks(plan, args, outs).kept, plan.jaxpr.invars))


def _row_by_row(eqn: JaxprEqn, axes: Sequence[int], out: Any, value: Reader) -> Any:
    """A row is kept if any entry that it gives is. An extreme keeps only those equal to it."""
    (x,) = eqn.invars
    is_reduced = out.ndim < x.aval.ndim
    rows = jnp.expand_dims(out, axes) if is_reduced else out.any(tuple(axes), keepdims=True)
    if beats := EXTREMES.get(eqn.primitive.name):
        rows &= ~beats(jnp.expand_dims(value(eqn.outvars[0]), axes), value(x))
    return jnp.broadcast_to(rows, x.aval.shape)


def _transposed(eqn: JaxprEqn, i: int, outs: list[Any], value: Reader) -> Any:
    """Entries move forwards as masks move backwards."""
    data = data_places(eqn)
    zeros = lambda atom: autodiff.zeros(atom.aval)
    xs = [zeros(atom) if j in data else value(atom) for j, atom in enumerate(eqn.invars)]
    _, pullback = jax.vjp(lambda x: jaxprs.bind(eqn, [*xs[:i], x, *xs[i + 1 :]]), xs[i])
    return pullback([jnp.where(out, 1, zeros(var)) for out, var in zip(outs, eqn.outvars)])[0] != 0


def _contracted(eqn: JaxprEqn, i: int, out: Any) -> Any:
    """A row of a factor is kept if any entry of the product that it enters is."""
    factors = factors_of(eqn)
    own, other = factors[i], factors[1 - i]
    start = len(own.paired) + (0 if i else len(own.free))
    rows = out.any(tuple(range(start, start + len(other.free))))
    rows = rows.reshape(rows.shape + (1,) * len(own.contracted))
    rows = rows.transpose(np.argsort(own.order).tolist())
    return jnp.broadcast_to(rows, eqn.invars[i].aval.shape)
