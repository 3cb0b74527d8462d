"""Make, run and simplify jaxprs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from prim.core import compat
from prim.core.compat import Aval
from prim.core.dataflow import variables, zero_test
from prim.core.values import Mask, Values, compact, narrowed, present, selected, spread

Apply = Callable[[JaxprEqn, Values], Sequence[Any]]
Expansion = Callable[[JaxprEqn], ClosedJaxpr | None]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> Values:
    """Run one equation on new operands."""
    if eqn.primitive.name == "custom_vjp_call":
        operands = list(map(_as_jax_array, operands))
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _as_jax_array(x: Any) -> Any:
    """Opening a `jit` can hand a custom rule a NumPy constant, which a tracer cannot index."""
    if isinstance(x, jax.Array) or not getattr(x, "ndim", 0):
        return x
    with jax.ensure_compile_time_eval():
        return jax.device_put(x)


class Environment(dict[Var, Any]):
    """The values of a jaxpr's variables. It starts with those of the constants and the inputs."""

    def __init__(self, jaxpr: ClosedJaxpr, args: Sequence[Any]) -> None:
        super().__init__(zip(jaxpr.constvars, jaxpr.consts))
        self.update(zip(jaxpr.invars, args, strict=True))

    def read(self, atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else self[atom]

    def run(self, jaxpr: ClosedJaxpr, apply: Apply = bind) -> Values:
        for eqn in jaxpr.eqns:
            self.update(zip(eqn.outvars, apply(eqn, list(map(self.read, eqn.invars)))))
        return list(map(self.read, jaxpr.outvars))


def evaluate(jaxpr: ClosedJaxpr, args: Sequence[Any], apply: Apply = bind) -> Values:
    """Run a jaxpr, giving each equation and its operands to `apply`."""
    return Environment(jaxpr, args).run(jaxpr, apply)


def jit_body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """The body of an equation that only groups other equations."""
    if eqn.primitive.name == "jit" and not compat.pins_sharding(eqn):
        return eqn.params["jaxpr"]
    if eqn.primitive.name in ("closed_call", "call"):
        return compat.closed(eqn.params["call_jaxpr"])
    return None


def inline(jaxpr: ClosedJaxpr, expand: Expansion = jit_body) -> ClosedJaxpr:
    """Replace each equation for which `expand` gives a body by that body, and so on within it."""
    if all(expand(eqn) is None for eqn in jaxpr.eqns):
        return jaxpr
    constants: dict[Var, Any] = {}
    eqns: list[JaxprEqn] = []

    def splice(body: ClosedJaxpr, operands: Sequence[Any], source: Any) -> list[Any]:
        names = dict(zip(body.invars, operands))
        for var, value in zip(body.constvars, body.consts):
            names[var] = Var(var.aval)
            constants[names[var]] = value

        def rename(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in body.eqns:
            inner, where = expand(eqn), source or eqn.source_info
            if inner is None:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(
                    eqn.replace(invars=rename(eqn.invars), outvars=results, source_info=where)
                )
            else:  # a library body was traced once, at some other line of the user's
                shared = eqn.primitive.name != "jit" or is_library(inner)
                results = splice(inner, rename(eqn.invars), where if shared else source)
            names.update(zip(eqn.outvars, results))
        return rename(body.outvars)

    outvars = splice(jaxpr, jaxpr.invars, None)
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, outvars, eqns)


def is_library(jaxpr: ClosedJaxpr) -> bool:
    """Whether the jaxpr is the trace of one of JAX's own functions."""
    return (jaxpr.jaxpr.debug_info.func_filename or "").startswith(jax.__path__[0])


def prune(jaxpr: ClosedJaxpr, outputs: Mask | None = None) -> ClosedJaxpr:
    """Keep the chosen outputs and the equations that lead to them. Every input stays."""
    outvars = [atom for i, atom in enumerate(jaxpr.outvars) if outputs is None or outputs[i]]
    needed, eqns = set(variables(outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if has_side_effects(eqn) or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            eqns.append(eqn)
    constants = {var: c for var, c in zip(jaxpr.constvars, jaxpr.consts) if var in needed}
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, outvars, eqns[::-1])


def without_tracers(jaxpr: ClosedJaxpr) -> tuple[ClosedJaxpr, Values]:
    """The jaxpr with the tracers it closes over as its first inputs, and those tracers."""
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))
    traced = [var for var, value in constants.items() if isinstance(value, jax.core.Tracer)]
    tracers = [constants.pop(var) for var in traced]
    invars = [*traced, *jaxpr.invars]
    return compat.build_jaxpr(jaxpr, constants, invars, jaxpr.outvars, jaxpr.eqns), tracers


class Same:
    """Stands for an unhashable object in a key, and keeps it alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def identity(eqn: JaxprEqn) -> Any:
    """A key that is equal for equations that do the same to their operands."""
    key = eqn.primitive, tuple(eqn.params.items())
    try:
        hash(key)
    except TypeError:
        return Same(eqn.params)
    return key


def has_side_effects(eqn: JaxprEqn) -> bool:
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


@dataclass(frozen=True, eq=False)
class Traced:
    """A function of flat values, traced once. Its absent inputs and outputs are None."""

    jaxpr: ClosedJaxpr
    inputs: Mask
    outputs: Mask

    def __call__(self, *args: Any) -> Values:
        return spread(evaluate(self.jaxpr, selected(args, self.inputs)), self.outputs)

    def without_zeros(self, first: int = 0) -> "Traced":
        """The same function, with None for each output from `first` on that is filled with 0."""
        is_zero = zero_test(self.jaxpr)
        nonzero = tuple(i < first or not is_zero(a) for i, a in enumerate(self.jaxpr.outvars))
        if all(nonzero):
            return self
        outputs = narrowed(self.outputs, nonzero)
        return Traced(prune(self.jaxpr, nonzero), self.inputs, outputs)


def trace(f: Callable[..., Sequence[Any]], avals: Sequence[Aval | None]) -> Traced:
    """Trace f to a flat jaxpr with no dead code."""
    inputs, outputs = present(avals), list[bool]()

    def traced(*args: Any) -> Values:
        results = f(*spread(args, inputs))
        outputs.extend(present(results))
        return compact(results)

    jaxpr = jax.make_jaxpr(traced)(*compact(avals))
    return Traced(prune(inline(jaxpr)), inputs, tuple(outputs))
