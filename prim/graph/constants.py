"""The values in a jaxpr that are known while tracing."""

from collections.abc import Iterable, Sequence
from functools import reduce

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from prim.graph import compat, folding, index_maps, jaxprs
from prim.graph.bodies import bodies_of, form_of
from prim.graph.calls import is_region
from prim.graph.dataflow import among, is_copy, is_inexact, shape_of
from prim.graph.environment import Environment
from prim.graph.linearity import data_places
from prim.graph.traits import Calculus, Form, Layout, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Value, Values, Var

_RUN_ONCE = (Form.GROUP, Form.CUSTOM, Form.CALL, Form.CHECKPOINT)
_EXACT = "iota select_n neg abs max min scatter device_put stop_gradient".split()


class _NeedsXla(Exception):
    """NumPy lacks the function, or its last digit might tip a comparison the other way."""


class Constants:
    """Computes, on request, the variables that depend on no tracer and on no unknown input."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Value] | None = None) -> None:
        self._jaxpr = jaxpr
        self._values = Environment(jaxpr, [None] * len(jaxpr.invars) if args is None else args)
        is_known = lambda x: x is not None and not isinstance(x, jax.core.Tracer)
        self._known = {var for var, value in self._values.items() if is_known(value)}
        self._given = set(self._known)
        self._rounded: set[Var] = set()  # the floats that come from arithmetic
        self._supports: dict[Var, np.ndarray] = {}
        self._pending = iter(jaxpr.eqns)  # whose supports are not yet found
        self._spread()

    def learn(self, values: dict[Var, Value]) -> None:
        """Take note of variables that are known for another reason. None is for one that is not."""
        if new := {var: x for var, x in values.items() if x is not None and var not in self}:
            self._values.update(new)
            self._known.update(new)
            self._given.update(new)
            self._spread()

    def _spread(self) -> None:
        for eqn in self._jaxpr.eqns:
            if all(map(self.__contains__, eqn.invars)) and not eqn.effects:
                is_placed = "platforms" in eqn.params  # it is known only when it is lowered
                if not is_placed and not primitive_traits(eqn).is_collective:
                    self._known.update(eqn.outvars)
                    if any(among(eqn.invars, self._rounded)) or _rounds(eqn):
                        self._rounded.update(v for v in eqn.outvars if is_inexact(v.aval))

    def __contains__(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom in self._known

    def value(self, atom: Atom) -> Value:
        """A NumPy array, or None if it is not known."""
        found = self.narrow(atom)
        return None if found is None else np.broadcast_to(found, shape_of(atom))

    def folded(self, atom: Atom) -> Value:
        """Its value, if NumPy can compute it. Else None."""
        return None if self.narrow(atom, compiles=False) is None else self.value(atom)

    def narrow(self, atom: Atom, compiles: bool = True) -> Value:
        """The same, with size 1 along axes that it was broadcast along. Unless it `compiles`, it
        is also None if NumPy cannot compute it."""
        if atom not in self or not isinstance(getattr(atom.aval, "dtype", None), np.dtype):
            return None
        try:
            return _as_numpy(self._values.compute(atom, self._folded), atom)
        except _NeedsXla:
            if not compiles:
                return None
            constants = {var: _whole(self._values[var], var) for var in self._given}
            eqns = [eqn for eqn in self._jaxpr.eqns if self._given.isdisjoint(eqn.outvars)]
            alone = compat.build_jaxpr(self._jaxpr, constants, [], [atom], eqns)
            with jax.core.eval_context():
                (found,) = jax.jit(jaxpr_as_fun(jaxprs.dce(alone, effects=False)))()
            return self._values.setdefault(atom, np.asarray(found))

    def _folded(self, eqn: Eqn, xs: Values, is_rounded: bool = False) -> Values:
        is_rounded = is_rounded or any(among(eqn.invars, self._rounded))
        if form_of(eqn) in _RUN_ONCE:
            (body,) = bodies_of(eqn)
            is_rounded = is_rounded or any(map(_rounds, body.eqns))
            return jaxprs.evaluate(body, xs, lambda e, xs: self._folded(e, xs, is_rounded))
        decides = any(is_inexact(a.aval) for a in eqn.invars) and not all(
            is_inexact(var.aval) for var in eqn.outvars
        )
        decides |= eqn.primitive in (lax.floor_p, lax.ceil_p, lax.sign_p)
        ys = folding.fold(eqn, list(map(_as_numpy, xs, eqn.invars)))
        if ys is None or (decides and is_rounded):
            raise _NeedsXla
        return folding.as_results(eqn, ys)

    def support(self, atom: Atom) -> np.ndarray:
        """False where a constant factor or mask makes the atom 0. It broadcasts to the atom."""
        if atom in self:
            return np.asarray((known := self.narrow(atom, False)) is None or known != 0)
        while atom not in self._supports and atom not in self._values:
            eqn = next(self._pending)
            is_open = all(is_inexact(var.aval) and var not in self for var in eqn.outvars)
            masks = self._passed_on(eqn) if is_open else None
            self._supports.update(zip(eqn.outvars, masks or [np.array(True)] * len(eqn.outvars)))
        return np.array(self._supports.get(atom, True), copy=None, ndmin=len(shape_of(atom)))

    def _passed_on(self, eqn: Eqn) -> Values | None:
        row = primitive_traits(eqn)
        masks: Iterable[np.ndarray] = map(self.support, eqn.invars[row.data])
        if eqn.primitive is lax.select_n_p and eqn.invars[0] in self:
            return folding.fold(eqn, [self.narrow(eqn.invars[0]), *masks])
        if eqn.primitive in (lax.mul_p, lax.div_p):
            first, second = masks
            return [first & second if eqn.primitive is lax.mul_p else first]
        if row.layout is Layout.ENTRYWISE and row.calculus is Calculus.LINEAR:
            return [reduce(np.logical_or, masks)]
        if is_region(eqn):
            return list(map(Constants(body := bodies_of(eqn)[0]).support, body.outvars))
        indices = eqn.invars[len(data_places(eqn)) :]
        if row.layout is Layout.MOVES and all(index in self for index in indices):
            masks = [mask[None] for mask in masks]
            if not all(mask.all() for mask in masks):
                return [moved[0] for moved in index_maps.moved(eqn, masks, self.value, True)]
        return None


def _rounds(eqn: Eqn) -> bool:
    """Whether it computes floats that are not just copies."""
    is_moved = primitive_traits(eqn).layout is Layout.MOVES or is_copy(eqn)
    is_exact = is_moved or eqn.primitive.name in _EXACT
    return not is_exact and any(is_inexact(var.aval) for var in eqn.outvars)


def _as_numpy(x: Value, atom: Atom) -> np.ndarray:
    if not isinstance(getattr(atom.aval, "dtype", None), np.dtype):  # a random key
        raise _NeedsXla
    with np.errstate(all="ignore"):
        return np.array(x, atom.aval.dtype, copy=None, ndmin=atom.aval.ndim)


def _whole(x: Value, var: Var) -> Value:
    return np.broadcast_to(x, var.aval.shape) if isinstance(x, np.ndarray) else x
