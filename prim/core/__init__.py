"""The mechanism: ops, their rules, and how both enter JAX. It knows no op."""

import os

from jax.extend import source_info_util

from prim.core import batching as _batching  # registers the vmap rule

# An equation's source is then the user's line that called an op, as it is for jax.numpy.
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)
