"""Compare prim with plain JAX on many seeds, in a process for each core.

python tests/fuzz formulas 0 1000
python tests/fuzz programs 0 1000
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(200_000, 50, 100)  # tracing makes many objects, and few cycles


def failure(kind, seed):
    try:
        importlib.import_module(kind).check(seed)
    except Exception as error:
        return f"seed {seed}: {' '.join(traceback.format_exception_only(error)[0].split())[:300]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["formulas", "programs"])
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    seeds, failed = range(options.start, options.stop), 0
    with multiprocessing.get_context("fork").Pool(options.processes, maxtasksperchild=100) as pool:
        for message in filter(None, pool.imap_unordered(partial(failure, options.kind), seeds)):
            failed += 1
            print(message, flush=True)
    print(f"{len(seeds) - failed} passed, {failed} failed")
    sys.exit(bool(failed))
