"""The values in a jaxpr that are known while tracing."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from prim.graph import compat, folding, index_maps, jaxprs, walker
from prim.graph.bodies import FOR_PALLAS, bodies_of, form_of
from prim.graph.dataflow import among, is_copy, is_inexact, shape_of
from prim.graph.environment import Environment
from prim.graph.traits import Calculus, Form, Layout, Singular, primitive_traits
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Value, Values, Var

_RUN_ONCE = (Form.GROUP, Form.CUSTOM, Form.CALL, Form.CHECKPOINT)
_EXACT = "iota select_n neg abs max min scatter device_put stop_gradient".split()
_STEPS = (lax.floor_p, lax.ceil_p, lax.round_p, lax.sign_p, lax.rem_p)


class Constants:
    """Computes, on request, the variables that depend on no tracer and on no unknown input.

    A compiled program may round a float otherwise than one equation at a time does, and that can
    tip a comparison. So a *decision* on rounded floats is not known, unless the caller `decides`
    and then puts its value in the program.
    """

    def __init__(
        self, jaxpr: Jaxpr, args: Sequence[Value] | None = None, decides: bool = False
    ) -> None:
        self._jaxpr, self._decides = jaxpr, decides
        self._values = Environment(jaxpr, [None] * len(jaxpr.invars) if args is None else args)
        is_known = lambda x: x is not None and not isinstance(x, jax.core.Tracer)
        self._known = {var for var, value in self._values.items() if is_known(value)}
        self.decisions: set[Var] = set()
        self._rounded: set[Var] = set()  # the floats that come from arithmetic
        self._costly: set[Var] = set()  # what comes from a loop, a factorisation or random bits
        self._spread()

    def learn(self, values: dict[Var, Value]) -> None:
        """Take note of variables that are known for another reason. None is for one that is not."""
        if new := {var: x for var, x in values.items() if x is not None and var not in self}:
            self._values.update(new)
            self._known.update(new)
            self._spread()

    def _spread(self) -> None:
        for eqn in self._jaxpr.eqns:
            if eqn.effects or not all(map(self.__contains__, eqn.invars)):
                continue
            steps = [eqn, *(e for b in bodies_of(eqn) for e in walker.equations(b, walker.ALL))]
            if any(map(_varies_by_run, steps)):
                continue
            if any(among(eqn.invars, self._rounded)) or any(map(_rounds, steps)):
                if any(map(_decides, steps)):
                    self.decisions.update(eqn.outvars)
                    if not self._decides:
                        continue
                self._rounded.update(var for var in eqn.outvars if is_inexact(var.aval))
            if any(among(eqn.invars, self._costly)) or any(map(_is_costly, steps)):
                self._costly.update(eqn.outvars)
            self._known.update(eqn.outvars)

    def __contains__(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom in self._known

    def value(self, atom: Atom) -> Value:
        """A NumPy array, or None if it is not known."""
        found = self.narrow(atom)
        return None if found is None else np.broadcast_to(found, shape_of(atom))

    def folded(self, atom: Atom) -> Value:
        """Its value, if that is cheap to compute. Else None."""
        return None if self.narrow(atom, if_cheap=True) is None else self.value(atom)

    def narrow(self, atom: Atom, if_cheap: bool = False) -> Value:
        """The same, with size 1 along axes that it was broadcast along."""
        is_skipped = if_cheap and any(among([atom], self._costly))
        if is_skipped or atom not in self or not folding.has_numpy_dtype(atom.aval):
            return None
        return _as_numpy(self._values.compute(atom, _evaluate), atom)

    def may_leave_range(self, eqn: Eqn) -> bool:
        """Whether it is a gather or a scatter that may break its promise to stay in range."""
        if (other := index_maps.as_its_transpose(eqn)) is eqn or eqn.invars[1] not in self:
            return other is not eqn
        if eqn.primitive is lax.gather_p:
            return not index_maps.origins(other, 0, self.value).valid.all()
        return not index_maps.targets(eqn, self.value).valid.all()


def with_decisions(jaxpr: Jaxpr) -> Jaxpr:
    """With the values of its decisions on constant floats written in, so that they are known."""
    constants = Constants(jaxpr, decides=True)
    is_fixed = lambda var: var in constants.decisions and folding.has_numpy_dtype(var.aval)
    eqns = [eqn for eqn in jaxpr.eqns if not (eqn.outvars and all(map(is_fixed, eqn.outvars)))]
    if len(eqns) == len(jaxpr.eqns):
        return jaxpr
    made = {var for eqn in eqns for var in eqn.outvars}
    fixed = dict.fromkeys(v for eqn in jaxpr.eqns for v in eqn.outvars if v not in made)
    given = dict(zip(jaxpr.constvars, jaxpr.consts))
    rest = jaxprs.dce(compat.build_jaxpr(jaxpr, given | fixed, eqns=eqns))
    values = {v: given[v] if v in given else np.array(constants.value(v)) for v in rest.constvars}
    return compat.build_jaxpr(rest, values)


def _evaluate(eqn: Eqn, xs: Values) -> Values:
    if form_of(eqn) in _RUN_ONCE:
        return jaxprs.evaluate(bodies_of(eqn)[0], xs, _evaluate)
    return folding.evaluate(eqn, list(map(_as_numpy, xs, eqn.invars)))


def _varies_by_run(eqn: Eqn) -> bool:
    """A platform is known only when the program is lowered, and a callback when it runs."""
    is_outside = eqn.params.get("platforms", FOR_PALLAS) != FOR_PALLAS or "callback" in eqn.params
    is_sized = all(isinstance(n, int) for var in eqn.outvars for n in shape_of(var))
    is_shared = primitive_traits(eqn).is_collective or eqn.primitive.name == "dim_as_value"
    return is_outside or is_shared or not is_sized or jaxprs.may_differ(eqn)


def _is_costly(eqn: Eqn) -> bool:
    form, row = form_of(eqn), primitive_traits(eqn)
    is_dear = row.calculus is Calculus.UNKNOWN or row.singular is Singular.MATRIX
    return form not in _RUN_ONCE if form else is_dear


def _rounds(eqn: Eqn) -> bool:
    """Whether it computes floats that are not just copies."""
    is_moved = primitive_traits(eqn).layout is Layout.MOVES or is_copy(eqn)
    is_exact = is_moved or eqn.primitive.name in _EXACT or form_of(eqn)
    return not is_exact and any(is_inexact(var.aval) for var in eqn.outvars)


def _decides(eqn: Eqn) -> bool:
    """Whether its results jump as its float operands move."""
    jumps = eqn.primitive in _STEPS or not all(is_inexact(var.aval) for var in eqn.outvars)
    return jumps and not form_of(eqn) and any(is_inexact(atom.aval) for atom in eqn.invars)


def _as_numpy(x: Value, atom: Atom) -> Value:
    if not folding.has_numpy_dtype(atom.aval):
        return x
    with np.errstate(all="ignore"):
        return np.array(x, atom.aval.dtype, copy=None, ndmin=atom.aval.ndim)
