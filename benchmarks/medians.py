"""Run a benchmark three times, each in a fresh process, and print each figure's median.

python benchmarks/medians.py SCRIPT [ARGUMENT ...]
"""

import re
import subprocess
import sys

RUNS = 3
FIGURE = re.compile(r"\d+\.\d+|\d+(?= ms|%)")


def median_line(lines: tuple[str, ...]) -> str:
    """The first run's words, with the median in the place of each measured number."""
    columns = zip(*map(FIGURE.findall, lines), strict=True)
    medians = iter(sorted(column, key=float)[len(lines) // 2] for column in columns)
    return FIGURE.sub(lambda _: next(medians), lines[0])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    runs = [
        subprocess.check_output([sys.executable, *sys.argv[1:]], text=True) for _ in range(RUNS)
    ]
    for lines in zip(*map(str.splitlines, runs), strict=True):
        print(median_line(lines))
