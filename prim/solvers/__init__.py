"""Optimisation problems, on sparse derivatives."""
