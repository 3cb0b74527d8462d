"""A jaxpr as a picture, drawn by Graphviz."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Literal

from prim.core.primitive import call_of
from prim.program.listing import constant, type_of
from prim.rewriting.structure import name_of

_LARGEST = 300  # ops; a larger graph is slow to lay out and too dense to read

# Dark text on pale boxes, and grey edges, read the same on a light page and a dark one.
_COLOURS = {"op": "#cfe3fa", "grad": "#fde2b8", "double_grad": "#f5c6dc", "tangent": "#cdeccf"}
_LEGEND = {
    "op": "forward op",
    "grad": "grad rule",
    "double_grad": "double-grad rule",
    "tangent": "forward mode",
}
_PLAIN, _LINE = "#eceff1", "#848d97"


def drawn(jaxpr: ClosedJaxpr, inputs: Sequence[str], outputs: Sequence[str]) -> str | None:
    """An SVG, or None if Graphviz is not installed or the graph is too large."""
    try:
        import graphviz
    except ImportError:
        return None
    if len(jaxpr.eqns) > _LARGEST:
        return None
    font = {"fontname": "Helvetica", "fontsize": "11"}
    dot = graphviz.Digraph(
        graph_attr={"bgcolor": "transparent", "ranksep": "0.3"},
        node_attr={
            "shape": "box",
            "style": "filled,rounded",
            "color": _LINE,
            "height": "0.3",
            **font,
        },
        edge_attr={"color": _LINE, "arrowsize": "0.6"},
    )

    def node(name: str, lines: Sequence[str], colour: str, **style: str) -> None:
        # Graphviz reads backslashes, angle brackets and entities in a label as markup.
        escaped = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
        dot.node(name, graphviz.nohtml("\\n".join(escaped)), fillcolor=colour, **style)

    makers: dict[Any, str] = {}
    for i, (var, name) in enumerate(zip(jaxpr.invars, inputs)):
        makers[var] = f"in{i}"
        node(makers[var], [name, type_of(var.aval)], "white", shape="ellipse")
    constants = dict(zip(jaxpr.constvars, jaxpr.consts))

    def connect(atoms: Sequence[Any], name: str) -> list[str]:
        """Draws the edges into a node, and gives the constants that it takes."""
        sources = [makers[a] for a in atoms if not isinstance(a, Literal) and a in makers]
        dot.edges((source, name) for source in dict.fromkeys(sources))
        fixed = [a for a in atoms if isinstance(a, Literal) or a in constants]
        return [constant(a.val if isinstance(a, Literal) else constants[a], a.aval) for a in fixed]

    roles = []
    for i, eqn in enumerate(jaxpr.eqns):
        role = call.role if (call := call_of(eqn)) else ""
        fixed = connect(eqn.invars, f"op{i}")
        title = name_of(eqn) + (f"({', '.join(fixed)})" if fixed else "")
        node(
            f"op{i}",
            [title, " ".join(type_of(v.aval) for v in eqn.outvars)],
            _COLOURS.get(role, _PLAIN),
        )
        makers.update(dict.fromkeys(eqn.outvars, f"op{i}"))
        roles.append(role)
    for i, (atom, name) in enumerate(zip(jaxpr.outvars, outputs)):
        node(
            f"out{i}",
            [name, *connect([atom], f"out{i}")],
            "white",
            shape="ellipse",
            peripheries="2",
        )
    keys = [role for role in ("op", "grad", "double_grad", "tangent", "") if role in roles]
    for role in keys:
        node(
            f"key{role}",
            [_LEGEND.get(role, "JAX primitive")],
            _COLOURS.get(role, _PLAIN),
            shape="note",
            style="filled",
        )
    for first, second in zip(keys, keys[1:]):
        dot.edge(f"key{first}", f"key{second}", style="invis")
    try:
        return dot.pipe(format="svg", encoding="utf-8", quiet=True)
    except (graphviz.ExecutableNotFound, graphviz.CalledProcessError):
        return None
