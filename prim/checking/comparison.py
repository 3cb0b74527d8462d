"""Compare a derivative with a reference, entry by entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prim.checking.report import Mismatch

Fields = dict[str, Any]  # of a row: its status, and its error, mismatch or note


@dataclass(frozen=True)
class Tolerance:
    relative: float  # to the largest entry of the array
    absolute: float  # what rounding leaves where the terms of a derivative cancel
    usable: float = 1e-4  # a reference less certain than this, relatively, is not one
    magnified: float = 1e5  # how much dividing by a difference's step magnifies rounding


def largest(arrays: Any) -> float:
    """The largest finite magnitude in nested lists of arrays."""
    if isinstance(arrays, (list, tuple)):
        return max(map(largest, arrays), default=0.0)
    magnitudes = np.abs(_wide(arrays))
    return float(magnitudes.max(initial=0, where=np.isfinite(magnitudes)))


def _wide(array: Any) -> np.ndarray:
    return np.asarray(array, complex if np.iscomplexobj(array) else float)


def compare(
    names: Sequence[str],
    got: Sequence[Any],
    expected: Sequence[Any],
    tolerance: Tolerance,
    bounds: Sequence[Any] | None = None,
) -> Fields:
    """`bounds` are the reference's own errors."""
    worst, mismatch, error, note = 1.0, None, 0.0, ""
    for i, name in enumerate(names):
        ours, theirs = _wide(got[i]), _wide(expected[i])
        scale, bound = largest(theirs), 0.0 if bounds is None else bounds[i]
        noise = tolerance.magnified * tolerance.absolute if bounds else 0.0
        usable = np.isfinite(theirs) & (bound <= tolerance.usable * scale + noise)
        if not usable.all():
            note = "not smooth here" if np.isfinite(theirs).all() else "not finite"
        with np.errstate(all="ignore"):
            distance = np.where(usable, np.nan_to_num(np.abs(ours - theirs), nan=np.inf), 0)
            allowed = (
                tolerance.relative * scale + tolerance.absolute + 2 * np.where(usable, bound, 0)
            )
            excess = np.where(distance > 0, distance / allowed, 0)
        if scale > 1e3 * tolerance.absolute + noise:
            error = max(error, float(distance.max(initial=0)) / scale)
        if excess.max(initial=0) > worst:
            entry = tuple(map(int, np.unravel_index(np.argmax(excess), excess.shape)))
            worst = excess[entry]
            mismatch = Mismatch(name, entry, ours[entry].item(), theirs[entry].item())
    if mismatch:
        return {"status": "failed", "error": error, "mismatch": mismatch}
    return {"status": "unavailable", "note": note} if note else {"status": "ok", "error": error}
