"""name -> (the op, the same in plain JAX, their arguments). Float arguments are differentiated."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import prim

NODES, EDGES = 1024, 8192


def mean(rows, ids, num_segments):
    counts = jax.ops.segment_sum(jnp.ones(len(ids)), ids, num_segments)
    return jax.ops.segment_sum(rows, ids, num_segments) / jnp.maximum(counts, 1)[:, None]


def cases(rng):
    rows, x = (rng.normal(size=(n, 32)).astype("float32") for n in (EDGES, NODES))
    src, dst = rng.integers(0, NODES, (2, EDGES))
    plain = {
        "sum": jax.ops.segment_sum,
        "mean": mean,
        "max": jax.ops.segment_max,
        "min": jax.ops.segment_min,
    }
    found = {}
    for how, f in plain.items():
        ours, theirs = (
            partial(g, num_segments=NODES) for g in (getattr(prim, f"segment_{how}"), f)
        )
        found[f"segment_{how}"] = ours, theirs, (rows, np.sort(dst))
        found[f"send_u_recv_{how}"] = (
            partial(prim.send_u_recv, reduce_op=how),
            lambda x, src, dst, theirs=theirs: theirs(x[src], dst),
            (x, src, dst),
        )
    return found
