"""Sparse factorisations on the host, in NumPy and float64. A library does the elimination."""
