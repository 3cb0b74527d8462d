"""Seeded arguments for samples."""

from typing import Any, NamedTuple

import numpy as np


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def sample(*args: Any, **kwargs: Any) -> Sample:
    """The arguments of one call of an op."""
    return Sample(args, kwargs)


class Draw:
    """Random arrays. Each family has its own, so adding a sample moves no other family's."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int) -> np.ndarray:
        return np.asarray(self._rng.normal(size=shape))

    def complex(self, *shape: int) -> np.ndarray:
        return np.asarray(self.normal(*shape) + 1j * self.normal(*shape))

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return np.asarray(self._rng.uniform(low, high, shape))

    def integers(self, low: int, high: int, *shape: int) -> np.ndarray:
        return np.asarray(self._rng.integers(low, high, shape))
