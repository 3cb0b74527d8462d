"""How jets cross control flow, with their slots."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from prim.graph.bodies import Carrier
from prim.graph.types import Value
from prim.taylor import slots as _slots
from prim.taylor.jet import Bundle, Jet, Space, jet_or_array
from prim.taylor.slots import Slots


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Static:
    slots: Slots

    def __hash__(self) -> int:
        return hash(np.shape(self.slots))  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and np.array_equal(self.slots, other.slots)  # type: ignore[arg-type]


class _Packed(NamedTuple):
    """A jet or an array as a pytree, whose structure holds the slots."""

    value: Value
    along: Value
    top: Value
    static: Value


@dataclass(frozen=True)
class Jets(Carrier):
    """Unless `is_sparse`, every direction has a slot."""

    space: Space
    is_sparse: bool

    @property
    def _count(self) -> int:
        return self.space.count or 1

    def pack(self, x: Value) -> _Packed:
        if not isinstance(x, Jet):
            return _Packed(x, (None,) * self.space.depth, None, _Static(None))
        if x.slots is None or not self.is_sparse:
            return self._in(x, None)
        return self._in(x, _slots.explicit(x.slots, self._count, jnp.ndim(x.value)))

    def unpack(self, x: _Packed) -> Value:
        return jet_or_array(x.value, x.along, x.top, x.static.slots)

    def _in(self, x: Jet, slots: Slots) -> _Packed:
        return _Packed(
            x.value, _slots.realigned(x, slots, self._count).along, x.top, _Static(slots)
        )

    def value(self, x: _Packed) -> Value:
        return x.value

    def filled(self, x: _Packed, like: _Packed) -> _Packed:
        jet, slots = self.unpack(x), like.static.slots
        if not isinstance(self.unpack(like), Jet):
            return x
        if isinstance(jet, Jet):
            if not _slots.holds(slots, jet.slots, self._count):
                slots = _slots.union([jet.slots, slots], self._count, jnp.ndim(x.value))
            x = self._in(jet, slots)
        size = self._count if slots is None else len(slots)

        def fill(c: Value, other: Value, rows: tuple[int, ...] = ()) -> Value:
            if isinstance(other, Bundle):
                return Bundle(tuple(map(fill, c.parts if c else [None] * size, other.parts)))
            is_lacking = c is None and other is not None
            return (
                jnp.broadcast_to(jnp.zeros_like(x.value), rows + jnp.shape(x.value))
                if is_lacking
                else c
            )

        along = (fill(c, d, (size,) * self.space.is_stacked) for c, d in zip(x.along, like.along))
        return _Packed(x.value, tuple(along), fill(x.top, like.top), _Static(slots))

    def widest(self, x: _Packed, before: _Packed) -> _Packed:
        return (
            x if x.static == before.static else replace(self, is_sparse=False).pack(self.unpack(x))
        )

    def as_steps(self, x: _Packed) -> _Packed:
        if (slots := x.static.slots) is not None:  # every step has the same slots
            slots = _slots.along(slots, self._count, range(1, slots.ndim - 1))
            x = self._in(self.unpack(x), None if slots is None else slots[:, None])
        return self._swapped(x, slots)

    def from_steps(self, x: _Packed) -> _Packed:
        return self._swapped(x, None if x.static.slots is None else x.static.slots[:, None])

    def _swapped(self, x: _Packed, slots: Slots) -> _Packed:
        """Steps and slots each want to be the first axis."""
        swap = lambda c: jnp.swapaxes(c, 0, 1) if self.space.is_stacked else c
        return x._replace(along=jax.tree.map(swap, x.along), static=_Static(slots))

    def spec(self, spec: PartitionSpec) -> _Packed:
        return _Packed(spec, PartitionSpec(*[None] * self.space.is_stacked, *spec), spec, spec)
