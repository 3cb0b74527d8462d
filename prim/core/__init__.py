"""The mechanism: ops, their rules, and how both enter JAX. It knows no op."""

from prim.core import batching as _batching  # registers the vmap rule
