"""Run jaxprs, and remove their dead code."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import primitives

from prim.graph import compat
from prim.graph.dataflow import uses_references, variables
from prim.graph.types import Apply, Atom, Eqn, Jaxpr, Literal, Mask, Value, Values, Var


def bind(eqn: Eqn, operands: Sequence[Value]) -> Values:
    """Run one equation on new operands."""
    if compat.primitive_of(eqn) is primitives.custom_vjp_call_p:
        operands = list(map(_as_jax_array, operands))
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **compat.bind_params(eqn))
    return list(results) if eqn.primitive.multiple_results else [results]


def _as_jax_array(x: Value) -> Value:
    """Opening a `jit` can hand a custom rule a NumPy constant, which a tracer cannot index."""
    if isinstance(x, jax.Array) or not getattr(x, "ndim", 0):
        return x
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)


def keeping_sources(apply: Apply = bind) -> Apply:
    """`apply`, such that the equations it makes point at the user's line that made the old one."""

    def at_source(eqn: Eqn, operands: Values) -> Sequence[Value]:
        name_stack = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=name_stack):
            return apply(eqn, operands)

    return at_source


class Bindings(dict[Var, Value]):
    """The values of a jaxpr's variables. It starts with those of the constants and the inputs."""

    def __init__(self, jaxpr: Jaxpr, args: Sequence[Value]) -> None:
        super().__init__(zip(jaxpr.constvars, jaxpr.consts))
        self.update(zip(jaxpr.invars, args, strict=True))

    def read(self, atom: Atom) -> Value:
        return atom.val if isinstance(atom, Literal) else self[atom]

    def run(self, jaxpr: Jaxpr, apply: Apply = bind) -> Values:
        for eqn in jaxpr.eqns:
            self.update(zip(eqn.outvars, apply(eqn, list(map(self.read, eqn.invars)))))
        return list(map(self.read, jaxpr.outvars))


def evaluate(jaxpr: Jaxpr, args: Sequence[Value], apply: Apply = bind) -> Values:
    """Run a jaxpr, giving each equation and its operands to `apply`."""
    return Bindings(jaxpr, args).run(jaxpr, apply)


def dce(jaxpr: Jaxpr, outputs: Mask | None = None, effects: bool = True) -> Jaxpr:
    """Keep the chosen outputs and the equations that lead to them. Every input stays.

    So does every side effect, or without `effects` only the writes to references.
    """
    outvars = [atom for i, atom in enumerate(jaxpr.outvars) if outputs is None or outputs[i]]
    needed, eqns = set(variables(outvars)), []
    for eqn in reversed(jaxpr.eqns):
        is_kept = has_side_effects(eqn) and (effects or uses_references(eqn))
        if is_kept or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    constants = {var: c for var, c in zip(jaxpr.constvars, jaxpr.consts) if var in needed}
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, outvars, eqns[::-1])


def lifted(jaxpr: Jaxpr, chooses: Callable[[Value], bool]) -> tuple[Jaxpr, Values]:
    """The jaxpr with some of its constants as its first inputs, and those constants."""
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    chosen = [var for var, value in constants.items() if chooses(value)]
    values = [constants.pop(var) for var in chosen]
    invars = [*chosen, *jaxpr.invars]
    return compat.build_jaxpr(jaxpr, constants, invars, jaxpr.outvars, jaxpr.eqns), values


def without_tracers(jaxpr: Jaxpr) -> tuple[Jaxpr, Values]:
    return lifted(jaxpr, lambda value: isinstance(value, jax.core.Tracer))


class Same:
    """Stands for an unhashable object in a key, and keeps it alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def identity(eqn: Eqn) -> Hashable:
    """A key that is equal for equations that do the same to their operands."""
    key = eqn.primitive, eqn.ctx, tuple(eqn.params.items())
    try:
        hash(key)
    except TypeError:
        return Same(eqn.params)
    return key


def may_differ(eqn: Eqn) -> bool:
    """Whether two runs on the same operands may give different results."""
    return bool(eqn.effects) or eqn.primitive is jax.lax.rng_uniform_p


def has_side_effects(eqn: Eqn) -> bool:
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)
