"""Derivatives from mpmath, and ours in the same layout."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from transformations import repeat
from uncompiled import uncompiled


def exact(f, points, order, digits=130):
    """Rows of derivatives from order 0. The default digits show 1e-100 beside a slope of 1."""
    with mp.workdps(digits):
        rows = [[float(d) for d in mp.diffs(f, mp.mpf(float(x)), order)] for x in points]
    return np.array(rows).T


def staging(mode):
    """Both modes run the same rules, so one of them shows what XLA makes of those."""
    return jax.jit if mode is jax.grad else uncompiled


def orders(transform, f, highest, stage=None):
    return (stage or staging(transform))(
        jax.vmap(lambda x: [repeat(transform, f, n)(x) for n in range(highest + 1)])
    )


def derivatives(mode, f, order):
    chain = [f]
    for _ in range(order):
        chain.append(mode(chain[-1]))
    return staging(mode)(lambda t: jnp.stack([g(t) for g in chain[1:]]))


def value_and_grad(f, x):
    return f(x), jax.grad(lambda x: jnp.sin(f(x)).real.sum())(x)
