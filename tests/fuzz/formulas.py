"""Random smooth formulas of a norm or a guarded quotient, with sharp features far from the origin.

Where prim and plain JAX disagree, mpmath says which is right.
"""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from uncompiled import uncompiled

import prim

NAMES = "exp expm1 log log1p sin cos cosh sinh tanh atan sqrt erf".split()
JAX = SimpleNamespace(**{name: getattr(jax.lax, name) for name in NAMES}, where=jnp.where)
MPMATH = SimpleNamespace(
    **{name: getattr(mpmath, name) for name in NAMES}, where=lambda c, a, b: a if c else b
)
MPMATH.exp = lambda x: mpmath.exp(max(x, -1e5))  # or it takes hours to say how small

# Functions of r, with a feature at c of width w. Those of the first list are even in r.
EVEN = [
    lambda m, r, c, w: m.cos(r / w),
    lambda m, r, c, w: m.sin(r / c) / r,
    lambda m, r, c, w: m.where(r == 0, 1 / w, m.sin(r / w) / r),
    lambda m, r, c, w: m.where(r == 0, 0.5, (1 - m.cos(r)) / r**2),
    lambda m, r, c, w: (1 + r / c + r * r / (3 * c * c)) * m.exp(-r / c),
    lambda m, r, c, w: r * m.tanh(r / w),
    lambda m, r, c, w: m.exp(-((r / c) ** 2)),
    lambda m, r, c, w: m.exp(-(((r * r - c * c) / (c * w)) ** 2)),
    lambda m, r, c, w: m.cos(r) + (r / c) ** 38,
    lambda m, r, c, w: m.cos(r) / (1 + (r / c) ** 20),
    lambda m, r, c, w: m.log(m.cosh(r / w)),
    lambda m, r, c, w: m.where(r < c, (1 - r / c) ** 4 * (4 * r / c + 1), 0),
    lambda m, r, c, w: m.where(r < c, 0.5 + 0.5 * m.cos(np.pi * r / c), 0),
]
SHARP = [
    lambda m, r, c, w: m.exp(-(((r - c) / w) ** 2)),
    lambda m, r, c, w: 1 / (1 + m.exp((r - c) / w)),
    lambda m, r, c, w: m.tanh((r - c) / w),
    lambda m, r, c, w: m.erf((c - r) / w),
    lambda m, r, c, w: m.log1p(m.exp((r - c) / w)),
    lambda m, r, c, w: m.exp((r - c) / w) / (1 + 1e-12 * m.exp((r - c) / w)),
    lambda m, r, c, w: m.exp(-m.exp((r - c) / w)),
    lambda m, r, c, w: m.atan(m.exp((r - c) / w)),
    lambda m, r, c, w: (1 + m.exp((c - r) / w)) ** -2,
    lambda m, r, c, w: 1 / m.cosh((r - c) / w),
    lambda m, r, c, w: w * w / (w * w + (r - c) ** 2),
    lambda m, r, c, w: m.where(r == c, 1, (r - c) / w / m.expm1((r - c) / w)),
]
JOINS = [
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: 100 + a - 1e-3 * b,
    lambda m, a, b: m.sin(a) * m.sqrt(2 + b * b),
    lambda m, a, b: a / (1 + b * b),
]
ROOTS = [
    jnp.linalg.norm,
    lambda x: jnp.sqrt(x[0] ** 2 + x[1] ** 2),
    lambda x: jnp.hypot(x[0], x[1]),
    lambda x: jnp.where((s := x @ x) > 0, jnp.sqrt(jnp.where(s > 0, s, 1)), 0),
]
DIRECTION = np.array([0.625, 0.75])


def formula(rng):
    """(a function of r and of its features' centres and widths, those, and the radii to try)."""
    pick = lambda items: items[rng.integers(len(items))]
    count = rng.integers(1, 4)
    terms = [pick(EVEN if rng.random() < 0.5 else SHARP) for _ in range(count)]
    joins = [pick(JOINS) for _ in range(count - 1)]
    centres = 10 ** rng.uniform(-1, 1.3, count)
    shape = np.float32([centres, centres * 10 ** rng.uniform(-2.7, -0.3, count)]).T.astype(float)

    def f(m, r, shape):
        total = terms[0](m, r, *shape[0])
        for term, join, own in zip(terms[1:], joins, shape[1:]):
            total = join(m, total, term(m, r, *own))
        return total

    near = [c + w * rng.normal(size=6) * [0.3, 1, 1, 3, 20, 60] for c, w in shape]
    return f, shape, abs(np.concatenate([*near, centres[0] * 10 ** rng.uniform(-4, 0, 8)]))


def along(g, order, forward=False):
    """The derivatives of a function of one point, by nested reverse or forward mode."""

    def slope(g, x):
        v = DIRECTION.astype(x.dtype)
        return jax.jvp(g, [x], [v])[1] if forward else (jax.grad(g)(x) * v).sum()

    found = [g]
    for _ in range(order):
        found.append(partial(slope, found[-1]))
    return lambda x: jnp.stack([h(x) for h in found[1:]])


def by_taylor_mode(g, order):
    line = lambda t, x: g(x + t * DIRECTION.astype(x.dtype))
    return lambda x: jnp.stack(prim.derivatives_up_to(line, order)(jnp.zeros((), x.dtype), x)[1:])


def by_sparse_tensors(g, order, points):
    tensor = prim.derivative_tensor(lambda xs: jax.vmap(g)(xs).sum(), order)(points)
    weights = jnp.asarray(DIRECTION, points.dtype)[tensor.indices[:, 1::2]].prod(1)
    return jax.ops.segment_sum(tensor.data * weights, tensor.indices[:, 0], len(points))[:, None]


def check(seed):
    """Raises if prim is much less accurate than JAX is at some point."""
    rng = np.random.default_rng([1, seed])
    (f, shape, radii), root = formula(rng), ROOTS[rng.integers(len(ROOTS))]
    dtype, mode, order = [np.float32, np.float64][seed % 2], seed // 2 % 3, int(rng.integers(1, 4))
    angles, eps = rng.uniform(0, 2 * np.pi, len(radii)), np.finfo(dtype).eps
    points = (radii * [np.cos(angles), np.sin(angles)]).T.astype(dtype)
    is_traced = rng.random() < 0.3
    unit = 2.0 ** int(rng.integers(-33, 34) * (rng.random() < 0.3))  # which changes no rounding
    run = uncompiled if seed % 7 else jax.jit

    def function(traced):
        return lambda x: f(JAX, root(x) / unit, traced if is_traced else shape.tolist())

    def of_points(derivatives):
        """As a function of points, with NaN for the orders that it does not give."""
        compiled = run(lambda xs, traced: derivatives(function(traced), xs))

        def evaluate(xs):
            with jax.enable_x64(dtype is np.float64):
                found = np.asarray(compiled(xs * dtype(unit), shape.astype(dtype)), float)
            found = np.pad(found, [(0, 0), (order - found.shape[1], 0)], constant_values=np.nan)
            return found * unit ** np.arange(1, order + 1)

        return evaluate

    @of_points
    def ours(g, xs):
        if mode == 2:
            return by_sparse_tensors(g, order, xs)
        return jax.vmap(by_taylor_mode(g, order) if mode else along(prim.rewrite(g), order))(xs)

    plain = of_points(lambda g, xs: jax.vmap(along(g, order))(xs))
    forwards = of_points(lambda g, xs: jax.vmap(along(g, order, forward=True))(xs))
    got = ours(points)
    theirs = np.array([plain((points * (1 + 37 * k * eps)).astype(dtype)) for k in range(4)])
    with np.errstate(all="ignore"):
        differs = ~(abs(got - theirs[0]) <= 100 * eps * abs(theirs[0])) & np.isfinite(theirs).all(0)
    for at, k in np.argwhere(differs) + [0, 1]:
        if mode == 2 and k < order:
            continue
        exact, found = np.array(truth(f, shape, points[at], k)), theirs[:, at, k - 1]
        error = abs(found[0] - exact[k]) + np.ptp(found)
        # Rounding the point, or the terms of the chain rule, moves a derivative by this much.
        lengths = [min(radii[at], *shape[:, 1])] * k + [radii[at]]
        scale = max(abs(exact[1:]) * lengths ** (np.arange(1.0, k + 2) - k))
        rounding = 200 * eps * scale + np.finfo(dtype).tiny ** 0.5
        own = abs(got[at, k - 1] - exact[k])
        if error > 0.01 * abs(exact[k]) or own <= 20 * error + rounding:
            continue
        if mode and not np.isfinite([own, forwards(points)[at, k - 1]]).any():
            continue  # a tangent overflows, as it does in JAX's forward mode
        # JAX may be close by luck, so compare the two's worst errors round the point.
        moves = np.linspace(-0.03, 0.03, len(points)) * lengths[0] / radii[at]
        around = (points[at] * (1 + moves[:, None])).astype(dtype)
        exacts = [truth(f, shape, x, k)[k] for x in around]
        errors = [abs(g(around)[:, k - 1] - exacts).max() for g in (ours, plain)]
        assert np.max([own, errors[0]]) <= 20 * max(error, errors[1]) + rounding, (
            f"order {k} at r = {radii[at]}: {got[at, k - 1]}, where JAX has {found[0]} and "
            f"mpmath {exact[k]}"
        )


def truth(f, shape, x, order):
    with mpmath.workdps(120):
        numbers = [[mpmath.mpf(n) for n in row] for row in shape]
        line = lambda t: mpmath.hypot(*(mpmath.mpf(float(a)) + t * b for a, b in zip(x, DIRECTION)))
        found = mpmath.diffs(lambda t: f(MPMATH, line(t), numbers), 0, order + 1, h=1e-20)
        return [float(d) for d in found]
