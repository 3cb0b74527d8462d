"""The `prim` command."""

import argparse
import difflib
import json
import sys
import time
from collections.abc import Sequence
from itertools import zip_longest

from prim.checking.checker import check
from prim.checking.samples import all_samples
from prim.core.op import registry
from prim.program.anatomy import applications, origins, shown


def _op_name(name: str) -> str:
    if name not in all_samples():
        close = difflib.get_close_matches(name, all_samples())
        hint = f"Did you mean {' or '.join(close)}? " if close else ""
        valid = ", ".join(sorted(all_samples()))
        raise argparse.ArgumentTypeError(f"{name!r} is not an op. {hint}Choose from: {valid}")
    return name


def _order(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _check(options: argparse.Namespace) -> int:
    names, results = options.ops or sorted(all_samples()), []
    for done, name in enumerate(names, 1):
        print(f"[{done}/{len(names)}] {name} ", end="", file=sys.stderr, flush=True)
        start, op = time.perf_counter(), registry()[name]
        reports = [
            check(op, *s.args, kwargs=s.kwargs, order=options.order) for s in all_samples()[name]
        ]
        ok = all(report.ok for report in reports)
        print(f"{'ok' if ok else 'FAILED'} ({time.perf_counter() - start:.1f} s)", file=sys.stderr)
        results.append({"op": name, "ok": ok, "samples": [r.to_dict()["rows"] for r in reports]})
        for report in reports:
            if not options.json and (not report.ok or len(names) == 1):
                print(report, end="\n\n", flush=True)
    failed = [str(result["op"]) for result in results if not result["ok"]]
    if options.json:
        print(json.dumps({"ok": not failed, "order": options.order, "ops": results}, indent=1))
    else:
        summary = f"{len(names) - len(failed)} of {len(names)} ops pass at order {options.order}"
        print(f"{summary}. Failed: {', '.join(failed)}" if failed else summary)
    return 1 if failed else 0


def _show(options: argparse.Namespace) -> int:
    op = registry()[options.op]
    calls = applications(op, *all_samples()[options.op][0])
    forward, *rules = map(shown, calls)
    print(forward)
    if not rules:
        print(f"\n{op.name} {'takes its rules from these ops' if op.wrt else 'has no derivative'}.")
    for role, origin, rule in zip_longest(("grad", "double_grad"), origins(op, calls), rules):
        note = f"# {op.name}_{role} {origin.value}."
        print(f"\n{rule}\n{note}" if rule else note)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="prim", description="Inspect prim's ops and their rules.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    about = "compare derivatives with jax.grad and finite differences; exit 1 on a failure"
    checker = commands.add_parser("check", help=about, description=about)
    checker.add_argument("ops", nargs="*", type=_op_name, metavar="OP", help="by default, all")
    checker.add_argument("--order", type=_order, default=2, metavar="N", help="by default, 2")
    checker.add_argument("--json", action="store_true", help="print the results as JSON")
    checker.set_defaults(run=_check)
    about = "print an op and its rules as simpler ops, and how each rule came about"
    show = commands.add_parser("show", help=about, description=about)
    show.add_argument("op", type=_op_name, metavar="OP")
    show.set_defaults(run=_show)
    options = parser.parse_args(argv)
    return options.run(options)
