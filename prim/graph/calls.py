"""What an equation of one of our ops or rules tells the tools. `prim.core` makes these calls."""

from collections.abc import Sequence

from jax.extend.core import Primitive

from prim.graph.dataflow import is_inexact
from prim.graph.types import Aval, Eqn, Jaxpr, Mask

op_p = Primitive("prim")
op_p.multiple_results = True


class Call:
    """A named function of flat arrays of fixed types.

    Attributes:
        role: "op", "grad", "double_grad", "tangent" or "region".
        kind: what an op is declared to be. A rule has none.
        is_ours: whether it is one of prim's ops or rules, whose body agrees with its derivative.
        has_rule: whether its derivative is a rule's, and not that of its body.
    """

    name: str
    role: str
    in_avals: Sequence[Aval]
    out_avals: Sequence[Aval]
    kind: str | None = None
    is_ours: bool = False
    has_rule: bool = False

    def body(self) -> Jaxpr:
        """What the call computes, in JAX's primitives and other calls."""
        raise NotImplementedError

    def flat(self) -> Jaxpr:
        """The body in JAX's primitives alone."""
        raise NotImplementedError

    def mapping(self) -> "tuple[Call, Mask, Mask] | None":
        """Under `vmap`: the call on one example, the batched operands and the summed results."""
        return None

    def unmapped(self) -> "Call":
        """The call on one example, under however many `vmap`s."""
        return mapping[0].unmapped() if (mapping := self.mapping()) else self

    def attributes(self) -> dict[str, object]:
        """The op's static attributes."""
        return {}

    def differentiable(self) -> Mask:
        """The operands that the results have a derivative in. The others are constants."""
        return tuple(map(is_inexact, self.in_avals))

    def holds_floats_constant(self) -> bool:
        """Whether it ignores a derivative that its body would pass on."""
        return self.differentiable() != tuple(map(is_inexact, self.in_avals))


def call_of(eqn: Eqn) -> Call | None:
    """The call that an equation stands for, if it is one of ours."""
    return eqn.params["call"] if eqn.primitive is op_p else None


def is_region(eqn: Eqn) -> bool:
    """Whether it calls a stretch of the user's code, which is kept whole only for speed."""
    return getattr(call_of(eqn), "role", None) == "region"
