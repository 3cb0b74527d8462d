"""`prim.factorize` and `prim.to_scipy`, against dense `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.sparse import BCOO, BCSR
from jax.flatten_util import ravel_pytree
from matrices import draw, untidy
from scipy import sparse
from uncompiled import uncompiled

import prim
from prim.host.matrix import Matrix

pytestmark = pytest.mark.usefixtures("x64")


def assert_close(found, expected, tolerance=1e-10):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (found, expected))):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, 0, tolerance * np.abs(b).max(), equal_nan=False)


FORMS = {
    "untidy": untidy,
    "bcsr": lambda a: BCSR.from_scipy_sparse(a.tocsr()),
    "batched": lambda a: BCOO.fromdense(a.toarray(), n_batch=1),
    "dense rows": lambda a: BCOO.fromdense(a.toarray(), n_dense=1),
    "dense": lambda a: a.toarray(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_matrix_is_traced(form):
    a = draw("random", 30, "positive")
    matrix, inverse, b = FORMS[form](a), np.linalg.inv(a.toarray()), np.cos(np.arange(30))

    @jax.jit
    def methods(matrix):
        factor = prim.factorize(matrix, positive_definite=True)
        return (
            factor.solve(b),
            factor.logdet(),
            factor.inverse_diagonal(),
            factor.selected_inverse(),
        )

    *found, selected = methods(matrix)
    assert_close(found, [inverse @ b, -np.linalg.slogdet(inverse)[1], np.diag(inverse)])
    assert isinstance(selected, jax.Array if form == "dense" else type(matrix))
    is_stored = (a.toarray() != 0) | ("dense" in form)
    assert_close(prim.to_scipy(selected).toarray(), inverse * is_stored)
    assert_close(prim.to_scipy(matrix).toarray(), a.toarray())


def test_a_scipy_matrix_and_a_complex_right_side():
    a, b = draw("chain", 9, "pivots"), np.exp(1j * np.arange(9))
    assert_close(prim.factorize(a).solve(b), np.linalg.solve(a.toarray(), b))
    assert_close(prim.factorize(a).solve(b, transpose=True), np.linalg.solve(a.toarray().T, b))


def energy(p):
    bonds = ((p["x"][1:] - p["x"][:-1]) ** 2).sum(1)
    return (
        jnp.exp(bonds).sum()
        + jnp.cosh(p["x"] - p["w"][0]).sum()
        + (p["w"][1] ** 2).sum()
        + p["w"][0] ** 2
    )


def point():
    rng = np.random.default_rng(0)
    return dict(x=rng.normal(size=(6, 3)) / 3, w=(np.array(0.2), rng.normal(size=2)))


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_pytree_of_blocks(is_sparse):
    p = point()
    flat, shaped = ravel_pytree(p)
    dense = jax.jit(jax.hessian(lambda v: energy(shaped(v))))(flat)
    hessian = prim.hessian(energy, sparse=is_sparse)(p)
    factor = prim.factorize(hessian, positive_definite=True)
    assert_close(factor.solve(p), shaped(np.linalg.solve(dense, flat)))
    assert_close(factor.inverse_diagonal(), shaped(np.diag(np.linalg.inv(dense))))
    assert jax.tree.structure(factor.selected_inverse()) == jax.tree.structure(hessian)
    assert jax.tree.map(np.shape, factor.sample(jax.random.key(0))) == jax.tree.map(np.shape, p)
    assert_close(prim.to_scipy(hessian).toarray(), dense)


def test_a_jacobian_whose_result_has_another_structure():
    f = lambda x: (jnp.exp(x[0]) + x[1], (x[1:] ** 3).ravel())
    x, b = np.arange(1.0, 7).reshape(3, 2), (np.ones(2), np.arange(4.0))
    found = prim.factorize(prim.jacobian(f, sparse=True)(x)).solve(b)
    assert_close(jax.jvp(f, [x], [found])[1], b)
    tall = prim.jacobian(lambda x: jnp.tile(x.ravel(), 2), sparse=True)(x)
    assert_close(prim.to_scipy(tall, x).toarray(), np.tile(np.eye(6), (2, 1)))
    with pytest.raises(ValueError, match="Give the point as x"):
        prim.to_scipy(tall)


def curves(kind):
    """A scalar of every method along a curve of matrices: by prim, and densely."""
    a, rng = draw("arrow", 8, kind), np.random.default_rng(2)
    matrix, is_positive = untidy(a), kind == "positive"
    change = rng.normal(size=(9, 9))
    change = (change + change.T * is_positive)[*np.transpose(matrix.indices)] / 9
    at = lambda t: BCOO((matrix.data + jnp.sin(t) * change, matrix.indices), shape=a.shape)
    weights, b = rng.normal(size=a.shape) * (a.toarray() != 0), lambda t: jnp.cos(t + np.arange(8))

    def ours(t):
        factor = prim.factorize(at(t), is_positive)
        inverse = (factor.selected_inverse().todense() * weights).sum() if is_positive else 0
        return jnp.sin(factor.solve(b(t))).sum() * factor.logdet() + inverse**2

    def dense(t):
        whole = at(t).todense()
        inverse = (jnp.linalg.inv(whole) * weights).sum() if is_positive else 0
        return (
            jnp.sin(jnp.linalg.solve(whole, b(t))).sum() * jnp.linalg.slogdet(whole)[1] + inverse**2
        )

    return ours, dense


@pytest.mark.parametrize("modes", ["rrrr", "frfr", "taylor", "ffff", "rfrf"])
@pytest.mark.parametrize("kind", ["positive", "pivots"])
@pytest.mark.sweep(3)
def test_derivatives_to_order_4(kind, modes):
    ours, dense = curves(kind)
    forward = lambda f: lambda t: jax.jvp(f, [t], [1.0])[1]
    found = prim.derivative(ours, 4) if modes == "taylor" else ours
    for mode in modes * (modes != "taylor"):
        found = jax.grad(found) if mode == "r" else forward(found)
    expected = forward(forward(forward(forward(dense))))
    np.testing.assert_allclose(jax.jit(found)(0.3), uncompiled(expected)(0.3), 1e-9)


def test_check_covers_a_factor():
    prim.check(curves("positive")[0], 0.3, modes="rev").raise_if_failed()


def test_the_gradient_in_each_entry_is_the_dense_one():
    matrix = untidy(draw("random", 7, "positive"))
    of = lambda data: BCOO((data, matrix.indices), shape=matrix.shape)
    pick = lambda x, inverse: x[2] + (inverse * np.tri(7) * (matrix.todense() != 0)).sum()

    def ours(data):
        factor = prim.factorize(of(data), True)
        return pick(factor.solve(np.ones(7)), factor.selected_inverse().todense())

    dense = lambda data: pick((inverse := jnp.linalg.inv(of(data).todense())).sum(1), inverse)
    assert_close(jax.jit(jax.grad(ours))(matrix.data), jax.jit(jax.grad(dense))(matrix.data))


def test_one_factorisation_serves_every_method_and_a_gradient(monkeypatch):
    made, factorized = [], Matrix._factorized
    monkeypatch.setattr(Matrix, "_factorized", lambda self: made.append(1) or factorized(self))
    matrix = untidy(draw("lattice", 60, "positive", seed=5))

    def f(scale):
        factor = prim.factorize(scale * matrix, True)
        many = jax.vmap(factor.solve)(np.eye(65)[:3])
        rest = lax.stop_gradient(factor)
        return many.sum() + factor.logdet(), (
            rest.inverse_diagonal(),
            rest.sample(jax.random.key(0)),
        )

    jax.block_until_ready(jax.jit(jax.value_and_grad(f, has_aux=True))(1.2345))
    assert len(made) == 1


def test_vmap_and_scan():
    a = draw("chain", 6, "general")
    matrix, scales, b = untidy(a), np.array([1.0, 2.0, 0.0]), np.arange(24.0).reshape(4, 6)
    factors = jax.jit(jax.vmap(lambda s: prim.factorize(s * matrix)))(scales)
    assert factors.ok.tolist() == [True, True, False]
    expected = np.linalg.solve(a.toarray(), b.T).T / scales[:2, None, None]
    both = jax.vmap(jax.vmap(prim.Factor.solve, (None, 0)), (0, None))(factors, b)
    assert np.isnan(both[2]).all()
    assert_close(both[:2], expected)
    turned = jax.vmap(jax.vmap(prim.Factor.solve, (0, None)), (None, 0), 1)(factors, b)
    np.testing.assert_array_equal(turned, both)
    steps = lambda solve: lambda s: lax.scan(lambda x, k: (solve(s + k, x), None), b[0], scales)[0]
    ours = steps(lambda s, x: prim.factorize(s * matrix).solve(x))
    dense = steps(lambda s, x: jnp.linalg.solve(s * a.toarray(), x))
    assert_close(jax.jit(jax.jacrev(ours))(0.5), jax.jit(jax.jacrev(dense))(0.5))


def test_each_example_has_its_own_indices():
    indices = np.int32([[[0, 0], [1, 1]], [[0, 1], [1, 0]]])
    solve = lambda at: prim.factorize(BCOO((np.array([2.0, 4]), at), shape=(2, 2))).solve(
        np.ones(2)
    )
    assert_close(jax.vmap(solve)(indices), np.array([[0.5, 0.25], [0.25, 0.5]]))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_narrow_floats_stay_narrow(dtype):
    a = draw("lattice", 26, "positive").toarray().astype(dtype)
    with jax.enable_x64(False):
        factor = prim.factorize(BCOO.fromdense(a), True)
        found = factor.solve(np.ones(26, dtype)), factor.logdet(), factor.inverse_diagonal()
    assert {x.dtype for x in found} == {np.dtype(dtype)}
    expected = np.linalg.solve(a.astype(float), np.ones(26))
    assert_close(np.asarray(found[0], float), expected, float(jnp.finfo(dtype).eps))


def test_samples_have_the_inverse_as_their_covariance():
    a = draw("arrow", 5, "positive")
    keys = jax.random.split(jax.random.key(0), 40_000)
    draws = jax.vmap(prim.factorize(untidy(a), True).sample)(keys)
    assert_close(draws.T @ draws / len(keys), np.linalg.inv(a.toarray()), 0.03)
    with pytest.raises(NotImplementedError, match="stop_gradient"):
        jax.grad(lambda s: prim.factorize(s * untidy(a), True).sample(keys[0])[0])(1.0)


BAD = {
    "singular": [[1.0, 2], [2, 4]],
    "empty row": [[1.0, 0], [0, 0]],
    "nan": [[1.0, 0], [0, np.nan]],
    "infinite": [[np.inf, 0], [0, 1]],
    "no entries": [[0.0, 0], [0, 0]],
    "indefinite": [[1.0, 2], [2, 1]],
    "one triangle": [[2.0, 0], [1, 2]],
}


@pytest.mark.parametrize("is_positive", [False, True])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_matrix_gives_nan(name, is_positive):
    def methods(matrix):
        factor = prim.factorize(matrix, is_positive)
        more = [factor.inverse_diagonal(), factor.sample(jax.random.key(0))] if is_positive else []
        return factor.ok, [factor.solve(np.ones(2)), factor.logdet(), *more]

    ok, results = jax.jit(methods)(BCOO.from_scipy_sparse(sparse.coo_array(np.array(BAD[name]))))
    assert ok == (name in ("indefinite", "one triangle") and not is_positive)
    assert (np.isfinite(ravel_pytree(results)[0]) == ok).all()


def test_no_rows():
    factor = prim.factorize(BCOO.fromdense(np.zeros((0, 0))), True)
    assert factor.ok and factor.logdet() == 0 and factor.solve(np.zeros(0)).shape == (0,)


def test_errors_name_the_remedy():
    eye = BCOO.fromdense(np.eye(3))
    for error, message, call in [
        (ValueError, "3 rows and 2 columns", lambda: prim.factorize(eye[:, :2])),
        (TypeError, "Give a BCOO", lambda: prim.factorize("matrix")),
        (TypeError, "as the real", lambda: prim.factorize(1j * eye)),
        (ValueError, "not symmetric", lambda: prim.factorize(BCOO.fromdense(np.tri(3)), True)),
        (ValueError, r"shape \(4,\), but .* \(3,\)", lambda: prim.factorize(eye).solve(np.ones(4))),
        (ValueError, "b has the shape {'x'", lambda: prim.factorize(eye).solve({"x": np.ones(3)})),
        (ValueError, "positive_definite=True", lambda: prim.factorize(eye).inverse_diagonal()),
        (TypeError, "prim.factorize", lambda: prim.cholesky(eye)),
        (TypeError, "prim.factorize", lambda: prim.solve(sparse.eye_array(3), np.ones(3))),
        (TypeError, "traced", lambda: jax.jit(prim.to_scipy)(eye)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_sharded_operands():
    a = draw("chain", 16, "positive")
    for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
        with jax.set_mesh(jax.make_mesh((8,), ("i",), (kind,))):
            b = jax.device_put(np.arange(16.0), jax.P("i"))
            found = jax.jit(lambda b: prim.factorize(a, True).solve(b))(b)
        assert_close(np.asarray(found), np.linalg.solve(a.toarray(), np.arange(16.0)))
