"""`prim.spectral_map`: a user's scalar function, rewritten, and applied to a matrix."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from prim.core.errors import describe
from prim.graph import jaxprs
from prim.graph.compat import varying_axes
from prim.ops._matrices import hermitian_part, matrices
from prim.ops._precision import as_dtype, rounded
from prim.ops._scalar import Parameters, Scalar, closed, staged, varying
from prim.ops.matrix_functions import _common_dtype, _diagonalize, of_a_matrix
from prim.rewriting.transform import rewritten


def spectral_map(f: Callable[[Array], Array], a: Array) -> Array:
    """`V @ diag(f(w)) @ V.conj().T`, where w and V are the eigenvalues and eigenvectors of a.

    Its derivatives of every order are right where eigenvalues repeat or nearly repeat.

    Args:
        f: maps a real scalar to a real or complex one, and is smooth at the eigenvalues. It may
            close over values that are being differentiated. It is differentiated as by `rewrite`.
        a: symmetric or Hermitian, of shape `(..., n, n)`. Of any other, the Hermitian part is used.

    >>> import jax, jax.numpy as jnp, prim
    >>> print(jax.grad(lambda a: prim.spectral_map(jnp.sqrt, a)[0, 0])(jnp.eye(2)))
    [[0.5 0. ]
     [0.  0. ]]
    """
    if not callable(f):
        raise TypeError(f"spectral_map: f is {describe(f)}. Give the function first, then a.")
    given = jnp.asarray(a)
    a = matrices("spectral_map", "a", given, square=True)

    def checked(x: Array) -> Array:
        y = f(x)
        if not jnp.isscalar(y) or isinstance(y, str):
            raise TypeError(
                f"spectral_map: f returned {describe(y)} for one eigenvalue. Return a scalar."
            )
        return jnp.asarray(y).astype(_common_dtype(x, y))

    like = jax.typeof(a).update(shape=(), dtype=jnp.finfo(a.dtype).dtype, weak_type=False)
    out = _spectral_map(*staged(checked, like), a)
    return rounded(out, given) if out.dtype == a.dtype else out


@partial(jax.jit, static_argnums=0, inline=True)
def _spectral_map(f: Scalar, parameters: Parameters, a: Array) -> Array:
    better = rewritten(f.jaxpr)
    f = closed(lambda *xs: jaxprs.evaluate(better, xs)[0], better.in_avals)
    if axes := frozenset().union(*(varying_axes(jax.typeof(x)) for x in (a, *parameters))):
        f = varying(f, axes)

    if a.size == 0:
        return as_dtype(a, _common_dtype(a, f.jaxpr.out_avals[0].dtype))
    each = lambda a: of_a_matrix(f, a, _diagonalize(a), parameters)
    return jnp.vectorize(each, signature="(n,n)->(n,n)")(hermitian_part(a))
