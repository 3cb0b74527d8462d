"""A jaxpr as a picture, drawn by Graphviz."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from prim.graph.calls import call_of
from prim.graph.dataflow import among
from prim.graph.equations import name_of
from prim.graph.types import Eqn, Jaxpr, Literal
from prim.graph.values import selected
from prim.program.listing import constant, type_of

Draw = Callable[..., None]

_LARGEST = 300  # ops; a larger graph is slow to lay out and too dense to read

# Dark text on pale boxes, and grey edges, read the same on a light page and a dark one.
_LINE = "#848d97"
_ROLES = {  # a call's role -> its colour and its name in the legend
    "op": ("#cfe3fa", "forward op"),
    "grad": ("#fde2b8", "grad rule"),
    "double_grad": ("#f5c6dc", "double-grad rule"),
    "tangent": ("#cdeccf", "forward mode"),
    "": ("#eceff1", "JAX primitive"),
}
_NODES = dict(
    shape="box", style="filled,rounded", height="0.3", fontname="Helvetica", fontsize="11"
)


def drawn(jaxpr: Jaxpr, inputs: Sequence[str], outputs: Sequence[str]) -> str | None:
    """An SVG, or None if Graphviz is not installed or the graph is too large."""
    try:
        import graphviz
    except ImportError:
        return None
    if len(jaxpr.eqns) > _LARGEST:
        return None
    dot = graphviz.Digraph(
        graph_attr={"bgcolor": "transparent", "ranksep": "0.3"},
        node_attr={**_NODES, "color": _LINE},
        edge_attr={"color": _LINE, "arrowsize": "0.6"},
    )

    def node(name: str, lines: Sequence[str], colour: str, **style: str) -> None:
        # Graphviz reads backslashes, angle brackets and entities in a label as markup.
        escaped = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
        dot.node(name, graphviz.nohtml("\\n".join(escaped)), fillcolor=colour, **style)

    _add_program(node, dot.edge, jaxpr, inputs, outputs)
    _add_legend(node, dot.edge, set(map(_role, jaxpr.eqns)))
    try:
        return dot.pipe(format="svg", encoding="utf-8", quiet=True)
    except (graphviz.ExecutableNotFound, graphviz.CalledProcessError):
        return None


def _role(eqn: Eqn) -> str:
    call = call_of(eqn)
    return call.role if call and call.role in _ROLES else ""


def _add_program(
    node: Draw, edge: Draw, jaxpr: Jaxpr, inputs: Sequence[str], outputs: Sequence[str]
) -> None:
    producers = {var: f"in{i}" for i, var in enumerate(jaxpr.invars)}
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))

    def connect(atoms: Sequence[Any], name: str) -> list[str]:
        """Draws the edges into a node, and gives the constants that it takes."""
        for source in dict.fromkeys(
            producers[var] for var in selected(atoms, among(atoms, producers))
        ):
            edge(source, name)
        fixed = [a for a in atoms if isinstance(a, Literal) or a in constants]
        return [constant(a.val if isinstance(a, Literal) else constants[a], a.aval) for a in fixed]

    for var, name in zip(jaxpr.invars, inputs):
        node(producers[var], [name, type_of(var.aval)], "white", shape="ellipse")
    for i, eqn in enumerate(jaxpr.eqns):
        fixed = connect(eqn.invars, f"op{i}")
        title = name_of(eqn) + (f"({', '.join(fixed)})" if fixed else "")
        types = " ".join(type_of(var.aval) for var in eqn.outvars)
        node(f"op{i}", [title, types], _ROLES[_role(eqn)][0])
        producers.update(dict.fromkeys(eqn.outvars, f"op{i}"))
    for i, (atom, name) in enumerate(zip(jaxpr.outvars, outputs)):
        lines = [name, *connect([atom], f"out{i}")]
        node(f"out{i}", lines, "white", shape="ellipse", peripheries="2")


def _add_legend(node: Draw, edge: Draw, used: set[str]) -> None:
    roles = [role for role in _ROLES if role in used]
    for role in roles:
        colour, name = _ROLES[role]
        node(f"key{role}", [name], colour, shape="note", style="filled")
    for first, second in itertools.pairwise(roles):
        edge(f"key{first}", f"key{second}", style="invis")
