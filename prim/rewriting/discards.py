"""Which entries of each value reach the result, and which a select, a slice or a mask discards.

The plan is made from the jaxpr's structure alone. The masks themselves are computed only for the
equations that need a shield.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core import autodiff, jaxprs
from prim.core.linearity import JOINTLY_LINEAR
from prim.core.results import unbroadcast
from prim.rewriting.structure import MOVES, is_elementwise, mixed_axes, name_of, smooth_variables

_DROPPING = frozenset(
    ["slice", "gather", "dynamic_slice", "dynamic_update_slice", "split", "unstack"]
)
_EXTREMES = frozenset({"max", "min", "reduce_max", "reduce_min"})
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
        self._levels = dict.fromkeys(jaxprs.variables(jaxpr.outvars), Discard.NONE)
        self._masks: dict[Var, Any] = {}
        for eqn in reversed(jaxpr.eqns):
            if self.outputs(eqn):
                for i in np.flatnonzero(jaxprs.among(eqn.invars, self.smooth)).tolist():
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
        if isinstance(factor, Literal) or factor in self._constants:
            return not np.all(
                factor.val if isinstance(factor, Literal) else np.asarray(self._constants[factor])
            )
        return factor not in self.smooth

    def kept(self, var: Var, value: Callable[[Any], Any]) -> Any:
        """Which of a variable's entries reach the result. `value` gives any atom's value."""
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
                self._masks[top] = jnp.ones(top.aval.shape, bool) if not masks else masks[0]
                for mask in masks[1:]:
                    self._masks[top] |= mask
        return self._masks[var]

    def kept_by(self, eqn: JaxprEqn, i: int, value: Callable[[Any], Any]) -> Any:
        """Which entries of an equation's i-th operand reach the result through it."""
        name, shape, wanted = eqn.primitive.name, eqn.invars[i].aval.shape, self.outputs(eqn)
        nothing = lambda var: jnp.zeros(var.aval.shape, bool)
        outs = [self.kept(var, value) if var in wanted else nothing(var) for var in eqn.outvars]
        if is_elementwise(eqn):
            kept = jnp.any(jnp.stack(outs), 0) if len(outs) > 1 else outs[0]
            if name == "select_n":
                kept &= jnp.asarray(value(eqn.invars[0])).astype(int) == i - 1
            elif name in ("max", "min"):
                beats = jnp.greater if name == "max" else jnp.less
                kept &= ~beats(value(eqn.invars[1 - i]), value(eqn.invars[i]))
            elif name == "mul" and self._may_be_zero(eqn.invars[1 - i]):
                kept &= value(eqn.invars[1 - i]) != 0
            return unbroadcast(kept, shape).astype(bool)
        if name in MOVES or name in _WRITES:
            return _transposed(eqn, i, outs, value)
        if name == "dot_general":
            return _contracted(eqn, i, outs[0])
        if (axes := mixed_axes(eqn)) is not None:
            is_reduced = outs[0].ndim < len(shape)
            rows = (
                jnp.expand_dims(outs[0], axes)
                if is_reduced
                else outs[0].any(tuple(axes), keepdims=True)
            )
            if name in _EXTREMES:
                beats = jnp.greater if name == "reduce_max" else jnp.less
                rows &= ~beats(jnp.expand_dims(value(eqn.outvars[0]), axes), value(eqn.invars[0]))
            return jnp.broadcast_to(rows, shape)
        return jnp.broadcast_to(jnp.stack([out.any() for out in outs]).any(), shape)


def _transposed(eqn: JaxprEqn, i: int, outs: list[Any], value: Callable[[Any], Any]) -> Any:
    """Entries move forwards as masks move backwards."""
    data = range(len(eqn.invars))[JOINTLY_LINEAR[name_of(eqn)]]
    zeros = lambda atom: autodiff.zeros(atom.aval)
    xs = [zeros(atom) if j in data else value(atom) for j, atom in enumerate(eqn.invars)]
    _, pullback = jax.vjp(lambda x: jaxprs.bind(eqn, [*xs[:i], x, *xs[i + 1 :]]), xs[i])
    return pullback([jnp.where(out, 1, zeros(var)) for out, var in zip(outs, eqn.outvars)])[0] != 0


def _contracted(eqn: JaxprEqn, i: int, out: Any) -> Any:
    """A row of a factor is kept if any entry of the product that it enters is."""
    contracted, paired = eqn.params["dimension_numbers"]
    ranks = [atom.aval.ndim for atom in eqn.invars]
    free = [[a for a in range(ranks[j]) if a not in (*contracted[j], *paired[j])] for j in (0, 1)]
    start = len(paired[0]) + (0 if i else len(free[0]))
    rows = out.any(tuple(range(start, start + len(free[1 - i]))))
    rows = rows.reshape(rows.shape + (1,) * len(contracted[i]))
    rows = rows.transpose(tuple(np.argsort([*paired[i], *free[i], *contracted[i]]).tolist()))
    return jnp.broadcast_to(rows, eqn.invars[i].aval.shape)
