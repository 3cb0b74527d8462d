"""Rules for `prim/ops/triangular.py`."""
