"""Removable singularities: formulas that take their derivatives from their series."""
