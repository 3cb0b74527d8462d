"""Rules for `prim/ops/convolution.py`."""
