"""`prim.jacobian`, `prim.hessian` and `prim.derivative_tensor`."""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core.arguments import Argnums, Point, require_function, whole
from prim.core.errors import describe
from prim.graph import jaxprs
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.types import Jaxpr, Mask, Shape, Value, Values
from prim.graph.values import selected
from prim.rewriting.transform import rewritten
from prim.sparse import blocks, limits, tensors
from prim.sparse.limits import NotSparse, described

Function = Callable[..., Any]

_HIGHEST_ORDER = 6
_FEW = 32  # inputs; a dense result in this few is never looked at for sparsity


def jacobian(
    f: Function, argnums: Argnums = 0, *, sparse: bool = False, has_aux: bool = False
) -> Function:
    """The Jacobian of f, with the arguments and the structure of `jax.jacobian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape. Its pattern is
    read from f's code, and holds at every point.

    >>> import jax.numpy as jnp, prim
    >>> found = prim.jacobian(lambda x: x[1:] * x[:-1], sparse=True)(jnp.arange(1000.0))
    >>> found.shape, found.nse
    ((999, 1000), 1998)
    """
    return _operator("jacobian", f, 1, argnums, sparse, has_aux)


def hessian(
    f: Function, argnums: Argnums = 0, *, sparse: bool = False, has_aux: bool = False
) -> Function:
    """The Hessian of f, with the arguments and the structure of `jax.hessian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape.

    >>> import jax.numpy as jnp, prim
    >>> chain = lambda x: jnp.sum((x[1:] - x[:-1]) ** 2)
    >>> print(prim.hessian(chain, sparse=True)(jnp.ones(3)).todense())
    [[ 2. -2.  0.]
     [-2.  4. -2.]
     [ 0. -2.  2.]]
    """
    return _operator("hessian", f, 2, argnums, sparse, has_aux)


def derivative_tensor(f: Function, order: int, argnums: Argnums = 0) -> Function:
    """f's derivatives of one order, up to 6, as a BCOO of shape `out.shape + order * x.shape`.

    Orders 3 and 4 of an energy are its anharmonic force constants.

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
    return _operator("derivative_tensor", f, order, argnums, True, False)


def _operator(
    name: str, f: Function, order: int, argnums: Argnums, sparse: bool, has_aux: bool
) -> Function:
    require_function(name, f, argnums)

    def g(*args: Any, **kwargs: Any) -> Any:
        point = Point(name, f, argnums, has_aux, args, kwargs)
        for what, avals in (("the point", point.leaves), ("f's result", point.outs)):
            if wrong := [a for a in avals if not jnp.issubdtype(a.dtype, jnp.floating)]:
                raise TypeError(
                    f"{name}: {what} holds {describe(wrong[0])}. Give real floats: take a complex "
                    "number as its two parts, and return integers with has_aux=True."
                )
        count, results = len(point.leaves), len(point.outs)

        def compute(jaxpr: Jaxpr, args: Values) -> Any:
            active = tuple(i >= len(args) - count for i in range(len(args)))
            is_out = tuple(i < results for i in range(len(jaxpr.outvars)))
            rest = jaxprs.evaluate(jaxprs.dce(jaxpr, tuple(not o for o in is_out)), args)
            jaxpr = rewritten(jaxprs.dce(jaxpr, is_out, effects=False))
            with Settings.current().lenient().entered():
                return (_sparse if sparse else _dense)(name, jaxpr, args, active, order), rest

        key = name, order, sparse, count, results
        found, rest = run_compiled(key, compute, point.jaxpr, point.operands)
        leaves = iter(found)
        nested: Callable[[int], Any] = lambda depth: (
            next(leaves) if not depth else point.like_point(nested(depth - 1) for _ in range(count))
        )
        result = point.like_out(nested(order) for _ in range(results))
        return (result, point.aux(rest)) if has_aux else result

    g.__name__ = g.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"
    return g


def _blocks_of(
    jaxpr: Jaxpr, active: Mask, order: int
) -> list[tuple[int, tuple[int, ...], Shape, Value]]:
    """Each array of the result: (f's result, the inputs, its shape, its dtype)."""
    xs = selected(jaxpr.in_avals, active)
    return [
        (k, places, out.shape + sum((xs[i].shape for i in places), ()), xs[places[0]].dtype)
        for k, out in enumerate(jaxpr.out_avals)
        for places in itertools.product(range(len(xs)), repeat=order)
    ]


def _assembled(jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> Values:
    """It is traced by itself, so that a failure leaves nothing in the caller's trace."""
    from jax.experimental.sparse import BCOO  # slow to import

    shapes = [aval.shape for aval in selected(jaxpr.in_avals, active)]

    def assemble(*args: Value) -> Values:
        parts, found = tensors.derivatives(jaxpr, list(args), active, order), []
        for k, places, shape, dtype in _blocks_of(jaxpr, active, order):
            some = [part for part in parts[k] if tuple(x.place for x in part.inputs) == places]
            data, indices, is_unique = jnp.zeros(0), jnp.zeros((0, len(shape)), np.int32), True
            if some:
                with limits.blaming(None, next((p.summed_at for p in some if p.summed_at), None)):
                    data, indices, is_unique = tensors.coordinates(
                        some, [shapes[i] for i in places]
                    )
            found.append(BCOO((data.astype(dtype), indices), shape=shape, unique_indices=is_unique))
        return found

    traced, structure = jax.make_jaxpr(assemble, return_shape=True)(*jaxpr.in_avals)
    outs = jaxprs.evaluate(jaxprs.dce(traced), args)
    return jax.tree.unflatten(jax.tree.structure(structure), outs)


def _dense(name: str, jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> Values:
    size = sum(math.prod(shape) for _, _, shape, _ in _blocks_of(jaxpr, active, order))
    columns, rows = (
        sum(a.size for a in x) for x in (selected(jaxpr.in_avals, active), jaxpr.out_avals)
    )
    passes = min(rows, columns) * columns ** (order - 1)
    if isinstance(passes, int) and passes > _FEW:
        try:
            with (
                limits.at_most(max(2 * size, 2**23), passes * blocks.size_of(jaxpr) * order / 2),
                limits.noting_opaque(),
            ):
                found = _assembled(jaxpr, args, active, order)
            return [
                jnp.zeros(y.shape, y.dtype).at[*y.indices.T].add(y.data if y.ndim else y.data.sum())
                for y in found
            ]
        except NotSparse:
            pass
    return blocks.derivatives(jaxpr, args, active, order)


def _sparse(name: str, jaxpr: Jaxpr, args: Values, active: Mask, order: int) -> Values:
    from jax.experimental.sparse import BCOO

    try:
        with limits.noting_opaque() as opaque:
            found = _assembled(jaxpr, args, active, order)
    except limits.NoFanIn as error:
        raise ValueError(
            f"{name}: {described(error.after)} adds up entries by traced indices, so it is not "
            f"known how many go into each sum, and {described(error.at)} needs that. Give concrete "
            "indices, or a neighbour array of fixed width that is summed along an axis."
        ) from None
    except NotSparse as error:
        layout = _blocks_of(jaxpr, active, order)
        entries = sum(math.prod(shape) for _, _, shape, _ in layout)
        if entries * (1 + max(len(shape) for _, _, shape, _ in layout)) > limits.LARGEST:
            lines = (described(eqn) for eqn in (error.at, error.after) if eqn)
            where = ", after ".join(dict.fromkeys(lines))
            count = error.entries if isinstance(error, limits.TooFull) else entries
            raise MemoryError(
                f"{name}: the result is not sparse enough to fit. It fills in to {count:,} entries"
                f"{where and ' in ' + where}, and the limit is {limits.LARGEST:,} numbers with "
                "their indices. Take that term out of f, and multiply by it with jax.jvp."
            ) from None
        opaque = [error.at or error.after]
        dense = blocks.derivatives(jaxpr, args, active, order)
        every = lambda y: jnp.indices(y.shape, np.int32).reshape(y.ndim, y.size).T
        found = [BCOO((y.ravel(), every(y)), shape=y.shape, unique_indices=True) for y in dense]
    for where in dict.fromkeys(described(eqn) for eqn in opaque if eqn):
        warnings.warn(
            f"{name}: prim cannot follow single entries through {where}, so it takes each of its "
            "results to depend on all the operands that it may. The values are right, and the "
            "pattern may hold zeros.",
            stacklevel=2,
        )
    return found
