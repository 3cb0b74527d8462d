"""Rules for `prim/ops/resampling.py`."""
