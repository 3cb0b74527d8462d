"""Derivatives from the sparse Jacobian of each intermediate value, as finite elements are."""
