"""The high-order operators."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from prim.core import compat, jaxprs, walker
from prim.core.compat import Settings
from prim.core.op import describe
from prim.core.signature import as_array
from prim.rewriting.rewriter import rewritten
from prim.taylor import directions as stencils
from prim.taylor import slots
from prim.taylor.interpreter import Interpreter
from prim.taylor.jet import Jet, Space
from prim.taylor.series import add_all

Function = Callable[..., Any]

MAX_ORDER = 16  # coefficients carry 1 / order!, which has to leave room in float32's range
_FLOAT16_ORDER = 7
_FEW = 6  # directions; up to this many are always carried in full


class _Expansion:
    """f, traced at x. Its results are lists with one item for each leaf of f's output."""

    def __init__(self, name: str, f: Callable[[Any], tuple[Any, Any]], x: jax.Array) -> None:
        self._tree: Any

        def leaves(x: Any) -> Any:
            out, aux = f(x)
            flat, self._tree = jax.tree.flatten(out)
            return list(map(jnp.asarray, flat)), aux

        jaxpr, _, self._build = walker.stage(leaves, (x,), {})
        self.name, self.x, self._jaxpr = name, x, rewritten(jaxpr)

    def tree(self, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(self._tree, leaves)

    def along(self, space: Space, directions: Any) -> list[Jet]:
        """The jets of f's leaves, with a row of coefficients for each row of `directions`."""
        x, where = self.x, None
        if x.dtype == np.float16 and space.order > _FLOAT16_ORDER:
            raise TypeError(
                f"{self.name}: x is float16, whose range ends at order {_FLOAT16_ORDER}, but the "
                f"order is {space.order}. Use float32."
            )
        if space.count and space.count > _FEW and isinstance(directions, np.ndarray):
            used = np.where(directions != 0, np.arange(space.count)[:, None], space.count)
            used = np.sort(used, 0)[: max(1, (directions != 0).sum(0).max())].astype(np.int32)
            if (
                where := slots.if_sparse(used.reshape(len(used), *x.shape), space.count)
            ) is not None:
                directions = np.take_along_axis(np.pad(directions, [(0, 1), (0, 0)]), used, 0)
        first = space.from_rows(directions.reshape((len(directions), *x.shape)).astype(x.dtype))
        first = jax.tree.map(lambda c: compat.vary(c, compat.varying_axes(jax.typeof(x))), first)
        seed = Jet(x, (first, *[None] * (space.depth - 1)), None, where) if space.order else x
        with Settings.current().lenient().entered():
            outs = Interpreter(space).run(self._jaxpr, [seed])
        count = self._tree.num_leaves
        self.aux = self._build([out.value if isinstance(out, Jet) else out for out in outs])[1]
        still = lambda value: Jet(value, (None,) * space.depth)
        jets = [out if isinstance(out, Jet) else still(out) for out in outs[:count]]
        return [jet.map_along(space.rows, None) for jet in jets]

    def summed(self, order: int, stencil: stencils.Stencil) -> tuple[list[Jet], list[Any]]:
        """The jets, and the stencil's weighted sum of derivatives of this order."""
        weights, factor = stencil.weights, float(math.factorial(order))
        if isinstance(weights, np.ndarray) and len(set(weights.tolist())) == 1:
            weights, factor = None, factor * (stencil.weights[0].item())
        jets = self.along(Space(order, len(stencil.directions), True, weights), stencil.directions)
        return jets, [_times(jet.top, factor, jet.value) for jet in jets]


def _times(coefficient: Any, factor: Any, like: Any) -> Any:
    if coefficient is None:
        return jnp.zeros_like(like)
    dtype = jnp.result_type(like)
    wide = jnp.asarray(coefficient).astype(
        np.promote_types(dtype, np.float32)
    )  # 9! overflows float16
    return (wide * factor).astype(dtype)


def _operator(
    name: str,
    f: Function,
    has_aux: bool,
    take: Callable[[_Expansion], Any],
    rank: int | None = None,
) -> Function:
    """g(x, *args, **kwargs), which gives `take` the expansion of f at x."""
    if not callable(f):
        raise TypeError(f"{name}: f must be a function, but is {describe(f)}.")

    def paired(x: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        result = f(x, *args, **kwargs)
        if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise TypeError(
                f"{name}: has_aux is set, but f returned {describe(result)}. Return (out, aux)."
            )
        return (result[0], result[1]) if has_aux else (result, None)

    def g(x: Any, *args: Any, **kwargs: Any) -> Any:
        expansion = _Expansion(name, lambda x: paired(x, args, kwargs), _point(name, x, rank))
        result = take(expansion)
        return (result, expansion.aux) if has_aux else result

    g.__name__ = g.__qualname__ = f"{name}_of_{getattr(f, '__name__', type(f).__name__)}"
    return g


def _point(name: str, x: Any, rank: int | None) -> jax.Array:
    try:
        x = jnp.asarray(as_array(x))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name}: x must be one array, but is a {type(x).__name__}. Stack its parts."
        ) from None
    if not jaxprs.is_inexact(x):
        raise TypeError(
            f"{name}: x is {describe(x)}, which has no derivative. Give it a float dtype."
        )
    if rank == 0 and x.ndim:
        raise ValueError(
            f"{name}: x must be a scalar, but has shape {x.shape}. "
            "Use jax.vmap for many points, or prim.partials for many variables."
        )
    if rank == 1 and x.ndim != 1:
        raise ValueError(
            f"{name}: x must be a vector, but has shape {x.shape}. "
            "Flatten it, and reshape inside f."
        )
    if x.size == 0:
        raise ValueError(f"{name}: x has shape {x.shape}, so there is nothing to differentiate in.")
    return x


def _whole(name: str, what: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{name}: {what} is {value!r}. Give a whole number, known while tracing.")


def _order(name: str, order: Any) -> int:
    order = _whole(name, "order", order)
    if not 0 <= order <= MAX_ORDER:
        raise ValueError(f"{name}: order is {order}. Give one from 0 to the limit, {MAX_ORDER}.")
    return order


def _up_to(order: int, f: _Expansion) -> tuple[Any, ...]:
    jets = [jet.map_along(lambda c: c[0], None) for jet in f.along(Space(order), np.ones((1, 1)))]
    at = lambda k: [_times(jet.along[k - 1], float(math.factorial(k)), jet.value) for jet in jets]
    return f.tree([jet.value for jet in jets]), *(f.tree(at(k)) for k in range(1, order + 1))


def derivative(f: Function, order: int = 1, *, has_aux: bool = False) -> Function:
    """The derivative of the given order, up to 16, of a function of one scalar.

    As with every operator here, f may return any pytree, further arguments are passed on to f, and
    with `has_aux` f returns `(out, aux)` and the operator returns `(result, aux)`.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.derivative(lambda x: x**7, order=6)(1.0))
    5040.0
    """
    order = _order("derivative", order)
    return _operator("derivative", f, has_aux, lambda f: _up_to(order, f)[-1], rank=0)


def derivatives_up_to(f: Function, order: int, *, has_aux: bool = False) -> Function:
    """`(f, f', ..., the derivative of the given order)` of a function of one scalar, in one pass.

    >>> import prim
    >>> print(*prim.derivatives_up_to(lambda x: x**3, 3)(2.0))
    8.0 12.0 12.0 6.0
    """
    take = functools.partial(_up_to, _order("derivatives_up_to", order))
    return _operator("derivatives_up_to", f, has_aux, take, rank=0)


def partials(f: Function, indices: Sequence[Sequence[int]], *, has_aux: bool = False) -> Function:
    """Chosen partial derivatives of a function of a vector, as a tuple.

    Each index lists the entries of x to differentiate in: `()` is f, and `(0, 0, 1)` is f_xxy.

    >>> import jax.numpy as jnp, prim
    >>> f = lambda x: x[0] ** 2 * x[1]
    >>> print(*prim.partials(f, [(), (1,), (0, 0, 1)])(jnp.array([3.0, 1.0])))
    9.0 9.0 2.0
    """
    try:
        given = [tuple(index) for index in indices]
    except TypeError:
        raise TypeError(
            f"partials: indices is {indices!r}. Give a list of tuples, like [(0,), (0, 1)]."
        ) from None
    given = [tuple(_whole("partials", "an entry of indices", i) for i in index) for index in given]
    _order("partials", max(map(len, given), default=0))

    def take(f: _Expansion) -> tuple[Any, ...]:
        size = f.x.size
        if outside := [index for index in given if any(not -size <= i < size for i in index)]:
            raise ValueError(
                f"partials: indices holds {outside[0]}, but x has {size} entries. "
                f"Use 0 to {size - 1}."
            )
        recipes = [stencils.for_partial([i % size for i in index], size) for index in given]
        orders: dict[stencils.Direction, int] = {}
        for index, recipe in zip(given, recipes):
            orders.update({d: max(len(index), orders.get(d, 0)) for d in recipe})
        found, jets = {}, None
        for order in sorted(set(orders.values())):  # no direction goes higher than it has to
            group = [direction for direction in orders if orders[direction] == order]
            jets = f.along(Space(order, len(group)), np.array(group, float))
            for i, direction in enumerate(group):
                found[direction] = [
                    jet.map_along(operator.itemgetter(i), None).along for jet in jets
                ]
        values = [jet.value for jet in jets or f.along(Space(0), np.ones((1, size)))]

        def leaf(i: int, order: int, recipe: dict[stencils.Direction, float]) -> Any:
            terms = [_times(found[d][i][order - 1], w, values[i]) for d, w in recipe.items()]
            return add_all(terms) if order else values[i]

        leaves = range(len(values))
        return tuple(f.tree([leaf(i, len(a), r) for i in leaves]) for a, r in zip(given, recipes))

    return _operator("partials", f, has_aux, take, rank=1)


def _stencil(name: str, x: jax.Array, weights: Any, spanning: bool) -> stencils.Stencil:
    weights = np.ones(x.shape) if weights is None else as_array(weights)
    if np.shape(weights) not in (x.shape, x.shape * 2):
        raise ValueError(
            f"{name}: weights has shape {np.shape(weights)}, but x has shape {x.shape}. "
            f"Give a diagonal of shape {x.shape} or a matrix of shape {x.shape * 2}."
        )
    if jnp.iscomplexobj(weights):
        raise TypeError(f"{name}: weights is complex. Take its real and imaginary parts in turn.")
    is_matrix = np.shape(weights) != x.shape
    if not isinstance(weights, jax.core.Tracer):
        weights = np.asarray(weights, float)
    weights = weights.reshape((x.size,) * (1 + is_matrix))
    return stencils.for_laplacian(x.size, weights, is_matrix, spanning)


def laplacian(f: Function, *, weights: Any = None, has_aux: bool = False) -> Function:
    """`sum(weights * Hessian)` of a function of an array; by default, the Hessian's trace.

    `weights` has the shape of x, for a diagonal, or that shape twice.

    >>> import jax.numpy as jnp, prim
    >>> print(prim.laplacian(lambda x: (x**2).sum(), weights=[1, 1, 0])(jnp.ones(3)))
    4.0
    """
    take = lambda f: f.tree(f.summed(2, _stencil("laplacian", f.x, weights, False))[1])
    return _operator("laplacian", f, has_aux, take)


def value_grad_laplacian(f: Function, *, weights: Any = None, has_aux: bool = False) -> Function:
    """`(f, its gradient, its Laplacian)` in one pass. The gradient has shape `out.shape + x.shape`.

    >>> import jax.numpy as jnp, prim
    >>> print(*prim.value_grad_laplacian(lambda x: (x**2).sum())(jnp.array([1.0, 2.0])))
    5.0 [2. 4.] 4.0
    """

    def take(f: _Expansion) -> tuple[Any, Any, Any]:
        stencil = _stencil("value_grad_laplacian", f.x, weights, True)
        jets, laplacians = f.summed(2, stencil)

        def gradient(jet: Jet) -> Any:
            shape, first = jnp.shape(jet.value) + f.x.shape, jet.along[0]
            if first is None:
                return jnp.zeros_like(jet.value, shape=shape)
            if stencil.to_gradient is not None:
                first = jnp.tensordot(
                    stencil.to_gradient.astype(first.dtype), first, 1, precision="highest"
                )
            return jnp.moveaxis(first, 0, -1).reshape(shape)

        return tuple(
            map(f.tree, ([jet.value for jet in jets], list(map(gradient, jets)), laplacians))
        )

    return _operator("value_grad_laplacian", f, has_aux, take)


def biharmonic(f: Function, *, has_aux: bool = False) -> Function:
    """The Laplacian of the Laplacian of a function of an array.

    >>> import jax.numpy as jnp, prim
    >>> print(f"{prim.biharmonic(lambda x: x[0] ** 2 * x[1] ** 2)(jnp.ones(2)):.3f}")
    8.000
    """
    take = lambda f: f.tree(f.summed(4, stencils.for_biharmonic(f.x.size))[1])
    return _operator("biharmonic", f, has_aux, take)
