"""A derivative as one flat matrix, and a sparse one with a term of low rank beside it."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import PyTreeDef

from prim.core.errors import describe
from prim.graph.index_maps import grid, numpy_for
from prim.graph.tracing import is_array
from prim.graph.types import Numbers, PyTree, Shape

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class Structure:
    """The pytree and the shapes of the vectors on one side of a matrix."""

    tree: PyTreeDef
    shapes: tuple[Shape, ...]

    @staticmethod
    def of(x: PyTree) -> "Structure":
        leaves, tree = jax.tree.flatten(x)
        return Structure(tree, tuple(map(np.shape, leaves)))

    @property
    def starts(self) -> list[int]:
        """Each array's in the flat vector, and then its end."""
        return list(itertools.accumulate(map(math.prod, self.shapes), initial=0))

    @property
    def size(self) -> int:
        return self.starts[-1]

    def flat(self, op: str, name: str, x: PyTree) -> Array:
        if (given := Structure.of(x)) != self:
            raise ValueError(
                f"{op}: {name} has the shape {given}, but the matrix takes {self}. Give one of "
                "that shape, and use jax.vmap for several."
            )
        return jnp.concatenate([jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(x)])

    def shaped(self, flat: Array) -> PyTree:
        parts = lax.split(flat, list(map(math.prod, self.shapes)))
        return jax.tree.unflatten(self.tree, map(jnp.reshape, parts, self.shapes))

    def __str__(self) -> str:
        return str(jax.tree.unflatten(self.tree, self.shapes))


def is_block(node: object) -> bool:
    return hasattr(type(node), "todense") and not isinstance(node, LowRank)


@dataclass(frozen=True)
class Sides:
    """A matrix's rows and columns. It has a block for each array of one and each of the other."""

    rows: Structure
    columns: Structure

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size

    def entries(self, matrix: PyTree) -> tuple[Array, Array]:
        """Its data, and a flat row and column for each. Those of padding are out of range."""
        rows, columns = (zip(side.shapes, side.starts) for side in (self.rows, self.columns))
        data, indices = [], []
        for block, sides in zip(
            jax.tree.leaves(matrix, is_block), itertools.product(rows, columns)
        ):
            numbers, at = _coordinates(block)
            xp, pair = numpy_for(*at), []
            is_inside = xp.array(True)
            for shape, start in sides:
                flat = np.int32(0)
                for size in shape:
                    index, *at = at
                    flat = flat * size + xp.where(index < 0, index + size, index)
                    is_inside = is_inside & (index >= -size) & (index < size)
                pair.append(xp.broadcast_to(flat + start, numbers.shape))
            pair = [xp.where(is_inside, index, max(self.shape)).ravel() for index in pair]
            data.append(numbers.ravel())
            indices.append(xp.stack(pair, 1))
        return jnp.concatenate(data), numpy_for(*indices).concatenate(indices)


def _coordinates(block: PyTree) -> tuple[Array, Sequence[Numbers]]:
    """Of a BCOO, a BCSR or an array: its numbers, and for each axis an index that fits them."""
    if not is_block(block):
        return jnp.asarray(block), grid(np.shape(block))
    block = block.to_bcoo() if hasattr(block, "indptr") else block
    batch, dense, indices = block.n_batch, block.n_dense, block.indices
    data = jnp.broadcast_to(block.data, block.shape[:batch] + block.data.shape[batch:])
    indices = indices if isinstance(indices, jax.core.Tracer) else np.asarray(indices)
    indices = indices.astype(np.int32).reshape(*indices.shape[:-1], *[1] * dense, block.n_sparse)
    every = grid(data.shape)
    return data, [
        *every[:batch],
        *(indices[..., k] for k in range(block.n_sparse)),
        *every[batch + 1 :],
    ]


def with_data(matrix: PyTree, data: Array) -> PyTree:
    """The same entries, with other numbers in the order of `Sides.entries`."""
    blocks, tree = jax.tree.flatten(matrix, is_block)
    olds = [_coordinates(block)[0] for block in blocks]
    news = map(jnp.reshape, lax.split(data, [x.size for x in olds]), [x.shape for x in olds])
    refill = lambda block, new: jax.tree.unflatten(
        jax.tree.structure(block), [new, *jax.tree.leaves(block)[1:]]
    )
    return jax.tree.unflatten(tree, map(refill, blocks, news))


def _readings(matrix: PyTree) -> Iterator[Sides]:
    """The ways to read it as a pytree of results, each a pytree of blocks for the inputs."""
    blocks, whole = jax.tree.flatten(matrix, is_block)
    shapes, marked = [np.shape(b) for b in blocks], jax.tree.unflatten(whole, range(len(blocks)))
    inner: PyTreeDef | None = whole
    while inner is not None:
        count, is_inner = inner.num_leaves, lambda x, tree=inner: jax.tree.structure(x) == tree
        outer: PyTree = jax.tree.structure(marked, is_inner)
        for rank in range(len(shapes[0]) + 1) if outer.compose(inner) == whole else ():
            columns = tuple(shape[rank:] for shape in shapes[:count])
            rows = tuple(shape[: len(shape) - len(columns[0])] for shape in shapes[::count])
            if shapes == [row + column for row in rows for column in columns]:
                yield Sides(Structure(outer, rows), Structure(inner, columns))
        inner = next((child for child in inner.children() if child.num_leaves), None)


def read(op: str, matrix: PyTree) -> tuple[PyTree, list[Sides]]:
    """The matrix in JAX's arrays, and its likeliest sides: equal, or square, or with an axis."""
    if isinstance(matrix, LowRank):
        return matrix, [matrix.sides]
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(matrix):
        from jax.experimental.sparse import BCOO  # slow to import

        matrix = BCOO.from_scipy_sparse(matrix)
    blocks = jax.tree.leaves(matrix, is_block)
    if not blocks or not all(is_array(b) or hasattr(b, "n_batch") for b in blocks):
        raise TypeError(
            f"{op}: matrix is {describe(matrix)[:200]}. Give a BCOO, a BCSR, or what prim.hessian "
            "or prim.jacobian returns."
        )
    has_axes = lambda sides: any(sides.rows.shapes) and any(sides.columns.shapes)
    rank = lambda s: (s.rows == s.columns, s.rows.size == s.columns.size, has_axes(s))
    if not (found := list(_readings(matrix))):
        raise ValueError(
            f"{op}: matrix has blocks of the shapes {[np.shape(b) for b in blocks]}. Give one of "
            "shape out.shape + x.shape for each array of the result and each of the point."
        )
    return matrix, [sides for sides in found if rank(sides) == max(map(rank, found))]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank:
    """The matrix `sparse + left @ right.T`, which `low_rank=True` gives.

    Attributes:
        sparse: in the form that the whole would have had.
        left, right: with a row for each entry of the result or of the point, flattened in the
            order of `jax.tree.leaves`, and few columns.
    """

    sparse: PyTree
    left: Array
    right: Array
    sides: Sides = field(metadata={"static": True}, repr=False)

    def __matmul__(self, v: PyTree) -> PyTree:
        """Its product with a v of the point's structure."""
        data, indices = self.sides.entries(self.sparse)
        flat = self.sides.columns.flat("@", "v", v)
        terms = data * flat.at[indices[:, 1]].get(mode="fill", fill_value=0)
        rest = jnp.linalg.multi_dot([self.left, self.right.T, flat], precision="highest")
        return self.sides.rows.shaped(rest.at[indices[:, 0]].add(terms, mode="drop"))

    def todense(self) -> PyTree:
        """As the derivative is without `sparse=True`."""
        blocks, tree = jax.tree.flatten(self.sparse, is_block)
        split = lambda x, side: jnp.split(x, side.starts[1:-1])
        pairs = itertools.product(
            split(self.left, self.sides.rows), split(self.right, self.sides.columns)
        )
        products = (jnp.matmul(left, right.T, precision="highest") for left, right in pairs)
        return jax.tree.unflatten(
            tree, (b.todense() + p.reshape(b.shape) for b, p in zip(blocks, products))
        )


def to_scipy(matrix: PyTree, x: PyTree = None) -> "csr_array":
    """A matrix that `prim.factorize` takes, square or not, as a flat SciPy array.

    Repeated entries are added up. If the shapes do not show which axes are the columns, give the
    point `x` too.

    >>> import jax.numpy as jnp, prim
    >>> prim.to_scipy(prim.hessian(lambda x: (x**2).sum(), sparse=True)(jnp.ones((5, 3)))).shape
    (15, 15)
    """
    from scipy.sparse import csr_array  # slow to import

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(matrix)):
        raise TypeError(
            "to_scipy: matrix is traced, and SciPy needs its numbers. Return it from the jitted "
            "function first, or solve inside with prim.factorize."
        )
    if isinstance(matrix, LowRank):
        raise TypeError(
            "to_scipy: matrix has a term of low rank, which would fill it. Give matrix.sparse, and "
            "keep matrix.left and matrix.right beside it."
        )
    matrix, readings = read("to_scipy", matrix)
    if x is not None:
        readings = [sides for sides in _readings(matrix) if sides.columns == Structure.of(x)]
    if len({sides.shape for sides in readings}) != 1:
        shapes = [np.shape(block) for block in jax.tree.leaves(matrix, is_block)]
        raise ValueError(
            f"to_scipy: matrix has blocks of the shapes {shapes}, and x is {describe(x)}. Give the "
            "point as x, so that its axes can be the columns."
        )
    with jax.ensure_compile_time_eval():
        data, indices = map(np.asarray, readings[0].entries(matrix))
    is_inside = indices[:, 0] < readings[0].rows.size
    return csr_array((data[is_inside], tuple(indices[is_inside].T)), readings[0].shape)
