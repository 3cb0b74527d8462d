"""Run the corpus in a process for each core, and list what disagrees with plain JAX.

python tests/corpus
python tests/corpus --seed 1 --only linalg
"""

import argparse
import importlib
import multiprocessing
import os
import re
import sys
from collections import Counter
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("", "fuzz")]

import comparison  # noqa: E402

if __name__ == "__main__":
    os.environ["JAX_ENABLE_X64"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="which tool meets which context")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--stop", type=int)
    parser.add_argument("--processes", type=int)
    options, counts = parser.parse_args(), Counter()
    cases = [case for case in comparison.cases(options.seed) if re.search(options.only, str(case))]
    cases = sorted(cases[options.start : options.stop])  # one function's cases share compilations
    with multiprocessing.get_context("spawn").Pool(
        options.processes, importlib.import_module, ["conftest"], 30
    ) as pool:
        for case, compared, message in pool.imap_unordered(comparison.outcome, cases, 3):
            counts.update(calls=len(case.names), compared=compared, failures=bool(message))
            if message:
                print(case, message, flush=True)
            print(f"{counts['calls']} calls", end="\r", file=sys.stderr)
    print(f"{len(cases)} programs:", *(f"{count} {what}" for what, count in counts.items()))
    sys.exit(counts["failures"] > 0)
