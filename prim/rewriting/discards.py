"""Which entries of each value reach the result, and which a select, a slice or a mask discards.

The plan is made from the jaxpr's structure alone. The masks themselves are computed only for the
equations that need a shield.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core import autodiff, jaxprs
from prim.core.dataflow import among, smooth_variables, variables
from prim.core.linearity import data_places
from prim.core.products import factors_of
from prim.core.results import unbroadcast
from prim.rewriting.structure import MOVES, is_elementwise, mixed_axes

Reader = Callable[[Any], Any]  # an atom -> its value

_DROPPING = frozenset("slice gather dynamic_slice dynamic_update_slice split unstack".split())
_EXTREMES = {"max": jnp.greater, "min": jnp.less, "reduce_max": jnp.greater, "reduce_min": jnp.less}
_WRITES = frozenset({"scatter", "scatter-add"})


class Discard(IntEnum):
    """What the discarded entries of a value may hold."""

    NONE = 0
    NUMBERS = 1  # a zero factor or a maximum discards them, and would let a NaN through
    ANYTHING = 2


class Discards:
    def __init__(self, jaxpr: ClosedJaxpr) -> None:
        self.smooth = smooth_variables(jaxpr)
        self._constants = dict(zip(jaxpr.constvars, jaxpr.consts))
        self._uses: dict[Var, list[tuple[JaxprEqn, int]]] = defaultdict(list)
        self._levels = dict.fromkeys(variables(jaxpr.outvars), Discard.NONE)
        self._masks: dict[Var, Any] = {}
        for eqn in reversed(jaxpr.eqns):
            if self.outputs(eqn):
                for i in np.flatnonzero(among(eqn.invars, self.smooth)).tolist():
                    var, level = eqn.invars[i], self._level_of_use(eqn, i)
                    self._uses[var].append((eqn, i))
                    self._levels[var] = min(level, self._levels.get(var, level))

    def outputs(self, eqn: JaxprEqn) -> list[Var]:
        """Those whose derivatives reach the result."""
        return [var for var in eqn.outvars if var in self.smooth and var in self._levels]

    def level(self, eqn: JaxprEqn) -> Discard:
        return min((self._levels[var] for var in self.outputs(eqn)), default=Discard.NONE)

    def _level_of_use(self, eqn: JaxprEqn, i: int) -> Discard:
        name, inherited = eqn.primitive.name, self.level(eqn)
        if name == "select_n" or name in _DROPPING or (name == "scatter" and i == 0):
            return Discard.ANYTHING
        if name in _EXTREMES or (name == "mul" and self._may_be_zero(eqn.invars[1 - i])):
            return max(inherited, Discard.NUMBERS)
        if name == "dot_general" and inherited < Discard.ANYTHING:
            return Discard.NONE
        is_known = (
            name in (*MOVES, *_WRITES, "dot_general")
            or is_elementwise(eqn)
            or mixed_axes(eqn) is not None
        )
        is_whole = all(getattr(var.aval, "size", 0) == 1 for var in eqn.outvars)
        return inherited if is_known or is_whole else Discard.NONE

    def _may_be_zero(self, factor: Any) -> bool:
        """Whether a factor is a mask. One that may be differentiated is not: its zero can move."""
        if isinstance(factor, Literal):
            return not np.all(factor.val)
        if factor in self._constants:
            return not np.all(np.asarray(self._constants[factor]))
        return factor not in self.smooth

    def kept(self, var: Var, value: Reader) -> Any:
        """Which of a variable's entries reach the result."""
        pending = [var]
        while pending:
            top = pending[-1]
            uses = self._uses[top] if self._levels[top] and top not in self._masks else []
            later = [out for eqn, _ in uses for out in self.outputs(eqn) if out not in self._masks]
            if later:
                pending += later
                continue
            if pending.pop() not in self._masks:
                masks = [self.kept_by(eqn, i, value) for eqn, i in uses]
                self._masks[top] = reduce(operator.or_, masks or [jnp.ones(top.aval.shape, bool)])
        return self._masks[var]

    def kept_by(self, eqn: JaxprEqn, i: int, value: Reader) -> Any:
        """Which entries of an equation's i-th operand reach the result through it."""
        name, wanted = eqn.primitive.name, self.outputs(eqn)
        outs = [
            self.kept(var, value) if var in wanted else jnp.zeros(var.aval.shape, bool)
            for var in eqn.outvars
        ]
        if is_elementwise(eqn):
            return self._entry_by_entry(eqn, i, reduce(operator.or_, outs), value)
        if name in MOVES or name in _WRITES:
            return _transposed(eqn, i, outs, value)
        if name == "dot_general":
            return _contracted(eqn, i, outs[0])
        if (axes := mixed_axes(eqn)) is not None:
            return _row_by_row(eqn, axes, outs[0], value)
        anything = jnp.stack([out.any() for out in outs]).any()
        return jnp.broadcast_to(anything, eqn.invars[i].aval.shape)

    def _entry_by_entry(self, eqn: JaxprEqn, i: int, kept: Any, value: Reader) -> Any:
        name = eqn.primitive.name
        if name == "select_n":
            kept &= jnp.asarray(value(eqn.invars[0])).astype(int) == i - 1
        elif name in _EXTREMES:
            kept &= ~_EXTREMES[name](value(eqn.invars[1 - i]), value(eqn.invars[i]))
        elif name == "mul" and self._may_be_zero(eqn.invars[1 - i]):
            kept &= value(eqn.invars[1 - i]) != 0
        return unbroadcast(kept, eqn.invars[i].aval.shape).astype(bool)


def _row_by_row(eqn: JaxprEqn, axes: Sequence[int], out: Any, value: Reader) -> Any:
    """A row is kept if any entry that it gives is. An extreme keeps only those equal to it."""
    (x,) = eqn.invars
    is_reduced = out.ndim < x.aval.ndim
    rows = jnp.expand_dims(out, axes) if is_reduced else out.any(tuple(axes), keepdims=True)
    if beats := _EXTREMES.get(eqn.primitive.name):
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
