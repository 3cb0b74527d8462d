"""Go through a jaxpr and its bodies: to list the equations, to open some, or to replace some."""

from collections.abc import Callable, Container, Iterator, Sequence

from jax.extend import source_info_util

from prim.graph import bodies, compat, jaxprs
from prim.graph.bodies import CONTROL, bodies_of, form_of, is_group
from prim.graph.traits import Form
from prim.graph.types import Atom, Eqn, Jaxpr, Literal, Value, Values, Var

# The results that replace an equation's, or None to leave it as it is.
Handler = Callable[[Eqn, Values], Sequence[Value] | None]

ALL = frozenset(Form)
ALL_BUT_CALLS = ALL - {Form.CALL}


def equations(jaxpr: Jaxpr, into: Container[Form] = ALL_BUT_CALLS) -> Iterator[Eqn]:
    """Every equation, each followed by those in its bodies if it has one of these forms."""
    for eqn in jaxpr.eqns:
        yield eqn
        if form_of(eqn) in into:
            for body in bodies_of(eqn):
                yield from equations(body, into)


def splice(jaxpr: Jaxpr, opens: Callable[[Eqn], bool] = is_group) -> Jaxpr:
    """Replace each equation that `opens` chooses by its body, and so on within that."""
    if not any(map(opens, jaxpr.eqns)):
        return jaxpr
    constants: dict[Var, Value] = {}
    eqns: list[Eqn] = []

    def visit(
        body: Jaxpr, operands: Sequence[Atom], source: source_info_util.SourceInfo | None
    ) -> list[Atom]:
        names = dict(zip(body.invars, operands))
        for var, value in zip(body.constvars, body.consts):
            names[var] = Var(var.aval)
            constants[names[var]] = value

        def rename(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in body.eqns:
            where = source or eqn.source_info
            if opens(eqn):  # an op's or a library's body was traced once, at some other line
                shared = not is_group(eqn) or bodies.is_named_by_jax(eqn)
                results = visit(bodies_of(eqn)[0], rename(eqn.invars), where if shared else source)
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                eqns.append(
                    eqn.replace(invars=rename(eqn.invars), outvars=results, source_info=where)
                )
            names.update(zip(eqn.outvars, results))
        return rename(body.outvars)

    outvars = visit(jaxpr, jaxpr.invars, None)
    return compat.build_jaxpr(jaxpr, constants, jaxpr.invars, outvars, eqns)


def inline(jaxpr: Jaxpr, opens: Callable[[Eqn], bool] = is_group) -> Jaxpr:
    """The same, with no dead code."""
    return jaxprs.dce(splice(jaxpr, opens))


def descend(eqn: Eqn, operands: Values, run: bodies.Run) -> Values:
    """Run an equation. If it is control flow, `run` runs its bodies."""
    if form_of(eqn) in CONTROL:
        return bodies.rebuild(eqn, operands, run)
    bodies.warn_if_sealed(eqn)
    return jaxprs.bind(eqn, operands)


def walk(jaxpr: Jaxpr, args: Sequence[Value], handler: Handler) -> Values:
    """Run a jaxpr, offering every equation to the handler, inside control flow too."""

    def apply(eqn: Eqn, operands: Values) -> Sequence[Value]:
        results = handler(eqn, operands)
        if results is not None:
            return results
        return descend(eqn, operands, lambda body, xs: walk(body, xs, handler))

    return jaxprs.evaluate(jaxpr, args, jaxprs.keeping_sources(apply))
