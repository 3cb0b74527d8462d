"""Central differences that choose their own step, and know how far to trust it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_STEPS = (1e-3, 1e-5, 1e-7, 1e-9)
_FLOAT32_STEPS = (2.0**-5, 2.0**-8)
_GOOD_ENOUGH = 1e-7


def central(
    f: Callable[[list[Any]], Sequence[Any]],
    point: Sequence[Any],
    direction: Sequence[Any],
    eps: float,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The derivative of each of f's results along a direction, and a bound on each entry's error.

    Each entry takes the step with the smallest bound. At a kink no step has a small one.
    """

    def at(step: float) -> list[np.ndarray]:
        return [np.asarray(y) for y in f([x + step * v for x, v in zip(point, direction)])]

    middle = at(0.0)
    best = [np.full(y.shape, np.nan, np.result_type(y, float)) for y in middle]
    bounds = [np.full(y.shape, np.inf) for y in middle]
    for h in _STEPS if eps < 1e-10 else _FLOAT32_STEPS:
        for i, values in enumerate(zip(at(-h), at(-h / 2), middle, at(h / 2), at(h))):
            with np.errstate(all="ignore"):
                estimate, bound = _extrapolate([y.astype(best[i].dtype) for y in values], h, eps)
            better = bound < bounds[i]
            best[i], bounds[i] = np.where(better, estimate, best[i]), np.fmin(bound, bounds[i])
        scale = max(np.abs(np.nan_to_num(y)).max(initial=0) for y in best)
        if all(np.all(bound <= _GOOD_ENOUGH * scale) for bound in bounds):
            break
    return best, bounds


def _extrapolate(values: list[np.ndarray], h: float, eps: float) -> tuple[np.ndarray, np.ndarray]:
    far_left, left, middle, right, far_right = values
    wide, narrow = (far_right - far_left) / (2 * h), (right - left) / h
    # A second difference over its step halves with the step, unless the slope jumps.
    jump = 4 * (right - 2 * middle + left) / h - (far_right - 2 * middle + far_left) / h
    rounding = (
        8 * eps * np.abs(array := np.array(values)).max(initial=0, where=np.isfinite(array)) / h
    )
    return (4 * narrow - wide) / 3, np.abs(narrow - wide) + np.abs(jump) + rounding
