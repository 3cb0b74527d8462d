"""Triangular factors and solves."""

__all__: list[str] = []
