"""Rules for `prim/ops/segments.py`."""
