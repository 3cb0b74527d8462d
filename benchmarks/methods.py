"""Each method of the sparse Hessian, forced, beside its estimate and the automatic choice.

    python benchmarks/methods.py [WORKLOAD ...]

The rates in `prim/sparse/costs.py` are fitted to this. A method is left out if it is estimated at
over 20 times the run of the automatic choice.
"""

import sys
from functools import partial

import long_functions
from sparse_workloads import WORKLOADS as SPARSE
from timing import compiled, interleaved, machine

import prim
from prim.sparse.costs import EXPECTED_CALLS

WORKLOADS = {name: (partial(build, size), None) for name, (build, size, _) in SPARSE.items()} | {
    "shooting_unrolled": (partial(long_functions.shooting, 4, True), None),
    "shooting_loop": (partial(long_functions.shooting, 20, False), None),
    "exponentials": (long_functions.exponentials, None),
    "embedded_atom_rows": (partial(SPARSE["embedded_atom"][0], 10), long_functions.ATOMS),
    "message_passing_rows": (partial(SPARSE["message_passing"][0], 8), long_functions.ATOMS),
}


def compare(name: str) -> None:
    build, rows = WORKLOADS[name]
    f, x = build()
    hessian = lambda method: prim.hessian(f, sparse=True, rows=rows, method=method)
    plan = hessian("auto").plan(x)
    estimates = {e.method: e for e in plan.estimates[max(plan.estimates)] if e.seconds}
    least = estimates[plan.method].seconds.to_run
    methods = [method for method, e in estimates.items() if e.seconds.to_run < 20 * least]
    built = {}
    for method in "auto", *methods:
        try:
            built[method] = compiled(hessian(method), x)
        except ValueError as error:
            print(f"{name:21}{error}")
    runs = interleaved({method: partial(run, x) for method, (run, *_) in built.items()}, 5, 0.05)
    totals = {method: built[method][1] + EXPECTED_CALLS * runs[method] for method in built}
    for method, (_, first, _) in built.items():
        said = f"chose {plan.method}" if method == "auto" else str(estimates[method])[9:]
        print(f"{name:21}{method:9}{first:5.1f} s {1e3 * runs[method]:9.2f} ms   {said}")
    ratios = (times.pop("auto") / min(times.values()) for times in (runs, totals))
    print(
        "{:21}auto over the best: {:.2f} for a run, {:.2f} in all\n".format(name, *ratios),
        flush=True,
    )


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(WORKLOADS):
        sys.exit(f"{__doc__}\nChoose from {', '.join(WORKLOADS)}.")
    print(machine())
    for name in sys.argv[1:] or WORKLOADS:
        compare(name)
