"""Two costs of CPython's that take a third or more of a long trace."""

import gc
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_YOUNG, _NEVER = 50_000, 2**30  # objects between two garbage collections


def _in_a_large_frame(f: Callable[[], Result]) -> Result:
    return f()


# CPython maps its stack in chunks of 16 KiB, and unmaps each when its first frame returns. A loop
# that calls across a chunk's end does both at every step. This frame leaves 500 KiB to spare.
_in_a_large_frame.__code__ = _in_a_large_frame.__code__.replace(co_stacksize=2**16)


def without_overhead(trace: Callable[[], Result]) -> Result:
    """Its result, with few garbage collections meanwhile: a trace keeps most of what it makes."""
    young, middle, old = gc.get_threshold()
    if old == _NEVER:
        return trace()
    gc.set_threshold(young and max(young, _YOUNG), middle, _NEVER)
    try:
        return _in_a_large_frame(trace)
    finally:
        gc.set_threshold(young, middle, old)
