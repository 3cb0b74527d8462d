"""What Paddle's cases do not reach in the factorisations: complex matrices, and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prim

rng = np.random.default_rng(0)
X, STEP = rng.normal(size=(2, 3, 3)) / 2 + 0.5j * rng.normal(size=(2, 3, 3))
X += np.diag([1, 2, 4])


def without_phases(u, s, vh):
    return u[:, :2] * jnp.sin(s[:2]) @ vh[:2], u[:, 2:] @ u[:, 2:].conj().T


def of_eigenvectors(x):
    w, v = prim.eigh(x, "U")
    return without_phases(v, w, v.conj().T)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: [prim.triangular_solve(prim.cholesky(x, True), x, transpose=True)],
        lambda x: prim.qr(x[:2]),
        of_eigenvectors,
        lambda x: without_phases(*prim.svd(x[:, :2], full_matrices=True)),
    ],
    ids=["cholesky", "qr", "eigh", "svd"],
)
@pytest.mark.sweep(4)
def test_complex_matrices_against_finite_differences(x64, f):
    def probe(t):
        y = jnp.concatenate([out.ravel() for out in f(X + t * STEP)])
        return jnp.sin(y.real + 2 * y.imag) @ np.cos(np.arange(len(y)))

    both = jax.jit(lambda t: (probe(t), jax.grad(jax.grad(probe))(t)))
    ts = np.linspace(-0.01, 0.01, 9)
    want = 2 * np.polynomial.polynomial.polyfit(ts, [both(t)[0] for t in ts], 8)[2]
    np.testing.assert_allclose(both(0.0)[1], want, rtol=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: prim.cholesky(X[:2]), "cholesky: x has shape"),
        (lambda: prim.triangular_solve(X, X[0]), "triangular_solve: .* for a vector"),
        (lambda: prim.qr(X, "raw"), "qr: mode is 'raw'"),
        (lambda: prim.eigvalsh(X, "lower"), "eigvalsh: UPLO is 'lower'"),
        (lambda: prim.svd(X[0], True), "svd: x has shape"),
        (lambda: prim.cross(X[:2], X[:2], 0), "cross: .* an axis of size 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
