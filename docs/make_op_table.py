"""Write docs/ops.md from the registry: python docs/make_op_table.py"""

from pathlib import Path

import prim
from prim.checking.samples import all_samples
from prim.core.binding import Application
from prim.graph import walker
from prim.graph.calls import call_of
from prim.program.anatomy import applications

INTRODUCTION = """\
# Ops

Each op is `prim.<name>`, with PaddlePaddle's arguments, and `help(prim.<name>)` gives its formula.
Its rules are `composite_rules.<name>_grad` and `composite_rules.<name>_double_grad`.
`prim show <name>` prints them in full.

"Keeps" is what the backward pass holds on to. The last two columns list the ops that each rule
calls; "jnp" stands for `jax.numpy` arithmetic. A name that starts with an underscore is a private
helper: `_derivative` and `_partial` are closed forms of a derivative of any order. A composite has
the rules of its parts.

`python docs/make_op_table.py` writes this page from the registry.
"""


def parts(call: Application) -> str:
    names = {c.name if (c := call_of(eqn)) else "" for eqn in walker.equations(call.body())}
    if not call.out_keys:
        return "zero"
    return ", ".join(f"`{name}`" if name else "jnp" for name in sorted(names)) or "identity"


def row(op: prim.Op) -> str:
    if not op.wrt:
        return f"| `{op.name}` | no derivative | | | |"
    forward, *rules = applications(op, *all_samples()[op.name][0])
    if not rules:
        return f"| `{op.name}` | composite | | {parts(forward)} | |"
    needs = forward.site.needs("grad")
    kept = (
        ", ".join(name for name in (*forward.site.op.signature.inputs, "out") if name in needs)
        or "nothing"
    )
    grad, double_grad = [*map(parts, rules), "zero"][:2]
    return f"| `{op.name}` | {op.kind or ''} | {kept} | {grad} | {double_grad} |"


def page() -> str:
    families: dict[str, list[str]] = {}
    for name in sorted(all_samples()):
        op = prim.registry()[name]
        families.setdefault(op.__module__.rpartition(".")[2], []).append(row(op))
    head = "| Op | Kind | Keeps | Grad rule | Double-grad rule |\n|---|---|---|---|---|\n"
    title = lambda family: f"\n## {family.replace('_', ' ').capitalize()}\n\n"
    tables = (title(f) + head + "\n".join(rows) + "\n" for f, rows in sorted(families.items()))
    return INTRODUCTION + "".join(tables)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
