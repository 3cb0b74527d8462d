"""`prim.factorize`."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from prim.factorization.woodbury import Woodbury, woodbury
from prim.graph.types import PyTree
from prim.host.callback import on_host
from prim.ops._matrices import product
from prim.ops._precision import wide
from prim.ops.sparse_linalg import at_rows, hosted, sparse_inverse, sparse_logdet, sparse_solve
from prim.sparse import matrices
from prim.sparse.matrices import LowRank, Sides, Structure


def factorize(matrix: PyTree, positive_definite: bool = False) -> "Factor":
    """The factorisation of a square sparse matrix, under `jit`, `vmap` and any derivative.

    `matrix` is a BCOO, a BCSR, or anything that `prim.hessian` or `prim.jacobian` returns. One that
    is `positive_definite` is symmetric, and holds both its triangles.

    >>> import jax.numpy as jnp, prim
    >>> energy = lambda x: (x**2).sum() / 2 + (jnp.diff(x) ** 2).sum() / 2
    >>> factor = prim.factorize(prim.hessian(energy, sparse=True)(jnp.ones(3)), True)
    >>> print(factor.solve(jnp.array([8.0, 0, 0])), f"{jnp.exp(factor.logdet()):.3f}")
    [5. 2. 1.] 8.000
    """
    matrix, (sides, *_) = matrices.read("factorize", matrix)
    if sides.rows.size != sides.columns.size:
        raise ValueError(
            f"factorize: matrix has {sides.rows.size} rows and {sides.columns.size} columns. Give "
            "a square one. For least squares, factorise the Hessian of the squared residuals."
        )
    data, indices = sides.entries(matrix.sparse if isinstance(matrix, LowRank) else matrix)
    if jnp.iscomplexobj(data):
        raise TypeError(
            f"factorize: matrix is {data.dtype}. Write A + iB as the real [[A, -B], [B, A]]."
        )
    data = data.astype(jnp.result_type(data, float))
    can_check = positive_definite and not any(
        isinstance(x, jax.core.Tracer) for x in (data, indices)
    )
    is_symmetric = hosted("is_symmetric", size=sides.rows.size)
    if can_check and not is_symmetric(np.asarray(wide(data)), np.asarray(indices)):
        raise ValueError(
            "factorize: positive_definite is set, but matrix is not symmetric. Give both of "
            "its triangles, or leave positive_definite out."
        )
    return factor_of(matrix, sides, data, indices, bool(positive_definite))


def factor_of(
    matrix: PyTree, sides: Sides, data: Array, indices: Array, is_positive: bool
) -> "Factor":
    """Of a matrix with these flat entries in the place of its sparse ones."""
    dtype, size, update = data.dtype, sides.rows.size, None
    data, indices = wide(data), jnp.asarray(indices)
    if isinstance(matrix, LowRank):
        left = matrix.left.astype(data.dtype)
        right = matrix.right.astype(data.dtype)
        matrix = matrix.sparse
        if left.size:
            data, indices, update = woodbury(data, indices, left, right, is_positive)
    logdet = sparse_logdet(data, indices, size, is_positive and update is None)
    ok = jnp.isfinite(logdet + (update.logdet if update else 0))
    if update and is_positive:
        operands = data, indices, update.left, update.right, jnp.zeros(size, data.dtype)
        ok &= jnp.isfinite(_sample(*lax.stop_gradient(operands))).all()
    return Factor(ok, matrix, data, indices, update, sides, is_positive, dtype)


@jax.custom_jvp
def _sample(data: Array, indices: Array, left: Array, right: Array, noise: Array) -> Array:
    return on_host(
        hosted("sample"), noise.shape, noise.dtype, data, indices, left, right, noise, vector=4
    )


@_sample.defjvp
def _(*_: object) -> tuple[Array, Array]:
    raise NotImplementedError(
        "Factor.sample: a draw has no derivative in the matrix. Apply jax.lax.stop_gradient to the "
        "factor, and weight the draws by their density, which has one."
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Factor:
    """What `prim.factorize` returns. It is a pytree, and one factorisation serves every method.

    Attributes:
        ok: false if the matrix is singular, or is not positive definite as claimed. Every result
            is then NaN.
    """

    ok: Array
    _matrix: PyTree
    _data: Array
    _indices: Array
    _update: Woodbury | None
    _sides: Sides = field(metadata={"static": True})
    _is_positive: bool = field(metadata={"static": True})
    _dtype: np.dtype = field(metadata={"static": True})

    def __repr__(self) -> str:
        claim = f"positive_definite={self._is_positive}"
        return f"Factor(shape={self._sides.shape}, {claim}, ok={self.ok})"

    def solve(self, b: PyTree, transpose: bool = False) -> PyTree:
        """The x with `matrix @ x = b`, or with `matrix.T @ x = b`. Use `jax.vmap` for many."""
        own, other = (self._sides.rows, self._sides.columns)[:: -1 if transpose else 1]
        flat = (other if Structure.of(b) == other else own).flat("Factor.solve", "b", b)
        dtype = jnp.result_type(self._dtype, flat)
        parts = jnp.stack([flat.real, flat.imag], 1) if dtype.kind == "c" else flat
        x = sparse_solve(self._data, self._indices, parts, self._is_cholesky, transpose)
        if update := self._update:
            first, second = (update.first, update.second)[:: -1 if transpose else 1]
            x = self._checked(x - product(first, product(second.T, parts)))
        return other.shaped((lax.complex(*x.T) if dtype.kind == "c" else x).astype(dtype))

    def logdet(self) -> Array:
        """`log |det matrix|`."""
        found = sparse_logdet(self._data, self._indices, self._sides.rows.size, self._is_cholesky)
        found = self._checked(found + self._update.logdet) if self._update else found
        return found.astype(self._dtype)

    def selected_inverse(self) -> PyTree:
        """The inverse on the matrix's own pattern, in its form, or in that of its sparse part."""
        count = len(self._data) - self._sides.rows.size * bool(self._update)
        return matrices.with_data(self._matrix, self._inverse("selected_inverse")[:count])

    def inverse_diagonal(self) -> PyTree:
        """The diagonal of the inverse, shaped like x. Of a precision, these are the variances."""
        entries, (rows, columns) = self._inverse("inverse_diagonal"), self._indices.T
        zeros = jnp.zeros(self._sides.rows.size, entries.dtype)
        found = zeros.at[rows].add(jnp.where(rows == columns, entries, 0), mode="drop")
        return self._sides.columns.shaped(self._checked(found))

    def sample(self, key: Array) -> PyTree:
        """A draw from N(0, inverse), shaped like x. It has no derivative."""
        self._require_positive("sample")
        noise = jax.random.normal(key, self._sides.shape[:1], self._data.dtype)
        left, right = (
            self._update[:2] if self._update else jnp.zeros((2, len(noise), 0), noise.dtype)
        )
        found = _sample(self._data, self._indices, left, right, noise)
        return self._sides.columns.shaped(found.astype(self._dtype))

    def inverse_at(self, pairs: Array | np.ndarray) -> Array:
        """The inverse at any flat rows and columns. It factorises again, to hold them."""
        data = jnp.concatenate([jnp.zeros(len(pairs), self._data.dtype), self._data])
        wider = replace(self, _data=data, _indices=jnp.vstack([pairs, self._indices]))
        return wider._inverse("inverse_at", once=False)[: len(pairs)]

    def _failed_unless(self, ok: Array) -> "Factor":
        return replace(self, ok=self.ok & ok, _data=jnp.where(ok, self._data, np.nan))

    @property
    def _is_cholesky(self) -> bool:
        """The sparse part of a positive definite sum need not be positive definite."""
        return self._is_positive and self._update is None

    def _checked(self, x: Array) -> Array:
        return x * jnp.where(self.ok, 1, np.nan).astype(x.dtype)

    def _require_positive(self, method: str) -> None:
        if not self._is_positive:
            raise ValueError(
                f"Factor.{method}: the matrix was factorised as a general one. Pass "
                "positive_definite=True to prim.factorize."
            )

    def _inverse(self, method: str, once: bool = True) -> Array:
        """At each entry. If only `once`, it is 0 at one that repeats another, since they add up."""
        self._require_positive(method)
        size, indices = self._sides.rows.size, self._indices
        found = sparse_inverse(self._data, indices, size, self._is_cholesky)
        if update := self._update:
            terms = at_rows(update.first, indices[:, 0]) * at_rows(update.second, indices[:, 1])
            found = self._checked(found - terms.sum(1))
        is_first = on_host(hosted("is_first", size=size), found.shape, np.dtype(bool), indices)
        return jnp.where(is_first | (not once), found, 0).astype(self._dtype)
