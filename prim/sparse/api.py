"""`prim.jacobian`, `prim.hessian` and `prim.derivative_tensor`."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import units
from prim.core.arguments import Argnums, Point, require_function, whole
from prim.core.errors import describe
from prim.core.overhead import without_overhead
from prim.graph import jaxprs, tracing
from prim.graph.caching import run_compiled
from prim.graph.compat import Settings
from prim.graph.types import Arrays, Jaxpr, Mask, PyTree
from prim.rewriting.transform import rewritten
from prim.sparse import limits, low_rank, tiling
from prim.sparse.choice import METHODS, Method, Request
from prim.sparse.matrices import LowRank, Sides, Structure, is_block
from prim.sparse.plan import Plan, analysed, execute
from prim.sparse.rows import Rows, as_rows, in_range

Function = Callable[..., PyTree]

_HIGHEST_ORDER = 6


def jacobian(
    f: Function,
    argnums: Argnums = 0,
    *,
    sparse: bool = False,
    has_aux: bool = False,
    rows: Rows | None = None,
    method: Method | Literal["auto"] = "auto",
    low_rank: bool = False,
) -> "Derivative":
    """The Jacobian of f, with the arguments and the structure of `jax.jacobian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape. Its pattern is
    read from f's code, and holds at every point. With `rows`, the result is the whole one indexed
    by `[rows]`, and only that is computed. `method` forces "products", "coloring" or "assembly",
    and the returned function's `plan(x)` shows which one is chosen. With `low_rank`, sums
    over many inputs are kept apart, and the result is a `LowRank`.

    >>> import jax.numpy as jnp, prim
    >>> found = prim.jacobian(lambda x: x[1:] * x[:-1], sparse=True)(jnp.arange(1000.0))
    >>> found.shape, found.nse
    ((999, 1000), 1998)
    """
    return Derivative("jacobian", f, 1, argnums, sparse, has_aux, rows, method, low_rank)


def hessian(
    f: Function,
    argnums: Argnums = 0,
    *,
    sparse: bool = False,
    has_aux: bool = False,
    rows: Rows | None = None,
    method: Method | Literal["auto"] = "auto",
    low_rank: bool = False,
) -> "Derivative":
    """The Hessian of f, with the arguments and the structure of `jax.hessian`'s.

    With `sparse`, each array is a `jax.experimental.sparse.BCOO` of the same shape. With `rows`,
    the result is the whole one indexed by `[rows]`, and only that is computed. `method`,
    `plan` and `low_rank` are as for `jacobian`.

    >>> import jax.numpy as jnp, prim
    >>> chain = lambda x: jnp.sum((x[1:] - x[:-1]) ** 2)
    >>> print(prim.hessian(chain, sparse=True)(jnp.ones(3)).todense())
    [[ 2. -2.  0.]
     [-2.  4. -2.]
     [ 0. -2.  2.]]
    """
    return Derivative("hessian", f, 2, argnums, sparse, has_aux, rows, method, low_rank)


def derivative_tensor(
    f: Function,
    order: int,
    argnums: Argnums = 0,
    *,
    rows: Rows | None = None,
    method: Method | Literal["auto"] = "auto",
) -> "Derivative":
    """f's derivatives of one order, up to 6, as a BCOO of shape `out.shape + order * x.shape`.

    Orders 3 and 4 of an energy are its anharmonic force constants. The options are `hessian`'s.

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
    return Derivative("derivative_tensor", f, order, argnums, True, False, rows, method)


class Derivative:
    """What `jacobian`, `hessian` and `derivative_tensor` return: a function of f's arguments."""

    def __init__(
        self,
        name: str,
        f: Function,
        order: int,
        argnums: Argnums,
        sparse: bool,
        has_aux: bool,
        rows: Rows | None = None,
        method: Method | Literal["auto"] = "auto",
        low_rank: bool = False,
        is_fixed: bool = False,
    ) -> None:
        require_function(name, f, argnums)
        if not isinstance(method, str) or method not in ("auto", *METHODS):
            raise ValueError(
                f'{name}: method is {method!r}. Give "auto", "products", "coloring" or "assembly".'
            )
        if low_rank and (not sparse or rows is not None):
            raise ValueError(
                f"{name}: low_rank is set, with sparse={sparse} and rows={describe(rows)}. It "
                "splits a whole sparse matrix, so pass sparse=True and no rows."
            )
        self._low_rank, self._method = bool(low_rank), method
        self._name, self._order, self._sparse, self._has_aux = name, order, bool(sparse), has_aux
        self._options = method, self._sparse, False, is_fixed
        self._point = partial(Point, name, f, argnums, has_aux)
        self._rows = None if rows is None else as_rows(name, rows)
        self.__name__ = self.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"

    def __call__(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return without_overhead(partial(tiling.with_automatic_axes, self._result, *args, **kwargs))

    def __get__(self, owner: object, _: type | None = None) -> Function:
        """As a class's attribute it is a method, as a plain function would be."""
        return self if owner is None else partial(self, owner)

    def plan(self, /, *args: PyTree, **kwargs: PyTree) -> Plan:
        """How it would be computed under `jax.jit`. It traces f, and compiles nothing of it.

        The arrays among the arguments are traced, and may be given as `jax.ShapeDtypeStruct`.

        >>> import jax.numpy as jnp, prim
        >>> plan = prim.hessian(lambda x: jnp.sin(x).sum(), sparse=True).plan(jnp.ones(1000))
        >>> plan.entries, plan.pattern.shape
        (1000, (1000, 1000))
        """
        plans: list[Plan] = []

        def analyse(*args: PyTree, **kwargs: PyTree) -> None:
            point, rows = self._checked(args, kwargs)
            jaxpr, closed_over = jaxprs.without_tracers(point.jaxpr)
            f, active = _without_aux(jaxpr, point)
            if self._low_rank:
                self._split(f, closed_over + point.operands, active, plans)
            else:
                plans.append(self._plan(rows, f, active))

        is_traced = lambda leaf: tracing.is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)
        tracing.stage(partial(tiling.with_automatic_axes, analyse), args, kwargs, is_traced)
        return plans[-1]

    def _checked(self, args: PyTree, kwargs: dict[str, PyTree]) -> tuple[Point, np.ndarray | None]:
        name, point = self._name, self._point(args, kwargs)
        for what, avals in (("the point", point.leaves), ("f's result", point.outs)):
            if wrong := [a for a in avals if not jnp.issubdtype(a.dtype, jnp.floating)]:
                raise TypeError(
                    f"{name}: {what} holds {describe(wrong[0])}. Give real floats: take a complex "
                    "number as its two parts, and return integers with has_aux=True."
                )
        if self._low_rank and self._order == 2 and [y.size for y in point.outs] != [1]:
            raise ValueError(
                f"{name}: low_rank is set, but f's result is {describe(point.outs)}. The Hessian "
                "is a matrix only for a scalar."
            )
        rows = None if self._rows is None else in_range(name, self._rows, point.outs, point.leaves)
        if not self._sparse:
            _require_room(name, point, self._order, rows)
        return point, rows

    def _plan(self, rows: np.ndarray | None, jaxpr: Jaxpr, active: Mask) -> Plan:
        request = Request(rewritten(jaxpr), [], active, self._order, *self._options)
        with Settings.current().lenient().entered():
            return analysed(self._name, request, rows)

    def _split(
        self, f: Jaxpr, args: Arrays, active: Mask, plans: list[Plan] | None = None
    ) -> Arrays:
        """The sparse part's blocks, and then the two factors. Its plan goes to any `plans`."""

        def derive(g: Function, order: int, sparse: bool) -> Function:
            method = self._method if sparse else "auto"
            found = Derivative(self._name, g, order, 0, sparse, False, None, method)
            return found if plans is None or not sparse else lambda x: plans.append(found.plan(x))

        blocks, left, right = low_rank.split(f, args, active, self._order, derive)
        return [*jax.tree.leaves(blocks, is_block), left, right]

    def _result(self, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        point, rows = self._checked(args, kwargs)
        count, results = len(point.leaves), len(point.outs)

        def derive(jaxpr: Jaxpr, args: Arrays, active: Mask) -> Arrays:
            return execute(self._name, self._plan(rows, jaxpr, active), args)

        def compute(jaxpr: Jaxpr, args: Arrays) -> tuple[Arrays, Arrays]:
            is_aux = tuple(i >= results for i in range(len(jaxpr.outvars)))
            aux = jaxprs.evaluate(jaxprs.dce(jaxpr, is_aux), args)
            f, active = _without_aux(jaxpr, point)
            with Settings.current().lenient().entered():
                if self._low_rank:
                    return self._split(f, args, active), aux
                return units.in_range(derive, f, args, active, self._order), aux

        key = self._name, self._order, self._options, count, results, rows is None or rows.tobytes()
        found, aux = run_compiled((key, self._low_rank), compute, point.jaxpr, point.operands)
        leaves = iter(found)
        nested: Callable[[int], PyTree] = lambda depth: (
            next(leaves) if not depth else point.like_point(nested(depth - 1) for _ in range(count))
        )
        result = point.like_out(nested(self._order) for _ in range(results))
        if self._low_rank:
            columns = Structure.of(point.like_point(point.leaves))
            others = columns if self._order == 2 else Structure.of(point.like_out(point.outs))
            result = LowRank(result, found[-2], found[-1], Sides(others, columns))
        return (result, point.aux(aux)) if self._has_aux else result


def _without_aux(jaxpr: Jaxpr, point: Point) -> tuple[Jaxpr, Mask]:
    """For a jaxpr whose last inputs are the point and whose first results are f's: f, and those."""
    is_out = tuple(i < len(point.outs) for i in range(len(jaxpr.outvars)))
    active = tuple(i >= len(jaxpr.invars) - len(point.leaves) for i in range(len(jaxpr.invars)))
    return jaxprs.dce(jaxpr, is_out, effects=False), active


def _require_room(name: str, point: Point, order: int, rows: np.ndarray | None) -> None:
    size = sum(y.size for y in point.outs) * sum(x.size for x in point.leaves) ** order
    if rows is not None and size:
        size = size * len(rows) // (point.outs[0].shape + point.leaves[0].shape)[0]
    if size > limits.LARGEST_DENSE:
        raise MemoryError(
            f"{name}: the result would have {size:,} entries, and the limit is "
            f"{limits.LARGEST_DENSE:,}. Pass sparse=True, or ask for some of its rows with rows=."
        )
