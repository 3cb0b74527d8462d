"""Imports point one way, between the packages and between the modules of each."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Each package imports only from those on earlier lines.
LAYERS = [
    ["prim.graph"],
    ["prim.core", "prim.host"],
    ["prim.ops"],
    ["composite_rules", "prim.rewriting", "prim.program"],
    ["prim.taylor", "prim.sparse"],
    ["prim.factorization"],
    ["prim.solvers", "prim.checking"],
    ["prim.cli"],
]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("prim", "composite_rules")
    for path in (ROOT / package).rglob("*.py")
}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def place(module):
    """Its layer and its package. The top of `prim` is above them all."""
    for layer, packages in enumerate(LAYERS):
        for package in packages:
            if f"{module}.".startswith(f"{package}."):
                return layer, package
    assert module in ("prim", "prim.__main__"), f"{module} is in no layer"
    return len(LAYERS), "prim"


def test_a_package_imports_only_from_below():
    pairs = [(module, other) for module in MODULES for other in imports(module)]
    assert len(pairs) > 500
    assert not [(a, b) for a, b in pairs if place(a) != place(b) and place(a)[0] <= place(b)[0]]


def test_no_circle():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES})
    assert set(order.static_order()) == set(MODULES)


SPARSE = """limits costs indices blocks tiling lowering pattern linear_maps coloring per_example
compressed while_loops assembly choice results orders rows plan matrices low_rank api""".split()


def test_sparse_reads_from_top_to_bottom():
    row = lambda module: SPARSE.index(module.split(".")[2])
    parts = [module for module in MODULES if module.startswith("prim.sparse.")]
    assert not [(a, b) for a in parts for b in imports(a) if b in parts and row(b) > row(a)]
