"""Group a pattern's columns so that one product gives the entries of a whole group."""

import numpy as np

from prim.sparse.indices import table


def greedy(rows: np.ndarray, columns: np.ndarray, count: int) -> np.ndarray:
    """A colour for each of `count` columns, such that no row has two entries of one colour."""
    if not len(rows):
        return np.zeros(count, np.int32)
    least, own = int(np.bincount(rows).max()), np.arange(count, dtype=np.int32)
    if 2 * least > count:
        return own
    if np.diff(np.sort(rows * least + columns % least)).all():  # as for a band, or for blocks
        return own % least
    order, starts, sizes = table(columns, count)
    taken, found, by_column = [0] * (int(rows.max()) + 1), [], rows[order]
    for start, size in zip(starts.tolist(), sizes.tolist()):  # greedily, with a bit for a colour
        some, used = by_column[start : start + size].tolist(), 0
        for row in some:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in some:
            taken[row] |= free
        found.append(free.bit_length() - 1)
    return np.array(found, np.int32)


def long_rows(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The entries to take from transposed products, if that saves half: those of the long rows."""
    lengths = np.bincount(rows)[rows]
    best, passes = np.zeros(len(rows), bool), lengths.max(initial=0) / 2 - 4
    for most in 4 ** np.arange(16) - 1:
        if most >= passes:
            break
        is_long = lengths > most
        needed = lengths[~is_long].max(initial=0) + np.bincount(columns[is_long]).max()
        best, passes = (is_long, needed) if needed < passes else (best, passes)
    return best
