"""Plain JAX code, run on our rules."""
