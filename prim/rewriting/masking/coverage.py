"""Entries that reach the result in every run, as far as shapes and constant indices show.

`split` and `x[0], x[1]` select, but together they may discard nothing, and the layers before
`net(x)[0]` are used whole. Such values need no mask.
"""

import numpy as np

from prim.graph import index_maps
from prim.graph.batch_axes import batch_axes_of
from prim.graph.constants import Constants
from prim.graph.dataflow import shape_of
from prim.graph.equations import traits_of
from prim.graph.linearity import data_places
from prim.graph.traits import Layout
from prim.graph.types import Eqn


def covered(eqn: Eqn, i: int, result: int, sure: np.ndarray, constants: Constants) -> np.ndarray:
    """The entries of the i-th operand behind these of one result. Each broadcasts to its value."""
    shape, out = shape_of(eqn.invars[i]), shape_of(eqn.outvars[result])
    layout = traits_of(eqn).layout
    is_fixed = all(isinstance(n, int) and n for n in (*shape, *out))
    if (
        not is_fixed
        or not sure.any()
        or layout not in (Layout.ENTRYWISE, Layout.ROWS, Layout.MOVES)
    ):
        return np.zeros((), bool)
    if (batch_axes := batch_axes_of(eqn)[result].get(i)) is None:
        return np.zeros((), bool)
    sure = sure.reshape((1,) * (len(out) - sure.ndim) + sure.shape)
    if layout is not Layout.MOVES:
        pairs = sorted(batch_axes)
        rows = sure.any(tuple(b for b in range(len(out)) if b not in dict(batch_axes)))
        rows = rows.transpose(np.argsort([a for _, a in pairs]).astype(int))
        return np.expand_dims(rows, tuple(set(range(len(shape))) - {a for _, a in pairs}))
    if not all(x in constants for j, x in enumerate(eqn.invars) if j not in data_places(eqn)):
        return np.zeros((), bool)
    coordinates, valid = index_maps.origins(eqn, i, constants.value, result)
    chosen = sure & valid
    varies = lambda array, b: np.ndim(array) and np.shape(array)[b - len(out)] != 1
    whole = {
        a for b, a in batch_axes if sum(bool(varies(c, b)) for c in (*coordinates, chosen)) == 1
    }
    seen = np.zeros([1 if a in whole else n for a, n in enumerate(shape)], bool)
    index = [np.int32(0) if a in whole else c for a, c in enumerate(coordinates)]
    chosen, *at = np.broadcast_arrays(chosen, *index)
    seen[tuple(c[chosen] for c in at)] = chosen.any()
    return index_maps.narrowest(seen)
