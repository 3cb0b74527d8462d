"""Gather and scatter."""

__all__: list[str] = []
