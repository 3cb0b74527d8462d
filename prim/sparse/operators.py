"""`prim.jacobian`, `prim.hessian` and `prim.derivative_tensor`."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import units
from prim.core.arguments import Argnums, Point, require_function, whole
from prim.core.errors import describe
from prim.graph import jaxprs
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.types import Jaxpr, Mask, Shape, Value, Values
from prim.graph.values import selected
from prim.rewriting.transform import rewritten
from prim.sparse import limits, pieces, tensors
from prim.sparse.chains import in_pieces
from prim.sparse.limits import described
from prim.sparse.rows import as_rows, in_range, of_rows

Function = Callable[..., Any]
Rows = Sequence[int] | np.ndarray | jax.Array | None

_HIGHEST_ORDER = 6


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    *,
    sparse: bool = False,
    has_aux: bool = False,
    rows: Rows = None,
) -> Function:
    """The Jacobian of f, with the arguments and the structure of `jax.jacobian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape. Its pattern is
    read from f's code, and holds at every point. With `rows`, the result is the whole one indexed
    by `[rows]`, and only that is computed.

    >>> import jax.numpy as jnp, prim
    >>> found = prim.jacobian(lambda x: x[1:] * x[:-1], sparse=True)(jnp.arange(1000.0))
    >>> found.shape, found.nse
    ((999, 1000), 1998)
    """
    return _operator("jacobian", f, 1, argnums, sparse, has_aux, rows)


def hessian(
    f: Function,
    argnums: Argnums = 0,
    *,
    sparse: bool = False,
    has_aux: bool = False,
    rows: Rows = None,
) -> Function:
    """The Hessian of f, with the arguments and the structure of `jax.hessian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape. With `rows`,
    the result is the whole one indexed by `[rows]`, and only that is computed.

    >>> import jax.numpy as jnp, prim
    >>> chain = lambda x: jnp.sum((x[1:] - x[:-1]) ** 2)
    >>> print(prim.hessian(chain, sparse=True)(jnp.ones(3)).todense())
    [[ 2. -2.  0.]
     [-2.  4. -2.]
     [ 0. -2.  2.]]
    """
    return _operator("hessian", f, 2, argnums, sparse, has_aux, rows)


def derivative_tensor(
    f: Function, order: int, argnums: Argnums = 0, *, rows: Rows = None
) -> Function:
    """f's derivatives of one order, up to 6, as a BCOO of shape `out.shape + order * x.shape`.

    Orders 3 and 4 of an energy are its anharmonic force constants. `rows` is as for `hessian`.

    >>> import jax.numpy as jnp, prim
    >>> found = prim.derivative_tensor(lambda x: jnp.sum(x**4), 3)(jnp.ones(1000))
    >>> print(found.shape, found.nse, found.data[0])
    (1000, 1000, 1000) 1000 24.0
    """
    order = whole("derivative_tensor", "order", order)
    if not 1 <= order <= _HIGHEST_ORDER:
        raise ValueError(
            f"derivative_tensor: order is {order}. Give one from 1 to the limit, {_HIGHEST_ORDER}."
        )
    return _operator("derivative_tensor", f, order, argnums, True, False, rows)


def _operator(
    name: str, f: Function, order: int, argnums: Argnums, sparse: bool, has_aux: bool, rows: Rows
) -> Function:
    require_function(name, f, argnums)
    given = None if rows is None else as_rows(name, rows)

    def g(*args: Any, **kwargs: Any) -> Any:
        return pieces.with_automatic_axes(derivative, *args, **kwargs)

    def derivative(*args: Any, **kwargs: Any) -> Any:
        point = Point(name, f, argnums, has_aux, args, kwargs)
        for what, avals in (("the point", point.leaves), ("f's result", point.outs)):
            if wrong := [a for a in avals if not jnp.issubdtype(a.dtype, jnp.floating)]:
                raise TypeError(
                    f"{name}: {what} holds {describe(wrong[0])}. Give real floats: take a complex "
                    "number as its two parts, and return integers with has_aux=True."
                )
        count, results = len(point.leaves), len(point.outs)
        chosen = None if given is None else in_range(name, given, point.outs, point.leaves)
        if not sparse:
            _require_room(name, point, order, chosen)

        def compute(jaxpr: Jaxpr, args: Values) -> Any:
            active = tuple(i >= len(args) - count for i in range(len(args)))
            is_out = tuple(i < results for i in range(len(jaxpr.outvars)))
            rest = jaxprs.evaluate(jaxprs.dce(jaxpr, tuple(not o for o in is_out)), args)
            jaxpr = jaxprs.dce(jaxpr, is_out, effects=False)
            with Settings.current().lenient().entered():
                return units.in_range(derive, jaxpr, args, active, order), rest

        def derive(jaxpr: Jaxpr, args: Values, active: Mask) -> Values:
            return _derivatives(name, rewritten(jaxpr), args, active, order, sparse, chosen)

        key = name, order, sparse, count, results, None if chosen is None else chosen.tobytes()
        found, rest = run_compiled(key, compute, point.jaxpr, point.operands)
        leaves = iter(found)
        nested: Callable[[int], Any] = lambda depth: (
            next(leaves) if not depth else point.like_point(nested(depth - 1) for _ in range(count))
        )
        result = point.like_out(nested(order) for _ in range(results))
        return (result, point.aux(rest)) if has_aux else result

    g.__name__ = g.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"
    return g


def _require_room(name: str, point: Point, order: int, rows: np.ndarray | None) -> None:
    size = sum(y.size for y in point.outs) * sum(x.size for x in point.leaves) ** order
    if rows is not None and size:
        size = size * len(rows) // (point.outs[0].shape + point.leaves[0].shape)[0]
    if size > limits.LARGEST_DENSE:
        raise MemoryError(
            f"{name}: the result would have {size:,} entries, and the limit is "
            f"{limits.LARGEST_DENSE:,}. Pass sparse=True, or ask for some of its rows with rows=."
        )


def _every_index(shape: Shape) -> Value:
    return jnp.indices(shape, np.int32).reshape(len(shape), math.prod(shape)).T


def _arrays(
    jaxpr: Jaxpr, args: Values, active: Mask, order: int, sparse: bool, rows: np.ndarray | None
) -> Values:
    """For each of f's results and each tuple of inputs, in that order, the derivative."""
    from jax.experimental.sparse import BCOO  # slow to import

    xs, found = selected(jaxpr.in_avals, active), []
    indices: Value
    if rows is not None:
        jaxpr, order = of_rows(jaxpr, active, order, rows)
    if not order:  # of a gradient
        (y,) = jaxprs.evaluate(jaxpr, args)
        return [
            BCOO((y.ravel(), _every_index(y.shape)), shape=y.shape, unique_indices=True)
            if sparse
            else y
        ]

    @cache
    def empty(shape: Shape, dtype: np.dtype) -> Value:
        nothing: Value = np.zeros(0, dtype), np.zeros((0, len(shape)), np.int32)
        return (
            BCOO(nothing, shape=shape, unique_indices=True) if sparse else jnp.zeros(shape, dtype)
        )

    for out, terms in zip(jaxpr.out_avals, tensors.derivatives(jaxpr, args, active, order, sparse)):
        by_inputs = defaultdict(list)
        for term in terms:
            by_inputs[tuple(x.place for x in term.inputs)].append(term)
        for places in itertools.product(range(len(xs)), repeat=order):
            shapes, some = [xs[i].shape for i in places], by_inputs.get(places)
            shape, dtype, is_unique = sum(shapes, out.shape), xs[places[0]].dtype, True
            if not some:
                found.append(empty(shape, dtype))
                continue
            if (data := tensors.as_array(some)) is not None:
                indices = _every_index(shape) if sparse else None
            else:
                with limits.blaming(None, next((p.summed_at for p in some if p.summed_at), None)):
                    data, indices, is_unique = tensors.coordinates(some, shapes)
            data = data.astype(dtype)
            if sparse:
                found.append(BCOO((data.ravel(), indices), shape=shape, unique_indices=is_unique))
            elif indices is None:
                found.append(data.reshape(shape))
            else:
                found.append(empty(shape, dtype).at[*indices.T].add(data if shape else data.sum()))
    return found


def _derivatives(
    name: str,
    jaxpr: Jaxpr,
    args: Values,
    active: Mask,
    order: int,
    sparse: bool,
    rows: np.ndarray | None,
) -> Values:
    """It is traced by itself, so that a method that fails leaves nothing in the caller's trace."""
    run = lambda *args: _arrays(jaxpr, list(args), active, order, sparse, rows)
    try:
        with limits.noting_opaque() as opaque:
            traced, structure = jax.make_jaxpr(run, return_shape=True)(*jaxpr.in_avals)
    except limits.NoFanIn as error:
        raise ValueError(
            f"{name}: {described(error.after)} adds up entries by traced indices, so it is not "
            f"known how many go into each sum, and {described(error.at)} needs that. Give concrete "
            "indices, or a neighbour array of fixed width that is summed along an axis."
        ) from None
    except limits.TooFull as error:
        lines = (described(eqn) for eqn in (error.at, error.after) if eqn)
        where = ", after ".join(dict.fromkeys(lines))
        raise MemoryError(
            f"{name}: the result is not sparse enough to fit. It fills in to {error.entries:,} "
            f"entries{where and ' in ' + where}, and the limit is {limits.LARGEST:,} numbers with "
            "their indices. Ask for some of its rows with rows=, or take that term out of f and "
            "multiply by it with jax.jvp."
        ) from None
    for where in dict.fromkeys(map(described, opaque)) if sparse else ():
        warnings.warn(
            f"{name}: prim cannot follow single entries through {where}, so it takes each of its "
            "results to depend on all the operands that it may. The values are right, and the "
            "pattern may hold zeros.",
            stacklevel=2,
        )
    outs = jaxprs.evaluate(in_pieces(jaxprs.dce(traced)), args, jaxprs.keeping_sources())
    return jax.tree.unflatten(jax.tree.structure(structure), outs)
