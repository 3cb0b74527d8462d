"""Rules for `prim/ops/pooling.py`."""
