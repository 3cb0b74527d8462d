"""Derivatives from mpmath, and ours in the same layout."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
from transformations import repeat


def exact(f, points, order, digits=130):
    """Rows of derivatives from order 0. The default digits show 1e-100 beside a slope of 1."""
    with mp.workdps(digits):
        rows = [[float(d) for d in mp.diffs(f, mp.mpf(float(x)), order)] for x in points]
    return np.array(rows).T


def orders(transform, f, highest):
    return jax.jit(jax.vmap(lambda x: [repeat(transform, f, n)(x) for n in range(highest + 1)]))


def derivatives(mode, f, order):
    chain = [f]
    for _ in range(order):
        chain.append(mode(chain[-1]))
    return jax.jit(lambda t: jnp.stack([g(t) for g in chain[1:]]))


def value_and_grad(f, x):
    return f(x), jax.grad(lambda x: jnp.sin(f(x)).real.sum())(x)
