"""Calls of each primitive, from the harnesses that JAX tests its own exports with."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from public_api import Call, seeded

LARGEST = 1000  # entries of one argument
MOST = 12  # harnesses of one primitive. The scatters have 665 each, which differ mostly in dtype.


@functools.cache
def _harnesses():
    with jax.enable_x64():  # which decides their dtypes
        from jax._src.internal_test_util.test_harnesses import all_harnesses

    size = lambda arg: math.prod(getattr(arg, "shape", ()))
    usable = [
        harness
        for harness in sorted(all_harnesses, key=lambda harness: harness.fullname)
        if harness.filter("cpu") and all(size(arg) <= LARGEST for arg in harness.arg_descriptors)
    ]
    found = {}
    for name, group in itertools.groupby(
        sorted(usable, key=lambda h: h.group_name), lambda h: h.group_name
    ):
        group = list(group)
        found |= {group[i].fullname: group[i] for i in seeded(name).permutation(len(group))[:MOST]}
    return found


def names():
    return list(_harnesses())


def call_of(name):
    harness, rng = _harnesses()[name], np.random.RandomState(0)
    leaves, tree = jax.tree.flatten(harness.dyn_args_maker(rng))
    is_key = lambda x: jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    arrays = [x if is_key(x) else np.asarray(x) for x in leaves]
    return Call(lambda *arrays: harness.dyn_fun(*tree.unflatten(arrays)), arrays)
