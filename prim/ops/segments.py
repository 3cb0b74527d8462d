"""Reductions over segments and graphs."""

__all__: list[str] = []
