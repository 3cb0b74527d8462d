"""Guards, roots, locally constant values and overflow. The references are mpmath's, or by hand."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats
from jax.scipy.spatial.transform import Rotation
from transformations import forward, repeat
from uncompiled import uncompiled

import prim
from prim.graph import walker
from prim.rewriting.limits import radius

array, exp, norm, relu, where = jnp.array, jnp.exp, jnp.linalg.norm, jax.nn.relu, jnp.where
POINTS = np.array([[0.0, 0], [3, 4]])


def matern(r, exp=exp):
    return (1 + r + r * r / 3) * exp(-r)


def length(t):
    return norm(array([3 * t, 4 * t]))


def guarded_distance(t):
    s = (array([3 * t, 4 * t]) ** 2).sum()
    return where(s > 0, jnp.sqrt(where(s > 0, s, 1)), 0)


def with_a_length_scale(t):
    s = (array([3 * t, 4 * t]) ** 2).sum()
    r = jnp.sqrt(s / (2 + t) ** 2)
    return (1 + r + s / (3 * (2 + t) ** 2)) * exp(-r)


def bessel_basis(t):
    r, k = norm(array([[3 * t, 4 * t]]), axis=1)[:, None], np.array([1.0, 2.0])
    return where(r == 0, k, jnp.sin(k * r) / r).sum()


# name -> (f, the same for t > 0 in mpmath)
REMOVABLE = {
    "guard": (lambda t: where(t == 0, 1, t / jnp.expm1(t)), lambda t: t / mpmath.expm1(t)),
    "guard by cond": (
        lambda t: lax.cond(t != 0, lambda: jnp.log1p(t) / t, lambda: jnp.ones_like(t)),
        lambda t: mpmath.log1p(t) / t,
    ),
    "equal operands": (
        lambda t: where((a := 2 + t) == (b := 2 - t), a, (a - b) / (jnp.log(a) - jnp.log(b))),
        lambda t: 2 * t / mpmath.log((2 + t) / (2 - t)),
    ),
    "double where": (lambda t: matern(guarded_distance(t)), lambda t: matern(5 * t, mpmath.exp)),
    "length scale": (with_a_length_scale, lambda t: matern(5 * t / (2 + t), mpmath.exp)),
    "basis": (bessel_basis, lambda t: (mpmath.sin(5 * t) + mpmath.sin(10 * t)) / (5 * t)),
}


@pytest.mark.parametrize(
    ("name", "bits"), [*((name, 64) for name in REMOVABLE), ("guard", 32), ("double where", 32)]
)
@pytest.mark.sweep(2)
def test_at_the_point_and_near_it(name, bits):
    f, reference = REMOVABLE[name]
    points = np.array([0, 1e-9, 1e-5, 1e-3, 0.03, 0.2, 0.5], f"float{bits}")
    with mpmath.workdps(100):
        near = (mpmath.mpf(float(t)) + 1e-20 for t in points)
        expected = np.array([list(mpmath.diffs(reference, t, 4, h=1e-30)) for t in near], float).T
    with jax.enable_x64(bits == 64):
        both = lambda t: (f(t), *jax.value_and_grad(prim.rewrite(f))(t))
        plain, value, slope = jax.jit(jax.vmap(both))(points)
        got = [slope, *jax.jit(jax.vmap(prim.derivatives_up_to(f, 4)))(points)[2:]]
    np.testing.assert_array_equal(value, plain)
    for ours, right in zip(got, expected[1:]):
        np.testing.assert_allclose(
            ours, right, 0, (1e-10 if bits == 64 else 1e-3) * max(abs(right))
        )


def distances(a, b):
    return jnp.sqrt(((a[:, None] - b) ** 2).sum(-1))


def gram(scale):
    x = array([0.0, 2.0]) / scale
    return matern(jnp.sqrt((x[:, None] - x) ** 2)).sum()


def add_roots(total, x):
    return total + jnp.sqrt(x), None


# name -> (f, t, an order, that derivative). NaN is for one that does not exist.
CASES = {
    "clip": (lambda t: t + jnp.arccos(jnp.clip(t, -1, 1)), 1.5, 1, 1),
    "relu": (lambda t: t + jnp.sqrt(relu(t)), -1.0, 1, 1),
    "bump": (lambda t: t + exp(-t * t / where(t > 0, t, 0)), -1.0, 1, 1),
    "empty segment": (lambda t: jnp.sqrt(jnp.zeros(2).at[0].add(t * t)).sum(), 2.0, 1, 1),
    "into a scan": (lambda t: t + lax.scan(add_roots, 0.0, relu(array([t, t * t])))[0], -1.0, 1, 0),
    "out of a cond": (lambda t: t + lax.cond(t > 0, lambda: t, lambda: 0.0) ** 0.5, -1.0, 1, 1),
    "distance to itself": (lambda t: distances(POINTS / t, POINTS[::-1] / t).sum(), 1.0, 2, 20),
    "gram matrix": (gram, 1.0, 2, -40 / 3 / np.e**2),
    "infinite bound": (lambda t: stats.gamma.cdf(np.inf, 2.0, 0, t) + exp(-np.inf * t), 1.0, 1, 0),
    "even": (lambda t: jnp.cos(length(t)), 0.0, 4, 625),
    "guarded kernel": (lambda t: where(t == 0, 1, matern(jnp.sqrt(t * t))), 0.0, 2, -1 / 3),
    "no rotation": (lambda t: Rotation.from_rotvec(array([t, 0, 0])).as_matrix()[2, 1], 0.0, 1, 1),
    "below the odd power": (lambda t: length(t) ** 3, 0.0, 2, 0),
    "at the odd power": (lambda t: length(t) ** 3, 0.0, 3, np.nan),
    "no sum of squares": (lambda t: jnp.sqrt(t) ** 3, 0.0, 2, np.nan),
    "a jump keeps its branch": (lambda t: where(t == 0, 2, t / jnp.expm1(t)), 0.0, 1, 0),
    "a guarded kink keeps its branch": (guarded_distance, 0.0, 1, 0),
    "sigmoid": (lambda t: 2 / (1 + exp(-3 * t)) + t * t, -400.0, 2, 2),
    "sigmoid's tail": (lambda t: 1e170 / (1 + exp(-t)), -400.0, 2, 1e170 * np.exp(-400)),
    "sigmoid in our ops": (lambda t: t * t + prim.pow(1 + prim.exp(-t), -1), -800.0, 2, 2),
    "logarithms": (lambda t: jnp.log1p(exp(t)) + jnp.log(jnp.cosh(t)), 800.0, 1, 2),
    "overflow behind a series": (lambda t: jnp.log(jnp.cosh(length(t))), 200.0, 1, 5),
    "levelling off": (lambda t: t + exp(-exp(t)) + jnp.arctan(exp(t)), 800.0, 1, 1),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(2)
def test_in_every_mode(x64, name):
    f, t, order, expected = CASES[name]
    g = prim.rewrite(f)
    modes = repeat(jax.grad, g, order), repeat(forward, g, order), prim.derivative(f, order)
    got = uncompiled(lambda t: [mode(t) for mode in modes])(t)
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-12)


def test_a_bound_that_is_an_argument():
    f = prim.rewrite(lambda scale, bounds: stats.norm.cdf(bounds, 0, scale).sum())
    slope = jax.grad(f)(1.0, np.float32([1, np.inf]))
    assert slope == pytest.approx(-np.exp(-0.5) / np.sqrt(2 * np.pi), rel=1e-5)


def test_relu_is_not_locally_constant_at_0():
    assert not np.isfinite(prim.derivative(lambda t: jnp.sqrt(relu(t)))(0.0))


def test_hessians_of_a_kernel_at_coincident_points():
    f, x = lambda x: matern(distances(x, x)).sum(), np.ones((2, 3), np.float32)
    expected = np.einsum("ij,ab->iajb", [[-2, 2], [2, -2]], np.eye(3)) / 3
    np.testing.assert_allclose(prim.hessian(f, sparse=True)(x).todense(), expected, atol=1e-6)
    np.testing.assert_allclose(prim.laplacian(f)(x), -4, rtol=1e-6)


def test_a_formula_that_loses_its_digits_gives_later_steps_its_true_value():
    def trace_of_a_rotation(w):
        r = norm(w)
        return 3 - 2 * where(r == 0, 0.5, (1 - jnp.cos(r)) / r**2) * (w @ w)

    w, f = np.float32([[6e-5, 8e-5, 0], [6e-4, 0, 8e-4], [0, 0, 0]]), trace_of_a_rotation
    hessians = uncompiled(jax.vmap(jax.hessian(prim.rewrite(f))))(w)
    np.testing.assert_allclose(hessians, [-2 * np.eye(3)] * 3, atol=1e-5)  # of 1 + 2 cos(r)
    g = lambda t: exp(where(t == 0, 1, (exp(t) - 1) / t))
    value, slope = uncompiled(jax.value_and_grad(prim.rewrite(g)))(np.float32(1e-6))
    assert value == uncompiled(g)(np.float32(1e-6)) and abs(value - np.e) > 0.01
    np.testing.assert_allclose(slope, np.e / 2, rtol=1e-5)


def test_code_with_no_such_point_pays_nothing():
    def f(w, x):
        h = relu(x @ w) @ w + w[0]
        h = h / jnp.sqrt((h * h).mean(1, keepdims=True) + 1e-5)
        return (jax.nn.softmax(h) * jnp.log(1 + exp(-h * h))).sum() + jnp.sin(w[1:] - w[:-1]).sum()

    args = np.eye(4, dtype=np.float32), np.ones((3, 4), np.float32)
    text = str(jax.make_jaxpr(prim.rewrite(f))(*args))
    assert "bool" not in text and "_powers" not in text


# name -> (a function of the norm, a norm at which a series round 0 says nothing of it)
FAR = {
    "shell": (lambda r: exp(-10 * (r - 10) ** 2), 10.2),
    "cutoff": (lambda r: 1 / (1 + exp(400 * (r - 2))), 2.002),
    "shell on a slope": (lambda r: jnp.sin(r) / r * (1 + exp(-1e5 * (r - 0.1) ** 2)), 0.101),
    "power past the last term": (lambda r: (1 + r + (9 * r) ** 40) * exp(-r), 0.08),
    "large but finite": (lambda r: exp(r) / (1 + 1e-30 * exp(r)), 60.0),
}


@pytest.mark.parametrize("name", FAR)
def test_a_repair_keeps_to_where_it_holds(name):
    f, t = lambda t: FAR[name][0](length(t)), np.float32(FAR[name][1] / 5)
    ours, plain = (jax.value_and_grad(jax.grad(g)) for g in (prim.rewrite(f), f))
    found, expected = uncompiled(lambda t: (ours(t), plain(t)))(t)
    np.testing.assert_allclose(found, expected, 3e-4, equal_nan=False)


def test_a_series_that_disagrees_with_its_formula_does_not_stand_in(monkeypatch):
    monkeypatch.setattr(radius, "radii", lambda *_: {frozenset(): 20.0})
    f = lambda t: FAR["shell"][0](length(t))
    assert uncompiled(jax.grad(prim.rewrite(f)))(2.02) == pytest.approx(-10 * np.exp(-0.1), 1e-4)


def test_masks_that_constants_decide_cost_no_equations():
    coupling = np.float32(np.random.default_rng(0).random((3, 3, 5)) < 0.3)

    def f(x):
        for _ in range(3):
            x = jnp.einsum("ei,ej,ijk->ek", x, jnp.exp(x), coupling)[:, 1:4]
        return x[:, 0].sum()

    jaxpr = jax.make_jaxpr(prim.rewrite(f))(np.ones((4, 3), np.float32))
    on_masks = {
        e.primitive.name for e in walker.equations(jaxpr) if e.outvars[0].aval.dtype == bool
    }
    assert on_masks <= {"broadcast_in_dim", "reshape"}


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("length, power", [(14.0, 20), (1e-10, 6), (1e-3, 20), (1e8, 6)])
def test_a_power_stays_in_range_where_the_formula_does(length, power, is_traced):
    f = lambda x, c: (jnp.linalg.norm(x) / (c if is_traced else length)) ** power
    ratios = np.array([0, 0.1, 1, 30])
    points = np.float32(length * ratios[:, None] * [0.6, 0.8])
    slopes = jax.vmap(jax.grad(prim.rewrite(f)), (0, None))(points, np.float32(length))
    expected = power * ratios[:, None] ** (power - 1) / length * [0.6, 0.8]
    np.testing.assert_allclose(slopes, expected, rtol=2e-5)


def unit(u, r):
    return u / where(r > 0, r, 1)


# Each is u near 0, up to terms of order 3.
BESIDE_A_GUARD = {
    "norm": lambda u: unit(u, norm(u)) * jnp.tanh(norm(u)),
    "4-norm": lambda u: unit(u, norm(u, 4)) * jnp.tanh(norm(u, 4)),
    "a square": lambda u: unit(unit(u, r := norm(u)), r) * r**2,
    "a series": lambda u: unit(unit(u, r := jnp.sqrt(u @ u)), r) * 2 * (1 - jnp.cos(r)),
    "a function's 0": lambda u: unit(u, jnp.tanh(norm(u))) * norm(u),
    "the vector's 0": lambda u: u / where((u != 0).any(), norm(u), 1) * jnp.sin(norm(u)),
    "a sum": lambda u: u / ((r := norm(u)) + (r == 0)) * jnp.sin(r),
}


@pytest.mark.parametrize("name", BESIDE_A_GUARD)
def test_a_guard_that_hides_a_pole_gives_no_wrong_number(name):
    f = prim.rewrite(BESIDE_A_GUARD[name])
    for jacobian in map(uncompiled, (jax.jacfwd(f), jax.jacrev(f))):
        found = jacobian(np.zeros(2, np.float32))
        assert np.isnan(found).all() or np.allclose(found, np.eye(2))
        np.testing.assert_allclose(jacobian(np.float32([0.03, 0.04])), np.eye(2), atol=5e-3)


def test_a_guard_that_is_the_limit_leaves_the_other_repairs():
    f = lambda u: u * where((r := norm(u)) > 0, jnp.tanh(r) / r, 1) * jnp.cos(r)
    found = uncompiled(jax.jacrev(prim.rewrite(f)))(np.zeros(2, np.float32))
    np.testing.assert_allclose(found, np.eye(2), 1e-6)


ONE_PIECE = {
    "split": lambda a: lax.split(a, [len(a)])[0],
    "unstack": lambda a: jnp.unstack(a[None])[0],
}


@pytest.mark.parametrize("piece", ONE_PIECE)
@pytest.mark.parametrize("place", ["parameter", "square", "difference", "root"])
def test_a_split_into_one_piece_is_a_copy(x64, piece, place):
    def f(x, rate):
        at = lambda name, a: ONE_PIECE[piece](a) if name == place else a
        r = at("root", jnp.sqrt(at("square", (at("difference", x - 1) ** 2).sum(1))))
        return jnp.cos(at("parameter", rate).reshape(2) * r).sum()

    x, rate = np.ones((2, 3)), np.array([[2.0], [3.0]])
    found = jax.jit(jax.hessian(prim.rewrite(f)))(x, rate).reshape(6, 6)
    np.testing.assert_allclose(found, np.diag([-4] * 3 + [-9] * 3), atol=1e-12)
