"""Every call that a released version took is still taken. `cases/released.txt` lists them."""

import functools
import inspect
from pathlib import Path

import pytest

import composite_rules
import prim
from prim import cli

LINES = (Path(__file__).parent / "cases" / "released.txt").read_text().splitlines()


def breaks(line):
    path, opening, rest = line.partition("(")
    package, *names = path.split(".")
    module = {"prim": prim, "composite_rules": composite_rules}[package]
    found = functools.reduce(lambda x, name: getattr(x, name, None), names, module)
    if found is None or names[0] not in module.__all__:
        return True
    if not opening:
        return False
    released = eval(f"lambda {rest[:-1]}: None")
    old, new = (list(inspect.signature(f).parameters.values()) for f in (released, found))
    by_name = {p.name: p.replace(annotation=p.empty) for p in new}
    positional = [p.name for p in old if p.kind < p.KEYWORD_ONLY]
    added = [p for p in new if p.name not in {p.name for p in old}]
    return (
        any(by_name.get(p.name) != p for p in old)
        or [p.name for p in new[: len(positional)]] != positional
        or any(p.default is p.empty for p in added)
    )


def test_names_and_signatures():
    assert len(LINES) > 500 and not list(filter(breaks, LINES))


@pytest.mark.parametrize(
    "line", ["prim.gone(x)", "prim.tanh(y)", "prim.add(x)", "prim.derivative(f, order=2)"]
)
def test_a_break_is_noticed(line):
    assert breaks(line)


def test_flags():
    assert cli.main(["check", "exp", "--order", "1", "--json"]) == cli.main(["show", "exp"]) == 0
