"""Which entries of two values are one and the same, as in `x[:, None] - x` on the diagonal."""

import operator
from collections.abc import Callable, Container
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import lax

from prim.graph import index_maps, jaxprs
from prim.graph.constants import Constants
from prim.graph.dataflow import among, is_copy, shape_of
from prim.graph.environment import Environment
from prim.graph.equations import traits_of
from prim.graph.traits import Layout
from prim.graph.types import Atom, Eqn, Literal, Reader, Value, Var

_FURTHEST = 6  # equations that both have been through, such as a division by a length scale

Path = tuple[Eqn, ...]  # the equations from a value back to one that it comes from
Source = tuple[Atom, Path]


class Sameness:
    """For the two operands of an elementwise equation. It is false if they have no such entry."""

    def __init__(
        self, eqn: Eqn, around: Environment, active: Container[Var], constants: Constants
    ) -> None:
        self._eqn, self._around, self._active = eqn, around, active
        self._pairs = self._paired((eqn.invars[0], ()), (eqn.invars[1], ()), _FURTHEST)
        steps = [step for pair in self._pairs or () for _, path in pair for step in path]
        inputs = [step.invars[1] for step in steps if step.primitive is lax.gather_p]
        inputs += [a for pair in self._pairs or () for a, _ in pair if pair[0][0] is not pair[1][0]]
        is_known = all(atom in constants for atom in inputs)
        if is_known and not all(_meet(a, b) for a, b in self._columns(constants.value)):
            self._pairs = None

    def __bool__(self) -> bool:
        return bool(self._pairs)

    def entries(self, read: Reader) -> Value:
        """They broadcast to the equation's result."""
        equal = (jnp.asarray(a) == b for a, b in self._columns(read))
        return reduce(operator.and_, equal, jnp.ones((1,) * self._eqn.outvars[0].aval.ndim, bool))

    def _paired(self, a: Source, b: Source, depth: int) -> list[tuple[Source, Source]] | None:
        """The pairs of sources whose entries must agree: one variable twice, or two constants."""
        (x, left), (y, right) = a, b = self._unmoved(*a), self._unmoved(*b)
        moves = among([x, y], self._active)
        if x is y or not any(moves):
            return [(a, b)]
        first, second = self._around.producer(x), self._around.producer(y)
        if not (depth and first and second and traits_of(first).layout is Layout.ENTRYWISE):
            return None
        if jaxprs.identity(first) != jaxprs.identity(second) or len(first.outvars) > 1:
            return None
        found = []
        for x, y in zip(first.invars, second.invars):
            if not (pairs := self._paired((x, (*left, first)), (y, (*right, second)), depth - 1)):
                return None
            found += pairs
        return found

    def _unmoved(self, atom: Atom, path: Path) -> Source:
        while (eqn := self._around.producer(atom)) and len(eqn.outvars) == 1:
            is_move = traits_of(eqn).layout is Layout.MOVES and is_copy(eqn)
            if not (is_move or eqn.primitive is lax.gather_p) or not index_maps.has_plain_shapes(
                eqn
            ):
                break
            atom, path = eqn.invars[0], (*path, eqn)
        return atom, path

    def _columns(self, read: Reader) -> list[tuple[Value, Value]]:
        """Pairs of coordinates or of constants, which are all equal at such an entry."""
        found: list[tuple[Value, Value]] = []
        for (x, left), (y, right) in self._pairs or ():
            ours, theirs = (self._origins(p, read, found.append) for p in (left, right))
            ours, theirs = _on(shape_of(x), ours), _on(shape_of(y), theirs)
            if x is y and not isinstance(x, Literal):
                found += zip(ours, theirs)
            else:
                found.append((_taken(read(x), ours), _taken(read(y), theirs)))
        return [(a, b) for a, b in found if not _is_equal(a, b)]

    def _origins(self, path: Path, read: Reader, require: Callable[[Value], None]) -> list[Value]:
        at: list[Value] = index_maps.grid(self._eqn.outvars[0].aval.shape)
        for eqn in path:
            at = _on(eqn.outvars[0].aval.shape, at)
            if traits_of(eqn).layout is Layout.MOVES:
                coordinates, valid = index_maps.origins(eqn, 0, read)
                require((_taken(valid, at), np.True_))
                at = [_taken(c, at) for c in coordinates]
        return at


def _on(shape: tuple[int, ...], at: list[Value]) -> list[Value]:
    """The coordinates in an operand that is broadcast."""
    return [c if n != 1 else np.int32(0) for c, n in zip(at[len(at) - len(shape) :], shape)]


def _taken(array: Value, at: list[Value]) -> Value:
    index = tuple(_on(np.shape(array), at))
    return index_maps.numpy_for(array, *index).asarray(array)[index] if index else array


def _is_equal(a: Value, b: Value) -> bool:
    return index_maps.numpy_for(a, b) is np and np.array_equal(a, b)


def _meet(a: Value, b: Value) -> bool:
    """Whether some entries may be equal. No array larger than both is made."""
    is_cheap = np.broadcast_shapes(np.shape(a), np.shape(b)) in (np.shape(a), np.shape(b))
    return bool(np.any(a == b) if is_cheap else np.isin(a, b).any())
