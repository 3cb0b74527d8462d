"""A sparse direct solver for lineax, and so for optimistix and diffrax. It needs that extra."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import lineax
from jax import Array, lax

from prim.graph.types import PyTree
from prim.host.callback import on_host
from prim.ops._precision import wide
from prim.ops.sparse_linalg import hosted, sparse_solve
from prim.sparse.api import jacobian
from prim.sparse.matrices import Sides, Structure

Options = dict[str, object]


def _as_real(x: PyTree, like: PyTree, sign: int = 1) -> PyTree:
    """With a last axis for the two parts of each array that is complex in `like`."""
    parts = lambda x, like: jnp.stack([x.real, sign * x.imag], -1) if jnp.iscomplexobj(like) else x
    return jax.tree.map(parts, x, like)


def _from_real(x: PyTree, like: PyTree, sign: int = 1) -> PyTree:
    def whole(x: Array, like: jax.ShapeDtypeStruct) -> Array:
        x = lax.complex(x[..., 0], sign * x[..., 1]) if jnp.iscomplexobj(like) else x
        return x.astype(like.dtype)

    return jax.tree.map(whole, x, like)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _State:
    """The operator as a real matrix, whose transpose is the operator's adjoint.

    Attributes:
        types: the flattened structures of the operator's result and of its argument.
        sign: -1 if the operator is the complex conjugate of that matrix, or of its transpose.
    """

    data: Array
    indices: Array
    sides: Sides = field(metadata={"static": True})
    types: tuple[tuple[PyTree, tuple[jax.ShapeDtypeStruct, ...]], ...] = field(
        metadata={"static": True}
    )
    is_transposed: bool = field(default=False, metadata={"static": True})
    sign: int = field(default=1, metadata={"static": True})


class Sparse(lineax.AbstractLinearSolver):
    """Finds an operator's sparse matrix with `prim.jacobian`, and factorises it.

    One that is not square gets the solution of least squares, or of least norm, so it serves
    Levenberg–Marquardt too. The operator must have full rank.

    Attributes:
        positive_definite: whether a square operator is, as in `prim.factorize`.
    """

    positive_definite: bool = False

    def init(self, operator: lineax.AbstractLinearOperator, options: Options) -> _State:
        out, x = operator.out_structure(), operator.in_structure()
        product = lambda v: _as_real(operator.mv(_from_real(v, x)), out)
        zeros = [_as_real(jax.tree.map(jnp.zeros_like, like), like) for like in (out, x)]
        sides = Sides(*map(Structure.of, zeros))
        data, indices = sides.entries(jacobian(product, sparse=True)(zeros[1]))
        types = tuple((tree, tuple(leaves)) for leaves, tree in map(jax.tree.flatten, (out, x)))
        return _State(wide(data), jnp.asarray(indices), sides, types)

    def compute(
        self, state: _State, vector: PyTree, options: Options
    ) -> tuple[PyTree, lineax.RESULTS, Options]:
        turn, matrix = -1 if state.is_transposed else 1, (state.data, state.indices)
        own, other = (state.sides.rows, state.sides.columns)[::turn]
        out, like = (jax.tree.unflatten(*pair) for pair in state.types[::turn])
        b = wide(own.flat("Sparse", "the vector", _as_real(vector, out, state.sign)))
        if own.size == other.size:
            x = sparse_solve(*matrix, b, self.positive_definite, state.is_transposed)
        else:
            solve = hosted("least_squares", shape=state.sides.shape, transpose=state.is_transposed)
            x = on_host(solve, (other.size,), b.dtype, *matrix, b, vector=2)
        return _from_real(other.shaped(x), like, state.sign), lineax.RESULTS.successful, {}

    def transpose(self, state: _State, options: Options) -> tuple[_State, Options]:
        return replace(state, is_transposed=not state.is_transposed, sign=-state.sign), options

    def conj(self, state: _State, options: Options) -> tuple[_State, Options]:
        return replace(state, sign=-state.sign), options

    def assume_full_rank(self) -> bool:
        return True
