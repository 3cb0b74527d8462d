"""Gradients that are provably 0: of entries that are unused, or locally constant."""
