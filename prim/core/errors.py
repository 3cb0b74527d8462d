"""Our one error type, and how messages show values."""

from collections.abc import Iterable
from typing import Any


class RuleError(Exception):
    """An op or rule is declared in a way that cannot work, or a rule's result does not fit."""


def describe(value: Any) -> str:
    """A value as an error message shows it: arrays by dtype and shape."""
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(describe, value))}]"
    if hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    return repr(value)


def listing(names: Iterable[str]) -> str:
    return ", ".join(names) or "(none)"
