"""Cross-checks of derivatives against `jax.grad` and finite differences."""
