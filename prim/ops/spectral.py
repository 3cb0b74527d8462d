"""Eigenvalues, singular values and functions of them."""

__all__: list[str] = []
