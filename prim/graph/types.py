"""Names for what a jaxpr is made of, and for what runs through one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array as Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.core import Literal as Literal
from jax.extend.core import Var as Var

Jaxpr: TypeAlias = ClosedJaxpr
Eqn: TypeAlias = JaxprEqn
Atom: TypeAlias = Var | Literal
Aval: TypeAlias = ShapedArray
Arrays = list[Array]
Numbers: TypeAlias = Array | np.ndarray  # it stays in NumPy while it depends on constants alone

# What an atom holds in one run: an array, a number, or an interpreter's own value, such as a jet.
Value: TypeAlias = Any
Values = list[Value]  # with None for one that is absent or known to be zero
PyTree: TypeAlias = Any  # of the user's own types
Mask = tuple[bool, ...]  # a choice among operands or results
Shape = tuple[int, ...]

Flat = Callable[..., Sequence[Value]]  # a function of flat values
Reader = Callable[[Atom], Value]
Apply = Callable[[Eqn, Values], Sequence[Value]]
