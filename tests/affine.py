"""Checks for ops that are affine in their float inputs, against a NumPy function."""

import jax
import jax.numpy as jnp
import numpy as np
from uncompiled import uncompiled


def numbers(*shape, seed=0):
    """Small whole numbers, so that sums of them are exact in every float dtype."""
    rng = np.random.default_rng([seed, *shape])
    return np.asarray(rng.integers(1, 9, shape), np.float32)


def _flat(tree, xp):
    return xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_affine(f, reference, *xs):
    """f, its grad rule and its double-grad rule, against the matrix of the NumPy reference."""
    expected = jax.tree.leaves(reference(*xs))
    origin, point = _flat(expected, np), _flat(xs, np)

    def unflat(vector):
        parts = np.split(vector, np.cumsum([x.size for x in xs]))
        return [part.reshape(x.shape) for part, x in zip(parts, xs)]

    steps = np.eye(point.size, dtype=np.float32)
    columns = [_flat(reference(*unflat(point + step)), np) - origin for step in steps]
    matrix = np.reshape(columns, (point.size, origin.size)).T
    direction, seed = numbers(point.size, seed=1), numbers(origin.size, seed=2)

    @uncompiled
    def run(xs, directions, seed):
        flat = lambda *xs: _flat(f(*xs), jnp)
        pullback = jax.vjp(flat, *xs)[1]
        pulled, double_pullback = jax.vjp(pullback, seed)
        pushed = jax.jvp(flat, xs, directions)[1]
        return f(*xs), _flat(pulled, jnp), pushed, double_pullback(directions)[0]

    out, pulled, pushed, pulled_twice = run(xs, tuple(unflat(direction)), seed)
    for got, want in zip(jax.tree.leaves(out), expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-6)
    np.testing.assert_allclose(pulled, seed @ matrix, rtol=1e-5)
    np.testing.assert_allclose(pushed, matrix @ direction, rtol=1e-5)
    np.testing.assert_allclose(pulled_twice, matrix @ direction, rtol=1e-5)


def cubed_derivatives(f):
    """(x, *rest) -> the gradient of sum(f ** 3), and its Hessian times x."""

    def both(x, *rest):
        loss = lambda x: jnp.sum(_flat(f(x, *rest), jnp) ** 3)
        gradient, pullback = jax.vjp(jax.grad(loss), x)
        return gradient, pullback(x)[0]

    return both


def largest_array(f, *args):
    """The number of entries of the largest array in f's program."""

    def sizes(jaxpr):
        for eqn in jaxpr.eqns:
            yield from (v.aval.size for v in eqn.outvars)
            for value in eqn.params.values():
                inner = value.body() if hasattr(value, "body") else value
                if hasattr(inner, "eqns"):
                    yield from sizes(inner)

    return max(sizes(jax.make_jaxpr(f)(*args)))
