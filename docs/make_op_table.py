"""Write docs/ops.md from the registry: python docs/make_op_table.py"""

from collections import Counter
from pathlib import Path

import prim
from prim.checking.samples import all_samples
from prim.core.binding import Application
from prim.graph import walker
from prim.graph.calls import call_of
from prim.program.anatomy import Origin, applications, origins

INTRODUCTION = """\
# Ops

Each op is `prim.<name>`, with PaddlePaddle's arguments, and `help(prim.<name>)` gives its formula.
If it has a derivative, its rules are `composite_rules.<name>_grad` and
`composite_rules.<name>_double_grad`. `prim show <name>` prints them in full.

Not every op has rules of its own. Each rule is marked with how it came about:

| Mark | The rule | Grad rules | Double-grad rules |
|---|---|---|---|
{legend}

"Keeps" is what the backward pass holds on to. After its mark come the ops that a rule calls, or
that a composite is made of; "jnp" stands for `jax.numpy` arithmetic. A name that starts with an
underscore is a private helper, which has rules too.

`python docs/make_op_table.py` writes this page from the registry.
"""

MARKS = {
    Origin.HAND: ("hand", "Is written by hand for this op."),
    Origin.CLOSED_FORM: (
        "closed form",
        "Multiplies by a formula for the derivative of any order, `_derivative` or `_partial`.",
    ),
    Origin.COMPOSITE: (
        "composite",
        "Comes from differentiating the composite: the chain of its parts' rules, or of JAX's.",
    ),
    Origin.ZERO: ("zero", "Is zero, as for an op that is constant between its jumps."),
    Origin.NONE: ("none", "Does not exist: the op has no derivative."),
}


def cell(origin: Origin, call: Application | None) -> str:
    mark = MARKS[origin][0]
    if call is None or origin in (Origin.ZERO, Origin.NONE):
        return mark
    names = {c.name if (c := call_of(eqn)) else "" for eqn in walker.equations(call.body())}
    parts = ", ".join(f"`{name}`" if name else "jnp" for name in sorted(names))
    return f"{mark}: {parts or 'identity'}"


def row(op: prim.Op, calls: list[Application], found: list[Origin]) -> str:
    forward, *rules = calls
    kept = ""
    if rules:
        names, needs = (*forward.site.op.signature.inputs, "out"), forward.site.needs("grad")
        kept = ", ".join(name for name in names if name in needs) or "nothing"
    grad, double_grad = map(cell, found, [*(rules or calls), None])
    return f"| `{op.name}` | {op.kind or ''} | {kept} | {grad} | {double_grad} |"


def page() -> str:
    families: dict[str, list[str]] = {}
    grads, double_grads = Counter[Origin](), Counter[Origin]()
    for name, samples in sorted(all_samples().items()):
        op = prim.registry()[name]
        calls = applications(op, *samples[0])
        found = origins(op, calls)
        grads[found[0]] += 1
        double_grads[found[1]] += 1
        families.setdefault(op.__module__.rpartition(".")[2], []).append(row(op, calls, found))
    legend = "\n".join(
        f"| {mark} | {meaning} | {grads[origin]} | {double_grads[origin]} |"
        for origin, (mark, meaning) in MARKS.items()
    )
    head = "| Op | Kind | Keeps | Grad rule | Double-grad rule |\n|---|---|---|---|---|\n"
    title = lambda family: f"\n## {family.replace('_', ' ').capitalize()}\n\n"
    tables = (title(f) + head + "\n".join(rows) + "\n" for f, rows in sorted(families.items()))
    return INTRODUCTION.format(legend=legend) + "".join(tables)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
