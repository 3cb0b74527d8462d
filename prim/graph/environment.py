"""Look back from an equation: to match a formula of several, or to compute a value early."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from prim.graph import jaxprs
from prim.graph.dataflow import is_inexact, variables
from prim.graph.types import Apply, Atom, Eqn, Jaxpr, Literal, Value, Values


class Environment(jaxprs.Bindings):
    """The values computed so far, and which equation makes each variable."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Value]) -> None:
        super().__init__(jaxpr, args)
        self._eqns = jaxpr.eqns
        self._frozen: dict[int, tuple[Value, Value]] = {}
        self._places = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}

    def operands(self, eqn: Eqn) -> Values:
        return list(map(self.read, eqn.invars))

    def compute(self, atom: Atom, apply: Apply = jaxprs.bind) -> Value:
        """The atom's value. Those of the equations that lead to it that have not run, run now."""
        pending, places = variables([atom]), set()
        while pending:
            var = pending.pop()
            if var not in self and (place := self._places[var]) not in places:
                places.add(place)
                pending += variables(self._eqns[place].invars)
        for eqn in (self._eqns[place] for place in sorted(places)):
            self.update(zip(eqn.outvars, apply(eqn, self.operands(eqn))))
        return self.read(atom)

    def frozen(self, atom: Atom) -> Value:
        """That value, with no derivative."""
        return self._still(self.compute(atom, self._run_frozen))

    def _run_frozen(self, eqn: Eqn, xs: Values) -> Values:
        outs = jaxprs.bind(eqn, list(map(self._still, xs)))
        self._frozen.update((id(out), (out, out)) for out in outs)
        return outs

    def _still(self, x: Value) -> Value:
        if not isinstance(x, jax.core.Tracer) or not is_inexact(jax.typeof(x)):
            return x
        if id(x) not in self._frozen:
            self._frozen[id(x)] = x, lax.stop_gradient(x)
        return self._frozen[id(x)][1]

    def producer(self, atom: Atom, *primitives: Primitive) -> Eqn | None:
        """The equation that makes the atom, if it is of one of the primitives or none is given."""
        if isinstance(atom, Literal) or atom not in self._places:
            return None
        eqn = self._eqns[self._places[atom]]
        return eqn if not primitives or eqn.primitive in primitives else None

    def chain(self, atom: Atom, *primitives: Primitive) -> Eqn | None:
        """For `f(g(h(x)))` and the primitives f, g, h: h's equation. It follows first operands."""
        for primitive in primitives:
            if (eqn := self.producer(atom, primitive)) is None:
                return None
            atom = eqn.invars[0]
        return eqn

    def before(self, atom: Atom, *primitives: Primitive) -> Atom:
        """What the atom was, before any equations of these primitives."""
        while eqn := self.producer(atom, *primitives):
            atom = eqn.invars[0]
        return atom

    def source(self, atom: Atom) -> Atom:
        return self.before(atom, lax.broadcast_in_dim_p, lax.convert_element_type_p)

    def number(self, atom: Atom) -> complex | None:
        """The atom's value, if it is one number written in the code."""
        atom = self.source(atom)
        is_number = isinstance(atom, Literal) and not atom.aval.ndim
        return np.asarray(atom.val).item() if is_number else None
