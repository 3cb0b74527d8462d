"""Resizing along one axis, as a sparse matrix that is known while tracing."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.graph.values import add_all
from prim.ops._along_axis import with_size

_UNROLLED = 32  # with more taps than this, one gather takes them all


class Taps(NamedTuple):
    """`out[i] = sum over t of weights[i, t] * x[sources[i, t]]`, along an axis of this size."""

    axis: int
    size: int
    sources: np.ndarray
    weights: np.ndarray

    def transposed(self) -> "Taps":
        rows, columns, weights = self._entries()
        return _packed(self.axis, (self.size, len(self.sources)), columns, rows, weights)

    def merged(self) -> "Taps":
        """The same map, with each source once in a row and no more taps than it needs."""
        return _packed(self.axis, (len(self.sources), self.size), *self._entries())

    def _entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rows, taps = np.nonzero(self.weights)
        return rows, self.sources[rows, taps], self.weights[rows, taps]

    def __call__(self, x: Array) -> Array:
        if self.sources.shape[1] > _UNROLLED:
            return self._term(x, self.sources, self.weights).sum(self.axis + 1)
        return add_all(self._term(x, *tap) for tap in zip(self.sources.T, self.weights.T))

    def _term(self, x: Array, sources: np.ndarray, weights: np.ndarray) -> Array:
        others = tuple(
            a for a in range(x.ndim + sources.ndim - 1) if not 0 <= a - self.axis < sources.ndim
        )
        numbers = lax.GatherDimensionNumbers(others, (self.axis,), (self.axis,))
        sizes, starts = with_size(x.shape, self.axis, 1), sources[..., None].astype(np.int32)
        taken = lax.gather(x, starts, numbers, sizes, mode="promise_in_bounds")
        weights = np.expand_dims(weights, others)
        term = taken if np.isin(weights, (0, 1)).all() else taken * weights.astype(x.dtype)
        return term if weights.all() else jnp.where(weights != 0, term, 0)  # 0 * inf is NaN


def _packed(
    axis: int, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> Taps:
    """From a matrix's entries. A short row repeats its last source, with a weight of 0."""
    places, which = np.unique(rows * shape[1] + columns, return_inverse=True)
    counts = np.bincount(places // shape[1], minlength=shape[0])[:, None]
    taps = np.arange(int(counts.max(initial=1)))
    entries = np.maximum(np.cumsum(counts, 0) - counts + np.minimum(taps, counts - 1), 0)
    weights = np.where(taps < counts, np.bincount(which, values)[entries], 0)
    return Taps(axis, shape[1], places[entries] % shape[1], weights)


def resized(x: Array, each: list[Taps]) -> Array:
    """Along each axis in turn. Inner axes cost most, so they go when the array is smallest."""
    order = lambda taps: taps.axis if len(taps.sources) < taps.size else 2 * x.ndim - taps.axis
    stored = lax.optimization_barrier  # or XLA would redo a step for each tap of the next
    for step, taps in enumerate(sorted(each, key=order)):
        if taps.sources.shape[1] <= 2:
            x = taps(x)
        elif taps.axis < x.ndim - 1:
            x = taps(stored(x) if step else x)
        else:  # whole rows are gathered much faster than single entries
            x = stored(x) if step else x
            x = stored(taps._replace(axis=x.ndim - 2)(stored(x.mT))).mT
    return x


def nearest(size: int, count: int, step: float) -> tuple[np.ndarray, np.ndarray]:
    """In float32, as Paddle does it: that decides where a position is almost a whole number."""
    positions = np.float32(step) * np.arange(count, dtype=np.float32)
    return np.minimum(positions.astype(int), size - 1)[:, None], np.ones((count, 1))


def area(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the pixels that each new pixel touches."""
    i = np.arange(count)[:, None]
    starts, stops = i * size // count, -(-(i + 1) * size // count)
    sources = starts + np.arange((stops - starts).max())
    return sources, (sources < stops) / (stops - starts)


def _kernel(distance: np.ndarray, slope: float | None) -> np.ndarray:
    """The triangle, or Keys's cubic with this slope at a distance of 1."""
    d = np.abs(distance)
    if slope is None:
        return np.maximum(1 - d, 0)
    inner = (d - 1) * ((slope + 2) * d * d - d - 1)
    return np.where(d < 1, inner, np.where(d < 2, slope * (d - 1) * (d - 2) ** 2, 0))


def interpolated(size: int, positions: np.ndarray, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """Past its ends, the axis repeats its last pixel."""
    radius = 2 if cubic else 1
    sources = np.floor(positions).astype(int)[:, None] + np.arange(1 - radius, 1 + radius)
    weights = _kernel(sources - positions[:, None], -0.75 if cubic else None)
    return np.clip(sources, 0, size - 1), weights


def filtered(size: int, count: int, step: float, cubic: bool) -> tuple[np.ndarray, np.ndarray]:
    """With the kernel as wide as the new pixels, and normalised over the pixels that exist."""
    positions, width = step * (np.arange(count)[:, None] + 0.5) - 0.5, max(step, 1)
    radius = int(np.ceil((2 if cubic else 1) * width))
    sources = np.floor(positions).astype(int) + np.arange(1 - radius, 1 + radius)
    weights = _kernel((sources - positions) / width, -0.5 if cubic else None)
    weights = np.where((sources >= 0) & (sources < size), weights, 0)
    totals = weights.sum(1, keepdims=True)
    return sources, weights / np.where(totals == 0, 1, totals)
