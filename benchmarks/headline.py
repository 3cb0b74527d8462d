"""Every workload of the README's plot, beside its peers.

    python benchmarks/headline.py [WORKLOAD ...] [--plot FILE]

Each family's own script has more options.
"""

import argparse
import logging

import high_order
import pinns
import sparse_hessians
import wave_functions
from timing import Race, machine

FAMILIES = {
    "Sparse Hessians": sparse_hessians,
    "Training on an operator": high_order,
    "PINNs with structure": pinns,
    "Kinetic energies": wave_functions,
}


def plot(results: dict[str, Race], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, panel = plt.subplots(figsize=(7.5, 1 + 0.24 * len(results)), layout="constrained")
    for title, family in FAMILIES.items():
        if names := [name for name in results if name in family.WORKLOADS]:
            gains = [results[name].speed_up for name in names]
            panel.barh(names, [gain - 1 for gain in gains], left=1, label=title)
            for name, gain in zip(names, gains, strict=True):
                label = f" {gain:.{int(gain < 10)}f}× {results[name].peer}"
                panel.text(max(gain, 1), name, label, va="center", fontsize=8)
    panel.set(xscale="log", xlabel=f"Speed-up over the best peer ({machine()})")
    panel.set_xlim(0.8, 8 * max(result.speed_up for result in results.values()))
    panel.invert_yaxis()
    panel.spines[["top", "right"]].set_visible(False)
    panel.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    families = {name: family for family in FAMILIES.values() for name in family.WORKLOADS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(families))
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(families):
        parser.error(f"there is no {unknown.pop()}. Choose from {', '.join(families)}.")
    logging.disable(logging.WARNING)  # folx logs each of its fallbacks
    print(machine())
    results = {name: families[name].measure(name) for name in options.names or families}
    if options.plot:
        plot({name: result for name, result in results.items() if result.peer}, options.plot)


if __name__ == "__main__":
    main()
