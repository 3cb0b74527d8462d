"""Each of prim's tools beside plain JAX.

A tool gives pairs of functions of the point: prim's, and JAX's for a choice of its modes.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from contexts import N
from programs import forcing
from public_api import traces

import prim
from prim.graph import walker

# JAX's modes differ at an index out of range, and some functions have only one. Any may be met.
MODES = [(jax.jacrev, jax.jacfwd), (jax.jacfwd, jax.jacfwd), (jax.jacrev, jax.jacrev)]

WEIGHTS = np.cos(np.arange(N, dtype=np.float32))


def _scalar(f):
    return lambda x: (y := f(x)) @ WEIGHTS + y[0] * y[-1]


def _derivative(f, order, modes):
    """`modes` are those of the first derivative and of the others."""
    for k in range(order):
        f = modes[k > 0](f)
    return f


def _along(f, x, directions, modes):
    """A derivative in one step along each direction."""
    g = lambda *steps: f(x + sum(s * d for s, d in zip(steps, directions)))
    for k in range(len(directions)):
        g = modes[k > 0](g, k)
    return g(*[jnp.zeros((), x.dtype)] * len(directions))


def _is_short(f, x):
    """Whether JAX's nested derivatives past the second are affordable."""
    try:
        twice = jax.make_jaxpr(lambda x: jax.jvp(jax.grad(_scalar(f)), [x], [x]))(x)
    except Exception:  # JAX lacks a mode
        return False
    return sum(1 for _ in walker.equations(twice)) < 500


def rewrite(f, x, rng):
    """What f closes over changes after the first call."""
    settings = {"factor": 3.0}
    repaired = prim.rewrite(lambda x: settings["factor"] * _scalar(f)(x))
    jax.eval_shape(repaired, x)
    settings["factor"] = 1.0
    yield prim.rewrite(f), lambda x, modes: f(x)
    for modes in (m for m in MODES if traces(_derivative(f, 2, m), [x])):
        yield (
            _derivative(repaired, 2, modes),
            lambda x, _, m=modes: _derivative(_scalar(f), 2, m)(x),
        )
        if _is_short(f, x):
            axes = np.asarray(rng.normal(size=(3, N)), x.dtype)
            third = lambda g, m=modes, axes=axes: lambda x, *_: _along(g, x, axes, m)
            yield third(repaired), third(_scalar(f))
        break


def laplacian(f, x, rng):
    """The weights are a diagonal, a matrix, or one with no diagonal beside a huge pure partial."""
    kind, g = rng.integers(4), _scalar(f)
    weights = np.eye(N) if kind == 0 else (rng.random((N, N)) < 0.3) * rng.normal(size=(N, N))
    weights = np.float32(weights * (1 - (kind > 1) * np.eye(N)))
    g = _beside_a_large_term(g, x) if kind > 1 else g
    weights = (weights + weights.T) / 2
    operator = [prim.laplacian, prim.value_grad_laplacian][rng.integers(2)]

    def found(x):
        traced = weights * (1 + 0 * jax.lax.stop_gradient(x[0])) if kind == 3 else weights
        return operator(g, weights=traced)(x)

    def expected(x, modes):
        total = (weights * _derivative(g, 2, modes)(x)).sum()
        return total if operator is prim.laplacian else (g(x), modes[0](g)(x), total)

    yield found, expected


def _beside_a_large_term(f, x):
    return lambda y: f(y) + 1e13 * ((y / x) ** 4).sum()


def partials(f, x, rng):
    i = N // 4 * int(rng.integers(4))
    j = i + 1
    indices, g, axes = (
        [(i, j), (i, i, j)][: 1 + _is_short(f, x)],
        _beside_a_large_term(_scalar(f), x),
        np.eye(N, dtype=x.dtype),
    )
    expected = lambda x, modes: tuple(_along(g, x, axes[[*index]], modes) for index in indices)
    yield prim.partials(g, indices), expected


def biharmonic(f, x, rng):
    """In a plane, beside a huge f_xxxy. A long program gets the Laplacian."""
    if not _is_short(f, x):
        yield from laplacian(f, x, rng)
        return
    plane = np.asarray(rng.normal(size=(2, N)), x.dtype) * x
    g = lambda x: lambda p: _scalar(f)(x + p @ plane) + 1e13 * p[0] ** 3 * p[1]
    origin = np.zeros(2, x.dtype)

    def expected(x, modes):
        """NaN if the order of differentiation matters, as it does to an eigenvector's phase."""
        tensor = _derivative(g(x), 4, modes)(origin)
        first, *others = (jnp.einsum(pairs, tensor) for pairs in ("iijj", "ijij", "ijji"))
        return jnp.where(
            jnp.allclose(jnp.stack(others), first, 1e4 * np.finfo(x.dtype).eps, 0), first, np.nan
        )

    yield lambda x: prim.biharmonic(g(x))(origin), expected


def batch_mean(f, x, rng):
    size = rng.choice([5, 9])  # odd, or the tests' eight devices would take it in one tile
    labels, scales = np.arange(size) != 2, np.linspace(0.9, 1, size, dtype=x.dtype)
    one = lambda x: lambda row: _scalar(f)(x * row[0]) + (x / x.dtype.type(units)).sum() * row[1]
    units = x.max()
    tiled = lambda x: prim.batch_mean(one(x), (scales, labels), tile=3)
    plain = lambda x: jax.vmap(one(x))((scales, labels)).mean()
    if rng.random() < 0.5:
        yield jax.grad(tiled), lambda x, _: jax.grad(plain)(x)
    else:
        yield _forced(prim.jacobian, tiled, rng.integers(3)), lambda x, modes: modes[0](plain)(x)


def _forced(operator, f, number):
    def run(x):
        with forcing(number) as method:
            try:
                return operator(f, sparse=True, method=method)(x).todense()
            except ValueError as error:
                if '"assembly", which does not apply' not in str(error):
                    raise
        return operator(f, sparse=True, method="products")(x).todense()

    return run


def _by(number):
    def tool(f, x, rng):
        g = lambda x: f(x) ** 2 @ WEIGHTS
        # A result that is NaN has no derivatives, though JAX's may have some finite entries.
        yield _forced(prim.jacobian, f, number), lambda x, modes: modes[0](f)(x) + 0 * f(x)[:, None]
        yield (
            _forced(prim.hessian, g, number),
            lambda x, modes: _derivative(g, 2, modes)(x) + 0 * g(x),
        )

    tool.__name__ = ["coloring", "assembly", "assembly_in_pieces"][number]
    return tool


def nlp(f, x, rng):
    objective, multipliers = lambda x: f(x.astype(dtype))[0], np.float64(WEIGHTS)
    dtype, constraints = x.dtype, lambda x: f(x.astype(dtype)).astype(float)

    def found(x, run):
        with mock.patch("prim.solvers.nlp._compiled", lambda f, _: run(f)):
            problem = prim.nlp(objective, constraints, x)
        jacobian, hessian = np.zeros((2, N, N))
        np.add.at(jacobian, problem.jacobianstructure(), problem.jacobian(x))
        np.add.at(hessian, problem.hessianstructure(), problem.hessian(x, multipliers, 0.5))
        return problem.gradient(x), jacobian, hessian

    def expected(x, modes):
        lagrangian = lambda x: objective(x) / 2 + constraints(x) @ multipliers
        hessian = _derivative(lagrangian, 2, modes)(x)
        return modes[0](objective)(x), modes[0](constraints)(x), jnp.tril(hessian)

    found.is_eager = True
    yield found, expected


TOOLS = [rewrite, laplacian, partials, biharmonic, batch_mean, *map(_by, range(3)), nlp]
