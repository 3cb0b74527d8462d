"""Rules for `prim/ops/spectral.py`."""
