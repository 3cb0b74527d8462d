"""Look back from an equation, to match a formula of several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from prim.core.jaxprs import Environment
from prim.core.values import Values


class Surroundings(Environment):
    """The values computed so far, and which equation made each variable."""

    def __init__(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> None:
        super().__init__(jaxpr, args)
        self._makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def operands(self, eqn: JaxprEqn) -> Values:
        return list(map(self.read, eqn.invars))

    def maker(self, atom: Any, *names: str) -> JaxprEqn | None:
        """The equation that made the atom, if it is one of those named, or if none is named."""
        eqn = None if isinstance(atom, Literal) else self._makers.get(atom)
        return eqn if eqn and (not names or eqn.primitive.name in names) else None

    def chain(self, atom: Any, *names: str) -> JaxprEqn | None:
        """For `f(g(h(x)))` and the names f, g, h: the equation of h. It follows first operands."""
        for name in names:
            if (eqn := self.maker(atom, name)) is None:
                return None
            atom = eqn.invars[0]
        return eqn

    def before(self, atom: Any, *names: str) -> Any:
        """What the atom was, before any equations of these names."""
        while eqn := self.maker(atom, *names):
            atom = eqn.invars[0]
        return atom

    def source(self, atom: Any) -> Any:
        return self.before(atom, "broadcast_in_dim", "convert_element_type")

    def number(self, atom: Any) -> Any:
        """The atom's value, if it is one number written in the code."""
        atom = self.source(atom)
        is_number = isinstance(atom, Literal) and not atom.aval.ndim
        return np.asarray(atom.val).item() if is_number else None
