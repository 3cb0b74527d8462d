"""Random programs: every tool, and each method of the sparse functions, gives what JAX gives."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.sparse import BCOO
from uncompiled import uncompiled

import prim
from prim.sparse.assembly import regions, tiles

N = 8
KEEP, ROWS = np.array([True, False, True]), np.arange(N) % 3 != 1
TO, FROM = np.int32([1, 1, 7, 0, 99, 4, 2, 2]), np.int32([2, 2, 0, 5, 7, 6, 1, 3])
BAND = (np.eye(N) - np.eye(N, k=1) / 2).tolist()
W = np.cos(np.arange(9)).reshape(3, 3).tolist()


def halved(f):
    """With a wrong rule, which shows if it is bypassed."""
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (g(*xs), jax.jvp(f, xs, ts)[1] / 2))
    return g


def backward_only(f):
    """With a body that has no derivative, which shows likewise."""
    g = jax.custom_vjp(lambda x: lax.stop_gradient(f(x)))
    g.defvjp(lambda x: (f(x), x), lambda x, t: jax.vjp(f, x)[1](t))
    return g


def matrices(a):
    return jnp.sin(a[:, :, None] * a[:, None]) / 2 + np.diag([2, 4, 6]).astype(a.dtype)


def add_a_row(a, b):
    return lax.fori_loop(0, N - 1, lambda k, y: y.at[k].add(jnp.sin(a[k + 1] * b[k])), b)


# Each takes two values of shape (N, 3), and gives one.
STEPS = [
    lambda a, b: a * b,
    lambda a, b: jnp.tanh(a) + b[::-1],
    lambda a, b: jnp.sqrt(1 + a * a) / (2 + jnp.sin(b)),
    lambda a, b: jnp.where(a > 0, jnp.log(1 + a * a), b),
    lambda a, b: jnp.where(KEEP, jnp.exp(jnp.sin(a)), 0) * b,
    lambda a, b: jnp.sin(a) * ROWS[:, None] + b / (1 + jnp.exp(-3 * a)),
    lambda a, b: jnp.maximum(a, 0.3 * b[:, ::-1] + 0.01),
    lambda a, b: jnp.arccos(jnp.clip(a, -0.7, 0.7)) + jnp.sqrt(jax.nn.relu(b - 0.1) + 1),
    lambda a, b: jax.nn.relu(a - 0.2) + jax.nn.softplus(b),
    lambda a, b: halved(jax.nn.softplus)(a) * KEEP + b,
    lambda a, b: halved(lambda x: jnp.sin(x[::-1]))(a),
    lambda a, b: backward_only(lambda x: jnp.sin(x) * x[:, :1])(a),
    lambda a, b: a * jnp.cos(lax.stop_gradient(b)),
    lambda a, b: jnp.sin(a @ jnp.array(W)) * b,
    lambda a, b: jnp.array(BAND) @ jnp.sin(a),
    lambda a, b: BCOO((a[:, 0], np.c_[FROM, TO % N]), shape=(N, N)) @ b,
    lambda a, b: jax.nn.softmax(jnp.where(KEEP, a, -jnp.inf)) * b,
    lambda a, b: a[FROM] - jnp.roll(b, 1, 0),
    lambda a, b: jnp.take(a, TO, 0, fill_value=0.5) * b,
    lambda a, b: jnp.take_along_axis(a, jnp.argsort(b + np.arange(3) / 7, 1), 1),
    lambda a, b: a.at[TO].add(jnp.sin(b)),
    lambda a, b: a.at[TO].subtract(b * b),
    lambda a, b: a.at[TO.astype(np.uint8)].add(b, mode="clip"),
    lambda a, b: a.at[FROM[1:5], 1:].set(b[:4, :2] ** 2),
    lambda a, b: a.at[1, :2].set(b[:2, 0]),
    lambda a, b: lax.dynamic_update_slice(a, lax.dynamic_slice(b, (2, 1), (3, 2)) ** 2, (7, 0)),
    lambda a, b: jnp.concatenate([a[:, :1], jnp.pad(b[1:, 1:], [(0, 1), (0, 0)])], 1),
    lambda a, b: jnp.sin(a.T.reshape(N, 3)) * b,
    lambda a, b: jnp.cumsum(a, 1) * b.mean(1, keepdims=True),
    lambda a, b: jnp.sin(lax.cumsum(a, 0, reverse=True)),
    lambda a, b: a * jnp.cos(b[0]) + jnp.sin(b[:, 1].sum()) * (np.arange(N) == 2)[:, None],
    lambda a, b: jnp.sort(a + np.arange(3) / 7, 1),
    lambda a, b: jnp.cos(jnp.linalg.norm(a - b[FROM] + 0.1, axis=1, keepdims=True)) * a,
    lambda a, b: jnp.linalg.solve(matrices(a), b[..., None])[..., 0],
    lambda a, b: jnp.sin(jnp.linalg.eigvalsh(matrices(a))).sum(1, keepdims=True) * b,
    lambda a, b: jnp.linalg.slogdet(matrices(a))[1][:, None] * b,
    lambda a, b: jnp.fft.irfft(jnp.fft.rfft(a) * jnp.fft.rfft(b), 3),
    lambda a, b: jax.scipy.signal.convolve(jnp.sin(a), jnp.array(W)[:2, :1], "same") * b,
    lambda a, b: lax.reduce_window(
        a + np.arange(N)[:, None] / 7, -np.inf, lax.max, (2, 1), (1, 1), "SAME"
    ),
    lambda a, b: prim.layer_norm(a + np.arange(3), [3], b[0]),
    lambda a, b: prim.index_add(a, FROM, 0, prim.tanh(b)),
    lambda a, b: lax.scan(lambda last, row: (row, jnp.sin(last * row)), b[0], a, reverse=True)[1],
    lambda a, b: lax.scan(lambda c, row: (jnp.sin(c + row),) * 2, a[0], b)[1],
    lambda a, b: lax.scan(lambda y, _: (jnp.sin(y * b[:, ::-1]), None), a, length=3)[0],
    lambda a, b: lax.scan(lambda y, _: (y * jnp.cos(jnp.roll(y, 1, 0)), None), a, length=2)[0],
    lambda a, b: b * lax.scan(lambda total, row: (total + jnp.sin(row), None), b[1], a)[0] / N,
    lambda a, b: lax.map(lambda k: jnp.sin(a[k]) * b[0], FROM),
    add_a_row,
    lambda a, b: lax.cond(a[0, 0] > 0.1, lambda: jnp.cos(b), lambda: a[FROM] * KEEP),
    lambda a, b: jax.vmap(lambda x, y: lax.cond(x[0] > 0.1, jnp.sin, lambda x: x * y, x))(a, b),
    lambda a, b: jax.checkpoint(lambda x: jnp.arctan(x)[::-1])(a),
    # These two break a promise to be in range, where JAX's own modes disagree.
    lambda a, b: jnp.sin(a.at[TO].add(b * b, mode="promise_in_bounds")),
    lambda a, b: jnp.sin(jax.ops.segment_sum(a[TO] * b, FROM, N)),
]

# Each method, with the sizes at which it changes its ways brought down to these small arrays.
METHODS = [
    ("coloring", []),
    ("assembly", [(regions, "WIDEST_ROW", 0)]),
    (
        "assembly",
        [
            (regions, "_LONG", 1),
            (tiles, "_SHARE", 0),
            (tiles, "_SPARE", -1e9),
            (tiles, "_TILE", 40),
        ],
    ),
    ("products", []),
]


@contextmanager
def forcing(number):
    """Gives the name of that method."""
    with ExitStack() as stack:
        for setting in METHODS[number][1]:
            stack.enter_context(patch.object(*setting))
        yield METHODS[number][0]


def program(rng, first, length):
    chosen = rng.permutation([first, *rng.integers(len(STEPS) - 2, size=length - 1)])
    steps = [(STEPS[i], rng.integers(k + 1)) for k, i in enumerate(chosen)]

    def f(x):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other]).astype(x.dtype))
        return values[-1]

    return f


def jacobian(f, x):
    """At an index that breaks its promise, only JAX's forward mode gives the derivative."""
    try:
        return jax.jacfwd(f)(x)
    except TypeError:  # a custom_vjp
        return jax.jacrev(f)(x)


def tools(f, total, rng, x, method):
    """Pairs of a function of x by prim and the same by JAX."""
    v, rows = rng.normal(size=x.shape).astype(x.dtype), rng.integers(-N, N, 2)
    slope = lambda g: lambda x: jax.jvp(g, [x], [v])[1]
    sparse = lambda name, g, **more: (
        lambda x: getattr(prim, name)(g, sparse=True, method=method, **more)(x).todense()
    )
    third = lambda x: jnp.tensordot(
        prim.derivative_tensor(total, 3, method=method)(x).todense(), v, 2
    )
    line = lambda x: lambda t: total(x + t * v)
    zero, hessian = np.zeros((), x.dtype), jax.hessian(total)
    return [
        (sparse("hessian", total), hessian),
        (sparse("jacobian", f), lambda x: jacobian(f, x)),
        (slope(jax.grad(prim.rewrite(total))), slope(jax.grad(total))),
        (sparse("hessian", total, rows=rows), lambda x: hessian(x)[rows]),
        (prim.laplacian(total), lambda x: jnp.einsum("ijij", hessian(x))),
        (third, slope(hessian)),
        (prim.hessian(total, method=method), hessian),
        (
            lambda x: prim.derivative(line(x), 3)(zero),
            lambda x: jax.grad(jax.grad(jax.grad(line(x))))(zero),
        ),
    ]


def check(seed, first=None, tool=None, method=None, length=4, run=None):
    """By default the seed chooses: the step that must be in it, the tool and its method."""
    rng = np.random.default_rng([2, seed])
    drawn = [rng.integers(n) for n in (len(STEPS), 8, 3)]
    first, tool, method = (a if b is None else b for a, b in zip(drawn, (first, tool, method)))
    tool = 0 if first >= len(STEPS) - 2 and length > 1 else tool
    dtype = np.float32 if seed % 3 == 1 else np.float64
    f, x = program(rng, first, length), rng.normal(size=(N, 3)).astype(dtype)
    weights = (rng.normal(size=x.shape) * (rng.random(x.shape) < 0.7)).astype(dtype)
    ours, theirs = tools(
        f, lambda x: (jnp.sin(f(x)) * weights)[1:].sum(), rng, x, METHODS[method][0]
    )[tool]
    run = run or (jax.jit if seed % 8 == 0 else uncompiled)
    with jax.enable_x64(dtype is np.float64), jax.default_matmul_precision("highest"):
        with forcing(method):
            got = run(ours)(x)
        expected = run(theirs)(x)
    if np.isfinite(expected).all():
        allowed = 3000 * np.finfo(dtype).eps * max(1, np.abs(expected).max())
        assert np.abs(got - expected).max() <= allowed, f"tool {tool}, method {method}"
