"""Laplace's approximation: the search for a mode, the marginal, and a fit with its errors."""
